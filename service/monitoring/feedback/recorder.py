"""Takes true labels in: counts them, and stores them with their kept images."""

from collections.abc import Sequence
from typing import NamedTuple

from ....models.base.errors import quoted
from ....models.prediction_ids import ID_LENGTH, Predicted, read_id
from ....models.results import Prediction
from ...base.errors import InvalidIdError, ServiceError, UnknownModelError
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
        checked = [await self._check(feedback) for feedback in given]
        # The store outlasts a version, such as a withdrawn canary or one refitted in place.
        orphans = {
            at: _read(given[at].id)[0]
            for at, each in enumerate(checked)
            if isinstance(each, UnknownModelError)
        }
        results = await self._flagged.results(list(orphans.values())) if orphans else {}
        for at, id in orphans.items():
            if id in results and (stand_in := self._stand_in(given[at], results[id])):
                checked[at] = await self._check(given[at], stand_in)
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

    async def _check(
        self, feedback: Feedback, stand_in: Version | None = None
    ) -> _Checked | ServiceError:
        try:
            id, predicted = _read(feedback.id)
            found = stand_in or await self.versions.find(predicted)
            return _Checked(id, predicted, found, self._true_label(feedback, found))
        except ServiceError as error:
            return error.with_traceback(None)

    def _true_label(self, feedback: Feedback, version: Version) -> TrueLabel:
        if feedback.none_of_these:
            return NONE_OF_THESE
        name, version = feedback.label, self.versions.widened(version)
        if name is not None and feedback.class_index is None:
            later = self.versions.current(version.model)
            for each in (version, *later) if feedback.new_class else ():
                each.check_new_class(name)
            if not version.named(name):
                # A candidate may be withdrawn, so its classes have no index yet.
                taught = [each.classes[at] for each in later for at in each.named(name)]
                if taught or feedback.new_class:
                    return TrueLabel.of_new_class(taught[0] if taught else name.strip())
        return version.label(version.true_class(name, feedback.class_index))

    def _stand_in(self, feedback: Feedback, result: Prediction) -> Version | None:
        # A bare index may mean another class there.
        is_named = feedback.label is not None or feedback.none_of_these
        return self.versions.stand_in(result) if is_named else None

    def _count(self, checked: _Checked, in_store: Earlier | None) -> Receipt:
        id, predicted, found, label = checked
        self._candidates.label(id, label.class_index, label.name)
        key = (found.model, predicted.version)
        return Receipt(
            id=id,
            status=self.counts.record(key, id, predicted, label, in_store),
            label=label.name,
            class_index=label.class_index,
            correct=label.class_index == predicted.class_index,
            model=found.model,
            version=predicted.version,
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
