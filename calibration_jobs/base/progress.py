"""What a job shows: its log, the progress of long work, and in a notebook its report.

Progress is a bar on a terminal or in a notebook, and otherwise now and then a line in the log.
"""

import html
import importlib
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

log = logging.getLogger("laplace_serve")

_BAR_SECONDS, _LINE_SECONDS = 0.2, 5  # between updates


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


Block = str | Table  # of a report


@contextmanager
def progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount of work done. Silent unless INFO is logged."""
    console, in_notebook = Console(stderr=True), _in_notebook() and log.isEnabledFor(logging.INFO)
    if console.is_terminal and log.isEnabledFor(logging.INFO) and not in_notebook:
        title = TextColumn("{task.description}", markup=False)
        columns = (title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(description, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
        return

    def notebook_bar() -> dict[str, str]:
        """Plain HTML, since the bars of rich and tqdm need widgets, which many notebooks lack."""
        text = f"{description}: {done}/{total}"
        element = f'<progress value="{done}" max="{total}"></progress>'
        return {"text/plain": text, "text/html": f"{element} {html.escape(text)}"}

    shown = _display(notebook_bar(), display_id=True) if in_notebook else None
    updated = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, updated
        done += amount
        is_due = time.monotonic() - updated >= (_BAR_SECONDS if shown else _LINE_SECONDS)
        updated = time.monotonic() if is_due else updated
        if shown and (is_due or done >= total):
            shown.update(notebook_bar(), raw=True)
        elif is_due:
            log.info("%s: %d/%d (%d%%)", description, done, total, 100 * done // max(total, 1))

    yield advance


@contextmanager
def shown_in_notebook() -> Iterator[None]:
    """Print the log as the command line does, unless the user has chosen what it shows."""
    if not _in_notebook() or log.level or log.handlers or log.isEnabledFor(logging.INFO):
        yield
        return
    handler, propagates = logging.StreamHandler(sys.stdout), log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = propagates


def show_report(blocks: Sequence[Block]) -> None:
    """Only in a notebook that shows the log."""
    if _in_notebook() and log.isEnabledFor(logging.INFO):
        lines = []
        for block in blocks:
            rows = [[block]] if isinstance(block, str) else [block.header, *block.rows]
            lines += map("\t".join, rows)
        _display({"text/plain": "\n".join(lines), "text/html": as_html(blocks)})


def as_html(blocks: Iterable[Block]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        start = f'<{tag} style="text-align: left; padding-right: 1em">'
        return f"<tr>{''.join(f'{start}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    def element(block: Block) -> str:
        if isinstance(block, str):
            text = re.sub("`(.+?)`", r"<code>\1</code>", html.escape(block))
            return f"<p>{'<br>'.join(text.splitlines())}</p>"
        body = "".join(row(cells, "td") for cells in block.rows)
        return f"<table><thead>{row(block.header, 'th')}</thead><tbody>{body}</tbody></table>"

    return "\n".join(map(element, blocks))


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")  # A kernel has imported it.
    return ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None


def _display(content: dict[str, str], **options: bool) -> Any:
    return importlib.import_module("IPython.display").display(content, raw=True, **options)
