"""Progress of long work: a bar on a terminal or in a notebook, and now and then a line in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from .notebook import in_notebook, notebook_bar

log = logging.getLogger("laplace_serve")

_SECONDS_BETWEEN_LINES = 5


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work done. Silent unless INFO is logged."""
    if in_notebook() and log.isEnabledFor(logging.INFO):
        with notebook_bar(description, total, done) as advance_bar:
            yield advance_bar
        return

    console = Console(stderr=True)
    if console.is_terminal and log.isEnabledFor(logging.INFO):
        title = TextColumn("{task.description}", markup=False)
        columns = (title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
        return

    last_line = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %d/%d (%d%%)", description, done, total, 100 * done // max(total, 1))

    yield advance
