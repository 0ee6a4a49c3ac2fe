"""The messages of the Open Inference Protocol: from a request's body to images, and back.

Nothing is allocated on the word of a shape or a length.
"""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import orjson
from pydantic import BaseModel, Field, ValidationError, ValidationInfo, model_validator

from ...models.base.errors import ImageError, LaplaceServeError, quoted
from ...models.io.files import file_kind
from ..base.errors import (
    BodyTooLargeError,
    InvalidRequestError,
    MalformedBodyError,
    TooManyImagesError,
    closest,
)
from ..http.uploads import GATEWAY_NAMES, from_base64, read_json
from ..inference.items import Outcome

HEADER_LENGTH = "Inference-Header-Content-Length"
# About what a number in JSON takes while it is parsed, as a node, an object and a list entry.
_BYTES_PER_VALUE = 64
# Texts, lists and objects weigh more than numbers, and the last two nest without a comma.
_WEIGHTS = {b",": 1, b'"': 1, b"[": 2, b"{": 4, b":": 4}
_MOST_UNKNOWN_FIELDS = 300
ONE_INPUT = "Send one input: 'image' (BYTES) or 'pixels' (FP32)."
_HOW_TO_SEND = (
    f'Send {{"inputs": [...]}}, with its length in {HEADER_LENGTH} if a binary tensor follows.'
)
# Each output's datatype, and its value for an image that failed: flagged, so never trusted.
# FP64, so that `ood_p_value <= rate` gives `ood` for the caller too. Lists and objects are JSON.
OUTPUTS: dict[str, tuple[str, Any]] = {
    "id": ("BYTES", ""),
    "label": ("BYTES", ""),
    "class_index": ("INT64", -1),
    "confidence": ("FP64", 0.0),
    "map_confidence": ("FP64", 0.0),
    "ood": ("BOOL", True),
    "ood_p_value": ("FP64", 0.0),
    "ood_score": ("FP64", 0.0),
    "ood_signals": ("BYTES", {}),
    "unusual_signals": ("BYTES", []),
    "top": ("BYTES", []),
    "prediction_set": ("BYTES", []),
    "uncertainty": ("BYTES", {}),
    "error": ("BYTES", ""),
    # New outputs go last, since some clients read them by position.
    "decision": ("BYTES", "review"),
    "ood_reasons": ("BYTES", []),
    "review_reason": ("BYTES", ""),
}
_NUMPY_TYPES = {"INT64": "<i8", "FP64": "<f8", "BOOL": "?"}
Size = Annotated[int, Field(ge=0, le=2**53)]
# Checked as under /v1, by `read_options`.
Option = Annotated[Any, Field(json_schema_extra={"type": ["number", "string", "null"]})]
Shape = tuple[int, int, int]
# An error here spoils this image only.
Content = bytes | np.ndarray | ImageError


class _Message(BaseModel, strict=True, extra="allow"):
    """Clients and gateways add fields of their own, such as kserve's `model_name`."""

    @model_validator(mode="before")
    @classmethod
    def _check_unknown_fields(cls, given: Any, info: ValidationInfo) -> Any:
        """One is ignored, unless that would give the caller something else than asked."""
        known = cls.model_fields
        for name in given if isinstance(given, dict) else ():
            if name in known or name in GATEWAY_NAMES:
                continue
            if info.context and next(info.context) > _MOST_UNKNOWN_FIELDS:
                raise InvalidRequestError("The request has hundreds of unknown fields. Send fewer.")
            if name in ("classification", "shared_memory_region"):
                raise InvalidRequestError(
                    f"Triton's parameter {name!r} is not supported. "
                    "Send tensors in the body, and ask for the output 'top' to rank the classes."
                )
            if (meant := closest(name, known)) and meant not in given:
                raise InvalidRequestError(
                    f"There is no field {quoted(name)}. Did you mean {meant!r}?"
                )
        return given


class InputParameters(_Message):
    binary_data_size: Size | None = Field(None, description="Bytes after the JSON, for `data`.")


class Input(_Message):
    name: Literal["image", "pixels"]
    datatype: Literal["BYTES", "FP32"]
    shape: list[Size] = Field(min_length=1, max_length=8)
    # Not `list`, which would have pydantic copy millions of numbers.
    data: Any = Field(
        None,
        description="Flat or nested: base64 files for `image`, numbers for `pixels`.",
        json_schema_extra={"type": ["array", "null"]},
    )
    parameters: InputParameters | None = None


