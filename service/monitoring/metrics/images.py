"""The metrics of scored images, and which versions keep their series."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ....models.predictor import Predictor
from ...inference.observations import Scored
from ...registry.catalog import Models
from ..source_labels import SourceLabels
from . import families
from .series import Series

# Their series stay, so that a scrape after a swap still sees their last images.
_RETIRED_VERSIONS = 8


class ImageMetrics(Collector):
    def __init__(self, models: Models, sources: SourceLabels, max_classes: int) -> None:
        self._models, self._sources, self._max_classes = models, sources, max_classes
        self._series = OrderedDict[tuple[str, str], Series]()  # the least recently used first
        self.follow_models()

    def versions(self) -> list[tuple[str, str]]:
        """The models and versions whose series are kept."""
        return list(self._series)

    def follow_models(self) -> None:
        """Start the series of what serves or is on trial at 0, and drop long-retired ones."""
        for predictor in (*self._models, *self._models.candidates()):
            self._open(predictor)
        loaded = self._models.loaded()
        retired = [key for key in self._series if key not in loaded]
        for key in retired[:-_RETIRED_VERSIONS]:
            del self._series[key]

    def observe(self, predictor: Predictor, batch: Sequence[Scored]) -> None:
        self._series_of(predictor).add_batch(batch, self._sources.label)

    def count_errors(self, predictor: Predictor, source: str, codes: Sequence[str]) -> None:
        self._sources.label(source)  # Its series start now, at 0.
        self._series_of(predictor).image_errors.update(codes)

    def collect(self) -> Iterator[Metric]:
        self.follow_models()
        yield from families.of_images(self._series, self._sources.labels)
        yield from families.of_verdicts(self._series, self._sources.labels)
        yield from families.of_accuracy(self._series, self._sources.labels)
        yield from families.of_models(self._series, self._models)

    def _series_of(self, predictor: Predictor) -> Series:
        known = len(self._series)
        series = self._open(predictor)
        if len(self._series) > known:  # Bounded even where nobody scrapes.
            self.follow_models()
        return series

    def _open(self, predictor: Predictor) -> Series:
        key = (predictor.name, predictor.version)
        if key not in self._series:
            self._sources.add_heads(predictor.source_heads)
            self._series[key] = Series(predictor, self._max_classes)
        self._series.move_to_end(key)
        return self._series[key]
