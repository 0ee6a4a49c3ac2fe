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
    from ..calibration_jobs.base.progress import Block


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


def print_blocks(blocks: Iterable["Block"]) -> None:
    """A job's report: sentences and tables, each after an empty line."""
    for block in blocks:
        print()
        if isinstance(block, str):
            print(block)
        else:
            print_table(*block)
