"""Sums over the images that both versions have scored."""

from collections import OrderedDict
from dataclasses import dataclass, field

from ...inference.observations import Answer, Pair

# Feedback counts if it comes within so many images. Each takes about 400 bytes.
_REMEMBERED = 50_000
_MOST_EARLY_LABELS = 2000
BINS = 10


@dataclass
class Side:
    """Of one version."""

    flags: int = 0
    flags_alone: int = 0  # that the other version did not raise
    reviews: int = 0
    confidence: float = 0
    # Of the labelled images.
    correct: int = 0
    correct_alone: int = 0
    accepted: int = 0
    accepted_wrongly: int = 0
    squared_error: float = 0  # of the confidence, against whether the answer was right
    overconfidence: list[float] = field(default_factory=lambda: [0.0] * BINS)  # by confidence


@dataclass
class Tally:
    has_same_classes: bool
    images: int = 0
    dropped: int = 0
    failed: int = 0
    other_labels: int = 0
    other_decisions: int = 0
    labelled: int = 0
    named: int = 0  # of those, the ones with a class
    squared_error_gaps: float = 0  # the sum of (candidate's − serving one's)², for their noise
    serving: Side = field(default_factory=Side)
    candidate: Side = field(default_factory=Side)
    _pairs: OrderedDict[str, Pair] = field(default_factory=OrderedDict)
    _truths: dict[str, int | str | None] = field(default_factory=dict)
    # Labels for images that are not here: the shadow may still be at work on them.
    _early: OrderedDict[str, tuple[int | None, str | None]] = field(default_factory=OrderedDict)

    def add(self, pair: Pair) -> None:
        self.images += 1
        self.other_labels += self._class(pair.serving) != self._class(pair.candidate)
        self.other_decisions += pair.serving.decision != pair.candidate.decision
        for side, own, other in self._sides(pair):
            side.flags += own.is_flagged
            side.flags_alone += own.is_flagged and not other.is_flagged
            side.reviews += own.decision == "review"
            side.confidence += own.confidence
        self._pairs[pair.id] = pair
        if pair.id in self._early:
            self.label(pair.id, *self._early.pop(pair.id))
        if len(self._pairs) > _REMEMBERED:
            self._truths.pop(self._pairs.popitem(last=False)[0], None)

    def label(self, id: str, class_index: int | None, name: str | None) -> None:
        """None stands for none of the classes. A later label replaces an earlier one."""
        if pair := self._pairs.get(id):
            if id in self._truths:
                self._count(pair, self._truths[id], -1)
            self._truths[id] = class_index if self.has_same_classes else name
            self._count(pair, self._truths[id], 1)
        else:
            self._early[id] = class_index, name
            if len(self._early) > _MOST_EARLY_LABELS:
                self._early.popitem(last=False)

    def unlabel(self, id: str) -> None:
        self._early.pop(id, None)
        if id in self._truths:
            self._count(self._pairs[id], self._truths.pop(id), -1)

    def _count(self, pair: Pair, truth: int | str | None, sign: int) -> None:
        self.labelled += sign
        self.named += sign * (truth is not None)
        errors = []
        for side, own, other in self._sides(pair):
            is_right = self._class(own) == truth
            side.correct += sign * is_right
            side.correct_alone += sign * (is_right and self._class(other) != truth)
            side.accepted += sign * (own.decision == "accept")
            side.accepted_wrongly += sign * (own.decision == "accept" and not is_right)
            errors.append((own.confidence - is_right) ** 2)
            side.squared_error += sign * errors[-1]
            side.overconfidence[min(int(own.confidence * BINS), BINS - 1)] += sign * (
                own.confidence - is_right
            )
        self.squared_error_gaps += sign * (errors[1] - errors[0]) ** 2

    def _sides(self, pair: Pair) -> list[tuple[Side, Answer, Answer]]:
        return [
            (self.serving, pair.serving, pair.candidate),
            (self.candidate, pair.candidate, pair.serving),
        ]

    def _class(self, answer: Answer) -> int | str:
        """By index where that means the same, since two classes may have one name."""
        return answer.class_index if self.has_same_classes else answer.label
