"""Whether the predicted classes come in other shares than among the validation images.

That is no drift: each image may be as usual as ever. But some classes are flagged more often than
others, so the flags' limit must follow the mix.
"""

import math
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from pydantic import BaseModel, Field
from scipy.special import rel_entr

from ....models.base.arrays import Bools, Ints
from ....models.head.ood.conformal import Reference, is_flagged

_KEPT = 4096
_LISTED = 10
# It bounds the chance that one look at usual traffic finds any class moved.
_FALSE_ALARM = 0.001
# A class's odds must change by this factor, however sure a smaller change is.
_LEAST_FACTOR = 1.5
_DEVIATIONS = 2.5


class MovedClass(BaseModel):
    label: str
    class_index: int
    usual_share: float = Field(description="Among the validation images.")
    share: float


class ClassMix(BaseModel):
    changed: bool
    images: int = Field(description="The window's newest that were judged, one of each burst.")
    moved: list[MovedClass] = Field(description=f"Up to {_LISTED} classes, the surest first.")
    ood_rate_allowance: float = Field(description="What this mix adds to the flags' bound.")


class UsualMix:
    def __init__(self, reference: Reference, classes: Sequence[str], rate: float) -> None:
        assert reference.predicted is not None
        self._classes = classes
        self._counts = np.bincount(reference.predicted, minlength=len(classes))
        flagged = is_flagged(reference.p_values(reference.scores, reference.predicted), rate)
        flags = np.bincount(reference.predicted, flagged, len(classes))
        # Two made-up images each, so that a class with few or none is never taken for known.
        self._rates = (flags + 2 * rate) / (self._counts + 2)
        cautious = (flags + 1) / (self._counts + 2)
        self._variances = cautious * (1 - cautious) / (self._counts + 3)

    def compare(self, predicted: Ints, flagged: Bools) -> ClassMix:
        """A G-test of each class against the rest. The validation set is a sample too."""
        if not len(predicted):
            return ClassMix(changed=False, images=0, moved=[], ood_rate_allowance=0)
        both = np.stack([self._counts, np.bincount(predicted, minlength=len(self._classes))])
        sizes = both.sum(axis=1, keepdims=True)
        shares, pooled = both / sizes, both.sum(axis=0) / sizes.sum()
        evidence = (sizes * (rel_entr(shares, pooled) + rel_entr(1 - shares, 1 - pooled))).sum(0)
        usual, now = shares
        odds = np.stack([now * (1 - usual), usual * (1 - now)])
        is_large = odds.max(axis=0) >= _LEAST_FACTOR * odds.min(axis=0)
        found = np.flatnonzero(is_large & (evidence > math.log(len(usual) / _FALSE_ALARM)))
        moved = [
            MovedClass(label=self._classes[c], class_index=c, usual_share=usual[c], share=now[c])
            for c in found[np.argsort(-evidence[found])][:_LISTED].tolist()
        ]
        rise = (now - usual) @ self._rates
        rise += _DEVIATIONS * math.sqrt((now - usual) ** 2 @ self._variances)
        # Outliers crowd into one class too, and must not excuse their own flags.
        is_excuse = moved and flagged.mean() < 0.5
        return ClassMix(
            changed=bool(moved),
            images=len(predicted),
            moved=moved,
            ood_rate_allowance=max(rise, 0) if is_excuse else 0,
        )


class _Ring:
    def __init__(self) -> None:
        self.added = 0
        self.classes, self.times = array("i", [0]) * _KEPT, array("d", [-math.inf]) * _KEPT
        self.flagged = bytearray(_KEPT)


class RecentClasses:
    """The newest predicted classes of each source, and under None of all together.

    Their memory is the same for any number of classes.
    """

    def __init__(self, burst: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._burst, self._clock = math.ceil(burst), clock
        self._seen = defaultdict[str, int](int)
        self._rings = defaultdict[str | None, _Ring](_Ring)

    def add(self, source: str, class_index: int, *, flagged: bool) -> None:
        self._seen[source] += 1
        if self._seen[source] % self._burst:
            return
        now = self._clock()
        for ring in (self._rings[source], self._rings[None]):
            at = ring.added % _KEPT
            ring.classes[at], ring.times[at], ring.flagged[at] = class_index, now, flagged
            ring.added += 1

    def within(self, seconds: int, source: str | None) -> tuple[Ints, Bools]:
        """Those images' classes and flags."""
        if (ring := self._rings.get(source)) is None:
            return np.zeros(0, int), np.zeros(0, bool)
        # From a whole second, as the window of counts starts.
        rows = np.array(ring.times) >= int(self._clock()) - seconds + 1
        return np.array(ring.classes, int)[rows], np.array(ring.flagged, bool)[rows]
