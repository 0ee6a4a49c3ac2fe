"""What /metrics reports of images, versions, requests and processes, in a bounded number of series.

Everything is counted on the event loop, where scrapes run too. So a scrape never sees an image in
one series but not yet in another. Every series starts at 0, since rate() cannot see the rise of
one that was absent before.
"""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, Generic, TypeVar, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...models.base.arguments import UNNAMED
from ...models.base.choices import Decision, ReviewReason
from ...models.base.errors import ImageError, ImageTooLargeError
from ...models.images.reasons import REASONS
from ...models.io.archives import ArchiveError, ArchiveTooLargeError
from ...models.predictor import Predictor
from ..base.errors import ClientLeftError, DeadlineError, ServiceError, ShuttingDownError
from ..base.settings import Settings
from ..inference.items import Scored
from ..registry.catalog import Models

VERSION = ("model", "version")
OTHER = "other"
OTHER_CLASSES = "(other classes)"

_NAMESPACE = "laplace_serve"
# Their series stay, so that a scrape after a swap still sees their last images.
_RETIRED_VERSIONS = 8
_TENTHS = tuple(tenth / 10 for tenth in range(1, 10))
_CONFIDENCES = (*_TENTHS, 0.95, 0.99, 1)
_P_VALUES = (0.001, 0.005, 0.01, 0.02, 0.05, *_TENTHS, 1)
_SET_SIZES = (0, 1, 2, 3, 5, 10, 20, 50, 100)
_BATCH_SIZES = tuple(2**power for power in range(9))
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_STAGES = ("queue", "decode", "inference", "total")
_IMAGE_ERRORS = (
    *(ImageError, ImageTooLargeError),
    *(ClientLeftError, DeadlineError, ServiceError, ShuttingDownError),
)
_WATCHED_STATUSES = (200, 429, 500, 503, 504)
_CPU = "process_cpu_seconds_total"
_MEMORY = ("process_resident_memory_bytes", "process_virtual_memory_bytes")

# Each version's metrics: the name, the labels that follow `VERSION`, and the help.
# `head` is the source whose head it is, or empty for the bundle's own.
_COUNTERS = (
    ("predictions", "traffic source", "Images scored."),
    ("ood_flags", "traffic source", "Images flagged at the bundle's own false-flag rate."),
    ("ood_reasons", "source reason", "Live images flagged at that rate, once for each reason."),
    ("decisions", "source decision", "Live images by the decision that the caller got."),
    ("reviews", "source reason", "Live images whose decision was review, by their review_reason."),
    ("predicted_classes", "class_name", "Live images by predicted class."),
    ("image_errors", "code", "Live images that got an error for an answer."),
    # What the recording rules estimate the accuracy from.
    ("squared_confidence", "head source", "The sum of live images' squared confidences."),
    (
        "accuracy_estimator_predictions",
        "head source class_index",
        "Live images by predicted class, for an estimator that reads the classes.",
    ),
)
_HISTOGRAMS = (
    ("confidence", "", "Calibrated confidence of live images.", _CONFIDENCES),
    ("ood_p_value", "", "OOD p-values of live images.", _P_VALUES),
    ("prediction_set_size", "", "Classes in a live image's prediction set.", _SET_SIZES),
    ("batch_size", "", "Images scored together, live or of jobs.", _BATCH_SIZES),
    ("stage_duration_seconds", "stage", "Time that a live image spent in each stage.", _SECONDS),
)
_ESTIMATOR_CONSTANTS = {
    "accuracy": "Accuracy on the validation images.",
    "squared_confidence": "Mean squared confidence on the validation images.",
    "slope": "Accuracy lost for each unit by which the mean squared confidence falls.",
    "crowding_slope": "Accuracy lost for each unit of predictions that move to other classes.",
    "base_spread": "The squared half-width of the estimate's interval where nothing has fallen.",
    "spread_slope": "What the square of its reach upwards gains for each unit of accuracy lost.",
}
_GAUGES = (
    ("false_flag_rate", "", "The share of in-distribution images that the bundle is set to flag."),
    (
        "false_flag_rate_bound",
        "head",
        "The highest false-flag rate that the calibration set explains, plus --drift-margin.",
    ),
    ("drift_burst_images", "", "Images that the drift rules count as one draw: --drift-burst."),
    ("calibration_images", "head", "Held-out images that the OOD p-values are ranked among."),
    (
        "accuracy_estimator_class_share",
        "head class_index",
        "Each class's share of the predictions on the validation images.",
    ),
    *((f"accuracy_estimator_{name}", "head", help) for name, help in _ESTIMATOR_CONSTANTS.items()),
)

