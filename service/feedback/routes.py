"""POST /v1/feedback"""

from contextlib import aclosing

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import Response

from ...models.prediction_ids import ID_LENGTH, read_id
from ..bodies import stream_body
from ..core import Core
from ..errors import BodyTooLargeError, ServiceError, quoted
from ..flagged import Flagged, TrueLabel
from ..responses import json_response
from . import messages
from .errors import InvalidIdError
from .messages import Feedback, Receipt, Receipts, RefusedFeedback
from .tally import Tally
from .versions import Versions


def add_feedback_route(app: FastAPI, core: Core, flagged: Flagged) -> None:
    versions, tally = Versions(core.models), Tally(core.models.loaded)
    core.observers.append(lambda predictor, _: versions.note(predictor))
    core.metrics.registry.register(tally)

    async def accept(feedback: Feedback, labels: dict[str, TrueLabel]) -> Receipt:
        id = feedback.id.strip().lower()
        predicted = read_id(id)
        if predicted is None:
            raise InvalidIdError(
                f"{quoted(feedback.id)} is not the id of a prediction: it is mistyped, cut short "
                f"or something else. Copy all {ID_LENGTH} characters of a result's `id`."
            )
        found = await versions.find(predicted)
        index = found.true_class(feedback.label, feedback.class_index)
        name, code = found.classes[index], found.ids[index] if found.ids else str(index)
        labels[id] = TrueLabel(name, index, name_is_unique=len(found.named(name)) == 1, code=code)
        return Receipt(
            id=id,
            status=tally.record((found.model, found.version), id, predicted, index),
            label=name,
            class_index=index,
            correct=index == predicted.class_index,
            model=found.model,
            version=found.version,
            stored=False,
        )

    @app.post("/v1/feedback", **messages.describe_feedback())
    async def give_feedback(request: Request) -> Response:
        given = messages.read_feedback(await _read_body(request, core))
        versions.follow_models()
        labels: dict[str, TrueLabel] = {}
        results: list[Receipt | RefusedFeedback] = []
        for feedback in given if isinstance(given, list) else [given]:
            try:
                results.append(await accept(feedback, labels))
            except ServiceError as error:
                if not isinstance(given, list):
                    raise
                problem = {"code": error.code, "message": str(error)}
                results.append(
                    RefusedFeedback.model_validate({"id": feedback.id, "error": problem})
                )
        stored = await flagged.label(labels)
        for result in results:
            if isinstance(result, Receipt):
                result.stored = result.id in stored
        reply = Receipts(results=results) if isinstance(given, list) else results[0]
        return json_response(reply.model_dump())


async def _read_body(request: Request, core: Core) -> bytes:
    limit = min(messages.MAX_BODY_BYTES, core.settings.body_limit)
    pieces = []
    try:
        with core.admission.ticket() as ticket:
            async with aclosing(stream_body(request, limit, core.settings.upload_timeout)) as body:
                async for piece in body:
                    ticket.take(size=len(piece))
                    pieces.append(piece)
    except BodyTooLargeError:
        raise BodyTooLargeError(
            f"The feedback is over the limit of {limit} bytes. Send it in several requests."
        ) from None
    return b"".join(pieces)
