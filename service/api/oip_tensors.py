"""The messages of the Open Inference Protocol: from a request's body to images, and back.

Nothing is allocated on the word of a shape or a length.
"""

import codecs
import math
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.responses import Response

from ...models.base.errors import ImageError, LaplaceServeError, quoted
from ...models.io.files import file_kind
from ...models.predictor import Predictor
from ..base.errors import (
    BodyTooLargeError,
    InvalidRequestError,
    MalformedBodyError,
    TooManyImagesError,
    closest,
)
from ..http.responses import json_response
from ..http.uploads import GATEWAY_NAMES, from_base64
from ..inference.items import Outcome

HEADER_LENGTH = "Inference-Header-Content-Length"
# About what a number in JSON takes while it is parsed, as a node, an object and a list entry.
_BYTES_PER_VALUE = 64
# Texts, lists and objects weigh more than numbers, and the last two nest without a comma.
_WEIGHTS = {b",": 1, b'"': 1, b"[": 2, b"{": 4, b":": 4}
_MAX_FIELDS = 300
_NOT_FINITE = re.compile(r"-?(NaN|Infinity)")
# Each output's datatype, and its value for an image that failed: flagged, so never trusted.
# FP64, so that `ood_p_value <= rate` gives `ood` for the caller too. Lists and objects are JSON.
_OUTPUTS: dict[str, tuple[str, Any]] = {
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


class _Strict(BaseModel):
    # Clients and gateways add fields of their own, such as kserve's `model_name`.
    model_config = ConfigDict(strict=True, extra="allow")


class InputParameters(_Strict):
    binary_data_size: Size | None = Field(None, description="Bytes after the JSON, for `data`.")


class Input(_Strict):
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


class OutputParameters(_Strict):
    binary_data: bool | None = Field(None, description="Overrides `binary_data_output`.")


class RequestedOutput(_Strict):
    name: str
    parameters: OutputParameters | None = None


class RequestParameters(_Strict):
    binary_data_output: bool | None = Field(None, description="Send outputs as binary tensors.")
    top_k: Option = Field(None, description="How many classes `top` lists.")
    false_flag_rate: Option = Field(None, description="In place of the bundle's own.")
    source: Option = Field(None, description="The camera or client. It picks the head.")


class InferenceRequest(_Strict):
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


class ServerMetadata(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str] = Field(description="The serving version first.")
    platform: str
    inputs: list[TensorMetadata] = Field(description="What a request must hold.")
    alternative_inputs: list[TensorMetadata] = Field(
        description="Each may be sent in place of `inputs`. The protocol has no such field."
    )
    outputs: list[TensorMetadata]
    properties: dict[str, str] = Field(
        description="In JSON: `classes` by `class_index`, and `heads`: their versions by source."
    )


class ModelReadiness(BaseModel):
    name: str
    ready: bool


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
        if meant and meant not in message.model_fields_set and name not in GATEWAY_NAMES:
            raise InvalidRequestError(f"There is no field {quoted(name)}. Did you mean {meant!r}?")


def describe_inputs(pixel_shape: Shape) -> list[TensorMetadata]:
    return [
        TensorMetadata(name="image", datatype="BYTES", shape=[-1]),
        TensorMetadata(name="pixels", datatype="FP32", shape=[-1, *pixel_shape]),
    ]


def read_images(
    tensor: Input, binary: memoryview, *, pixel_shape: Shape, max_images: int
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
    wanted = next(each for each in describe_inputs(pixel_shape) if each.name == tensor.name)
    count, *rest = tensor.shape
    # Clients of a batching Triton model give each BYTES element a row of its own.
    fits = rest == wanted.shape[1:] or (tensor.name == "image" and rest == [1])
    if tensor.datatype != wanted.datatype or not fits:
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
        level = list(chain.from_iterable(level))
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


def describe_outputs() -> list[TensorMetadata]:
    return [
        TensorMetadata(name=name, datatype=datatype, shape=[-1])
        for name, (datatype, _) in _OUTPUTS.items()
    ]


def choose_outputs(request: InferenceRequest) -> dict[str, bool]:
    """The names to send, in order, and for each whether as a binary tensor."""
    by_default = bool(request.parameters and request.parameters.binary_data_output)
    chosen = {}
    for output in request.outputs or ():
        if output.name not in _OUTPUTS:
            raise InvalidRequestError(
                f"There is no output {quoted(output.name)}. Choose from {', '.join(_OUTPUTS)}."
            )
        binary = output.parameters.binary_data if output.parameters else None
        chosen[output.name] = by_default if binary is None else binary
    return chosen or dict.fromkeys(_OUTPUTS, by_default)


def inference_reply(
    predictor: Predictor, id: str | None, chosen: dict[str, bool], outcomes: Sequence[Outcome]
) -> Response:
    tensors, binaries = [], []
    for name, binary in chosen.items():
        tensor, values = output_tensor(name, outcomes)
        if binary:
            binaries.append(binary_tensor(tensor["datatype"], values))
            tensors.append(tensor | {"parameters": {"binary_data_size": len(binaries[-1])}})
        else:
            tensors.append(tensor | {"data": values})

    reply = {"model_name": predictor.name, "model_version": predictor.version, "outputs": tensors}
    if id is not None:
        reply["id"] = id
    if not binaries:
        return json_response(reply)
    text = orjson.dumps(reply)
    headers = {HEADER_LENGTH: str(len(text))}
    return Response(b"".join([text, *binaries]), 200, headers, "application/octet-stream")


def output_tensor(name: str, outcomes: Sequence[Outcome]) -> tuple[dict[str, Any], list[Any]]:
    """Its name, datatype and shape, and its values."""
    datatype, if_failed = _OUTPUTS[name]
    tensor = {"name": name, "datatype": datatype, "shape": [len(outcomes)]}
    return tensor, [_element(outcome, name, if_failed) for outcome in outcomes]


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
