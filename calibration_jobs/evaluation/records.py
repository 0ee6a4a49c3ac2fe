"""Score a bundle on an evaluation's images, and keep a few numbers of each.

Beside the user's data there are built-in unusual sets and scaled-up images, which need none.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.ndimage import gaussian_filter

from ...models.base.backbone import Bools, Floats, Ints, concatenate
from ...models.base.errors import DataError, ImageError
from ...models.bundle.manifest import Manifest
from ...models.engines.pipeline import Batching, run_in_order
from ...models.head.flag import is_flagged
from ...models.head.guard import GuardedRun, Stop
from ...models.head.head import Scores
from ...models.head.laplace import softmax
from ...models.images.preprocessing import Preprocessing
from ...models.images.reasons import reason_names
from ...models.predictor import Predictor
from ..base.metrics import Outcomes
from ..base.progress import progress
from ..base.rows import sample_mask
from ..data.dataset import Dataset

OF_NO_CLASS = -2  # as a label, "none of these": wrong if it is accepted, and never a false flag
METHODS = ("map", "temperature", "bundle")
_OVERFLOW = "The network's activations overflowed on this input."

FAR_AWAY = "far-away"
_IMAGES_A_SET = 200
SCALES = (1, 2, 3, 5, 10, 30, 100, 300, 1000, 10_000)
_IMAGES_A_SCALE = 48
_VALUES_A_BATCH = 8 * 3 * 224 * 224

# Each takes an image's number and the network's input shape, and gives pixels with white at 1.
_GENERATED: dict[str, Callable[[int, tuple[int, ...]], Floats]] = {
    "noise": lambda number, shape: np.random.default_rng(number).random(shape),
    FAR_AWAY: lambda number, shape: 2000 * np.random.default_rng(number).random(shape),
    "blank": lambda number, shape: np.full(shape, number / (_IMAGES_A_SET - 1)),
}
_SPOILED: dict[str, Callable[[Floats], Floats]] = {
    "blur": lambda pixels: gaussian_filter(pixels, min(pixels.shape[2:]) / 16, axes=(2, 3)),
    "overexposed": lambda pixels: np.minimum(4 * pixels, 1),
    "underexposed": lambda pixels: pixels / 10,
}


class Records(NamedTuple):
    """A row an image. Unless noted, two dimensions mean a column for each of METHODS."""

    position: Ints  # in the data set
    label: Ints  # below 0, it leaves `true_probability`, `brier` and `covered` meaningless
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

    def ordinary(self) -> Self:
        return self.select(self.label != OF_NO_CLASS)

    def outcomes(self, method: str) -> Outcomes:
        column = METHODS.index(method)
        parts = (self.confidence, self.true_probability, self.brier)
        return Outcomes(self.predicted == self.label, *(part[:, column] for part in parts))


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


@dataclass(frozen=True)
class Run:
    """All that one bundle answered."""

    predictor: Predictor  # with all its heads
    manifest: Manifest  # of the head that was asked for
    labels: Ints  # which may be of a class that only another head has
    data: ScoredSet
    ood: Mapping[str, ScoredSet]
    built_in: Mapping[str, Records]

    @classmethod
    def of(
        cls,
        predictor: Predictor,
        source: str,
        data: Dataset,
        labels: Ints,
        ood: Mapping[str, Dataset],
    ) -> Self:
        head = predictor.for_source(source)
        scored = _score_set(head, data, labels).guarded(head)
        # Outliers come one by one among ordinary images, where the guard would not see them.
        outliers = {name: _score_set(head, each) for name, each in ood.items()}
        return cls(
            predictor, head.manifest, labels, scored, outliers, _score_built_in(head, scored)
        )

    def of_source(self, source: str, positions: Ints) -> Records:
        """The answers to some of the data, from that source's head if it has one."""
        rows = np.isin(self.data.records.position, positions)
        if source not in self.predictor.source_heads or not rows.any():
            return self.data.records.select(rows)
        head = self.predictor.for_source(source)
        return _score_set(head, self.data.dataset, self.labels, positions).guarded(head).records


