"""From a batch of images, readable or not, to its pixels. The same on a thread and in a process."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ..base.errors import ImageError
from .memory import Claim
from .preprocessing import ImageInput, Preprocessing


class Unread(NamedTuple):
    """A file that the process which decodes it can read, so that the reading is spread out too."""

    read: Callable[[str], bytes | ImageError]  # must be picklable
    file: str


Source = ImageInput | ImageError | Unread


class Decoded(NamedTuple):
    rows: list[int | ImageError]  # each image's row in `pixels`, or why it has none
    pixels: np.ndarray | None  # from `Preprocessing.gather`; None if no image was readable


def read_file(source: Source) -> ImageInput | ImageError:
    return source.read(source.file) if isinstance(source, Unread) else source


def decode_one(
    preprocessing: Preprocessing, source: Source, claim: Claim | None = None
) -> np.ndarray | ImageError:
    image = read_file(source)
    try:
        return image if isinstance(image, ImageError) else preprocessing.decode(image, claim=claim)
    except ImageError as error:
        return error


def gather_readable(
    preprocessing: Preprocessing, outcomes: Iterable[np.ndarray | ImageError]
) -> Decoded:
    rows: list[int | ImageError] = []
    readable: list[np.ndarray] = []
    for outcome in outcomes:
        if isinstance(outcome, ImageError):
            rows.append(outcome)
        else:
            rows.append(len(readable))
            readable.append(outcome)
    return Decoded(rows, preprocessing.gather(readable) if readable else None)
