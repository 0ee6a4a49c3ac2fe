"""What /metrics reports."""

from collections.abc import Sequence

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    ProcessCollector,
    disable_created_metrics,
)

from ..models.predictor import Predictor
from ..models.results import Prediction
from .admission import Admission

_MODEL_LABELS = ("model", "version")


class Metrics:
    def __init__(self, admission: Admission) -> None:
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

    def add_model(self, predictor: Predictor) -> None:
        """Start its series at 0, without which rate() would miss their first rise."""
        self.observe(predictor, [])

    def observe(self, predictor: Predictor, predictions: Sequence[Prediction]) -> None:
        # Not the `ood` field: that follows the rate that the caller asked for.
        flags = sum(each["ood_p_value"] <= predictor.false_flag_rate for each in predictions)
        self._predictions.labels(predictor.name, predictor.version).inc(len(predictions))
        self._flags.labels(predictor.name, predictor.version).inc(flags)