class OutputParameters(_Message):
    binary_data: bool | None = Field(None, description="Overrides `binary_data_output`.")


class RequestedOutput(_Message):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(_Message):
    binary_data_output: bool | None = Field(None, description="Send outputs as binary tensors.")
    top_k: Option = Field(None, description="How many classes `top` lists.")
    false_flag_rate: Option = Field(None, description="In place of the bundle's own.")
    source: Option = Field(None, description="The camera or client. It picks the head.")


class InferenceRequest(_Message):
    id: Annotated[str, Field(max_length=1024)] | None = None
    inputs: list[Input] = Field(min_length=1, max_length=1)
    outputs: Annotated[list[RequestedOutput], Field(max_length=64)] | None = None
    parameters: RequestParameters | None = None


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class OutputTensor(TensorMetadata):
    data: list[Any] = Field([], description="Left out of a binary tensor.")
    parameters: dict[str, int] = Field({}, description="`binary_data_size` of a binary tensor.")


class InferenceReply(BaseModel):
    model_name: str
    model_version: str
    id: str = Field("", description="The request's, if it had one.")
    outputs: list[OutputTensor]


def split_body(body: bytes, header_length: str | None) -> tuple[bytes, memoryview]:
    """The JSON, and the bytes of the binary tensor that follows it."""
    if header_length is None:
        return body, memoryview(b"")
    if not re.fullmatch(r"[0-9]{1,18}", header_length) or not 0 < int(header_length) <= len(body):
        raise MalformedBodyError(
            f"{HEADER_LENGTH} is {quoted(header_length)}, and the body has {len(body)} bytes. "
            "Give the length of the JSON that starts the body, before any compression."
        )
    return body[: int(header_length)], memoryview(body)[int(header_length) :]


def parsing_cost(text: bytes, max_values: int) -> int:
    """The bytes that parsing would take. Refuses, unparsed, JSON with too many values."""
    values = sum(weight * text.count(mark) for mark, weight in _WEIGHTS.items())
    if values > max_values:
        raise BodyTooLargeError(
            f"The JSON holds more than the limit of {max_values} values. Send a binary tensor "
            f"(with {HEADER_LENGTH}) or fewer images, or raise the server's --max-body-bytes."
        )
    return values * _BYTES_PER_VALUE


def read_request(text: bytes) -> InferenceRequest:
    return check_request(read_json(text, _HOW_TO_SEND))


def check_request(document: dict[str, Any]) -> InferenceRequest:
    try:
        return InferenceRequest.model_validate(document, context=itertools.count(1))
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])
    problem = "Input should be an object" if fault["type"] == "model_type" else fault["msg"]
    remedy = f" {ONE_INPUT}" if fault["loc"][0] == "inputs" else ""
    raise InvalidRequestError(f"{path[1:]}: {problem}.{remedy}")


def read_images(
    tensor: Input, binary: memoryview, pixel_shape: Shape, max_images: int
) -> list[Content]:
    """From one to `max_images` image files, or as many arrays of finite pixels."""
    _check_form(tensor, pixel_shape, max_images)
    _check_source(tensor, len(binary))
    if tensor.name == "pixels":
        return list(_read_pixels(tensor, binary))
    if tensor.data is None:
        return [_unwrapped(element) for element in _split_elements(binary, tensor.shape[0])]
    return [from_base64(element) for element in _flatten(tensor)]


def _check_form(tensor: Input, pixel_shape: Shape, max_images: int) -> None:
    count, *rest = tensor.shape
    if tensor.name == "pixels":
        fits = tensor.datatype == "FP32" and rest == list(pixel_shape)
    else:  # Clients of a batching Triton model give each element a row of its own.
        fits = tensor.datatype == "BYTES" and rest in ([], [1])
    if not fits:
        raise InvalidRequestError(
            f"The input {tensor.name!r} is {tensor.datatype} of shape {tensor.shape}. "
            "Send n files as 'image', BYTES of shape [n], or n preprocessed images as 'pixels', "
            f"FP32 of shape [n, {', '.join(map(str, pixel_shape))}] with the channels first."
        )
    if count == 0:
        raise InvalidRequestError(f"The shape {tensor.shape} holds no image. Send one or more.")
    if count > max_images:
        raise TooManyImagesError(
            f"The shape {tensor.shape} holds more than the limit of {max_images} images. "
            "Split the tensor, or raise the server's --max-batch-images."
        )


