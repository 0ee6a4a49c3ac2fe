"""ModelInfer: its messages, translated to and from those of oip/."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from ....models.predictor import Predictor
from ...base.errors import InvalidRequestError
from ...base.settings import Settings
from ...http.bodies import read_body
from ...inference.admission import Ticket
from ...inference.items import Outcome
from ...inference.scorer import Scorer
from ...registry.catalog import ModelFinder
from ...registry.routing import Route
from ..oip.inference import INLINE_BYTES, Inference, answer, read_inference
from ..oip.outputs import binary_tensor, output_tensor
from ..oip.parsing import check_request
from .messages import decode, encode

T = TypeVar("T")

# Of a message without its tensor's data. Millions of empty fields would take gigabytes once parsed.
MAX_FIELD_BYTES = 2**16
_ONE_TENSOR = "Send one input: 'image' (BYTES) or 'pixels' (FP32)."


async def infer(
    request: Request, settings: Settings, models: ModelFinder, scorer: Scorer
) -> Response:
    with scorer.admission.ticket() as ticket:
        route, inference = await _receive(request, settings, ticket, models)
        return await answer(request, inference, route, ticket, scorer, _reply)


async def _receive(
    request: Request, settings: Settings, ticket: Ticket, models: ModelFinder
) -> tuple[Route, Inference]:
    async def run(work: Callable[[], T]) -> T:
        return work() if ticket.size <= INLINE_BYTES else await asyncio.to_thread(work)

    body = await read_body(request, ticket, settings.body_limit, settings.upload_timeout)
    message = await run(partial(_decode, body))
    del body  # A pinned version can take long to load.
    route = (await models.offer(message.model_name, message.model_version or None)).route()
    return route, await run(partial(_read, message, route.usual, settings.image_limit))


def _decode(body: bytes) -> Any:
    if len(body) > MAX_FIELD_BYTES:
        outline = decode("RequestOutline", body)
        if len(body) - len(outline.raw) - len(outline.input.contents) > MAX_FIELD_BYTES:
            raise InvalidRequestError(
                f"The message has over {MAX_FIELD_BYTES} bytes besides one tensor. {_ONE_TENSOR}"
            )
    return decode("ModelInferRequest", body)


def _read(message: Any, predictor: Predictor, max_images: int) -> Inference:
    if len(message.inputs) != 1:
        raise InvalidRequestError(f"The request has {len(message.inputs)} inputs. {_ONE_TENSOR}")
    tensor = message.inputs[0]
    described = {
        "name": tensor.name,
        "datatype": tensor.datatype,
        "shape": list(tensor.shape),
        "parameters": _parameters(tensor.parameters),
    }
    data = _tensor_data(message, max_images)
    described["parameters"]["binary_data_size"] = len(data or b"")
    outputs = [
        {"name": each.name, "parameters": _parameters(each.parameters)} for each in message.outputs
    ]
    parameters = _parameters(message.parameters)
    request = check_request(
        {"id": message.id, "inputs": [described], "outputs": outputs, "parameters": parameters}
    )
    if data is None:
        raise InvalidRequestError(
            "The input needs its data in exactly one place: a single raw_input_contents, "
            "or its own contents (bytes_contents for 'image', fp32_contents for 'pixels')."
        )
    return read_inference(request, memoryview(data), predictor, max_images)


def _parameters(entries: Iterable[Any]) -> dict[str, Any]:
    chosen = ((each, each.value.WhichOneof("choice")) for each in entries)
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


def _reply(
    predictor: Predictor, id: str | None, chosen: dict[str, bool], outcomes: Sequence[Outcome]
) -> Response:
    """Always raw contents, since tritonclient reads no others."""
    outputs = [output_tensor(name, outcomes) for name in chosen]
    message = encode(
        "ModelInferResponse",
        model_name=predictor.name,
        model_version=predictor.version,
        id=id,
        outputs=[tensor for tensor, _ in outputs],
        raw_output_contents=[binary_tensor(each["datatype"], values) for each, values in outputs],
    )
    return Response(message)
