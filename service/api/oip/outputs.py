"""The results of a request as output tensors, with one element an image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
from starlette.responses import Response

from ....models.base.errors import LaplaceServeError, quoted
from ....models.predictor import Predictor
from ...base.errors import InvalidRequestError
from ...http.responses import json_response
from ...inference.items import Outcome
from .messages import HEADER_LENGTH, InferenceRequest, TensorMetadata


class _Output(NamedTuple):
    datatype: str
    # For an image that failed: no class, no confidence, and flagged, so that it is never trusted.
    stand_in: Any


# FP64, so that `ood_p_value <= rate` gives `ood` for the caller too. Lists and objects are JSON.
_OUTPUTS = {
    "id": _Output("BYTES", ""),
    "label": _Output("BYTES", ""),
    "class_index": _Output("INT64", -1),
    "confidence": _Output("FP64", 0.0),
    "map_confidence": _Output("FP64", 0.0),
    "ood": _Output("BOOL", True),
    "ood_p_value": _Output("FP64", 0.0),
    "ood_score": _Output("FP64", 0.0),
    "ood_signals": _Output("BYTES", {}),
    "unusual_signals": _Output("BYTES", []),
    "top": _Output("BYTES", []),
    "prediction_set": _Output("BYTES", []),
    "uncertainty": _Output("BYTES", {}),
    "error": _Output("BYTES", ""),
    # New outputs go last, since some clients read them by position.
    "decision": _Output("BYTES", "review"),
    "ood_reasons": _Output("BYTES", []),
    "review_reason": _Output("BYTES", ""),
}
_NUMPY_TYPES = {"INT64": "<i8", "FP64": "<f8", "BOOL": "?"}


def describe_outputs() -> list[TensorMetadata]:
    return [
        TensorMetadata(name=name, datatype=output.datatype, shape=[-1])
        for name, output in _OUTPUTS.items()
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
    tensor = {"name": name, "datatype": _OUTPUTS[name].datatype, "shape": [len(outcomes)]}
    return tensor, [_element(name, outcome) for outcome in outcomes]


def _element(name: str, outcome: Outcome) -> Any:
    fields = {"error": str(outcome)} if isinstance(outcome, LaplaceServeError) else outcome
    value = fields.get(name, _OUTPUTS[name].stand_in)
    if value is None:  # A tensor has no null.
        return ""
    return orjson.dumps(value).decode() if isinstance(value, list | dict) else value


def binary_tensor(datatype: str, values: list[Any]) -> bytes:
    if datatype != "BYTES":
        return np.array(values, _NUMPY_TYPES[datatype]).tobytes()
    elements = (each.encode() if isinstance(each, str) else each for each in values)
    return b"".join(len(each).to_bytes(4, "little") + each for each in elements)
