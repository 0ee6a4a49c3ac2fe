"""Both versions' answers to the latest images, with their labels, and sums over all images."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from ....models.bundle.manifest import Manifest
from ....models.comparison.versions import (
    NO_CLASS,
    UNLABELLED,
    Answers,
    Sample,
    changed_heads,
    shared_classes,
)
from ...inference.observations import Pair

# Feedback counts if it comes within so many images. Each takes about 300 bytes.
_REMEMBERED = 50_000
_MOST_OLDER_LABELS = 10_000
_MOST_EARLY_LABELS = 2000
# Of the sources with no head, the busiest are judged one by one, and the others together.
_MOST_SOURCES = 100
_ANSWER = np.dtype(list(zip(Answers._fields, ("i4", "f8", "?", "?"), strict=True)))
_ROW = np.dtype(
    [
        ("serving", _ANSWER),
        ("candidate", _ANSWER),
        ("label", "i4"),
        ("has_taught", "?"),
        ("source", "i8"),  # the hash of its name
    ]
)


@dataclass
class Side:
    """Sums of one version."""

    flags: int = 0
    reviews: int = 0
    confidence: float = 0


class Tally:
    """Classes are numbered in one list: the candidate's, and then those that it lacks."""

    def __init__(self, serving: Manifest, candidate: Manifest) -> None:
        self.changed_heads = changed_heads(serving, candidate)
        self._with_heads = {*serving.heads, *candidate.heads}
        old, new = (each.with_all_classes().classes for each in (serving, candidate))
        self.classes, of_old = shared_classes(new, old)
        self._of_serving: list[int] = of_old.tolist()
        self._by_name = {name: at for at, name in reversed(list(enumerate(self.classes)))}
        self.images = self.dropped = self.failed = 0
        self.serving, self.candidate = Side(), Side()
        self.differences = Counter(labels=0, flags=0, decisions=0)
        # A ring of the latest images, and behind it one of older images that have a label.
        self._rows = np.zeros(_REMEMBERED + _MOST_OLDER_LABELS, _ROW)
        self._sources = [""] * len(self._rows)
        self._ids: list[str | None] = [None] * len(self._rows)
        self._places: dict[str, int] = {}
        self._older = 0
        # Labels for images that are not here: the shadow may still be at work on them.
        self._early = OrderedDict[str, tuple[int | None, str | None]]()

    def __contains__(self, id: object) -> bool:
        return id in self._places

    def head_of(self, source: str | None) -> str:
        """The key that its heads have in `changed_heads`, if they have changed."""
        return source if source is not None and source in self._with_heads else ""

    def add(self, pair: Pair) -> None:
        old = pair.serving._replace(class_index=self._of_serving[pair.serving.class_index])
        new, place = pair.candidate, self.images % _REMEMBERED
        self.images += 1
        self.differences["labels"] += old.class_index != new.class_index
        self.differences["flags"] += old.is_flagged != new.is_flagged
        self.differences["decisions"] += old.decision != new.decision
        for side, answer in ((self.serving, old), (self.candidate, new)):
            side.flags += answer.is_flagged
            side.reviews += answer.decision == "review"
            side.confidence += answer.confidence
        if (leaving := self._ids[place]) and self._rows["label"][place] != UNLABELLED:
            later = _REMEMBERED + self._older % _MOST_OLDER_LABELS
            self._older += 1
            self._put(later, leaving, self._sources[place], self._rows[place])
            self._ids[place] = None
        answers = ((*each[:3], each.decision == "accept") for each in (old, new))
        row = *answers, UNLABELLED, pair.has_taught, hash(pair.source)
        self._put(place, pair.id, pair.source, row)
        if pair.id in self._early:
            self.label(pair.id, *self._early.pop(pair.id))

    def label(self, id: str, class_index: int | None, name: str | None) -> None:
        """None stands for none of the classes. A later label replaces an earlier one."""
        if (place := self._places.get(id)) is None:
            self._early[id] = class_index, name
            if len(self._early) > _MOST_EARLY_LABELS:
                self._early.popitem(last=False)
        elif not self._rows["has_taught"][place]:  # That one counts through the trial.
            # By index where that agrees with the name, since two classes may have one name.
            agrees = class_index is not None and self.classes[class_index : class_index + 1] == [
                name
            ]
            truth = class_index if agrees else self._by_name.get(name or "", NO_CLASS)
            self._rows["label"][place] = truth

    def unlabel(self, id: str) -> None:
        self._early.pop(id, None)
        if (place := self._places.get(id)) is not None:
            self._rows["label"][place] = UNLABELLED

    def labelled(self) -> tuple[Answers, Answers, np.ndarray]:
        """The serving version's answers, the candidate's, and the labels."""
        places = self._filled()
        return self._answers(places[self._rows["label"][places] != UNLABELLED])

    def samples(self, stopped: Collection[str]) -> Iterator[tuple[str, Sample]]:
        """Each source's images, with the key of their heads in `changed_heads`."""
        places = self._filled()
        places = places[np.argsort(self._rows["source"][places], kind="stable")]
        hashes, starts, counts = np.unique(
            self._rows["source"][places], return_index=True, return_counts=True
        )
        is_alone = np.isin(hashes, list(map(hash, self._with_heads)))
        is_alone[np.argsort(np.where(is_alone, 0, -counts))[:_MOST_SOURCES]] = True
        groups: list[tuple[str | None, Collection[int]]] = [
            (self._sources[places[start]], places[start : start + count])
            for start, count in zip(starts[is_alone], counts[is_alone], strict=True)
        ]
        groups.append((None, places[~np.repeat(is_alone, counts)]))
        for source, rows in groups:
            key = self.head_of(source)
            if len(rows) and (heads := self.changed_heads.get(key)):
                yield key, Sample(source, *heads, *self._answers(rows), source in stopped)

    def _filled(self) -> np.ndarray:
        older = _REMEMBERED + np.arange(min(self._older, _MOST_OLDER_LABELS))
        return np.append(np.arange(min(self.images, _REMEMBERED)), older)

    def _answers(self, places: Collection[int]) -> tuple[Answers, Answers, np.ndarray]:
        places = np.asarray(places)
        old, new = (
            Answers(*(self._rows[role][name][places] for name in Answers._fields))
            for role in ("serving", "candidate")
        )
        return old, new, self._rows["label"][places]

    def _put(self, place: int, id: str, source: str, row: object) -> None:
        if leaving := self._ids[place]:
            self._places.pop(leaving, None)
        self._rows[place], self._sources[place], self._ids[place] = row, source, id
        self._places[id] = place
