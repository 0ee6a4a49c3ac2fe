"""What /metrics reports."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..models.predictor import Predictor
from ..models.results import Prediction
from .admission import Admission
from .catalog import Models
from .items import Item

_MODEL_LABELS = ("model", "version")
# Their series stay, so that a scrape after a swap still sees their last images.
_RETIRED_VERSIONS = 8


class Metrics:
    def __init__(self, admission: Admission, models: Models) -> None:
        disable_created_metrics()
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._predictions = Counter(
            "laplace_serve_predictions_total", "Images scored.", _MODEL_LABELS, registry=registry
        )
        self._flags = Counter(
            "laplace_serve_ood_flags_total",
            "Images flagged as out of distribution, at the bundle's own false-flag rate.",
            _MODEL_LABELS,
            registry=registry,
        )
        Gauge(
            "laplace_serve_queue_images", "Images of the requests in progress.", registry=registry
        ).set_function(lambda: admission.images)
        Gauge(
            "laplace_serve_queue_bytes", "Bytes of the requests in progress.", registry=registry
        ).set_function(lambda: admission.size)
        registry.register(_Loads(models))
        self._models = models
        self._by_version = (self._predictions, self._flags)
        self._series = OrderedDict[tuple[str, str], None]()  # the least recently used first
        self.follow_models()

    def follow_models(self) -> None:
        """Start the series of each loaded version at 0, and drop those of long-retired ones."""
        loaded = self._models.loaded()
        for labels in loaded:
            self._open_series(labels)
        retired = [labels for labels in self._series if labels not in loaded]
        for labels in retired[:-_RETIRED_VERSIONS]:
            del self._series[labels]
            for metric in self._by_version:
                metric.remove(*labels)

    def versions(self) -> list[tuple[str, str]]:
        """The models and versions whose series are kept."""
        return list(self._series)

    def observe(self, predictor: Predictor, scored: Sequence[tuple[Item, Prediction]]) -> None:
        predictions = [prediction for _, prediction in scored]
        labels = (predictor.name, predictor.version)
        is_new = labels not in self._series
        self._open_series(labels)
        # Not the `ood` field: that follows the rate that the caller asked for.
        flags = sum(each["ood_p_value"] <= predictor.false_flag_rate for each in predictions)
        self._predictions.labels(*labels).inc(len(predictions))
        self._flags.labels(*labels).inc(flags)
        if is_new:
            self.follow_models()

    def _open_series(self, labels: tuple[str, str]) -> None:
        if labels not in self._series:
            self._series[labels] = None
            for metric in self._by_version:
                metric.labels(*labels)
        self._series.move_to_end(labels)


class _Loads(Collector):
    """Read from the models at each scrape, so that a removed model leaves no series."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        loads = CounterMetricFamily(
            "laplace_serve_model_loads_total", "Bundles loaded.", labels=("model", "outcome")
        )
        failing = GaugeMetricFamily(
            "laplace_serve_model_load_failing",
            "1 while the bundle that should serve cannot be loaded.",
            labels=("model",),
        )
        for rollout in self._models.rollouts():
            loads.add_metric((rollout.name, "success"), rollout.loader.successes)
            loads.add_metric((rollout.name, "failure"), rollout.loader.failures)
            failing.add_metric((rollout.name,), bool(rollout.errors))
        yield loads
        yield failing
