"""A prediction's `id` holds what feedback needs, so that no server has to remember predictions."""

import os
import random
import re
import struct
import zlib
from typing import NamedTuple

# Random bytes, a hash of the model's name, the version, the class index and the confidence.
# Users keep ids for months: another layout needs another length, and this one must stay readable.
_FIELDS = struct.Struct(">8sI4sId")
ID_LENGTH = 2 * (_FIELDS.size + 4)
_FORM = re.compile(f"[0-9a-f]{{{ID_LENGTH}}}")

# Not os.urandom, which hands the GIL to another thread for each id.
_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


class Predicted(NamedTuple):
    """What an id says."""

    name_hash: int
    version: str
    class_index: int
    confidence: float

    def is_from(self, model: str) -> bool:
        """One bundle may be served under several names."""
        return self.name_hash == _name_hash(model)


def make_id(model: str, version: str, class_index: int, confidence: float) -> str:
    fields = _FIELDS.pack(
        _random.randbytes(8), _name_hash(model), bytes.fromhex(version), class_index, confidence
    )
    return (fields + _checksum(fields)).hex()


def read_id(text: str) -> Predicted | None:
    """None unless `make_id` could have written the text. It finds slips, and is no signature."""
    if not _FORM.fullmatch(text):
        return None
    whole = bytes.fromhex(text)
    fields, checksum = whole[: _FIELDS.size], whole[_FIELDS.size :]
    _, name_hash, version, class_index, confidence = _FIELDS.unpack(fields)
    if checksum != _checksum(fields) or not 0 <= confidence <= 1:
        return None
    return Predicted(name_hash, version.hex(), class_index, confidence)


def _name_hash(model: str) -> int:
    return zlib.crc32(model.encode())


def _checksum(fields: bytes) -> bytes:
    # In this byte order, CRC-32 catches every fault within 32 bits in a row, also across its edge.
    return zlib.crc32(fields).to_bytes(4, "little")
