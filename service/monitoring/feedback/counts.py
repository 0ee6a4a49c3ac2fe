"""Accuracy and calibration, counted from feedback. For the event loop only."""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ....models.comparison.paired import ECE_BINS
from ....models.prediction_ids import Predicted
from ..flagged.records import TrueLabel, Written
from .messages import Status

BINS = ECE_BINS
REMEMBERED_IDS = 100_000
WINDOW = 1000
_RETIRED_VERSIONS = 8

_TAKEN_BACK = -1  # in place of a class, for a label that was counted and then removed

Key = tuple[str, str]  # model, version

_COUNTERS = {
    "laplace_serve_feedback_total": "Predictions that got a true label, by bin of confidence.",
    "laplace_serve_feedback_correct_total": "Those of them that were right.",
    "laplace_serve_feedback_confidence_total": "The sum of their confidences.",
}
_GAUGES = {
    "laplace_serve_feedback_accuracy": f"Accuracy on this replica's last {WINDOW} labels.",
    "laplace_serve_feedback_ece": f"Expected calibration error on its last {WINDOW} labels.",
}


class _Figures:
    def __init__(self) -> None:
        self.bins = [[0.0] * len(_COUNTERS) for _ in range(BINS)]
        self.recent = OrderedDict[str, tuple[float, bool]]()  # confidence and correctness, by id

    def add(self, id: str, confidence: float, correct: bool) -> None:
        sums = self.bins[_bin(confidence)]
        for at, amount in enumerate((1, correct, confidence)):
            sums[at] += amount
        self.show(id, confidence, correct)

    def show(self, id: str, confidence: float, correct: bool) -> None:
        """In the gauges alone."""
        self.recent[id] = (confidence, correct)
        if len(self.recent) > WINDOW:
            self.recent.popitem(last=False)

    def accuracy_and_ece(self) -> tuple[float, float]:
        gaps, right = [0.0] * BINS, 0
        for confidence, correct in self.recent.values():
            gaps[_bin(confidence)] += confidence - correct
            right += correct
        return right / len(self.recent), sum(map(abs, gaps)) / len(self.recent)


class FeedbackCounts(Collector):
    def __init__(self, loaded: Callable[[], Collection[Key]]) -> None:
        self._loaded = loaded
        self._labels = OrderedDict[str, int | str | None]()  # by id, the oldest first
        self._figures = OrderedDict[Key, _Figures]()  # the least recently used first

    def record(
        self,
        key: Key,
        id: str,
        predicted: Predicted,
        label: TrueLabel,
        in_store: Written | None = None,
    ) -> Status:
        """The store knows of other replicas, and of earlier runs."""
        is_new, earlier = id not in self._labels, self._labels.pop(id, None)
        is_repeat = earlier == label.identity
        if in_store and in_store.was_counted:
            is_new, is_repeat = False, in_store.is_repeat
            if in_store.stored and not (is_repeat or in_store.replaced):
                earlier = _TAKEN_BACK
        self._labels[id] = label.identity
        if len(self._labels) > REMEMBERED_IDS:
            self._labels.popitem(last=False)
        figures, correct = self._open(key), label.class_index == predicted.class_index
        if is_new:
            figures.add(id, predicted.confidence, correct)
            return "counted"
        # A counter cannot fall, and taking only the corrections that raise one would flatter.
        if id in figures.recent or earlier == _TAKEN_BACK:
            figures.show(id, predicted.confidence, correct)
        return "repeated" if is_repeat else "corrected"

    def take_back(self, id: str) -> None:
        if id in self._labels:
            self._labels[id] = _TAKEN_BACK
        for figures in self._figures.values():
            figures.recent.pop(id, None)

    def collect(self) -> Iterator[Metric]:
        for key in self._loaded():  # From 0, or Prometheus would miss the first feedback.
            self._open(key)
        labels = ("model", "version")
        counters = [CounterMetricFamily(*c, labels=(*labels, "bin")) for c in _COUNTERS.items()]
        gauges = [GaugeMetricFamily(*gauge, labels=labels) for gauge in _GAUGES.items()]
        for key, figures in self._figures.items():
            for number, sums in enumerate(figures.bins):
                for counter, value in zip(counters, sums, strict=True):
                    counter.add_metric((*key, str(number)), value)
            if figures.recent:
                for gauge, value in zip(gauges, figures.accuracy_and_ece(), strict=True):
                    gauge.add_metric(key, value)
        yield from (*counters, *gauges)

    def _open(self, key: Key) -> _Figures:
        if key not in self._figures:
            self._figures[key] = _Figures()
            loaded = self._loaded()
            for retired in [k for k in self._figures if k not in loaded][:-_RETIRED_VERSIONS]:
                del self._figures[retired]
        self._figures.move_to_end(key)
        return self._figures[key]


def _bin(confidence: float) -> int:
    return max(math.ceil(confidence * BINS) - 1, 0)
