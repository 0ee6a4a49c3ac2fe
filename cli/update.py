"""laplace-serve update and recalibrate"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..models.io.stores import shown
from .options import BundleArgument, Device
from .output import command_line, print_table

if TYPE_CHECKING:
    from ..calibration_jobs import Recalibration

_DATA = "a server's export, class folders, a CSV of path and label, or an .npz."
_OUT = "The new bundle's folder, outside any served model's folder."
_Source = Annotated[
    str | None,
    typer.Option(
        help="Change only this camera's or client's answers.",
        show_default="the only source of an export",
    ),
]


def update(
    bundle: BundleArgument,
    labels: Annotated[Path, typer.Option(help=f"Labelled images of today's traffic: {_DATA}")],
    out: Annotated[Path, typer.Option(help=_OUT)],
    source: _Source = None,
    new_class: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Teach a class that the model lacks. May be repeated."),
    ] = None,
    device: Device = "auto",
) -> None:
    """Teach a bundle's last layer from a few labels, and calibrate it on them."""
    from ..calibration_jobs import update as update_bundle

    result = update_bundle(
        bundle, labels, out=out, source=source, new_classes=new_class or (), device=device
    )
    _print_result(result)
    if not result.learnt:
        print("\nThe labels show no gain, so the last layer was left alone and only recalibrated.")
    _print_next_step(result, out)


def recalibrate(
    bundle: BundleArgument,
    val: Annotated[
        Path, typer.Option(help=f"A labelled random sample of today's traffic: {_DATA}")
    ],
    out: Annotated[Path, typer.Option(help=_OUT)],
    source: _Source = None,
    device: Device = "auto",
) -> None:
    """Calibrate a bundle again on labelled images. Unlike `update`, it changes no label."""
    from ..calibration_jobs import recalibrate as recalibrate_bundle

    result = recalibrate_bundle(bundle, val, out=out, source=source, device=device)
    _print_result(result)
    _print_next_step(result, out)


def _print_next_step(result: "Recalibration", out: Path) -> None:
    manifest = result.manifest
    print(f"\nWrote {shown(out)} (model {manifest.name}, version {manifest.version}).")
    print("Put straight into a served model's folder, it would take all traffic. Try it first:")
    print(f"\n  {command_line('release', out, 'MODEL_FOLDER', '--shadow')}")


def _print_result(result: "Recalibration") -> None:
    print()
    _print_comparison(result)
    for more, share in result.forecast:
        print(f"With {more} more labels of the random sample, it would accept about {share:.0%}.")
    if result.source:
        print(f"\nOnly the answers to the source {result.source!r} change.")
    if count := len(result.manifest.validation.warnings):
        print(f"\nRead the {count} warning(s) above. `inspect` shows them again.")


def _print_comparison(result: "Recalibration") -> None:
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