def _check_source(tensor: Input, binary_size: int) -> None:
    declared = tensor.parameters.binary_data_size if tensor.parameters else None
    if (declared is None) == (tensor.data is None):
        raise InvalidRequestError(
            f"The input {tensor.name!r} needs exactly one of data and parameters.binary_data_size."
        )
    if (declared or 0) != binary_size:
        raise MalformedBodyError(
            f"{binary_size} bytes follow the JSON, but it announces {declared or 0}. "
            f"Check binary_data_size and {HEADER_LENGTH}."
        )


def _read_pixels(tensor: Input, binary: memoryview) -> np.ndarray:
    if tensor.data is None:
        if len(binary) != (size := 4 * math.prod(tensor.shape)):
            raise MalformedBodyError(
                f"FP32 of shape {tensor.shape} takes {size} bytes, but the tensor has "
                f"{len(binary)}. Send little-endian float32 values."
            )
        pixels = np.frombuffer(binary, "<f4").reshape(tensor.shape)
    else:
        values = _flatten(tensor)
        # NumPy would read true and "1" as numbers. Some encoders write NaN as null.
        if not set(map(type, values)) <= {int, float, type(None)}:
            raise InvalidRequestError("The data of 'pixels' must hold numbers only.")
        with np.errstate(over="ignore"):
            pixels = np.array(values, np.float32).reshape(tensor.shape)
    for index, image in enumerate(pixels):
        if not np.isfinite(image).all():
            raise InvalidRequestError(
                f"The pixels at index {index} hold NaN or infinity as FP32. "
                "Check the client's preprocessing."
            )
    return pixels


def _flatten(tensor: Input) -> list[Any]:
    data, count = tensor.data, math.prod(tensor.shape)
    if isinstance(data, list) and len(data) == count and not isinstance(data[0], list):
        return data
    level = [data]
    for size in tensor.shape:
        if not all(isinstance(each, list) and len(each) == size for each in level):
            raise InvalidRequestError(
                f"The data of {tensor.name!r} does not match its shape {tensor.shape}. "
                f"Send a flat list of {count}, or lists that are nested as the shape says."
            )
        level = list(itertools.chain.from_iterable(level))
    return level


def _split_elements(binary: memoryview, count: int) -> list[bytes]:
    """Each is a little-endian 32-bit length, and then that many bytes."""
    elements, end = [], 0
    while len(elements) < count and end + 4 <= len(binary):
        start = end + 4
        end = start + int.from_bytes(binary[end:start], "little")
        elements.append(binary[start:end])
    if len(elements) != count or end != len(binary):
        raise MalformedBodyError(
            f"The tensor's {len(binary)} bytes do not divide into the {count} elements of its "
            "shape. Write each as its length, a little-endian uint32, and then its bytes."
        )
    return list(map(bytes, elements))


def _unwrapped(element: bytes) -> bytes:
    """Clients send binary tensors by default, also when their user has put base64 in them."""
    if file_kind(element) in ("base64", "text"):
        decoded = from_base64(element.decode("latin-1"))
        if isinstance(decoded, bytes):
            return decoded
    return element


def choose_outputs(request: InferenceRequest) -> dict[str, bool]:
    """The names to send, in order, and for each whether as a binary tensor."""
    by_default = bool(request.parameters and request.parameters.binary_data_output)
    chosen = {}
    for output in request.outputs or ():
        if output.name not in OUTPUTS:
            raise InvalidRequestError(
                f"There is no output {quoted(output.name)}. Choose from {', '.join(OUTPUTS)}."
            )
        binary = output.parameters.binary_data if output.parameters else None
        chosen[output.name] = by_default if binary is None else binary
    return chosen or dict.fromkeys(OUTPUTS, by_default)


def output_tensor(name: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    datatype, if_failed = OUTPUTS[name]
    data = [_element(outcome, name, if_failed) for outcome in outcomes]
    return {"name": name, "datatype": datatype, "shape": [len(data)], "data": data}


def _element(outcome: Outcome, name: str, if_failed: Any) -> Any:
    fields = {"error": str(outcome)} if isinstance(outcome, LaplaceServeError) else outcome
    value = fields.get(name, if_failed)
    if value is None:  # A tensor has no null.
        return ""
    return orjson.dumps(value).decode() if isinstance(value, list | dict) else value


def binary_tensor(datatype: str, values: list[Any]) -> bytes:
    if datatype != "BYTES":
        return np.array(values, _NUMPY_TYPES[datatype]).tobytes()
    elements = (each.encode() if isinstance(each, str) else each for each in values)
    return b"".join(len(each).to_bytes(4, "little") + each for each in elements)
