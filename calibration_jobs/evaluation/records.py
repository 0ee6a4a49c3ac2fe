"""The few numbers that are kept of each scored image."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from ...models.base.arrays import Bools, Floats, Ints
from ...models.base.errors import DataError, ImageError
from ...models.engines.pipeline import Batching, run_in_order
from ...models.head.head import Scores
from ...models.head.links import softmax
from ...models.head.ood.conformal import is_flagged
from ...models.head.ood.reasons import reason_names
from ...models.predictor import Predictor
from ..base.metrics import Outcomes
from ..base.progress import progress
from ..base.rows import concatenate
from ..base.stops import GuardedRun, Stop
from ..data import Dataset

METHODS = ("map", "temperature", "bundle")
_OVERFLOW = "The network's activations overflowed on this input."


class Records(NamedTuple):
    """A row an image. Unless noted, two dimensions mean a column for each of METHODS."""

    position: Ints  # in the data set
    label: Ints  # -1 for none, which leaves `true_probability`, `brier` and `covered` meaningless
    predicted: Ints
    confidence: Floats  # of the predicted label
    top_probability: Floats  # differs from `confidence` under a decision threshold or offsets
    true_probability: Floats
    brier: Floats
    covered: Bools
    set_size: Ints
    ood_score: Floats
    p_value: Floats
    flagged: Bools
    strongest_signal: Ints
    reason_strengths: Floats  # a column a reason
    accepted: Bools

    @classmethod
    def of(cls, predictor: Predictor, scores: Scores, positions: Ints, labels: Ints) -> Self:
        """Rows on which the network overflowed are left out."""
        kept = scores.finite
        scores = scores._make(
            part[kept] if isinstance(part, np.ndarray) else part for part in scores
        )
        positions, labels = positions[kept], labels[kept]
        logits = scores.logits.astype(np.float64)
        temperature = predictor.manifest.fitted.baseline_temperature
        methods = (softmax(logits), softmax(logits / temperature), scores.probabilities)
        outcomes = [Outcomes.of(each, scores.class_index, labels) for each in methods]
        return cls(
            position=positions,
            label=labels,
            predicted=scores.class_index,
            confidence=np.column_stack([each.confidence for each in outcomes]),
            top_probability=np.column_stack([each.max(axis=1) for each in methods]),
            true_probability=np.column_stack([each.true_probability for each in outcomes]),
            brier=np.column_stack([each.brier for each in outcomes]),
            covered=scores.in_set[np.arange(len(labels)), labels],
            set_size=scores.in_set.sum(axis=1),
            ood_score=scores.ood_score,
            p_value=scores.ood_p_value,
            flagged=is_flagged(scores.ood_p_value, predictor.false_flag_rate),
            strongest_signal=scores.ood_surprises.argmax(axis=1),
            reason_strengths=scores.reason_strengths.astype(np.float32),
            accepted=scores.accepted,
        )

    @property
    def size(self) -> int:
        return len(self.position)

    def select(self, rows: Bools | Ints) -> Self:
        return self._make(part[rows] for part in self)

    def labelled(self) -> Self:
        return self.select(self.label >= 0)

    def accepted_errors(self) -> Bools:
        """For each accepted image that has a label, whether it is wrong."""
        return (self.predicted != self.label)[self.accepted & (self.label >= 0)]

    def outcomes(self, method: str) -> Outcomes:
        column = METHODS.index(method)
        parts = (self.confidence, self.true_probability, self.brier)
        return Outcomes(self.predicted == self.label, *(part[:, column] for part in parts))


def in_common(old: Records, new: Records) -> tuple[Records, Records]:
    """Two bundles' answers to the images that both scored, row for row."""
    _, old_rows, new_rows = np.intersect1d(old.position, new.position, return_indices=True)
    return old.select(old_rows), new.select(new_rows)


@dataclass(frozen=True)
class ScoredSet:
    dataset: Dataset
    records: Records
    skipped: list[dict[str, str]]  # the name of each unreadable image, and the reason
    stops: list[Stop] = field(default_factory=list)

    def guarded(self, predictor: Predictor) -> Self:
        """As one stream, with the decisions that `score` gives."""
        guard, records = GuardedRun(predictor.head.change_test), self.records
        accepted = records.accepted.copy()
        for row, position in enumerate(records.position.tolist()):
            reasons = reason_names(records.reason_strengths[row]) if records.flagged[row] else []
            seen = int(records.predicted[row]), float(records.ood_score[row]), reasons
            if guard.add(position + 1, self.dataset.names[int(position)], *seen):
                accepted[row] = False
        return replace(self, records=records._replace(accepted=accepted), stops=guard.stops)


def score_set(
    predictor: Predictor, dataset: Dataset, labels: Ints | None = None, only: Ints | None = None
) -> ScoredSet:
    """`only` are the positions to score, by default all."""
    wanted = range(len(dataset)) if only is None else set(only.tolist())
    if labels is None:
        labels = np.full(len(dataset), -1)
    pieces: list[Records] = []
    skipped: list[dict[str, str]] = []
    engine, preprocessing = predictor.engine, predictor.preprocessing
    batching = Batching.for_all_threads(engine).with_processes(engine, preprocessing, len(wanted))
    images = (each for each in enumerate(dataset.sources()) if each[0] in wanted)
    with progress(f"{predictor.name}: {dataset.path}", len(wanted)) as advance:
        for batch in run_in_order(images, preprocessing, predictor.score, batching):
            scores = batch.output
            for position, row in batch.rows:
                if isinstance(row, ImageError):
                    skipped.append({"input": dataset.names[position], "reason": str(row)})
                elif scores is not None and not scores.finite[row]:
                    skipped.append({"input": dataset.names[position], "reason": _OVERFLOW})
            if scores is not None:
                read = np.array([at for at, row in batch.rows if not isinstance(row, ImageError)])
                pieces.append(Records.of(predictor, scores, read, labels[read]))
            advance(len(batch.rows))
    if len(skipped) == len(wanted):
        first = " {input}: {reason}".format(**skipped[0]) if skipped else ""
        raise DataError(f"No image in {dataset.path} can be scored. Give other data.{first}")
    return ScoredSet(dataset, concatenate(pieces), skipped)
