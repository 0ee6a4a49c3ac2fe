"""What /metrics reports of images, versions, requests and processes, in a bounded number of series.

Everything is counted on the event loop, where scrapes run too. So a scrape never sees an image in
one series but not yet in another. Every series starts at 0, since rate() cannot see the rise of
one that was absent before.
"""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Generic, TypeVar, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...models.base.arguments import UNNAMED
from ...models.base.choices import Decision, ReviewReason
from ...models.base.errors import ImageError, ImageTooLargeError
from ...models.head.accuracy import AccuracyEstimator
from ...models.head.reasons import REASONS
from ...models.io.archives import ArchiveError, ArchiveTooLargeError
from ...models.predictor import Predictor
from ..base.errors import ClientLeftError, DeadlineError, ServiceError, ShuttingDownError
from ..inference.items import Scored
from ..registry.catalog import Models

VERSION = ("model", "version")
HEAD = (*VERSION, "head")  # the source whose head it is, or empty for the bundle's own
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
_ESTIMATOR_CONSTANTS = {
    "accuracy": "Accuracy on the validation images.",
    "squared_confidence": "Mean squared confidence on the validation images.",
    "slope": "Accuracy lost for each unit by which the mean squared confidence falls.",
    "crowding_slope": "Accuracy lost for each unit of predictions that move to other classes.",
    "base_spread": "The squared half-width of the estimate's interval where nothing has fallen.",
    "spread_slope": "What the square of its reach upwards gains for each unit of accuracy lost.",
}
_WATCHED_STATUSES = (200, 429, 500, 503, 504)
_CPU = "process_cpu_seconds_total"
_MEMORY = ("process_resident_memory_bytes", "process_virtual_memory_bytes")

VersionKey = tuple[str, str]  # model, version
T = TypeVar("T")

