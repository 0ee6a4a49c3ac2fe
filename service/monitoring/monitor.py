"""All that is counted or kept for one server, and the registry that /metrics reads."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, disable_created_metrics
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ...models.predictor import Predictor
from ..base.settings import Settings
from ..inference.capacity import Admission
from ..inference.guards import Guards
from ..inference.items import Compared, Comparison, Observer
from ..registry.catalog import Models
from . import metrics
from .candidates import CandidateMonitor
from .drift import DriftMonitor
from .feedback import FeedbackRecorder
from .flagged.images import FlaggedImages
from .metrics import ImageMetrics, ProcessMetrics, RequestMetrics, SourceLabels
from .overview import Overseer


class Monitor(Collector):
    def __init__(
        self,
        settings: Settings,
        models: Models,
        admission: Admission,
        guards: Guards,
        count_jobs: Callable[[], Mapping[Any, int]],
        children: Callable[[], Iterable[int]],
    ) -> None:
        self._admission, self._count_jobs = admission, count_jobs
        disable_created_metrics()
        self.prometheus = CollectorRegistry()
        self.prometheus.register(ProcessMetrics(children))

        sources = SourceLabels(settings.sources, settings.max_sources)
        self.images = ImageMetrics(models, sources, settings.max_class_series)
        self.requests = RequestMetrics()
        self.flagged = FlaggedImages(settings, self.prometheus, models, guards)
        self.drift = DriftMonitor(
            settings, models, guards, sources, self.images.versions, self.flagged.fair_sample
        )
        self.candidates = CandidateMonitor(models, guards, sources, self.flagged)
        self.prometheus.register(self.candidates)
        self.feedback = FeedbackRecorder(models, self.flagged, self.candidates)
        self.overseer = Overseer(
            settings, models, guards, self.drift, self.flagged, self.candidates
        )
        for collector in (self.images, self, self.requests, self.drift, self.feedback.counts):
            self.prometheus.register(collector)
        self.observers: Sequence[Observer] = (
            self.images.observe,
            self.drift.observe,
            self.flagged.observe,
            lambda predictor, _: self.feedback.versions.note(predictor),
        )

    def count_image_errors(self, predictor: Predictor, source: str, codes: Sequence[str]) -> None:
        self.images.count_errors(predictor, source, codes)

    def compare(self, compared: Compared, pair: Comparison) -> None:
        self.candidates.compare(compared, pair)

    def collect(self) -> Iterator[Metric]:
        yield from metrics.of_queue(self._admission)
        jobs = {(state,): count for state, count in self._count_jobs().items()}
        yield metrics.gauge("jobs", "Batch jobs in the store.", ("state",), jobs)
