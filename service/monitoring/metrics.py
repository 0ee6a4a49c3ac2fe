"""What /metrics reports.

Everything is counted in plain numbers on the event loop, where scrapes run too. That needs no
lock, and a scrape never sees an image in one series but not yet in another.

A histogram that costs a search and two additions to fill.

The numbers of one version of a model.

The names, labels and help texts of the metrics, made afresh at each scrape.

The metric label that a camera's or client's name becomes, of which there must be few.

The metrics of scored images, and which versions keep their series.

Prometheus's usual `process_*` metrics, added up over all the processes of the server.

Whole requests, counted by route and status and by error code.
"""

from bisect import bisect_left
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, product
from operator import attrgetter
from typing import get_args

from prometheus_client import ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ...models.base.arguments import UNNAMED
from ...models.base.choices import Decision, ReviewReason
from ...models.base.errors import ImageError, ImageTooLargeError
from ...models.head.accuracy import MOST_CROWDING_CLASSES
from ...models.head.reasons import REASONS
from ...models.predictor import Predictor
from ..base.errors import ClientLeftError, DeadlineError, ServiceError, ShuttingDownError
from ..inference.capacity import Admission
from ..inference.items import Scored
from ..registry.catalog import Models


class Histogram:
    __slots__ = ("_counts", "_edges", "total")

    def __init__(self, edges: Sequence[float]) -> None:
        self._edges = tuple(map(float, edges))
        self._counts = [0] * (len(edges) + 1)
        self.total = 0.0

    def add(self, value: float) -> None:
        self._counts[bisect_left(self._edges, value)] += 1
        self.total += value

    def buckets(self) -> list[tuple[str, float]]:
        """Each edge, and how many values are at or below it."""
        return list(zip([*map(str, self._edges), "+Inf"], accumulate(self._counts), strict=True))


OTHER_CLASSES = "(other classes)"

_TENTHS = tuple(tenth / 10 for tenth in range(1, 10))
_CONFIDENCE_EDGES = (*_TENTHS, 0.95, 0.99, 1)
_P_VALUE_EDGES = (0.001, 0.005, 0.01, 0.02, 0.05, *_TENTHS, 1)
_SET_SIZE_EDGES = (0, 1, 2, 3, 5, 10, 20, 50, 100)
_BATCH_SIZE_EDGES = tuple(2**power for power in range(9))
_SECONDS_EDGES = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60),
)
_STAGES = ("queue", "decode", "inference", "total")
_IMAGE_ERRORS = (
    *(ImageError, ImageTooLargeError),
    *(ClientLeftError, DeadlineError, ServiceError, ShuttingDownError),
)


class Series:
    """Outlives its predictor, and so must not hold it."""

    def __init__(self, predictor: Predictor, max_classes: int) -> None:
        self.engine, self.device = predictor.engine.name, str(predictor.engine.device)
        self.false_flag_rate = predictor.false_flag_rate
        # By the source of each head. The bundle's own has no name.
        heads = {name: predictor.for_source(name) for name in (UNNAMED, *predictor.source_heads)}
        self.calibration_images = {
            name: len(each.head.flag.reference.scores) for name, each in heads.items()
        }
        self.estimators = {name: each.manifest.accuracy_estimator for name, each in heads.items()}
        self.decides = predictor.manifest.settings.max_error is not None

        # By traffic and source. Not Counters, whose items take twice as long to set.
        self.images = defaultdict[tuple[str, str], int](int)
        self.flags = defaultdict[tuple[str, str], int](int)
        # Of live images, by source.
        self.reasons = defaultdict[tuple[str, str], int](int)
        self.decisions = defaultdict[tuple[str, str], int](int)
        self.reviews = defaultdict[tuple[str, str], int](int)
        self.squared_confidence = defaultdict[str, float](float)
        self.estimator_classes = defaultdict[tuple[str, int], int](int)
        self.image_errors = Counter({error.code: 0 for error in _IMAGE_ERRORS})
        self.confidence = Histogram(_CONFIDENCE_EDGES)
        self.p_value = Histogram(_P_VALUE_EDGES)
        self.set_size = Histogram(_SET_SIZE_EDGES)
        self.batch_size = Histogram(_BATCH_SIZE_EDGES)
        self.stages = {stage: Histogram(_SECONDS_EDGES) for stage in _STAGES}
        classes = predictor.manifest.with_all_classes().classes
        self._class_labels = class_labels(classes)[:max_classes]
        self._by_class = [0] * len(classes)

    def head(self, label: str) -> str:
        return label if label in self.estimators else UNNAMED

    def add_batch(self, batch: Sequence[Scored], label: Callable[[str], str]) -> None:
        self.batch_size.add(len(batch))
        for image in batch:
            source = label(image.source) if image.traffic in ("live", "pinned") else UNNAMED
            key = (image.traffic, source if image.traffic == "live" else UNNAMED)
            self.images[key] += 1
            self.flags[key] += image.is_flagged
            if image.traffic != "live":
                continue
            for reason in image.reasons:
                self.reasons[source, reason] += 1
            if image.decision:
                self.decisions[source, image.decision] += 1
            if image.review_reason:
                self.reviews[source, image.review_reason] += 1
            self.squared_confidence[source] += image.confidence**2
            if image.class_index < MOST_CROWDING_CLASSES:
                self.estimator_classes[source, image.class_index] += 1
            self._by_class[image.class_index] += 1
            self.confidence.add(image.confidence)
            self.p_value.add(image.p_value)
            self.set_size.add(image.set_size)
            for stage, seconds in zip(self.stages.values(), image.seconds, strict=True):
                stage.add(seconds)

    def classes(self) -> dict[str, int]:
        """The first classes, whatever the traffic: only so do all replicas pick the same ones."""
        counts = dict(zip(self._class_labels, self._by_class, strict=False))
        if rest := self._by_class[len(counts) :]:
            counts[OTHER_CLASSES] = sum(rest)
        return counts


