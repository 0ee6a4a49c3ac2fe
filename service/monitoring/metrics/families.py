"""The names, labels and help texts of the metrics, made afresh at each scrape."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from operator import attrgetter
from typing import get_args

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from ....models.base.choices import Decision, ReviewReason
from ....models.base.source_names import UNNAMED
from ....models.head.ood.reasons import REASONS
from ...inference.admission import Admission
from ...registry.catalog import Models
from .histogram import Histogram
from .series import Series

Versions = Mapping[tuple[str, str], Series]

_PREFIX = "laplace_serve_"
VERSION = ("model", "version")
HEAD = (*VERSION, "head")  # the source whose head it is, or empty for the bundle's own
_HISTOGRAMS: tuple[tuple[str, str, Callable[[Series], Histogram]], ...] = (
    ("confidence", "Calibrated confidence of live images.", attrgetter("confidence")),
    ("ood_p_value", "OOD p-values of live images.", attrgetter("p_value")),
    ("prediction_set_size", "Classes in a live image's prediction set.", attrgetter("set_size")),
    ("batch_size", "Images scored together, live or of jobs.", attrgetter("batch_size")),
)
_ESTIMATOR_CONSTANTS = {
    "accuracy": "Accuracy on the validation images.",
    "squared_confidence": "Mean squared confidence on the validation images.",
    "slope": "Accuracy lost for each unit by which the mean squared confidence falls.",
    "crowding_slope": "Accuracy lost for each unit of predictions that move to other classes.",
    "base_spread": "The squared half-width of the estimate's interval where nothing has fallen.",
    "spread_slope": "What the square of its reach upwards gains for each unit of accuracy lost.",
}


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    help: str,
    labels: Sequence[str],
    values: Mapping[tuple[str, ...], float],
) -> Metric:
    family = kind(_PREFIX + name, help, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


counter, gauge = partial(_family, CounterMetricFamily), partial(_family, GaugeMetricFamily)


def histogram(
    name: str, help: str, labels: Sequence[str], values: Mapping[tuple[str, ...], Histogram]
) -> Metric:
    family = HistogramMetricFamily(_PREFIX + name, help, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value.buckets(), value.total)
    return family


def of_images(versions: Versions, sources: Iterable[str]) -> Iterator[Metric]:
    # Every pair, also at 0: rate() cannot see the rise of a series that was absent before.
    kinds = [(traffic, UNNAMED) for traffic in ("job", "pinned", "trial")]
    kinds += [("live", source) for source in sources]
    pairs = [(key, each, kind) for key, each in versions.items() for kind in kinds]
    yield counter(
        "predictions_total",
        "Images scored.",
        (*VERSION, "traffic", "source"),
        {key + kind: each.images[kind] for key, each, kind in pairs},
    )
    yield counter(
        "ood_flags_total",
        "Images flagged as out of distribution, at the bundle's own false-flag rate.",
        (*VERSION, "traffic", "source"),
        {key + kind: each.flags[kind] for key, each, kind in pairs},
    )
    yield counter(
        "predicted_classes_total",
        "Live images by predicted class.",
        (*VERSION, "class_name"),
        {(*key, name): n for key, each in versions.items() for name, n in each.classes().items()},
    )
    yield counter(
        "image_errors_total",
        "Live images that got an error for an answer.",
        (*VERSION, "code"),
        {(*key, c): n for key, each in versions.items() for c, n in each.image_errors.items()},
    )
    for name, help, pick in _HISTOGRAMS:
        yield histogram(name, help, VERSION, {key: pick(each) for key, each in versions.items()})
    yield histogram(
        "stage_duration_seconds",
        "Time that a live image spent in each stage.",
        (*VERSION, "stage"),
        {(*key, stage): h for key, each in versions.items() for stage, h in each.stages.items()},
    )


def of_verdicts(versions: Versions, sources: Collection[str]) -> Iterator[Metric]:
    reasons = list(product(sources, REASONS))
    yield counter(
        "ood_reasons_total",
        "Live images flagged at the bundle's own false-flag rate, once for each of their reasons.",
        (*VERSION, "source", "reason"),
        {key + kind: each.reasons[kind] for key, each in versions.items() for kind in reasons},
    )
    decisions = list(product(sources, get_args(Decision)))
    deciding = [(key, each) for key, each in versions.items() if each.decides]
    yield counter(
        "decisions_total",
        "Live images by the decision that the caller got.",
        (*VERSION, "source", "decision"),
        {key + kind: each.decisions[kind] for key, each in deciding for kind in decisions},
    )
    reviews = list(product(sources, get_args(ReviewReason)))
    yield counter(
        "reviews_total",
        "Live images whose decision was review, by their review_reason.",
        (*VERSION, "source", "reason"),
        {key + kind: each.reviews[kind] for key, each in deciding for kind in reviews},
    )


def of_accuracy(versions: Versions, sources: Collection[str]) -> Iterator[Metric]:
    """What the recording rules estimate the accuracy from."""
    estimators = {
        (*key, head): estimator
        for key, each in versions.items()
        for head, estimator in each.estimators.items()
        if estimator
    }
    able = [
        (head, source, each)
        for (key, each), source in product(versions.items(), sources)
        if (head := (*key, each.head(source))) in estimators
    ]
    yield counter(
        "squared_confidence_total",
        "The sum of live images' squared confidences.",
        (*HEAD, "source"),
        {(*head, source): each.squared_confidence[source] for head, source, each in able},
    )
    yield counter(
        "accuracy_estimator_predictions_total",
        "Live images by predicted class, for an estimator that reads the classes.",
        (*HEAD, "source", "class_index"),
        {
            (*head, source, str(index)): each.estimator_classes[source, index]
            for head, source, each in able
            for index in range(len(estimators[head].class_shares))
        },
    )
    yield gauge(
        "accuracy_estimator_class_share",
        "Each class's share of the predictions on the validation images.",
        (*HEAD, "class_index"),
        {
            (*head, str(index)): share
            for head, estimator in estimators.items()
            for index, share in enumerate(estimator.class_shares)
        },
    )
    for name, help in _ESTIMATOR_CONSTANTS.items():
        values = {head: getattr(estimator, name) for head, estimator in estimators.items()}
        yield gauge(f"accuracy_estimator_{name}", help, HEAD, values)


def of_models(versions: Versions, models: Models) -> Iterator[Metric]:
    yield gauge(
        "false_flag_rate",
        "The share of in-distribution images that the bundle is set to flag.",
        VERSION,
        {key: each.false_flag_rate for key, each in versions.items()},
    )
    yield gauge(
        "calibration_images",
        "Held-out images that the OOD p-values are ranked among.",
        HEAD,
        {
            (*key, head): count
            for key, each in versions.items()
            for head, count in each.calibration_images.items()
        },
    )
    roles = dict.fromkeys(models.loaded(), "pinned")
    roles |= {(each.name, each.version): "candidate" for each in models.candidates()}
    roles |= {(each.name, each.version): "serving" for each in models}
    loaded = [(key, each) for key, each in versions.items() if key in roles]
    yield gauge(
        "model_info",
        "1 for each version in memory.",
        (*VERSION, "engine", "device", "role"),
        {(*key, each.engine, each.device, roles[key]): 1 for key, each in loaded},
    )
    rollouts = models.rollouts()
    yield counter(
        "model_loads_total",
        "Bundles loaded.",
        ("model", "outcome"),
        {(each.name, "success"): each.loader.successes for each in rollouts}
        | {(each.name, "failure"): each.loader.failures for each in rollouts},
    )
    yield gauge(
        "model_load_failing",
        "1 while the bundle that should serve cannot be loaded, or its engine has failed.",
        ("model",),
        {(each.name,): bool(models.errors(each)) for each in rollouts},
    )


def of_queue(admission: Admission) -> Iterator[Metric]:
    for name, help, value in (
        ("queue_images", "Images of the requests in progress.", admission.images),
        ("queue_bytes", "Bytes of the requests in progress.", admission.size),
        ("queue_limit_images", "The most images that the queue takes.", admission.max_images),
        ("queue_limit_bytes", "The most bytes that the queue takes.", admission.max_bytes),
    ):
        yield gauge(name, help, (), {(): value})
