"""What a fit has found, as sentences and tables for a terminal or a notebook."""

from collections.abc import Iterator

from ...models.bundle.bundle import Bundle
from ...models.bundle.manifest import Manifest
from ...models.head.decision import NEVER
from ..base.notebook import Block, Table


def report(bundle: Bundle) -> list[Block]:
    return [*validation_report(bundle.manifest), *_budgets(bundle)]


def validation_report(manifest: Manifest) -> Iterator[Block]:
    validation, settings = manifest.validation, manifest.settings
    figures = {"before (softmax)": validation.before, "after": validation.after}
    yield Table(
        [f"{validation.images} validation images", "accuracy", "confidence", "ECE", "NLL"],
        [
            [title, f"{q.accuracy:.1%}", f"{q.mean_confidence:.1%}", f"{q.ece:.3f}", f"{q.nll:.3f}"]
            for title, q in figures.items()
        ],
    )
    low, high = validation.false_flag_interval
    yield (
        f"The flag fires on {100 * settings.false_flag_rate:g}% of in-distribution images "
        f"(95% interval {low:.2%} to {high:.2%})."
    )


def _budgets(bundle: Bundle) -> Iterator[Block]:
    budgets, chosen = bundle.head.budgets, bundle.manifest.settings.max_error
    if budgets is None:
        yield "This bundle is older than --max-error: fit it again to see what it could accept."
        return
    rows = [
        [
            f"{error:g}",
            "none can be proven" if threshold == NEVER else f"{threshold:.4f}",
            f"{share:.1%}",
        ]
        for error, threshold, share in zip(
            budgets.errors, budgets.thresholds, budgets.shares, strict=True
        )
    ]
    yield Table(["--max-error", "confidence threshold", "accepted"], rows)
    if chosen is None and not budgets.shares.any():
        yield "To decide `accept` or `review`, add validation images, or allow more errors."
    elif chosen is None:
        yield "Fit with one of these for each result to say `accept` or `review`."
    elif share := budgets.shares[budgets.errors == chosen].sum():
        yield (
            f"This bundle accepts {share:.1%} of images like the validation set. With 90% "
            f"certainty, at most {100 * chosen:g}% of those are wrong."
        )
    else:
        yield f"With `fit --max-error {chosen:g}`, this bundle accepts no image."
