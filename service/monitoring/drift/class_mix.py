"""Whether the predicted classes come in other shares than among the validation images.

That is no drift: each image may be as usual as ever. But some classes are flagged more often than
others, so the flags' limit must follow the mix.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from scipy.special import rel_entr

from ....models.base.arrays import Ints
from ....models.head.ood.conformal import Reference, is_flagged

# For windows of up to so many seconds, the step that their start is rounded down to.
_STEPS = {300: 10, 3600: 300, 86400: 3600, 7 * 86400: 86400}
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

    @staticmethod
    def blend(parts: Sequence[tuple["UsualMix", int]]) -> "UsualMix":
        """What is usual where each of several heads has answered so many images."""
        mixes, images = zip(*parts, strict=True)
        weights, sizes = np.divide(images, sum(images)), [mix._counts.sum() for mix in mixes]
        counts, rates, variances = np.stack([[m._counts, m._rates, m._variances] for m in mixes], 1)
        shares = counts * (weights / sizes)[:, None]
        within_class = (shares + 1e-12) / (shares + 1e-12).sum(axis=0)
        blend = copy(mixes[0])
        # As many validation images as would give the shares the same variance.
        blend._counts = shares.sum(axis=0) / (weights**2 / sizes).sum()
        blend._rates = (within_class * rates).sum(axis=0)
        blend._variances = (within_class**2 * variances).sum(axis=0)
        return blend

    def compare(self, counts: Ints, flags: int, burst: float = 1) -> ClassMix:
        """A G-test of each class against the rest. The validation set is a sample too."""
        if not counts.any():
            return ClassMix(changed=False, moved=[], ood_rate_allowance=0)
        both = np.stack([self._counts, counts / burst])
        sizes = both.sum(axis=1, keepdims=True)
        shares, pooled = both / sizes, both.sum(axis=0) / sizes.sum()
        evidence = (sizes * (rel_entr(shares, pooled) + rel_entr(1 - shares, 1 - pooled))).sum(0)
        usual, now = shares
        odds = np.stack([now * (1 - usual), usual * (1 - now)])
        is_large = odds.max(axis=0) >= _LEAST_FACTOR * odds.min(axis=0)
        found = np.flatnonzero(is_large & (evidence > math.log(len(usual) / _FALSE_ALARM)))
        moved = [
            MovedClass(label=self._classes[c], class_index=c, usual_share=usual[c], share=now[c])
            for c in map(int, found[np.argsort(-evidence[found])][:_LISTED])
        ]
        rise = (now - usual) @ self._rates
        rise += _DEVIATIONS * math.sqrt((now - usual) ** 2 @ self._variances)
        # Outliers crowd into one class too, and must not excuse their own flags.
        is_excuse = moved and flags < counts.sum() / 2
        return ClassMix(
            changed=bool(moved),
            moved=moved,
            ood_rate_allowance=max(rise, 0) if is_excuse else 0,
        )


class ClassWindow:
    """One source's counts of each predicted class. As `Window`, in fewer and longer steps."""

    def __init__(self, classes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._due = clock, 0.0
        self._totals = [0] * classes
        self._copies = {
            step: deque[tuple[int, NDArray[np.uint32]]](maxlen=longest // step + 1)
            for longest, step in _STEPS.items()
        }

    def add(self, class_index: int) -> None:
        if (now := self._clock()) >= self._due:
            shortest, totals = min(self._copies), self._wrapped()
            self._due = (now // shortest + 1) * shortest
            for step, copies in self._copies.items():
                if not copies or copies[-1][0] != now // step:
                    copies.append((int(now // step), totals))
        self._totals[class_index] += 1

    def counts(self, seconds: int) -> Ints:
        step = next(step for longest, step in _STEPS.items() if seconds <= longest)
        first, totals = (int(self._clock()) - seconds + 1) // step, self._wrapped()
        before = next((copy for at, copy in self._copies[step] if at >= first), totals)
        return (totals - before).astype(int)

    def _wrapped(self) -> NDArray[np.uint32]:
        """Half the memory. Differences stay right when a total overflows."""
        return np.array(self._totals).astype(np.uint32)