def confidence_by_scale(predictor: Predictor, data: ScoredSet) -> list[dict[str, Any]]:
    """The mean top probability on δx, where x is the network's input for an image of `data`."""
    preprocessing = predictor.preprocessing
    sources = _sample(data, _IMAGES_A_SCALE)
    pieces: dict[int, list[Records]] = {scale: [] for scale in SCALES}
    with progress(f"{predictor.name}: scaled inputs", len(sources) * len(SCALES)) as advance:
        for positions in _batches(sources, preprocessing):
            inputs = preprocessing.normalise(read_again(data.dataset, positions, preprocessing))
            for scale in SCALES:
                pieces[scale].append(
                    _score_inputs(predictor, inputs * np.float32(scale), positions)
                )
                advance(len(positions))
    points = []
    for scale, parts in pieces.items():
        top = concatenate(parts).top_probability
        if len(top):
            means = dict(zip(METHODS, top.mean(axis=0).tolist(), strict=True))
            points.append({"scale": scale, "images": len(top), **means})
    return points


def in_common(old: Records, new: Records) -> tuple[Records, Records]:
    """Two bundles' answers to the images that both scored, row for row."""
    _, old_rows, new_rows = np.intersect1d(old.position, new.position, return_indices=True)
    return old.select(old_rows), new.select(new_rows)


def read_again(dataset: Dataset, positions: Ints, preprocessing: Preprocessing) -> Floats:
    """Images that were scored before, at the network's size and in 0–1."""
    pictures = []
    for position in positions.tolist():
        try:
            item = dataset.item(position)
            if isinstance(item, ImageError):
                raise item
            pictures.append(preprocessing.scaled(item))
        except ImageError as error:
            raise DataError(
                f"{dataset.locate(position)} changed during the evaluation ({error}) "
                "Run it again on data that nothing else writes to."
            ) from None
    return np.stack(pictures)


def _score_set(
    predictor: Predictor, dataset: Dataset, labels: Ints | None = None, only: Ints | None = None
) -> ScoredSet:
    """`only` are the positions to score, by default all."""
    wanted = range(len(dataset)) if only is None else set(only.tolist())
    if labels is None:
        labels = np.full(len(dataset), -1)
    labels = np.where(labels < len(predictor.classes), labels, -1)  # Another head may have more.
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


def _score_built_in(predictor: Predictor, data: ScoredSet) -> dict[str, Records]:
    preprocessing = predictor.preprocessing
    sources = _sample(data, _IMAGES_A_SET)
    pieces: dict[str, list[Records]] = {name: [] for name in _GENERATED | _SPOILED}
    total = len(_GENERATED) * _IMAGES_A_SET + len(_SPOILED) * len(sources)
    with progress(f"{predictor.name}: built-in sets", total) as advance:
        for numbers in _batches(np.arange(_IMAGES_A_SET), preprocessing):
            for name, generate in _GENERATED.items():
                pixels = np.stack([generate(n, preprocessing.shape) for n in numbers.tolist()])
                pieces[name].append(
                    _score_inputs(predictor, preprocessing.normalise(pixels), numbers)
                )
                advance(len(numbers))
        for positions in _batches(sources, preprocessing):
            originals = read_again(data.dataset, positions, preprocessing)
            for name, spoil in _SPOILED.items():
                inputs = preprocessing.normalise(spoil(originals))
                pieces[name].append(_score_inputs(predictor, inputs, positions))
                advance(len(positions))
    return {name: concatenate(parts) for name, parts in pieces.items()}


def _sample(data: ScoredSet, most: int) -> Ints:
    return data.records.position[sample_mask(data.records.size, most)]


def _batches(positions: Ints, preprocessing: Preprocessing) -> Iterator[Ints]:
    size = min(max(_VALUES_A_BATCH // math.prod(preprocessing.shape), 1), 128)
    return (positions[start : start + size] for start in range(0, len(positions), size))


def _score_inputs(predictor: Predictor, inputs: Floats, positions: Ints) -> Records:
    return Records.of(predictor, predictor.score(inputs), positions, np.full(len(positions), -1))
