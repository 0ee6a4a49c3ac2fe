"""The routes under /v1/feedback."""

from typing import Annotated, Literal

from fastapi import APIRouter, Body, Depends, Query
from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response

from ...models.results import Problem
from ..base.errors import BodyTooLargeError, ServiceError
from ..base.settings import Settings
from ..http.responses import UPLOAD_ERRORS, add_upload_route, error_replies, json_response
from ..http.uploads import each_parameter_once, read_body
from ..inference.scorer import Admission
from ..monitoring.feedback import (
    MAX_BODY_BYTES,
    MAX_ENTRIES,
    Feedback,
    FeedbackRecorder,
    Receipt,
    Receipts,
    RefusedFeedback,
    read_feedback,
)
from ..monitoring.flagged.records import GivenTime

_ERRORS = {
    404: "The version that made the prediction is not known here, or the image is gone.",
    409: "The stored label is not the one that `replaces` names.",
    413: "The body is over 1 MiB.",
    422: "The id is mistyped, the class is not the model's, or a field is wrong.",
    503: "The flagged store did not confirm it.",
}
_UNDO_ERRORS = {404: "The path has no id.", 422: "The id is mistyped."}
_UNDO_ERRORS |= {status: _ERRORS[status] for status in (409, 503)}
_Several = Annotated[list[Feedback], Field(max_length=MAX_ENTRIES)]
_BODY = Body(examples=[{"id": "the id of a result", "label": "cat"}])


class _Undo(BaseModel, extra="forbid"):
    replaces: GivenTime | Literal["", "null", "any"] = Field(
        "any", description="The `labelled_at` that you saw. If it has changed, 409."
    )


def _documents_feedback(body: Annotated[Feedback | _Several, _BODY]) -> None: ...


def routes(settings: Settings, admission: Admission, recorder: FeedbackRecorder) -> APIRouter:
    limit = min(MAX_BODY_BYTES, settings.body_limit)

    async def give_feedback(request: Request) -> Response:
        """A list gets `results`, with an error in place of each refused entry."""
        try:
            with admission.ticket() as ticket:
                body = await read_body(request, ticket, limit, settings.upload_timeout)
        except BodyTooLargeError:
            raise BodyTooLargeError(
                f"The feedback is over the limit of {limit} bytes. Send it in several requests."
            ) from None
        given = read_feedback(body)
        if isinstance(given, list):
            results = map(_result, given, await recorder.record(given))
            return json_response(Receipts(results=list(results)).model_dump(mode="json"))
        [outcome] = await recorder.record([given])
        if isinstance(outcome, ServiceError):
            raise outcome
        return json_response(outcome.model_dump(mode="json"))

    router = APIRouter(tags=["feedback"])
    add_upload_route(
        router,
        "/v1/feedback",
        give_feedback,
        [_documents_feedback],
        {},
        operation_id="give_feedback",
        summary="Give the true label for earlier predictions",
        response_model=Receipt | Receipts,
        responses=error_replies(*UPLOAD_ERRORS, own=_ERRORS),
    )

    @router.delete(
        "/v1/feedback/{id}",
        operation_id="take_feedback_back",
        summary="Take a label back",
        status_code=204,
        dependencies=[Depends(each_parameter_once)],
        responses=error_replies(500, own=_UNDO_ERRORS),
    )
    async def take_feedback_back(id: str, undo: Annotated[_Undo, Query()]) -> None:
        """It also succeeds for a prediction that has no label."""
        await recorder.take_back(id, None if undo.replaces in ("", "null") else undo.replaces)

    return router


def _result(feedback: Feedback, outcome: Receipt | ServiceError) -> Receipt | RefusedFeedback:
    if isinstance(outcome, Receipt):
        return outcome
    return RefusedFeedback(id=feedback.id, error=Problem(code=outcome.code, message=str(outcome)))
