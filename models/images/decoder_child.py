"""What a decoder process does: it is sent a batch, and leaves the pixels in shared memory."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from ..base.errors import ImageError
from ..base.processes import MemoryHandle
from .batches import Source, decode_one, gather_readable
from .memory import Claim
from .preprocessing import Preprocessing

HEADER_BYTES = 64  # before the pixels


class Needs(NamedTuple):
    """Asks for so many bytes of the decoding budget, until the batch ends."""

    size: int


class Done(NamedTuple):
    rows: list[int | ImageError]
    layout: tuple[tuple[int, ...], str] | None  # the shape and type of the pixels, if there are any


def position_in(memory: mmap.mmap) -> np.ndarray:
    """One number: the image of the batch that is being decoded. It outlasts a crash."""
    return np.ndarray((), np.int64, memory)


def pixels_in(memory: mmap.mmap, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.ndarray(shape, dtype, memory, HEADER_BYTES)


def decode_batches(socket: int, handle: MemoryHandle, preprocessing: Preprocessing) -> None:
    parent = Connection(socket)
    with suppress(EOFError, OSError):  # The parent has gone, or its memory is closed to us.
        memory = handle.open()
        while True:
            sources = parent.recv()
            try:
                reply = _decode(sources, preprocessing, memory, _ParentsClaim(parent))
            except Exception as error:  # No fault of an image. It ends the run, as on a thread.
                reply = error
            parent.send(reply)


class _ParentsClaim(Claim):
    """The budget is the parent's. One claim serves a whole batch, so few images have to ask."""

    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self._parent, self._granted = parent, 0

    def reserve(self, size: int) -> None:
        if size > self._granted:
            self._granted = size + size // 8  # Files of one camera differ a little in length.
            self._parent.send(Needs(self._granted))
            self._parent.recv()


def _decode(
    sources: list[Source], preprocessing: Preprocessing, memory: mmap.mmap, claim: Claim
) -> Done:
    position = position_in(memory)
    slots = pixels_in(memory, (len(sources), *preprocessing.size, preprocessing.shape[0]), "u1")

    def outcomes() -> Iterator[np.ndarray | ImageError]:
        for index, source in enumerate(sources):
            position[()] = index
            outcome = decode_one(preprocessing, source, claim)
            if isinstance(outcome, np.ndarray) and outcome.dtype == np.uint8:
                # Kept on the heap, a batch would be paged in anew each time: a tenth more work.
                slots[index] = outcome
                outcome = slots[index]
            yield outcome

    rows, pixels = gather_readable(preprocessing, outcomes())
    if pixels is None:
        return Done(rows, None)
    layout = pixels.shape, pixels.dtype.str
    pixels_in(memory, *layout)[:] = pixels
    return Done(rows, layout)
