"""Takes true labels in: counts them, and stores them with their kept images."""

from collections.abc import Sequence
from typing import NamedTuple

from ....models.prediction_ids import ID_LENGTH, Predicted, read_id
from ...base.errors import InvalidIdError, ServiceError, quoted
from ...registry.catalog import Models
from ..candidates.monitor import CandidateMonitor
from ..flagged.images import FlaggedImages
from ..flagged.records import NONE_OF_THESE, Earlier, TrueLabel
from .counts import FeedbackCounts
from .messages import Feedback, Receipt
from .versions import Version, Versions


class _Checked(NamedTuple):
    id: str
    predicted: Predicted
    version: Version
    label: TrueLabel


class FeedbackRecorder:
    def __init__(
        self, models: Models, flagged: FlaggedImages, candidates: CandidateMonitor
    ) -> None:
        self.versions, self.counts = Versions(models), FeedbackCounts(models.loaded)
        self._flagged, self._candidates = flagged, candidates

    async def record(self, given: Sequence[Feedback]) -> list[Receipt | ServiceError]:
        self.versions.follow_models()
        checked: list[_Checked | ServiceError] = []
        for feedback in given:
            try:
                checked.append(await self._check(feedback))
            except ServiceError as error:
                checked.append(error.with_traceback(None))
        # Stored first, since only the store knows whether a label was counted before a restart.
        labels = [(each.id, each.label) for each in checked if isinstance(each, _Checked)]
        earlier = iter(await self._flagged.label(labels) if labels else ())
        return [
            self._count(each, next(earlier)) if isinstance(each, _Checked) else each
            for each in checked
        ]

    async def take_back(self, given_id: str) -> None:
        id, _ = _read(given_id)
        await self._flagged.unlabel(id)
        self.counts.take_back(id)
        self._candidates.unlabel(id)

    async def _check(self, feedback: Feedback) -> _Checked:
        id, predicted = _read(feedback.id)
        found = await self.versions.find(predicted)
        if feedback.none_of_these:
            return _Checked(id, predicted, found, NONE_OF_THESE)
        index = found.true_class(feedback.label, feedback.class_index)
        name, code = found.classes[index], found.ids[index] if found.ids else str(index)
        label = TrueLabel(name, index, name_is_unique=len(found.named(name)) == 1, code=code)
        return _Checked(id, predicted, found, label)

    def _count(self, checked: _Checked, in_store: Earlier | None) -> Receipt:
        id, predicted, found, label = checked
        self._candidates.label(id, label.class_index, label.name)
        key = (found.model, found.version)
        return Receipt(
            id=id,
            status=self.counts.record(key, id, predicted, label.class_index, in_store),
            label=label.name,
            class_index=label.class_index,
            correct=label.class_index == predicted.class_index,
            model=found.model,
            version=found.version,
            stored=in_store is not None,
        )


def _read(given_id: str) -> tuple[str, Predicted]:
    id = given_id.strip().lower()
    predicted = read_id(id)
    if predicted is None:
        raise InvalidIdError(
            f"{quoted(given_id)} is not the id of a prediction: it is mistyped, cut short "
            f"or something else. Copy all {ID_LENGTH} characters of a result's `id`."
        )
    return id, predicted
