"""What a job shows in Jupyter, where nobody sets up logging and there is no terminal."""

import html
import importlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_UPDATES = 0.2


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")  # A kernel has imported it.
    return ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None


@contextmanager
def shown_in_notebook() -> Iterator[None]:
    """Print the log as the command line does, unless the user has chosen what it shows."""
    log = logging.getLogger("laplace_serve")
    if not in_notebook() or log.level or log.handlers or log.isEnabledFor(logging.INFO):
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


@contextmanager
def notebook_bar(description: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
    """Plain HTML, since the bars of rich and tqdm need widgets, which many notebooks lack."""

    def bar() -> dict[str, str]:
        text = f"{description}: {done}/{total}"
        element = f'<progress value="{done}" max="{total}"></progress>'
        return {"text/plain": text, "text/html": f"{element} {html.escape(text)}"}

    shown = importlib.import_module("IPython.display").display(bar(), raw=True, display_id=True)
    updated = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, updated
        done += amount
        if time.monotonic() - updated >= _SECONDS_BETWEEN_UPDATES:
            updated = time.monotonic()
            shown.update(bar(), raw=True)

    try:
        yield advance
    finally:
        shown.update(bar(), raw=True)
