"""The numbers of one version of a model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from ....models.base.errors import ImageError, ImageTooLargeError
from ....models.base.source_names import UNNAMED
from ....models.head.accuracy import MOST_CROWDING_CLASSES
from ....models.predictor import Predictor
from ...base.errors import ClientLeftError, DeadlineError, ServiceError, ShuttingDownError
from ...inference.observations import Scored
from .histogram import Histogram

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
