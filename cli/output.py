"""What the commands print. Results go to standard output, and progress to standard error."""

import io
import logging
import shlex
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from ..models.io.stores import shown

if TYPE_CHECKING:
    from ..models.bundle.bundle import Bundle
    from ..models.bundle.manifest import Manifest


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        # Looked up each time: a live progress bar swaps the stream to print above itself.
        print(prefix + self.format(record), file=sys.stderr, flush=True)


def show_logs() -> None:
    logger = logging.getLogger("laplace_serve")
    logger.handlers = [_StderrHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # It logs each odd tag, with no file name. A TIFF that cannot be read gets an error of ours.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    # A name that the terminal's encoding lacks must not end a command whose work is done.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")


def hide_ray_output(address: str | None) -> AbstractContextManager[object]:
    """Ray prints a paragraph on each dead worker, and has no setting against it. Jobs only log."""
    return nullcontext() if address is None else redirect_stdout(io.StringIO())


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False, show_header=any(header))
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*row)
    # Class and file names are text, never markup.
    width = None if sys.stdout.isatty() else 160
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as captured:
        console.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def command_line(*words: object) -> str:
    texts = (shown(word) if isinstance(word, Path) else str(word) for word in words)
    return shlex.join(["laplace-serve", *texts])


def print_validation(manifest: "Manifest") -> None:
    validation, settings = manifest.validation, manifest.settings
    figures = {"before (softmax)": validation.before, "after": validation.after}
    print_table(
        [f"{validation.images} validation images", "accuracy", "confidence", "ECE", "NLL"],
        [
            [title, f"{q.accuracy:.1%}", f"{q.mean_confidence:.1%}", f"{q.ece:.3f}", f"{q.nll:.3f}"]
            for title, q in figures.items()
        ],
    )
    low, high = validation.false_flag_interval
    print(
        f"\nThe flag fires on {100 * settings.false_flag_rate:g}% of in-distribution images "
        f"(95% interval {low:.2%} to {high:.2%})."
    )


def print_budgets(bundle: "Bundle") -> None:
    from ..models.head.decision import NEVER

    budgets, chosen = bundle.head.budgets, bundle.manifest.settings.max_error
    if budgets is None:
        print("\nThis bundle is older than --max-error. Fit it again to see what it could accept.")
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
    print()
    print_table(["--max-error", "confidence threshold", "accepted"], rows)
    if chosen is None and not budgets.shares.any():
        print("\nTo decide `accept` or `review`, add validation images, or allow more errors.")
    elif chosen is None:
        print("\nFit with one of these for each result to say `accept` or `review`.")
    elif share := budgets.shares[budgets.errors == chosen].sum():
        print(
            f"\nThis bundle accepts {share:.1%} of images like the validation set. With 90% "
            f"certainty, at most {100 * chosen:g}% of those are wrong."
        )
    else:
        print(f"\nWith --max-error {chosen:g}, this bundle accepts no image.")
