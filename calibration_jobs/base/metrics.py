"""Measures of calibration and of the flag, from a few numbers an image.

The guard on one run through a data set: where it stopped accepting, and why.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betaincinv
from typing_extensions import TypedDict

from ...models.base.backbone import Bools, Floats, Ints
from ...models.base.choices import Reason
from ...models.bundle.manifest import Quality
from ...models.comparison import ece_terms
from ...models.head.accuracy import AccuracyEstimator, Estimate
from ...models.head.flag import flagged_ranks
from ...models.head.guard import ChangeTest, Stream

_NOISE_DRAWS = 20


class Outcomes(NamedTuple):
    """How one method's probabilities fared on each labelled image."""

    correct: Bools
    confidence: Floats  # the probability of the predicted label
    true_probability: Floats
    brier: Floats  # summed over the classes

    @classmethod
    def of(cls, probabilities: Floats, predicted: Ints, labels: Ints) -> Self:
        rows = np.arange(len(labels))
        true_probability = probabilities[rows, labels]
        brier = np.square(probabilities).sum(axis=1) - 2 * true_probability + 1
        return cls(predicted == labels, probabilities[rows, predicted], true_probability, brier)

    def nll(self) -> float:
        return abs(float(np.log(np.maximum(self.true_probability, 1e-300)).mean()))

    def ece(self) -> float:
        """The gap between confidence and accuracy, averaged over equally wide confidence bins."""
        return abs(float(ece_terms(self.confidence, self.correct).mean()))

    def chance_ece(self) -> float:
        """The ECE that confidences which are exactly right would show on so few images."""
        rng = np.random.default_rng(0)
        draws = (rng.random(len(self.correct)) < self.confidence for _ in range(_NOISE_DRAWS))
        return float(np.mean([self._replace(correct=correct).ece() for correct in draws]))

    def quality(self) -> Quality:
        return Quality(
            accuracy=float(self.correct.mean()),
            nll=self.nll(),
            ece=self.ece(),
            mean_confidence=float(self.confidence.mean()),
        )


def share_interval(count: int, total: int) -> tuple[float, float]:
    """Exact (Clopper–Pearson), at 95%."""
    low = float(betaincinv(count, total - count + 1, 0.025)) if count else 0.0
    high = float(betaincinv(count + 1, total - count, 0.975)) if count < total else 1.0
    return low, high


def auroc(usual: Floats, unusual: Floats) -> float:
    """The chance that an unusual image scores above a usual one. A tie counts half."""
    ordered = np.sort(usual)
    below, not_above = ordered.searchsorted(unusual, "left"), ordered.searchsorted(unusual, "right")
    return float((below + not_above).mean() / (2 * len(usual)))


def false_flag_interval(held_out: int, rate: float) -> tuple[float, float]:
    """The central 95% of the Beta law that the real rate follows over draws of the held-out set."""
    rank = flagged_ranks(held_out, rate)
    low, high = betaincinv(rank, held_out + 1 - rank, [0.025, 0.975])
    return float(low), float(high)


def chance_margin(chance: float) -> float:
    """An accuracy that beats `chance` by less than this counts as near chance."""
    return 0.2 * min(2 * chance + 0.1, 1 - chance)


def estimate_accuracy(
    estimator: AccuracyEstimator | None,
    confidence: Floats | list[float],
    predicted: Ints | list[int],
) -> Estimate | None:
    """What the server would estimate from these answers. It reads no label."""
    squares, counts = float(np.square(confidence).sum()), Counter(map(int, predicted))
    return estimator and estimator.estimate(len(confidence), squares, counts)


_DESCRIBED = 5


class Stop(TypedDict):
    """A stretch of images that the guard found changed. Rows count from 1, in the data's order."""

    first_row: int
    first_input: str | None
    last_row: int
    trusted_again: bool  # after `last_row`
    ood_reasons: dict[Reason, int]  # its flagged images by their first reason


class GuardedRun:
    def __init__(self, test: ChangeTest) -> None:
        self.stops: list[Stop] = []
        self._test, self._stream = test, Stream()

    def add(
        self, row: int, input: str | None, class_index: int, score: float, reasons: Sequence[Reason]
    ) -> bool:
        """Whether the stream is in doubt at this image. Only a flagged one has `reasons`."""
        was_in_doubt = self._stream.has_changed
        if not self._test.add(self._stream, class_index, score):
            if was_in_doubt:
                self.stops[-1]["trusted_again"] = True
            return False
        if not was_in_doubt:
            self.stops.append(
                Stop(
                    first_row=row,
                    first_input=input,
                    last_row=row,
                    trusted_again=False,
                    ood_reasons={},
                )
            )
        stop = self.stops[-1]
        stop["last_row"] = row
        for reason in reasons[:1]:
            stop["ood_reasons"][reason] = stop["ood_reasons"].get(reason, 0) + 1
        return True


def describe_stops(stops: Sequence[Stop], *, decides: bool) -> list[str]:
    """A sentence a stop. `decides` is whether the bundle has an error budget."""
    sentences = []
    for stop in stops[:_DESCRIBED]:
        name = f" ({stop['first_input']})" if stop["first_input"] else ""
        where = f"at row {stop['first_row']:,}{name}"
        start = f"Stopped accepting {where}, because the images changed"
        commonest = Counter(stop["ood_reasons"]).most_common(1)
        cause = "".join(f", mostly: {reason.replace('_', ' ')}" for reason, _ in commonest)
        end = "They are still unusual at the end."
        if stop["trusted_again"]:
            end = f"They are usual again after row {stop['last_row']:,}."
        start = start if decides else f"The images changed {where}"
        sentences.append(f"{start} (source_changed{cause}). {end}")
    if more := len(stops) - len(sentences):
        sentences.append(f"They changed {more:,} more time(s).")
    return sentences
