"""Each version's recent live traffic, and the gauges that Prometheus's drift rules read."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ....models.predictor import Predictor
from ...base.settings import Settings
from ...inference.observations import Scored
from ...registry.catalog import Models
from ..metrics.families import VERSION, gauge
from .formula import rate_bound
from .report import DriftReport, judge
from .window import Window


class _Watched(NamedTuple):
    bound: float
    window: Window


class DriftMonitor(Collector):
    """Used from the event loop only."""

    def __init__(
        self,
        settings: Settings,
        models: Models,
        source_label: Callable[[str], str],
        versions_with_metrics: Callable[[], Collection[tuple[str, str]]],
    ) -> None:
        self._burst, self._margin = settings.drift_burst, settings.drift_margin
        self._models, self._source_label, self._versions = (
            models,
            source_label,
            versions_with_metrics,
        )
        self._watched: dict[tuple[str, str], _Watched] = {}

    def observe(self, predictor: Predictor, batch: Sequence[Scored]) -> None:
        window = self._watch(predictor).window
        # A pinned version has a window of its own. A candidate's is to become the serving one.
        counted = ("live",) if predictor in self._models.candidates() else ("live", "pinned")
        for image in batch:
            if image.traffic in counted:
                window.add(
                    self._source_label(image.source),
                    flagged=image.is_flagged,
                    confidence=image.confidence,
                    reasons=image.reasons,
                )

    def report(self, predictor: Predictor, seconds: int) -> DriftReport:
        bound, window = self._watch(predictor)
        estimator = predictor.manifest.accuracy_estimator
        overall, sources = judge(window.by_source(seconds), bound, self._burst, estimator)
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
        for predictor in self._models:
            self._watch(predictor)
        yield gauge(
            "false_flag_rate_bound",
            "The highest false-flag rate that the calibration set explains, plus --drift-margin.",
            VERSION,
            {key: each.bound for key, each in self._watched.items()},
        )
        yield gauge(
            "drift_burst_images",
            "Images that the drift rules count as one draw: --drift-burst.",
            VERSION,
            dict.fromkeys(self._watched, self._burst),
        )

    def _watch(self, predictor: Predictor) -> _Watched:
        labels = (predictor.name, predictor.version)
        if labels not in self._watched:
            kept = {*self._versions(), *self._models.loaded()}
            self._watched = {key: each for key, each in self._watched.items() if key in kept}
            sizes = predictor.head.flag.reference.group_sizes
            bound = rate_bound(sizes, predictor.false_flag_rate) + self._margin
            self._watched[labels] = _Watched(min(bound, 1), Window())
        return self._watched[labels]
