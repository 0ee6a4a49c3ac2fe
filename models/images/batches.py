"""From a batch of images, readable or not, to its pixels. The same on a thread and in a process.

What a decoder process does: it is sent a batch, and leaves the pixels in shared memory.

Processes that decode whole batches, out of reach of this one's GIL. Linux only.
"""

import logging
import math
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue
from typing import NamedTuple

import numpy as np

from ..base.errors import ImageError
from ..base.processes import Child, MemoryHandle, SharedMemory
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


logger = logging.getLogger("laplace_serve")

CRASHED = (
    "Decoding this image ended the decoder's process twice, by a crash or for lack of memory. "
    "Export it afresh as PNG or JPEG, or scale it down."
)
_NO_IMAGE = -1


class _Decoder:
    """One process, which one thread uses at a time."""

    def __init__(self, preprocessing: Preprocessing, batch_size: int) -> None:
        # Room for float32. Pages that uint8 never touches cost nothing.
        self._memory = SharedMemory(HEADER_BYTES + 4 * batch_size * math.prod(preprocessing.shape))
        self.position = position_in(self._memory.buffer)
        self._socket: Connection
        self._socket, theirs = Pipe()
        with theirs:
            arguments = theirs.fileno(), self._memory.handle, preprocessing
            self.child = Child("decoder", decode_batches, *arguments, files=[theirs.fileno()])

    def decode(self, sources: list[Source]) -> Decoded | None:
        """None if the process has ended."""
        self.position[()] = _NO_IMAGE
        with Claim() as claim:
            try:
                self._socket.send(sources)
                while isinstance(reply := self._socket.recv(), Needs):
                    claim.reserve(reply.size)
                    self._socket.send(None)
            except (EOFError, OSError):
                self.child.kill()
                return None
        if isinstance(reply, Exception):
            raise reply
        pixels = pixels_in(self._memory.buffer, *reply.layout).copy() if reply.layout else None
        return Decoded(reply.rows, pixels)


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

    def _decoder_at(self, place: int) -> _Decoder | None:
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
