"""Takes true labels in: counts them, and stores them with their kept images."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypeVar

from ....models.base.errors import quoted
from ....models.prediction_ids import ID_LENGTH, Predicted, read_id
from ....models.results import Prediction
from ...base.errors import InvalidIdError, ServiceError, UnknownModelError
from ...registry.catalog import Models
from ..candidates.monitor import CandidateMonitor
from ..flagged.errors import StoreUnavailableError
from ..flagged.images import FlaggedImages
from ..flagged.records import NONE_OF_THESE, Change, TrueLabel, Written
from .counts import FeedbackCounts
from .messages import Feedback, Receipt, ReplacedLabel
from .versions import Version, Versions

_PATIENCE_SECONDS = 20

T = TypeVar("T")


class _Checked(NamedTuple):
    id: str
    predicted: Predicted
    version: Version
    label: TrueLabel
    replaces: datetime | Literal["any"] | None


class FeedbackRecorder:
    def __init__(
        self, models: Models, flagged: FlaggedImages, candidates: CandidateMonitor
    ) -> None:
        self.versions, self.counts = Versions(models), FeedbackCounts(models.loaded)
        self._flagged, self._candidates = flagged, candidates
        self._unfinished = set[asyncio.Task[Any]]()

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
        return await self._patiently(self._store_and_count(checked))

    async def take_back(self, given_id: str, replaces: datetime | Literal["any"] | None) -> None:
        await self._patiently(self._take_back(_read(given_id)[0], replaces))

    async def _store_and_count(
        self, checked: Sequence[_Checked | ServiceError]
    ) -> list[Receipt | ServiceError]:
        # Stored first, since only the store knows whether a label was counted before a restart.
        changes = [Change(e.id, e.label, e.replaces) for e in checked if isinstance(e, _Checked)]
        written = iter(await self._flagged.set_labels(changes))
        return [
            self._count(each, next(written)) if isinstance(each, _Checked) else each
            for each in checked
        ]

    async def _take_back(self, id: str, replaces: datetime | Literal["any"] | None) -> None:
        [outcome] = await self._flagged.set_labels([Change(id, None, replaces)])
        if isinstance(outcome, ServiceError):
            raise outcome
        self.counts.take_back(id)
        self._candidates.unlabel(id)

    async def _patiently(self, work: Coroutine[Any, Any, T]) -> T:
        """The work outlasts the request, so that what a slow disk stores is also counted."""
        task = asyncio.create_task(work)
        self._unfinished.add(task)
        task.add_done_callback(self._unfinished.discard)
        if not (await asyncio.wait([task], timeout=_PATIENCE_SECONDS))[0]:
            raise StoreUnavailableError(
                "The flagged store is slow, so the feedback may not be in it yet. Check the "
                "store's volume, and send it again: it counts only once."
            )
        return task.result()

    async def _check(
        self, feedback: Feedback, stand_in: Version | None = None
    ) -> _Checked | ServiceError:
        try:
            id, predicted = _read(feedback.id)
            found = stand_in or await self.versions.find(predicted)
            label = replace(self._true_label(feedback, found), labeller=feedback.labeller or None)
            replaces = feedback.replaces if "replaces" in feedback.model_fields_set else "any"
            return _Checked(id, predicted, found, label, replaces)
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

    def _count(self, checked: _Checked, in_store: Written | ServiceError) -> Receipt | ServiceError:
        if isinstance(in_store, ServiceError):
            return in_store
        id, predicted, found, label, _ = checked
        old = in_store.replaced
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
            stored=in_store.stored is not None,
            labelled_at=in_store.stored and in_store.stored.time,
            replaced=old
            and ReplacedLabel(label=old.name, labeller=old.labeller, labelled_at=old.time),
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
