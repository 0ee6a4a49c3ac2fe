"""What the server's processes keep in memory that all of them read."""

import itertools
import pickle
from mmap import mmap
from typing import Any, NamedTuple

from ....models.base.processes import MemoryHandle, SharedMemory

_ALIGNMENT = 64


class Counters:
    """Each number has one writer, so there is no lock that a killed process could leave shut."""

    def __init__(self, memory: mmap, front_ends: int) -> None:
        numbers = memoryview(memory).cast("q")
        self.generation = numbers[:1]  # rises whenever a name may mean another predictor
        self.closed_connections = numbers[1 : 1 + front_ends]
        self.queue = numbers[1 + front_ends :]  # a row for each front end, and then the parent's

    @staticmethod
    def size(front_ends: int) -> int:
        return 8 * (1 + front_ends + 2 * (front_ends + 1))


class ObjectHandle(NamedTuple):
    memory: MemoryHandle
    parts: list[slice]

    def load(self) -> Any:
        """Its arrays are read-only views of the shared memory."""
        memory = memoryview(self.memory.open(writable=False))
        pickled, *arrays = (memory[part] for part in self.parts)
        return pickle.loads(pickled, buffers=arrays)


class SharedObject:
    """One copy of an object's arrays for all processes, in memory and in the processor's cache."""

    def __init__(self, content: Any) -> None:
        arrays: list[pickle.PickleBuffer] = []
        pieces = [memoryview(pickle.dumps(content, 5, buffer_callback=arrays.append))]
        pieces += [array.raw() for array in arrays]
        rooms = (-(-len(piece) // _ALIGNMENT) * _ALIGNMENT for piece in pieces)
        *starts, size = itertools.accumulate(rooms, initial=0)
        parts = [slice(at, at + len(piece)) for at, piece in zip(starts, pieces, strict=True)]
        self._memory = SharedMemory(size)
        for part, piece in zip(parts, pieces, strict=True):
            self._memory.buffer[part] = piece
        self.handle = ObjectHandle(self._memory.handle, parts)
