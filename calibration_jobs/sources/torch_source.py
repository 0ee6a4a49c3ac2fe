"""A torch network before it is exported, and helpers for calling the code that builds it."""

import logging
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from ...models.networks.recipe import Architecture
from ..data import ClassList


@dataclass(frozen=True)
class TorchSource:
    module: nn.Module
    title: str  # the source as the user named it, less any folders
    name: str
    libraries: tuple[str, ...] = ()  # beside torch, those whose versions are recorded
    checkpoint: Path | None = None
    architecture: Architecture | None = None  # None where a bundle could not rebuild it
    preprocessing: dict[str, Any] = field(default_factory=dict)
    classes: ClassList | None = None
    notes: tuple[str, ...] = ()
    output_is_guessed: bool = False  # Another of its outputs could be the logits too.


def summary(error: BaseException) -> str:
    """A library's exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.')}" if lines else repr(error)


def located(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it passed."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    here = Path(__file__).parent
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    not_theirs = ("<", str(here), str(here.parents[1] / "models" / "networks"), *libraries)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(not_theirs):
            return f"{summary(error)} ({frame.filename}, line {frame.lineno})"
    return summary(error)


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Hide warnings and log lines. What they warn of is checked directly instead."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
