"""Prints how two versions compare."""

from typing import TYPE_CHECKING

from .output import print_table

if TYPE_CHECKING:
    from ..calibration_jobs import Recalibration


def print_comparison(result: "Recalibration") -> None:
    settings, validation = result.manifest.settings, result.manifest.validation
    # The title, the field of `Figures`, its format, and what it should be.
    measures = [
        ("accuracy", "accuracy", ".1%", ""),
        ("confidence", "mean_confidence", ".1%", "the accuracy"),
        ("ECE", "ece", ".3f", ""),
        ("NLL", "nll", ".3f", ""),
        ("flagged", "flagged", ".1%", f"{100 * settings.false_flag_rate:g}%"),
        ("set coverage", "coverage", ".1%", f"at least {100 * settings.coverage:g}%"),
        ("set size", "set_size", ".2f", ""),
    ]
    if settings.max_error is not None:
        measures += [
            ("accepted", "accepted", ".1%", ""),
            (
                "wrong if accepted",
                "accepted_error",
                ".1%",
                f"at most {100 * settings.max_error:g}%",
            ),
        ]
    rows = []
    for title, field, style, aim in measures:
        values = (each and getattr(each, field) for each in (result.before, result.after))
        rows.append([title, *("-" if each is None else f"{each:{style}}" for each in values), aim])
    print_table([f"{validation.images} images", "before", "after", "aim"], rows)
    if result.after is None:
        print("\nThere are too few images or groups to hold any out, so `after` is not known.")
    else:
        print("\nFor `after`, each image was judged by a calibration that had not seen it.")
        print(f"With this many, chance alone gives an ECE of about {result.after.chance_ece:.3f}.")
    low, high = validation.false_flag_interval
    print(f"The new flag fires on {low:.2%} to {high:.2%} of images like these (95% interval).")
