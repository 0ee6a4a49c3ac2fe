"""The answer for one image, the same over HTTP, in result files and in Python.

Its `id` holds what feedback needs, so that no server has to remember predictions.
"""

import os
import random
import re
import struct
import zlib
from typing import NamedTuple

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from .base.choices import Decision, GuardState, Reason, ReviewReason
from .base.errors import LaplaceServeError

# Random bytes, a hash of the model's name, the version, the class index and the confidence.
# Users keep ids for months: another layout needs another length, and this one must stay readable.
_FIELDS = struct.Struct(">8sI4sId")
ID_LENGTH = 2 * (_FIELDS.size + 4)
_FORM = re.compile(f"[0-9a-f]{{{ID_LENGTH}}}")

# Not os.urandom, which hands the GIL to another thread for each id.
_random = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_random.seed)


class ClassProbability(TypedDict):
    label: str
    class_index: int
    probability: float


class Uncertainty(TypedDict):
    """`entropy` of the probabilities in nats; `logit_std` of a difference between two logits."""

    entropy: float
    logit_std: float


class Prediction(TypedDict):
    """The network's own label, a calibrated confidence in it, and the out-of-distribution flag."""

    id: str
    input: str | None
    label: str
    class_index: int
    confidence: float
    map_confidence: float
    ood: bool
    ood_p_value: float
    ood_score: float
    ood_signals: dict[str, float]
    unusual_signals: list[str]
    top: list[ClassProbability]
    prediction_set: list[str]
    uncertainty: Uncertainty
    model: str
    version: str
    decision: Decision | None  # None for a bundle with no --max-error
    ood_reasons: list[Reason]  # empty unless `ood`
    review_reason: ReviewReason | None  # None unless `decision` is "review"


class Problem(TypedDict):
    code: str
    message: str


class Failure(TypedDict):
    """Stands in a batch in place of an image that could not be scored."""

    input: str | None
    error: Problem


def send_to_review(result: Prediction, guard: GuardState) -> None:
    """Unless its source is trusted, or the bundle makes no decisions. The audit comes first."""
    if (
        guard != "trusted"
        and result["decision"]
        and result["review_reason"] != "errors_over_budget"
    ):
        result["decision"], result["review_reason"] = "review", guard


def failure(input: str | None, error: LaplaceServeError) -> Failure:
    return {"input": input, "error": {"code": error.code, "message": str(error)}}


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
