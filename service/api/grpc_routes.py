"""The gRPC methods, as routes whose bodies are protobuf messages, answered with the code of `oip`.

The messages are declared here, with the fields that we use. Generated code would tie us to one
release of protobuf, and its names would clash with those of tritonclient in the same process.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import numpy as np
from fastapi.routing import APIRoute
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Match
from starlette.types import Scope

from ...models.base.errors import quoted
from ...models.predictor import Predictor
from ..base.errors import (
    InvalidRequestError,
    MalformedBodyError,
    ModelUnavailableError,
    UnknownModelError,
    UnknownRouteError,
)
from ..base.settings import Settings
from ..http.middleware import IS_GRPC, Drain
from ..http.uploads import read_body, run_parser, stream_body
from ..inference.scorer import Scorer
from ..registry.catalog import ModelFinder, Models
from . import oip
from .oip_tensors import ONE_INPUT, binary_tensor, check_request

_SERVICE = "inference.GRPCInferenceService"
_HEALTH_SERVICE = "grpc.health.v1.Health"
METHODS = {
    _SERVICE: (
        *("ServerLive", "ServerReady", "ServerMetadata"),
        *("ModelReady", "ModelMetadata", "ModelInfer"),
    ),
    _HEALTH_SERVICE: ("Check", "Watch"),
}
INFER = f"/{_SERVICE}/ModelInfer"
WATCH = f"/{_HEALTH_SERVICE}/Watch"  # the one that replies with a stream
# Of a message without its tensor's data. Millions of empty fields would take gigabytes once parsed.
_MAX_FIELD_BYTES = 2**16
_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_WATCH_SECONDS = 0.2

# Each field's number and type. On the wire, a map is a list of entries.
_MESSAGES = {
    "ModelRequest": {"name": (1, "string"), "version": (2, "string")},
    "YesOrNo": {"answer": (1, "bool")},  # the reply of ServerLive, ServerReady and ModelReady
    "ServerMetadataResponse": {
        "name": (1, "string"),
        "version": (2, "string"),
        "extensions": (3, "repeated string"),
    },
    "TensorMetadata": {
        "name": (1, "string"),
        "datatype": (2, "string"),
        "shape": (3, "repeated int64"),
    },
    "ModelMetadataResponse": {
        "name": (1, "string"),
        "versions": (2, "repeated string"),
        "platform": (3, "string"),
        "inputs": (4, "repeated TensorMetadata"),
        "outputs": (5, "repeated TensorMetadata"),
        "properties": (6, "repeated PropertyEntry"),
    },
    "PropertyEntry": {"key": (1, "string"), "value": (2, "string")},
    "InferParameter": {
        "bool_param": (1, "oneof bool"),
        "int64_param": (2, "oneof int64"),
        "string_param": (3, "oneof string"),
        "double_param": (4, "oneof double"),
        "uint64_param": (5, "oneof uint64"),
    },
    "ParametersEntry": {"key": (1, "string"), "value": (2, "InferParameter")},
    "InferTensorContents": {
        "fp32_contents": (6, "repeated float"),
        "bytes_contents": (8, "repeated bytes"),
    },
    "InferInputTensor": {
        "name": (1, "string"),
        "datatype": (2, "string"),
        "shape": (3, "repeated int64"),
        "parameters": (4, "repeated ParametersEntry"),
        "contents": (5, "InferTensorContents"),
    },
    "InferRequestedOutputTensor": {
        "name": (1, "string"),
        "parameters": (2, "repeated ParametersEntry"),
    },
    "ModelInferRequest": {
        "model_name": (1, "string"),
        "model_version": (2, "string"),
        "id": (3, "string"),
        "parameters": (4, "repeated ParametersEntry"),
        "inputs": (5, "repeated InferInputTensor"),
        "outputs": (6, "repeated InferRequestedOutputTensor"),
        "raw_input_contents": (7, "repeated bytes"),
    },
    # A ModelInferRequest, of which only the last tensor's data is read.
    "RequestOutline": {"input": (5, "InputOutline"), "raw": (7, "bytes")},
    "InputOutline": {"contents": (5, "bytes")},
    "ModelInferResponse": {
        "model_name": (1, "string"),
        "model_version": (2, "string"),
        "id": (3, "string"),
        "outputs": (5, "repeated TensorMetadata"),
        "raw_output_contents": (6, "repeated bytes"),
    },
    "HealthCheckRequest": {"service": (1, "string")},
    "HealthCheckResponse": {"status": (1, "int32")},
}


def _build_classes() -> dict[str, Any]:
    file = FileDescriptorProto(name="messages.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declaration) in fields.items():
            mark, _, kind = declaration.rpartition(" ")
            label = "LABEL_REPEATED" if mark == "repeated" else "LABEL_OPTIONAL"
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = FieldDescriptorProto.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(FieldDescriptorProto, f"TYPE_{kind.upper()}")
            if mark == "oneof":
                field.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name="choice")
    pool = DescriptorPool()
    pool.Add(file)
    return {name: GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


_CLASSES = _build_classes()


def encode(kind: str, /, **fields: Any) -> bytes:
    return _CLASSES[kind](**fields).SerializeToString()


def decode(kind: str, data: bytes) -> Any:
    try:
        return _CLASSES[kind].FromString(data)
    except DecodeError:
        raise MalformedBodyError(
            "The message is not one that this method takes. "
            "Use a client of the Open Inference Protocol, such as tritonclient.grpc."
        ) from None


def inference_route(settings: Settings, models: ModelFinder, scorer: Scorer) -> APIRoute:
    async def model_infer(request: Request) -> Response:
        with scorer.admission.ticket() as ticket:
            body = await read_body(request, ticket, settings.body_limit, settings.upload_timeout)
            message = await run_parser(ticket.size, _decode, body)
            del body  # A pinned version can take long to load.
            route = (await models.select(message.model_name, message.model_version or None)).route()
            limit = settings.image_limit
            inference = await run_parser(ticket.size, _read, message, route.primary, limit)
            del message
            reply = await oip.answer(request, inference, route, ticket, scorer)
        # Always raw contents, since tritonclient reads no others.
        raw = [binary_tensor(each["datatype"], each.pop("data")) for each in reply["outputs"]]
        return Response(encode("ModelInferResponse", **reply, raw_output_contents=raw))

    return _Method(INFER, model_infer)


def metadata_routes(settings: Settings, models: Models, drain: Drain) -> list[APIRoute]:
    async def read(kind: str, request: Request) -> Any:
        pieces = stream_body(request, _MAX_FIELD_BYTES, settings.upload_timeout)
        return decode(kind, b"".join([piece async for piece in pieces]))

    async def server_live(request: Request) -> Response:
        return _yes_or_no(not models.is_beyond_repair())

    async def server_ready(request: Request) -> Response:
        return _yes_or_no(models.all_can_score() and not drain.has_begun)

    async def server_metadata(request: Request) -> Response:
        return Response(encode("ServerMetadataResponse", **oip.describe_server().model_dump()))

    async def find(request: Request) -> Predictor:
        asked = await read("ModelRequest", request)
        return await models.find(asked.name, asked.version or None)

    async def model_ready(request: Request) -> Response:
        try:
            return _yes_or_no(models.can_score(await find(request)) and not drain.has_begun)
        except (UnknownModelError, ModelUnavailableError):  # Over REST, clients say no to these.
            return _yes_or_no(False)

    async def model_metadata(request: Request) -> Response:
        metadata = oip.describe_model(models, await find(request))
        fields = metadata.model_dump(exclude={"alternative_inputs"})
        fields["properties"] = [{"key": k, "value": v} for k, v in metadata.properties.items()]
        return Response(encode("ModelMetadataResponse", **fields))

    def status_of(service: str) -> int:
        """For grpc.health.v1, which says what /readyz says."""
        if service not in ("", _SERVICE):
            return _SERVICE_UNKNOWN
        return _SERVING if models.any_can_score() and not drain.has_begun else _NOT_SERVING

    async def changes(service: str) -> AsyncIterator[bytes]:
        told = None
        while True:
            if (status := status_of(service)) != told:
                told = status
                yield encode("HealthCheckResponse", status=status)
            await asyncio.sleep(_WATCH_SECONDS)

    async def check(request: Request) -> Response:
        service = (await read("HealthCheckRequest", request)).service
        if (status := status_of(service)) == _SERVICE_UNKNOWN:
            raise UnknownRouteError(
                f"There is no service {quoted(service)}. Name none, or {_SERVICE!r}."
            )
        return Response(encode("HealthCheckResponse", status=status))

    async def watch(request: Request) -> Response:
        service = (await read("HealthCheckRequest", request)).service
        return StreamingResponse(changes(service))

    return [
        _Method(f"/{_SERVICE}/ServerLive", server_live),
        _Method(f"/{_SERVICE}/ServerReady", server_ready),
        _Method(f"/{_SERVICE}/ServerMetadata", server_metadata),
        _Method(f"/{_SERVICE}/ModelReady", model_ready),
        _Method(f"/{_SERVICE}/ModelMetadata", model_metadata),
        _Method(f"/{_HEALTH_SERVICE}/Check", check),
        _Method(WATCH, watch),
    ]


class _Method(APIRoute):
    """A route that the HTTP port does not have."""

    def __init__(self, path: str, endpoint: Callable[[Request], Awaitable[Response]]) -> None:
        super().__init__(path, endpoint, methods=["POST"], include_in_schema=False)

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if IS_GRPC in scope else (Match.NONE, {})


def _yes_or_no(answer: bool) -> Response:
    return Response(encode("YesOrNo", answer=answer))


def _decode(body: bytes) -> Any:
    if len(body) > _MAX_FIELD_BYTES:
        outline = decode("RequestOutline", body)
        if len(body) - len(outline.raw) - len(outline.input.contents) > _MAX_FIELD_BYTES:
            raise InvalidRequestError(
                f"The message has over {_MAX_FIELD_BYTES} bytes besides one tensor. {ONE_INPUT}"
            )
    return decode("ModelInferRequest", body)


def _read(message: Any, predictor: Predictor, max_images: int) -> oip.Inference:
    """By way of the JSON that says the same, so that it is checked as over REST."""
    if len(message.inputs) != 1:
        raise InvalidRequestError(f"The request has {len(message.inputs)} inputs. {ONE_INPUT}")
    tensor, data = message.inputs[0], _tensor_data(message, max_images)
    described = {
        "name": tensor.name,
        "datatype": tensor.datatype,
        "shape": list(tensor.shape),
        "parameters": _parameters(tensor) | {"binary_data_size": len(data or b"")},
    }
    outputs = [{"name": each.name, "parameters": _parameters(each)} for each in message.outputs]
    document = {"id": message.id, "inputs": [described], "outputs": outputs}
    request = check_request(document | {"parameters": _parameters(message)})
    if data is None:
        raise InvalidRequestError(
            "The input needs its data in exactly one place: a single raw_input_contents, "
            "or its own contents (bytes_contents for 'image', fp32_contents for 'pixels')."
        )
    return oip.read_inference(request, memoryview(data), predictor, max_images)


def _parameters(message: Any) -> dict[str, Any]:
    chosen = ((each, each.value.WhichOneof("choice")) for each in message.parameters)
    return {each.key: getattr(each.value, field) for each, field in chosen if field}


def _tensor_data(message: Any, max_images: int) -> bytes | None:
    """As a binary tensor, wherever the client has put it. None unless that is one place."""
    tensor, raw = message.inputs[0], message.raw_input_contents
    is_files = tensor.datatype == "BYTES"
    values = tensor.contents.bytes_contents if is_files else tensor.contents.fp32_contents
    if len(raw) + bool(values) != 1:
        return None
    if raw:
        return raw[0]
    if is_files:  # One too many is enough to be refused.
        return binary_tensor("BYTES", values[: max_images + 1])
    return np.asarray(values, "<f4").tobytes()
