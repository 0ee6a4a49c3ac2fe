"""What each kind of data in memory is brought to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Transformed:
    """A data set's own transform, which is left out when its images are read."""

    transform: Any
    count: int
    before: Callable[[int], Any]  # an image as the transform gets it
    after: Callable[[int], Any]  # the same image, as the data set gives it


@dataclass(frozen=True)
class Examples:
    count: int
    read: Callable[[int], tuple[Any, Any]]  # an image before any transform, and its label or None
    classes: tuple[str, ...] | None = None
    name: Callable[[int], str] = str
    transformed: tuple[Transformed, ...] = ()
