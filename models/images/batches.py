"""From a batch of images, readable or not, to its pixels: on a thread, or in a process.

A decoder process is out of reach of this one's GIL. It is sent a whole batch, and leaves the
pixels in shared memory. Linux only.
"""

import logging
import math
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue
from typing import NamedTuple

import numpy as np

from ..base.errors import ImageError
from ..base.processes import Channel, Child, MemoryHandle, PeerGoneError, SharedMemory
from .memory import Claim
from .preprocessing import ImageInput, Preprocessing

logger = logging.getLogger("laplace_serve")

CRASHED = (
    "Decoding this image ended the decoder's process twice, by a crash or for lack of memory. "
    "Export it afresh as PNG or JPEG, or scale it down."
)
_HEADER_BYTES = 64  # of the shared memory, before the pixels
_NO_IMAGE = -1

_Layout = tuple[tuple[int, ...], str]  # the shape and type of pixels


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


class DecoderPool:
    """Starts each process when it is first needed, and again after it has died."""

    def __init__(self, processes: int, preprocessing: Preprocessing, batch_size: int) -> None:
        self._settings = preprocessing, batch_size
        self._lock = threading.Lock()
        self._decoders: list[_Decoder | None] = [None] * processes
        self._idle = LifoQueue[int]()  # Last in, first out: a slow reader needs few of them.
        for place in range(processes):
            self._idle.put(place)
        self._is_closed = self._has_failed = False

    def decode(self, sources: Sequence[Source]) -> Decoded | None:
        """Waits for an idle process. None if processes do not work on this machine."""
        place = self._idle.get()
        try:
            return self._decode_at(place, list(sources))
        finally:
            self._idle.put(place)

    def close(self) -> None:
        """Ends the processes at once. Calls that are under way raise."""
        with self._lock:
            self._is_closed = True
            for decoder in filter(None, self._decoders):
                decoder.child.kill()

    def _decode_at(self, place: int, sources: list[Source]) -> Decoded | None:
        # One death proves nothing, since the kernel or a user may end any process.
        suspects: set[int] = set()
        while decoder := self._decoder_at(place):
            if decoded := decoder.decode(sources):
                return decoded
            self._decoders[place], position = None, int(decoder.position)
            if position not in suspects or self._is_closed:
                suspects.add(position)
            elif position == _NO_IMAGE or isinstance(sources[position], ImageError):
                self._give_up("they end without decoding")
            else:
                sources[position] = ImageError(CRASHED)
        return None

    def _decoder_at(self, place: int) -> "_Decoder | None":
        try:
            with self._lock:
                if self._is_closed:
                    raise RuntimeError("The decoders are closed.")
                if not self._has_failed and self._decoders[place] is None:
                    self._decoders[place] = _Decoder(*self._settings)
        except OSError as error:
            self._give_up(str(error))
        return None if self._has_failed else self._decoders[place]

    def _give_up(self, cause: str) -> None:
        with self._lock:
            if not self._has_failed:
                logger.warning("Decoding on threads, which is slower. Processes fail: %s", cause)
            self._has_failed = True


class _Decoder:
    """One process, which one thread uses at a time."""

    def __init__(self, preprocessing: Preprocessing, batch_size: int) -> None:
        # Room for float32. Pages that uint8 never touches cost nothing.
        self._memory = SharedMemory(_HEADER_BYTES + 4 * batch_size * math.prod(preprocessing.shape))
        self.position, self._claim = _position_in(self._memory.buffer), Claim()
        ours, theirs = Pipe()
        self._channel = Channel[_Host](ours, self._claim)
        with theirs:
            main = partial(_serve, theirs.fileno(), self._memory.handle, preprocessing)
            self.child = Child("decoder", main, [theirs.fileno()])

    def decode(self, sources: list[Source]) -> Decoded | None:
        """None if the process has ended."""
        self.position[()] = _NO_IMAGE
        with self._claim:
            try:
                rows, layout = self._channel.call(_Host.decode, sources)
            except PeerGoneError:
                self.child.kill()
                return None
        return Decoded(rows, _pixels_in(self._memory.buffer, *layout).copy() if layout else None)


def _serve(socket: int, memory: MemoryHandle, preprocessing: Preprocessing) -> None:
    with suppress(OSError):  # The parent's memory is closed to us.
        _Host(Connection(socket), memory.open(), preprocessing).parent.serve()


class _Host:
    """What a decoder process does."""

    def __init__(self, parent: Connection, memory: mmap.mmap, preprocessing: Preprocessing) -> None:
        self.parent = Channel[Claim](parent, self)
        self._memory, self._preprocessing = memory, preprocessing

    def decode(self, sources: list[Source]) -> tuple[list[int | ImageError], _Layout | None]:
        rows, pixels = gather_readable(self._preprocessing, self._decode_each(sources))
        if pixels is None:
            return rows, None
        layout = pixels.shape, pixels.dtype.str
        _pixels_in(self._memory, *layout)[:] = pixels
        return rows, layout

    def _decode_each(self, sources: list[Source]) -> Iterator[np.ndarray | ImageError]:
        preprocessing, claim = self._preprocessing, _ParentsClaim(self.parent)
        shape = len(sources), *preprocessing.size, preprocessing.shape[0]
        position, slots = _position_in(self._memory), _pixels_in(self._memory, shape, "u1")
        for index, source in enumerate(sources):
            position[()] = index
            outcome = decode_one(preprocessing, source, claim)
            if isinstance(outcome, np.ndarray) and outcome.dtype == np.uint8:
                # Kept on the heap, a batch would be paged in anew each time: a tenth more work.
                slots[index] = outcome
                outcome = slots[index]
            yield outcome


class _ParentsClaim(Claim):
    """The budget is the parent's. One claim serves a whole batch, so few images have to ask."""

    def __init__(self, parent: Channel[Claim]) -> None:
        super().__init__()
        self._parent, self._granted = parent, 0

    def reserve(self, size: int) -> None:
        if size > self._granted:
            self._granted = size + size // 8  # Files of one camera differ a little in length.
            self._parent.call(Claim.reserve, self._granted)


def _position_in(memory: mmap.mmap) -> np.ndarray:
    """One number: the image of the batch that is being decoded. It outlasts a crash."""
    return np.ndarray((), np.int64, memory)


def _pixels_in(memory: mmap.mmap, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.ndarray(shape, dtype, memory, _HEADER_BYTES)