new_counter = partial(Counter, namespace=_NAMESPACE, registry=None)
_new_gauge = partial(Gauge, namespace=_NAMESPACE, registry=None)
_new_histogram = partial(Histogram, namespace=_NAMESPACE, registry=None)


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

    def __init__(self, models: Models, sources: SourceLabels, max_classes: int) -> None:
        self._models, self._sources, self._max_classes = models, sources, max_classes
        self._metrics = _Metrics()
        self._series = SeriesByVersion[_VersionSeries](self._metrics.all(), models.loaded)
        self._follow_models()

    def versions(self) -> Collection[VersionKey]:
        """Those whose series are kept."""
        return self._series.kept

    def observe(self, predictor: Predictor, batch: Sequence[Scored]) -> None:
        self._open(predictor).add(batch, self._sources)

    def count_errors(self, predictor: Predictor, source: str, codes: Sequence[str]) -> None:
        self._sources.label(source)  # Its series start now, at 0.
        series = self._open(predictor)
        for code in codes:
            self._metrics.image_errors.labels(*series.key, code).inc()

    def collect(self) -> Iterator[Metric]:
        self._follow_models()
        for series in self._series.kept.values():
            for source in self._sources.labels:
                series.of_source(source)
        yield from self._series.collect()

        models, rollouts = self._models, self._models.rollouts()
        roles = dict.fromkeys(models.loaded(), "pinned")
        roles |= {(each.name, each.version): "candidate" for each in models.candidates()}
        roles |= {(each.name, each.version): "serving" for each in models}
        engines = {each.key: (each.engine, each.device) for each in self._series.kept.values()}
        for each in models.candidates():  # A shadow has no series of its own.
            engines[each.name, each.version] = each.engine.name, str(each.engine.device)
        yield gauge(
            "model_info",
            "1 for each version in memory.",
            (*VERSION, "engine", "device", "role"),
            {(*key, *engines[key], role): 1 for key, role in roles.items() if key in engines},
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

    def _follow_models(self) -> None:
        for predictor in self._models:
            self._open(predictor)

    def _open(self, predictor: Predictor) -> "_VersionSeries":
        def start() -> _VersionSeries:
            self._sources.add_heads(predictor.source_heads)
            return _VersionSeries(self._metrics, predictor, self._max_classes)

        return self._series.open((predictor.name, predictor.version), start)


class _Metrics:
    """The names, help texts and labels of those that have series for each version."""

    def __init__(self) -> None:
        by_traffic, by_reason = (*VERSION, "traffic", "source"), (*VERSION, "source", "reason")
        self.images = new_counter("predictions", "Images scored.", by_traffic)
        self.flags = new_counter(
            "ood_flags",
            "Images flagged as out of distribution, at the bundle's own false-flag rate.",
            by_traffic,
        )
        self.reasons = new_counter(
            "ood_reasons",
            "Live images flagged at the bundle's own false-flag rate, once for each of their "
            "reasons.",
            by_reason,
        )
        self.decisions = new_counter(
            "decisions",
            "Live images by the decision that the caller got.",
            (*VERSION, "source", "decision"),
        )
        self.reviews = new_counter(
            "reviews", "Live images whose decision was review, by their review_reason.", by_reason
        )
        self.classes = new_counter(
            "predicted_classes", "Live images by predicted class.", (*VERSION, "class_name")
        )
        self.image_errors = new_counter(
            "image_errors", "Live images that got an error for an answer.", (*VERSION, "code")
        )
        self.confidence = _new_histogram(
            "confidence", "Calibrated confidence of live images.", VERSION, buckets=_CONFIDENCES
        )
        self.p_value = _new_histogram(
            "ood_p_value", "OOD p-values of live images.", VERSION, buckets=_P_VALUES
        )
        self.set_size = _new_histogram(
            "prediction_set_size",
            "Classes in a live image's prediction set.",
            VERSION,
            buckets=_SET_SIZES,
        )
        self.batch_size = _new_histogram(
            "batch_size", "Images scored together, live or of jobs.", VERSION, buckets=_BATCH_SIZES
        )
        self.stages = _new_histogram(
            "stage_duration_seconds",
            "Time that a live image spent in each stage.",
            (*VERSION, "stage"),
            buckets=_SECONDS,
        )
        self.false_flag_rate = _new_gauge(
            "false_flag_rate",
            "The share of in-distribution images that the bundle is set to flag.",
            VERSION,
        )
        self.calibration_images = _new_gauge(
            "calibration_images", "Held-out images that the OOD p-values are ranked among.", HEAD
        )

        # What the recording rules estimate the accuracy from.
        self.squared_confidence = new_counter(
            "squared_confidence", "The sum of live images' squared confidences.", (*HEAD, "source")
        )
        self.estimator_classes = new_counter(
            "accuracy_estimator_predictions",
            "Live images by predicted class, for an estimator that reads the classes.",
            (*HEAD, "source", "class_index"),
        )
        self.class_share = _new_gauge(
            "accuracy_estimator_class_share",
            "Each class's share of the predictions on the validation images.",
            (*HEAD, "class_index"),
        )
        self.constants = {
            name: _new_gauge(f"accuracy_estimator_{name}", help, HEAD)
            for name, help in _ESTIMATOR_CONSTANTS.items()
        }

    def all(self) -> list[Counter | Gauge | Histogram]:
        single = [each for each in vars(self).values() if each is not self.constants]
        return [*single, *self.constants.values()]


class _VersionSeries:
    """Looked up once, and not for each image. It outlives its predictor, so must not hold it."""

    def __init__(self, metrics: _Metrics, predictor: Predictor, max_classes: int) -> None:
        self.key = key = predictor.name, predictor.version
        self.engine, self.device = predictor.engine.name, str(predictor.engine.device)
        self.decides = predictor.manifest.settings.max_error is not None
        self.estimators: dict[str, AccuracyEstimator | None] = {}  # by the source of each head
        self._metrics, self._sources = metrics, dict[str, _SourceSeries]()

        metrics.false_flag_rate.labels(*key).set(predictor.false_flag_rate)
        for head in (UNNAMED, *predictor.source_heads):
            self._describe_head(head, predictor.for_source(head))
        for error in _IMAGE_ERRORS:
            metrics.image_errors.labels(*key, error.code)
        self._not_live = {
            traffic: [
                each.labels(*key, traffic, UNNAMED) for each in (metrics.images, metrics.flags)
            ]
            for traffic in ("job", "pinned", "trial")
        }
        # The first classes, whatever the traffic: only so do all replicas pick the same ones.
        labels = class_labels(predictor.manifest.with_all_classes().classes)
        labels[max_classes:] = [OTHER_CLASSES] * len(labels[max_classes:])
        self._classes = [metrics.classes.labels(*key, label) for label in labels]
        self._batch_size = metrics.batch_size.labels(*key)
        self._histograms = [
            *(
                each.labels(*key)
                for each in (metrics.confidence, metrics.p_value, metrics.set_size)
            ),
            *(metrics.stages.labels(*key, stage) for stage in _STAGES),
        ]

    def of_source(self, label: str) -> "_SourceSeries":
        if label not in self._sources:
            self._sources[label] = _SourceSeries(self._metrics, self, label)
        return self._sources[label]

    def add(self, batch: Sequence[Scored], sources: SourceLabels) -> None:
        self._batch_size.observe(len(batch))
        for image in batch:
            if image.traffic == "pinned":
                sources.label(image.source)  # Its series start now, at 0.
            if image.traffic != "live":
                images, flags = self._not_live[image.traffic]
                images.inc()
                flags.inc(image.is_flagged)
                continue
            self.of_source(sources.label(image.source)).add(image)
            self._classes[image.class_index].inc()
            values = image.confidence, image.p_value, image.set_size, *image.seconds
            for histogram, value in zip(self._histograms, values, strict=True):
                histogram.observe(value)

    def _describe_head(self, head: str, view: Predictor) -> None:
        metrics, labels = self._metrics, (*self.key, head)
        metrics.calibration_images.labels(*labels).set(len(view.head.flag.reference.scores))
        self.estimators[head] = estimator = view.manifest.accuracy_estimator
        if estimator:
            for index, share in enumerate(estimator.class_shares):
                metrics.class_share.labels(*labels, index).set(share)
            for name, constant in metrics.constants.items():
                constant.labels(*labels).set(getattr(estimator, name))


class _SourceSeries:
    """One version's live images from one source."""

    def __init__(self, metrics: _Metrics, version: _VersionSeries, source: str) -> None:
        def each_of(metric: Counter, values: Iterable[str]) -> dict[str | None, Counter]:
            return {value: metric.labels(*version.key, source, value) for value in values}

        self._images = metrics.images.labels(*version.key, "live", source)
        self._flags = metrics.flags.labels(*version.key, "live", source)
        self._reasons = each_of(metrics.reasons, REASONS)
        self._decisions = each_of(metrics.decisions, get_args(Decision) if version.decides else ())
        self._reviews = each_of(metrics.reviews, get_args(ReviewReason) if version.decides else ())
        self._squared_confidence, self._classes = None, list[Counter]()
        head = source if source in version.estimators else UNNAMED
        if estimator := version.estimators[head]:
            labels, indices = (*version.key, head, source), range(len(estimator.class_shares))
            self._squared_confidence = metrics.squared_confidence.labels(*labels)
            self._classes = [metrics.estimator_classes.labels(*labels, at) for at in indices]

    def add(self, image: Scored) -> None:
        self._images.inc()
        if image.is_flagged:
            self._flags.inc()
            for reason in image.reasons:
                self._reasons[reason].inc()
        if decision := self._decisions.get(image.decision):
            decision.inc()
        if review := self._reviews.get(image.review_reason):
            review.inc()
        if self._squared_confidence:
            self._squared_confidence.inc(image.confidence**2)
        if image.class_index < len(self._classes):
            self._classes[image.class_index].inc()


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
