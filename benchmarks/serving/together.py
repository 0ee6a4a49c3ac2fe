"""Work in several processes that begins at the same moment in all of them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import active_children, get_context
from multiprocessing.synchronize import Barrier
from typing import TypeVar

Share = TypeVar("Share")
Result = TypeVar("Result")

_PATIENCE = 60  # seconds for all to start
_start: Barrier


def together(work: Callable[[Share], Result], shares: Sequence[Share]) -> list[Result]:
    """A process for each share. None begins until all have imported what they need."""
    context = get_context("spawn")
    with ProcessPoolExecutor(len(shares), context, _keep, (context.Barrier(len(shares)),)) as pool:
        try:
            return list(pool.map(partial(_at_the_start, work), shares))
        except BaseException:  # The pool would wait for them, and so hold up a run that must end.
            for worker in active_children():
                worker.kill()
            raise


def _keep(barrier: Barrier) -> None:
    global _start
    _start = barrier


def _at_the_start(work: Callable[[Share], Result], share: Share) -> Result:
    _start.wait(_PATIENCE)
    return work(share)