VersionKey = tuple[str, str]  # model, version
T = TypeVar("T")

new_counter = partial(Counter, namespace=_NAMESPACE, registry=None)


def _read_now(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    help: str,
    labels: Sequence[str],
    values: Mapping[tuple[str, ...], float],
) -> Metric:
    """For a collector, of values that are kept elsewhere and read at each scrape."""
    family = kind(f"{_NAMESPACE}_{name}", help, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


counter, gauge = partial(_read_now, CounterMetricFamily), partial(_read_now, GaugeMetricFamily)


class SourceLabels:
    """The label of each camera or client: its name if it is allowed, or else `other`.

    With no list, the first `limit` that are seen are allowed. So is any source with a head of its
    own, so that no label mixes two heads.
    """

    def __init__(self, allowed: Sequence[str], limit: int) -> None:
        self.labels = dict.fromkeys([UNNAMED, OTHER, *allowed])  # an ordered set
        self._free = 0 if allowed else limit

    def add_heads(self, sources: Iterable[str]) -> None:
        self.labels |= dict.fromkeys(sources)

    def label(self, name: str) -> str:
        if name not in self.labels:
            if not self._free:
                return OTHER
            self._free -= 1
            self.labels[name] = None
        return name


def class_labels(classes: Sequence[str]) -> list[str]:
    """A different label for each class: its name, with its index where the name is not enough."""
    uses = collections.Counter([*classes, OTHER_CLASSES, ""])
    labels = []
    for index, name in enumerate(classes):
        label = name
        if uses[name] > 1:
            while label in uses:
                label = f"{label} #{index}".lstrip()
            uses[label] = 1
        labels.append(label)
    return labels


class SeriesByVersion(Generic[T]):
    """Keeps the series in `metrics` of the loaded versions, and of the last few retired ones."""

    def __init__(
        self,
        metrics: Iterable[Counter | Gauge | Histogram],
        loaded: Callable[[], Collection[VersionKey]],
    ) -> None:
        self._metrics, self._loaded = list(metrics), loaded
        self.kept = collections.OrderedDict[VersionKey, T]()  # the least recently used first

    def open(self, key: VersionKey, start: Callable[[], T]) -> T:
        if key not in self.kept:
            self.kept[key] = start()
            self._drop_retired()  # Bounded even where nobody scrapes.
        self.kept.move_to_end(key)
        return self.kept[key]

    def collect(self) -> Iterator[Metric]:
        self._drop_retired()
        for metric in self._metrics:
            yield from metric.collect()

    def _drop_retired(self) -> None:
        loaded = self._loaded()
        for key in [key for key in self.kept if key not in loaded][:-_RETIRED_VERSIONS]:
            del self.kept[key]
            for metric in self._metrics:
                metric.remove_by_labels(dict(zip(VERSION, key, strict=True)))


class ImageMetrics(Collector):
    """The scored images and the models, by version."""

    def __init__(
        self,
        settings: Settings,
        models: Models,
        sources: SourceLabels,
        flag_bound: Callable[[Predictor, str], float],
    ) -> None:
        self._settings, self._models = settings, models
        self._sources, self._flag_bound = sources, flag_bound
        self._metrics: dict[str, Any] = {}
        for kind, rows in ((Counter, _COUNTERS), (Gauge, _GAUGES), (Histogram, _HISTOGRAMS)):
            for name, labels, help, *buckets in rows:
                new = partial(Histogram, buckets=buckets[0]) if buckets else kind
                labels = (*VERSION, *labels.split())
                self._metrics[name] = new(name, help, labels, _NAMESPACE, registry=None)
        self._versions = SeriesByVersion[_VersionSeries](self._metrics.values(), models.loaded)
        for predictor in models:
            self._open(predictor)

    def observe(self, predictor: Predictor, batch: Sequence[Scored]) -> None:
        version = self._open(predictor)
        version.series("batch_size").observe(len(batch))
        for image in batch:
            if image.traffic == "live":
                version.add(image, self._sources.label(image.source))
            else:
                version.series("predictions", image.traffic, UNNAMED).inc()
                version.series("ood_flags", image.traffic, UNNAMED).inc(image.is_flagged)

    def count_errors(self, predictor: Predictor, source: str, codes: Sequence[str]) -> None:
        self._sources.label(source)  # Its series start now, at 0.
        for code in codes:
            self._open(predictor).series("image_errors", code).inc()

    def collect(self) -> Iterator[Metric]:
        models, rollouts = self._models, self._models.rollouts()
        for predictor in models:
            self._open(predictor)
        for version in self._versions.kept.values():
            for source in self._sources.labels:
                version.start_source(source)
        yield from self._versions.collect()

        roles = dict.fromkeys(models.loaded(), "pinned")
        roles |= {(each.name, each.version): "candidate" for each in models.candidates()}
        roles |= {(each.name, each.version): "serving" for each in models}
        engines = {key: held.engine for key in roles if (held := models.held(*key))}
        yield gauge(
            "model_info",
            "1 for each version in memory.",
            (*VERSION, "engine", "device", "role"),
            {(*key, each.name, str(each.device), roles[key]): 1 for key, each in engines.items()},
        )
        loads = {(each.name, "success"): each.loader.successes for each in rollouts}
        loads |= {(each.name, "failure"): each.loader.failures for each in rollouts}
        yield counter("model_loads_total", "Bundles loaded.", ("model", "outcome"), dict(loads))
        yield gauge(
            "model_load_failing",
            "1 while the bundle that should serve cannot be loaded, or its engine has failed.",
            ("model",),
            {(each.name,): bool(models.errors(each)) for each in rollouts},
        )

    def _open(self, predictor: Predictor) -> "_VersionSeries":
        key = predictor.name, predictor.version
        return self._versions.open(key, lambda: self._start(predictor))

    def _start(self, predictor: Predictor) -> "_VersionSeries":
        self._sources.add_heads(predictor.source_heads)
        version = _VersionSeries(self._metrics, predictor, self._settings.max_class_series)
        series = version.series
        series("false_flag_rate").set(predictor.false_flag_rate)
        series("drift_burst_images").set(self._settings.drift_burst)
        for head, manifest in version.heads.items():
            reference = predictor.for_source(head).head.flag.reference
            series("calibration_images", head).set(len(reference.scores))
            series("false_flag_rate_bound", head).set(self._flag_bound(predictor, head))
            if estimator := manifest.accuracy_estimator:
                for index, share in enumerate(estimator.class_shares):
                    series("accuracy_estimator_class_share", head, index).set(share)
                for name in _ESTIMATOR_CONSTANTS:
                    series(f"accuracy_estimator_{name}", head).set(getattr(estimator, name))
        return version


class _VersionSeries:
    """It outlives its predictor, so must not hold it."""

    def __init__(self, metrics: Mapping[str, Any], predictor: Predictor, max_classes: int) -> None:
        key, manifest = (predictor.name, predictor.version), predictor.manifest
        # By a metric's name and its labels. One that is looked up for the first time starts at 0.
        self.series = series = cache(lambda name, *labels: metrics[name].labels(*key, *labels))
        self.heads = {head: manifest.for_source(head) for head in (UNNAMED, *manifest.heads)}
        # The first classes, whatever the traffic: only so do all replicas pick the same ones.
        labels = class_labels(manifest.with_all_classes().classes)
        labels[max_classes:] = [OTHER_CLASSES] * len(labels[max_classes:])
        self._classes = [series("predicted_classes", label) for label in labels]
        self._histograms = [series(n) for n in ("confidence", "ood_p_value", "prediction_set_size")]
        self._histograms += [series("stage_duration_seconds", stage) for stage in _STAGES]
        series("batch_size")
        for error in _IMAGE_ERRORS:
            series("image_errors", error.code)
        for traffic in ("job", "pinned", "trial"):
            series("predictions", traffic, UNNAMED)
            series("ood_flags", traffic, UNNAMED)

    def start_source(self, source: str) -> None:
        """All series that `add` may raise."""
        self.series("predictions", "live", source)
        self.series("ood_flags", "live", source)
        for reason in REASONS:
            self.series("ood_reasons", source, reason)
        head = source if source in self.heads else UNNAMED
        for name, kind in (("decisions", Decision), ("reviews", ReviewReason)):
            for value in get_args(kind) if self.heads[head].settings.max_error else ():
                self.series(name, source, value)
        if estimator := self.heads[head].accuracy_estimator:
            self.series("squared_confidence", head, source)
            for index in range(len(estimator.class_shares)):
                self.series("accuracy_estimator_predictions", head, source, index)

    def add(self, image: Scored, source: str) -> None:
        """A live image."""
        series = self.series
        series("predictions", "live", source).inc()
        if image.is_flagged:
            series("ood_flags", "live", source).inc()
            for reason in image.reasons:
                series("ood_reasons", source, reason).inc()
        if image.decision:
            series("decisions", source, image.decision).inc()
        if image.review_reason:
            series("reviews", source, image.review_reason).inc()
        head = source if source in self.heads else UNNAMED
        if estimator := self.heads[head].accuracy_estimator:
            series("squared_confidence", head, source).inc(image.confidence**2)
            if image.class_index < len(estimator.class_shares):
                series("accuracy_estimator_predictions", head, source, image.class_index).inc()
        self._classes[image.class_index].inc()
        values = image.confidence, image.p_value, image.set_size, *image.seconds
        for histogram, value in zip(self._histograms, values, strict=True):
            histogram.observe(value)


class RequestMetrics:
    """Whole requests, by route and status, and by error code."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._requests = new_counter(
            "requests", "Requests answered.", ("route", "status"), registry=registry
        )
        self._errors = new_counter(
            "errors", "Requests that failed or were refused.", ("code",), registry=registry
        )
        of_input = ImageError, ImageTooLargeError, ArchiveError, ArchiveTooLargeError
        for code in sorted({*(error.code for error in of_input), *_codes(ServiceError)}):
            self._errors.labels(code)

    def watch(self, routes: Iterable[str]) -> None:
        """Start the series that alerts watch."""
        for route in routes:
            for status in _WATCHED_STATUSES:
                self._requests.labels(route, status)

    def count(self, route: str, status: int, error_code: str | None, times: int = 1) -> None:
        self._requests.labels(route, status).inc(times)
        if error_code:
            self._errors.labels(error_code).inc(times)


def _codes(error: type[ServiceError]) -> Iterator[str]:
    yield error.code
    for kind in error.__subclasses__():
        yield from _codes(kind)


class ProcessMetrics(Collector):
    """Prometheus's `process_*` metrics, added up over all the processes of the server."""

    def __init__(self, children: Callable[[], Iterable[int]]) -> None:
        self._children, self._own = children, ProcessCollector(registry=None)
        self._cpu_seconds: dict[int, float] = {}  # of each child, at the last scrape
        self._cpu_total = 0.0  # of all children, also the dead, so that it never falls

    def collect(self) -> Iterable[Metric]:
        children = {pid: _process_values(pid) for pid in self._children()}
        before = self._cpu_seconds
        self._cpu_seconds = {p: each.get(_CPU, before.get(p, 0)) for p, each in children.items()}
        for pid, seconds in self._cpu_seconds.items():
            self._cpu_total += max(seconds - before.get(pid, 0), 0)
        added = {name: sum(each.get(name, 0) for each in children.values()) for name in _MEMORY}
        added[_CPU] = self._cpu_total
        for family in self._own.collect():
            family.samples = [
                s._replace(value=s.value + added.get(s.name, 0)) for s in family.samples
            ]
            yield family


def _process_values(pid: int) -> dict[str, float]:
    families = ProcessCollector(pid=lambda: pid, registry=None).collect()
    return {sample.name: sample.value for family in families for sample in family.samples}
