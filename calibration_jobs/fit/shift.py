"""Make a fitted head shift-aware, from its answers on the spoiled copies."""

from dataclasses import replace

import numpy as np

from ...models.base.arrays import Floats, Ints
from ...models.head.head import Head
from ...models.head.moderation import unusualness
from ...models.head.ood.conformal import Reference
from ...models.head.ood.flag import Flag
from ..base.metrics import auroc
from ..base.rows import Examples, sample_mask
from .moderation import Answers, fit_moderation

# A weight for each signal is all that is fitted, so more probabilities would only slow it.
_MOST_PROBABILITIES = 4_000_000
_FEWEST_ROWS = 500
_FEWEST_ERRORS = 30
# A signal that tells misread copies from clean images this well keeps its whole weight.
_GOOD_AUROC = 0.75


def adapt_to_shift(
    head: Head, clean: Examples, spoiled: Examples, surprises: Floats, predicted: Ints
) -> Head:
    """`surprises` and `predicted` are the head's own, for all of `clean`."""
    answers = _answers(head, spoiled)
    misread = answers.surprises[answers.predicted != answers.labels, : surprises.shape[1]]
    flag = _reweighed(head.flag, surprises, predicted, misread)
    return replace(head, flag=flag, moderation=fit_moderation(_answers(head, clean), answers))


def _answers(head: Head, examples: Examples) -> Answers:
    most = max(_MOST_PROBABILITIES // head.layer.class_count, _FEWEST_ROWS)
    pieces = []
    for batch, labels, pixels in examples.select(sample_mask(len(examples.labels), most)).batches():
        scores = head.score(batch, pixels)
        surprises = unusualness(scores.ood_surprises, scores.reason_strengths)
        pieces.append((scores.probabilities, surprises, scores.class_index, labels))
    return Answers(*map(np.concatenate, zip(*pieces, strict=True)))


def _reweighed(flag: Flag, surprises: Floats, predicted: Ints, misread: Floats) -> Flag:
    """Which signals work depends on how a network was trained. The others only add noise."""
    if len(misread) < _FEWEST_ERRORS:
        return flag
    aurocs = np.array([auroc(*pair) for pair in zip(surprises.T, misread.T, strict=True)])
    if aurocs.max() < _GOOD_AUROC:  # Then the copies say little of any signal.
        return flag
    trust = np.clip((aurocs - 0.5) / (_GOOD_AUROC - 0.5), 0, 1)
    fusion = replace(flag.fusion, weights=flag.fusion.weights * trust)
    reference = Reference.of(fusion.scores(surprises), predicted, flag.reference.class_groups)
    return replace(flag, fusion=fusion, reference=reference)
