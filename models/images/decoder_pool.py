"""Processes that decode whole batches, out of reach of this one's GIL. Linux only."""

import logging
import math
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from queue import LifoQueue

from ..base.errors import ImageError
from ..base.processes import Child, SharedMemory
from .batches import Decoded, Source
from .decoder_child import HEADER_BYTES, Needs, decode_batches, pixels_in, position_in
from .memory import Claim
from .preprocessing import Preprocessing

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
