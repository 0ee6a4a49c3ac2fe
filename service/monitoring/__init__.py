"""What one server counts and keeps of its predictions. `Monitor` holds the parts."""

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
from .candidates import CandidateMonitor
from .drift import DriftMonitor
from .feedback import FeedbackRecorder
from .flagged.images import FlaggedImages
from .metrics import ImageMetrics, ProcessMetrics, RequestMetrics, SourceLabels, gauge
from .overview import OverviewBuilder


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
        self.prometheus = registry = CollectorRegistry()
        sources = SourceLabels(settings.sources, settings.max_sources)
        self.images = ImageMetrics(models, sources, settings.max_class_series)
        self.requests = RequestMetrics(registry)
        self.flagged = flagged = FlaggedImages(settings, registry, models, guards)
        self.drift = drift = DriftMonitor(
            settings, models, guards, sources, self.images.versions, flagged.fair_sample
        )
        self.candidates = candidates = CandidateMonitor(models, guards, sources, flagged)
        self.feedback = FeedbackRecorder(models, flagged, candidates)
        self.overview = OverviewBuilder(settings, models, guards, drift, flagged, candidates)
        processes = ProcessMetrics(children)
        for collector in (processes, candidates, self.images, self, drift, self.feedback.counts):
            registry.register(collector)
        self.observers: Sequence[Observer] = (
            self.images.observe,
            self.drift.observe,
            self.flagged.observe,
            self.feedback.observe,
        )

    def count_image_errors(self, predictor: Predictor, source: str, codes: Sequence[str]) -> None:
        self.images.count_errors(predictor, source, codes)

    def compare(self, compared: Compared, pair: Comparison) -> None:
        self.candidates.compare(compared, pair)

    def collect(self) -> Iterator[Metric]:
        queue = self._admission
        for name, help, value in (
            ("queue_images", "Images of the requests in progress.", queue.images),
            ("queue_bytes", "Bytes of the requests in progress.", queue.size),
            ("queue_limit_images", "The most images that the queue takes.", queue.max_images),
            ("queue_limit_bytes", "The most bytes that the queue takes.", queue.max_bytes),
        ):
            yield gauge(name, help, (), {(): value})
        jobs = {(state,): count for state, count in self._count_jobs().items()}
        yield gauge("jobs", "Batch jobs in the store.", ("state",), jobs)
