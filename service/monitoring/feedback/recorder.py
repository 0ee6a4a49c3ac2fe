"""Takes true labels in: counts them, and stores them with their flagged images."""

from collections.abc import Sequence

from ....models.prediction_ids import ID_LENGTH, read_id
from ...base.errors import InvalidIdError, ServiceError, quoted
from ...registry.catalog import Models
from ..candidates.monitor import CandidateMonitor
from ..flagged.images import FlaggedImages
from ..flagged.records import TrueLabel
from .counts import FeedbackCounts
from .messages import Feedback, Receipt
from .versions import Versions


class FeedbackRecorder:
    def __init__(
        self, models: Models, flagged: FlaggedImages, candidates: CandidateMonitor
    ) -> None:
        self.versions, self.counts = Versions(models), FeedbackCounts(models.loaded)
        self._flagged, self._candidates = flagged, candidates

    async def record(self, given: Sequence[Feedback]) -> list[Receipt | ServiceError]:
        self.versions.follow_models()
        labels: dict[str, TrueLabel] = {}
        outcomes: list[Receipt | ServiceError] = []
        for feedback in given:
            try:
                outcomes.append(await self._accept(feedback, labels))
            except ServiceError as error:
                outcomes.append(error.with_traceback(None))
        stored = await self._flagged.label(labels) if labels else ()
        for outcome in outcomes:
            if isinstance(outcome, Receipt):
                outcome.stored = outcome.id in stored
        return outcomes

    async def _accept(self, feedback: Feedback, labels: dict[str, TrueLabel]) -> Receipt:
        id = feedback.id.strip().lower()
        predicted = read_id(id)
        if predicted is None:
            raise InvalidIdError(
                f"{quoted(feedback.id)} is not the id of a prediction: it is mistyped, cut short "
                f"or something else. Copy all {ID_LENGTH} characters of a result's `id`."
            )
        found = await self.versions.find(predicted)
        index = found.true_class(feedback.label, feedback.class_index)
        name, code = found.classes[index], found.ids[index] if found.ids else str(index)
        labels[id] = TrueLabel(name, index, name_is_unique=len(found.named(name)) == 1, code=code)
        self._candidates.label(id, index, name)
        return Receipt(
            id=id,
            status=self.counts.record((found.model, found.version), id, predicted, index),
            label=name,
            class_index=index,
            correct=index == predicted.class_index,
            model=found.model,
            version=found.version,
            stored=False,
        )