def class_labels(classes: Sequence[str]) -> list[str]:
    """A different label for each class: its name, with its index where the name is not enough."""
    uses = Counter([*classes, OTHER_CLASSES, ""])
    labels = []
    for index, name in enumerate(classes):
        label = name
        if uses[name] > 1:
            while label in uses:
                label = f"{label} #{index}".lstrip()
            uses[label] = 1
        labels.append(label)
    return labels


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


OTHER = "other"


class SourceLabels:
    """Those that are allowed, or with no such list the first `limit` that are seen.

    A source with a head of its own has a label beside those, so that no label mixes two heads.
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
        yield from of_images(self._series, self._sources.labels)
        yield from of_verdicts(self._series, self._sources.labels)
        yield from of_accuracy(self._series, self._sources.labels)
        yield from of_models(self._series, self._models)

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


_CPU = "process_cpu_seconds_total"
_SUMMED = ("process_resident_memory_bytes", "process_virtual_memory_bytes")


class ProcessMetrics(Collector):
    def __init__(self, children: Callable[[], Iterable[int]]) -> None:
        self._children, self._own = children, ProcessCollector(registry=None)
        self._cpu_seconds: dict[int, float] = {}  # of each child, at the last scrape
        self._cpu_total = 0.0  # of all children, also the dead, so that it never falls

    def collect(self) -> Iterable[Metric]:
        children = {pid: _values(pid) for pid in self._children()}
        before = self._cpu_seconds
        self._cpu_seconds = {p: each.get(_CPU, before.get(p, 0)) for p, each in children.items()}
        self._cpu_total += sum(
            max(now - before.get(p, 0), 0) for p, now in self._cpu_seconds.items()
        )
        added = {name: sum(each.get(name, 0) for each in children.values()) for name in _SUMMED}
        added[_CPU] = self._cpu_total
        for family in self._own.collect():
            family.samples = [
                s._replace(value=s.value + added.get(s.name, 0)) for s in family.samples
            ]
            yield family


def _values(pid: int) -> dict[str, float]:
    families = ProcessCollector(pid=lambda: pid, registry=None).collect()
    return {sample.name: sample.value for family in families for sample in family.samples}


_WATCHED_STATUSES = (200, 429, 500, 503, 504)


class RequestMetrics(Collector):
    def __init__(self) -> None:
        self._requests = Counter[tuple[str, int]]()
        codes = [ImageError.code, ImageTooLargeError.code, *_codes(ServiceError)]
        self._errors = Counter(dict.fromkeys(sorted(codes), 0))

    def watch(self, routes: Iterable[str]) -> None:
        """What alerts watch starts at 0, so that rate() sees the very first failure."""
        self._requests.update({(r, status): 0 for r in routes for status in _WATCHED_STATUSES})

    def count(self, route: str, status: int, error_code: str | None, times: int = 1) -> None:
        self._requests[route, status] += times
        if error_code:
            self._errors[error_code] += times

    def collect(self) -> Iterator[Metric]:
        requests = {(route, str(status)): n for (route, status), n in self._requests.items()}
        yield counter("requests_total", "Requests answered.", ("route", "status"), requests)
        errors = {(code,): count for code, count in self._errors.items()}
        yield counter("errors_total", "Requests that failed or were refused.", ("code",), errors)


def _codes(error: type[ServiceError]) -> Iterator[str]:
    yield error.code
    for kind in error.__subclasses__():
        yield from _codes(kind)
