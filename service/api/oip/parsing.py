"""An inference request's body: JSON, and then the bytes of a binary tensor."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson
from pydantic import BaseModel, ValidationError

from ....models.base.errors import quoted
from ...base.errors import BodyTooLargeError, InvalidRequestError, MalformedBodyError, closest
from ...http.query import NOT_SLIPS
from .messages import HEADER_LENGTH, InferenceRequest

# About what a number in JSON takes while it is parsed, as a node, an object and a list entry.
_BYTES_PER_VALUE = 64
# Texts, lists and objects weigh more than numbers, and the last two nest without a comma.
_WEIGHTS = {b",": 1, b'"': 1, b"[": 2, b"{": 4, b":": 4}
_MAX_FIELDS = 300
_NOT_FINITE = re.compile(r"-?(NaN|Infinity)")


class Parts(NamedTuple):
    text: bytes
    binary: memoryview


def split_body(body: bytes, header_length: str | None) -> Parts:
    if header_length is None:
        return Parts(body, memoryview(b""))
    if not re.fullmatch(r"[0-9]{1,18}", header_length) or not 0 < int(header_length) <= len(body):
        raise MalformedBodyError(
            f"{HEADER_LENGTH} is {quoted(header_length)}, and the body has {len(body)} bytes. "
            "Give the length of the JSON that starts the body, before any compression."
        )
    return Parts(body[: int(header_length)], memoryview(body)[int(header_length) :])


def parsing_cost(text: bytes, *, max_values: int) -> int:
    """The bytes that parsing would take. Refuses, unparsed, JSON with too many values."""
    values = sum(weight * text.count(mark) for mark, weight in _WEIGHTS.items())
    if values > max_values:
        raise BodyTooLargeError(
            f"The JSON holds more than the limit of {max_values} values. Send a binary tensor "
            f"(with {HEADER_LENGTH}) or fewer images, or raise the server's --max-body-bytes."
        )
    return values * _BYTES_PER_VALUE


def read_request(text: bytes) -> InferenceRequest:
    document = _parse(text)
    if not isinstance(document, dict):
        raise InvalidRequestError('The JSON body is not an object. Send {"inputs": [...]}.')
    return check_request(document)


def check_request(document: dict[str, Any]) -> InferenceRequest:
    if _count_fields(document) > _MAX_FIELDS:
        raise InvalidRequestError(f"The request has more than {_MAX_FIELDS} fields. Send fewer.")
    try:
        request = InferenceRequest.model_validate(document)
    except ValidationError as error:
        raise InvalidRequestError(_explain(error)) from None
    for message in _messages(request):
        _check_extra_fields(message)
    return request


def _parse(text: bytes) -> Any:
    try:
        return orjson.loads(text.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        # Python's own encoder writes these words, though JSON does not have them.
        if _NOT_FINITE.match(error.doc, error.pos):
            raise InvalidRequestError(
                "The JSON holds NaN or infinity. Check the client's preprocessing."
            ) from None
        raise MalformedBodyError(
            f"The body is not valid JSON: {error}. "
            f"If a binary tensor follows the JSON, {HEADER_LENGTH} must give the JSON's length."
        ) from None


def _count_fields(value: Any, depth: int = 5) -> int:
    """Of all that is validated, which leaves out a tensor's data."""
    if not depth or not isinstance(value, dict | list):
        return 0
    if len(value) > _MAX_FIELDS:
        return len(value)
    inner = [v for k, v in value.items() if k != "data"] if isinstance(value, dict) else value
    return len(value) + sum(_count_fields(each, depth - 1) for each in inner)


def _explain(error: ValidationError) -> str:
    fault = error.errors(include_url=False, include_input=False)[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])
    problem = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
    if fault["loc"][0] != "inputs":
        return f"{path[1:]}: {problem}."
    return f"{path[1:]}: {problem}. Send one input: 'image' (BYTES) or 'pixels' (FP32)."


def _messages(request: InferenceRequest) -> Iterator[BaseModel]:
    for message in (request, *request.inputs, *(request.outputs or ())):
        yield message
        if message.parameters is not None:
            yield message.parameters


def _check_extra_fields(message: BaseModel) -> None:
    """An unknown field is ignored, unless that would give the caller something else than asked."""
    for name in message.model_extra or ():
        if name in ("classification", "shared_memory_region"):
            raise InvalidRequestError(
                f"Triton's parameter {name!r} is not supported. "
                "Send tensors in the body, and ask for the output 'top' to rank the classes."
            )
        meant = closest(name, type(message).model_fields)
        if meant and meant not in message.model_fields_set and name not in NOT_SLIPS:
            raise InvalidRequestError(f"There is no field {quoted(name)}. Did you mean {meant!r}?")
