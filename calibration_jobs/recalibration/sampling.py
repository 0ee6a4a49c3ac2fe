"""Whether validation images are a random sample of the traffic, by the export's sample.json."""

from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from ...models.base.errors import DataError
from ..data import Dataset
from ..data.exports import text_at_top
from ..data.folders import SAMPLE_NOTE

LEAST_LABELLED = 0.8

_HARM = "The new version's confidence and rates hold only for images like these."
_EXPORT = "Use the export of a server's random sample (serve --sample-rate)."


class SampleNote(BaseModel):
    model: str
    sampled: Annotated[int, Field(gt=0)]
    labelled: Annotated[int, Field(ge=0)]  # when it was exported, with the next
    none_of_these: Annotated[int, Field(ge=0)] = 0  # which the data leaves out


class Sampling(NamedTuple):
    model: str | None  # whose traffic was sampled, where a note says so
    doubt: str | None  # why the images may not be a random sample


def judge_sampling(dataset: Dataset, labelled: int) -> Sampling:
    """`labelled` counts the images of `dataset` that have a label."""
    try:
        text = text_at_top(dataset, SAMPLE_NOTE)
        note = None if text is None else SampleNote.model_validate_json(text)
    except (DataError, ValidationError) as error:
        # The labels are still good, so this costs only the claim that they are a fair sample.
        return Sampling(None, _unreadable_note(error))
    if note is None:
        return Sampling(
            None,
            f"Nothing shows that --val is a random sample of the traffic. {_HARM} If they were "
            f"picked in any way, it is biased. {_EXPORT}",
        )
    return Sampling(note.model, _bias(note, labelled))


def _bias(note: SampleNote, labelled: int) -> str | None:
    labelled += note.none_of_these
    if labelled > note.sampled:
        return (
            f"--val is no longer a random sample: {labelled} images are labelled, and its "
            f"{SAMPLE_NOTE} says that only {note.sampled} were drawn. {_HARM} Export it again."
        )
    if labelled / note.sampled >= LEAST_LABELLED:
        return None
    if labelled < note.labelled:
        return (
            f"--val is no longer a random sample: {note.labelled - labelled} of its labelled "
            f"images were taken out after the export. {_HARM} Use the whole export."
        )
    return (
        f"Only {labelled} of the {note.sampled} images of the random sample are labelled. "
        "People skip the hard ones, so these are probably biased and make the new version "
        f"too confident. Label at least {LEAST_LABELLED:.0%}, and export again."
    )


def _unreadable_note(error: DataError | ValidationError) -> str:
    cause = "it is no readable text"
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
    return (
        f"The {SAMPLE_NOTE} of --val cannot be used ({cause}), so nothing shows that it is a "
        f"random sample. {_HARM} Export it again."
    )
