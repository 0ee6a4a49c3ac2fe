"""What POST /v1/feedback takes and answers."""

from datetime import datetime
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ....models.base.errors import quoted
from ....models.results import Problem
from ...base.errors import InvalidRequestError, MalformedBodyError
from ..flagged.records import GivenTime

MAX_ENTRIES = 1000
MAX_BODY_BYTES = 2**20

Status = Literal["counted", "repeated", "corrected"]
Labeller = Annotated[str, Field(max_length=100, pattern=r"^[^\x00-\x1f]*$")]

_FORM = (
    'Send {"id": ID, "label": NAME}, {"id": ID, "class_index": NUMBER} or '
    '{"id": ID, "none_of_these": true}, or a list of them.'
)
_NAMES_A_CLASS: Any = [
    {"required": [name], "properties": {name: {"type": kind}}}
    for name, kind in (("label", "string"), ("class_index", "integer"))
] + [{"required": ["none_of_these"]}]


class Feedback(BaseModel):
    # A whole result that is sent back is refused: its `label` is only the network's guess.
    model_config = ConfigDict(
        extra="forbid", strict=True, json_schema_extra={"anyOf": _NAMES_A_CLASS}
    )

    id: str = Field(description="The `id` of a result.")
    label: str | None = Field(None, description="The name of the true class.")
    class_index: int | None = Field(None, ge=0, description="Its index, in place of `label`.")
    none_of_these: bool | None = Field(None, description="True for an image of no class.")
    new_class: bool | None = Field(None, description="True if the model may lack `label`.")
    labeller: Labeller | None = Field(None, description="Who gives the label.")
    replaces: GivenTime | None = Field(
        None, description="The `labelled_at` that you saw, or null. If it has changed, 409."
    )


class ReplacedLabel(BaseModel):
    label: str | None = Field(description='Null for "none of these".')
    labeller: str | None
    labelled_at: datetime | None


class Receipt(BaseModel):
    id: str
    status: Status = Field(description="`counted` unless the id is known to have had feedback.")
    label: str | None = Field(description='The true class, or null for "none of these".')
    class_index: int | None = Field(description="Null also for a class that the model lacks.")
    correct: bool = Field(description="Whether the prediction had this class.")
    model: str
    version: str
    stored: bool = Field(description="Whether the flagged store has the image, and now its label.")
    labelled_at: datetime | None = Field(description="Null unless it is stored.")
    replaced: ReplacedLabel | None = Field(description="Another label that the store had.")


class RefusedFeedback(BaseModel):
    id: str
    error: Problem


class Receipts(BaseModel):
    results: list[Receipt | RefusedFeedback] = Field(description="In the order of the request.")


def read_feedback(body: bytes) -> Feedback | list[Feedback]:
    try:
        content = orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise MalformedBodyError(f"The body is not JSON ({error}). {_FORM}") from None
    if not isinstance(content, list):
        return _entry(content, "The feedback")
    if len(content) > MAX_ENTRIES:
        raise InvalidRequestError(
            f"The list has {len(content)} entries. Send at most {MAX_ENTRIES} in one request."
        )
    return [_entry(each, f"Entry {number}") for number, each in enumerate(content, 1)]


def _entry(content: Any, place: str) -> Feedback:
    if not isinstance(content, dict):
        raise InvalidRequestError(f"{place} is not a JSON object. {_FORM}")
    index = content.get("class_index")
    if isinstance(index, float) and index.is_integer():  # From a pandas column with a gap.
        content["class_index"] = int(index)
    if unknown := content.keys() - Feedback.model_fields.keys():
        raise InvalidRequestError(f"{place} has the unknown field {quoted(min(unknown))}. {_FORM}")
    try:
        feedback = Feedback.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InvalidRequestError(f"{place}, {fault['loc'][0]}: {fault['msg']}. {_FORM}") from None
    names_a_class = feedback.label is not None or feedback.class_index is not None
    if names_a_class and feedback.none_of_these:
        raise InvalidRequestError(f"{place} names a class, and also none_of_these. {_FORM}")
    if feedback.new_class and (feedback.label is None or feedback.class_index is not None):
        raise InvalidRequestError(
            f"{place} has new_class, which takes a label and no class_index. "
            'Send {"id": ID, "label": NAME, "new_class": true}.'
        )
    if not (names_a_class or feedback.none_of_these):
        raise InvalidRequestError(f"{place} names no class. {_FORM}")
    return feedback
