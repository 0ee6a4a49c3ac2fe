"""Each version's recent live traffic, and the gauges that Prometheus's drift rules read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...models.head.ood.conformal import is_flagged
from ...models.predictor import Predictor
from ...models.results import Prediction
from ..core import Core
from ..items import Item
from .formula import rate_bound
from .report import DriftReport, judge
from .window import Window


class _Watched(NamedTuple):
    bound: float
    window: Window


class DriftWatch(Collector):
    """Used from the event loop only."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._watched: dict[tuple[str, str], _Watched] = {}

    def observe(self, predictor: Predictor, scored: Sequence[tuple[Item, Prediction]]) -> None:
        window = self._watch(predictor).window
        for item, prediction in scored:
            if not item.background:
                # Not the `ood` field: that follows the rate that the caller asked for.
                flagged = is_flagged(prediction["ood_p_value"], predictor.false_flag_rate)
                window.add(
                    item.source,
                    flagged=flagged,
                    confidence=prediction["confidence"],
                    reasons=item.ood_reasons,
                )

    def report(self, predictor: Predictor, seconds: int) -> DriftReport:
        bound, window = self._watch(predictor)
        burst, estimator = self._core.settings.drift_burst, predictor.manifest.accuracy_estimator
        overall, sources = judge(window.by_source(seconds), bound, burst, estimator)
        return DriftReport(
            **overall.model_dump(),
            model=predictor.name,
            version=predictor.version,
            window_seconds=seconds,
            false_flag_rate=predictor.false_flag_rate,
            false_flag_rate_bound=bound,
            sources=sources,
        )

    def collect(self) -> Iterator[Metric]:
        bounds = GaugeMetricFamily(
            "laplace_serve_false_flag_rate_bound",
            "The highest false-flag rate that the calibration set explains, plus --drift-margin.",
            labels=("model", "version"),
        )
        bursts = GaugeMetricFamily(
            "laplace_serve_drift_burst_images",
            "Images that the drift rules count as one draw: --drift-burst.",
            labels=("model", "version"),
        )
        for predictor in self._core.models:
            self._watch(predictor)
        for labels, watched in self._watched.items():
            bounds.add_metric(labels, watched.bound)
            bursts.add_metric(labels, self._core.settings.drift_burst)
        yield bounds
        yield bursts

    def _watch(self, predictor: Predictor) -> _Watched:
        labels = (predictor.name, predictor.version)
        if labels not in self._watched:
            kept = {*self._core.metrics.versions(), *self._core.models.loaded()}
            self._watched = {key: each for key, each in self._watched.items() if key in kept}
            sizes = predictor.head.flag.reference.group_sizes
            bound = rate_bound(sizes, predictor.false_flag_rate) + self._core.settings.drift_margin
            self._watched[labels] = _Watched(min(bound, 1), Window())
        return self._watched[labels]
