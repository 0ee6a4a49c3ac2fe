"""What one server counts and keeps of its predictions. `Monitor` holds the parts.

Each result is counted by metrics.py and traffic.py, and offered to the store if there is one.
drift.py and overview.py only read those counts. candidates.py compares two versions' results.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, disable_created_metrics
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ..base.settings import Settings
from ..inference.guards import Guards
from ..inference.items import Observer
from ..inference.scorer import Admission
from ..registry.catalog import Models
from .candidates import CandidateMonitor
from .drift import DriftMonitor
from .feedback import FeedbackRecorder
from .flagged.images import FlaggedImages
from .metrics import ImageMetrics, ProcessMetrics, RequestMetrics, SourceLabels, gauge
from .overview import OverviewBuilder
from .traffic import Traffic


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
        traffic = Traffic(models, guards, sources)
        self.requests = RequestMetrics(registry)
        self.flagged = flagged = FlaggedImages(settings, registry, models, guards)
        self.drift = drift = DriftMonitor(
            settings, models, guards, sources, traffic, flagged.fair_sample
        )
        self.images = images = ImageMetrics(
            settings, models, sources, lambda *head: drift.baseline(*head).bound
        )
        self.candidates = candidates = CandidateMonitor(models, guards, sources, flagged)
        self.feedback = FeedbackRecorder(models, flagged, candidates)
        self.overview = OverviewBuilder(
            settings, models, guards, traffic, drift, flagged, candidates
        )
        processes = ProcessMetrics(children)
        for collector in (processes, candidates, images, self, drift, self.feedback.counts):
            registry.register(collector)

        # What the scorer tells it.
        self.count_image_errors, self.compare = images.count_errors, candidates.compare
        self.observers: list[Observer] = [images.observe, traffic.observe, self.feedback.observe]
        if settings.flagged_dir:
            self.observers.append(flagged.observe)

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
