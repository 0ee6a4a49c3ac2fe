"""Takes in what happens, and decides which versions keep their series."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ...models.base.errors import LaplaceServeError
from ...models.predictor import Predictor
from ...models.results import Prediction
from ..admission import Admission
from ..catalog import Models
from ..items import Item
from ..settings import Settings
from ..sources import Sources
from . import families
from .series import Series

# Their series stay, so that a scrape after a swap still sees their last images.
_RETIRED_VERSIONS = 8


class Metrics(Collector):
    def __init__(self, settings: Settings, admission: Admission, models: Models) -> None:
        self._admission, self._models = admission, models
        self._max_classes = settings.max_class_series
        self._series = OrderedDict[tuple[str, str], Series]()  # the least recently used first
        self.sources = Sources(settings.sources, settings.max_sources)
        self.count_jobs: Callable[[], Mapping[Any, int]] = dict
        disable_created_metrics()
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)
        self.follow_models()

    def versions(self) -> list[tuple[str, str]]:
        """The models and versions whose series are kept."""
        return list(self._series)

    def follow_models(self) -> None:
        """Start the series of each serving version at 0, and drop those of long-retired ones."""
        for predictor in self._models:
            self._open(predictor)
        loaded = self._models.loaded()
        retired = [key for key in self._series if key not in loaded]
        for key in retired[:-_RETIRED_VERSIONS]:
            del self._series[key]

    def observe(self, predictor: Predictor, scored: Sequence[tuple[Item, Prediction]]) -> None:
        self._series_of(predictor).add_batch(scored)

    def count_image_errors(self, items: Sequence[Item]) -> None:
        """Of a live request that has ended."""
        for item in items:
            outcome = None if item.outcome.cancelled() else item.outcome.result()
            if isinstance(outcome, LaplaceServeError):
                self._series_of(item.predictor).image_errors[outcome.code] += 1

    def collect(self) -> Iterator[Metric]:
        yield from families.of_images(self._series, self.sources.labels)
        yield from families.of_verdicts(self._series, self.sources.labels)
        yield from families.of_accuracy(self._series, self.sources.labels)
        yield from families.of_models(self._series, self._models)
        yield from families.of_queue(self._admission)
        jobs = {(state,): count for state, count in self.count_jobs().items()}
        yield families.gauge("jobs", "Batch jobs in the store.", ("state",), jobs)

    def _series_of(self, predictor: Predictor) -> Series:
        known = len(self._series)
        series = self._open(predictor)
        if len(self._series) > known:  # Bounded even where nobody scrapes.
            self.follow_models()
        return series

    def _open(self, predictor: Predictor) -> Series:
        key = (predictor.name, predictor.version)
        if key not in self._series:
            self._series[key] = Series(predictor, self._max_classes)
        self._series.move_to_end(key)
        return self._series[key]
