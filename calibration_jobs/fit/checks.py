"""Stop a fit whose network does not answer as production does, or as the labels say."""

import numpy as np

from ...models.base.arrays import Floats
from ...models.base.backbone import LastLayer
from ...models.base.errors import ModelError
from ...models.head.head import decide
from ...models.head.links import class_logits, softmax
from ..base.metrics import chance_margin
from ..base.progress import log
from ..base.rows import LabelledRows
from ..data import ClassList, Expectations
from .features import DatasetFeatures

# Engines differ by about 1e-5 of the largest logit, and TF32 on a GPU by about 1e-3.
_RELATIVE_TOLERANCE = 5e-3
_REMEDY = (
    "Check the weights, the class order (--classes), any --decision-threshold, and the "
    "preprocessing: --size, --mean and --std, and with --preprocess the resize rule and filter."
)


def check_expectations(
    expected: Expectations,
    extracted: DatasetFeatures,
    layer: LastLayer,
    classes: ClassList,
    threshold: float | None,
) -> None:
    dataset = expected.dataset
    for index, cause in extracted.skipped.items():
        raise ModelError(f"Cannot check --expect on {dataset.locate(index)}: {cause}")
    logits = np.concatenate([layer.logits(batch.features) for batch in extracted.rows.batches()])
    if expected.class_indices is not None:
        wanted, ours = expected.class_indices, decide(logits, threshold)
        wrong = np.flatnonzero((wanted >= 0) & (wanted != ours))
        if len(wrong):
            first = wrong[0]
            raise ModelError(
                f"{len(wrong)} of {len(dataset)} labels differ from {dataset.path}. For "
                f"{dataset.names[first]} it has {classes.names[wanted[first]]!r}, and this "
                f"pipeline gives {classes.names[ours[first]]!r}. {_REMEDY}"
            )
    if expected.logits is not None:
        _check_logits(expected, expected.logits, logits)
    log.info("Reproduced all %d answers in %s", len(dataset), dataset.path)


def _check_logits(expected: Expectations, wanted: Floats, ours: Floats) -> None:
    if np.all((wanted >= 0) & (wanted <= 1)):
        # A deployed graph that ends in Softmax or Sigmoid writes probabilities.
        probabilities = softmax(ours)[:, -wanted.shape[1] :]
        if np.abs(probabilities - wanted).max() <= _RELATIVE_TOLERANCE + expected.tolerance:
            return
    # Adding one number to all logits, as LogSoftmax does, changes no answer.
    gaps = class_logits(wanted) - class_logits(ours)
    gaps = np.abs(gaps - gaps.mean(axis=1, keepdims=True)).max(axis=1)
    allowed = _RELATIVE_TOLERANCE * np.abs(ours).max() + 2 * expected.tolerance
    if gaps.max() > allowed:
        dataset = expected.dataset
        raise ModelError(
            f"The logits of {(gaps > allowed).sum()} of {len(dataset)} images differ from "
            f"{dataset.path}: by {gaps.max():.3g} for {dataset.names[int(gaps.argmax())]}, where "
            f"rounding explains {allowed:.2g}. {_REMEDY}"
        )


def check_guessed_output(layer: LastLayer, validation: LabelledRows, is_named: bool) -> None:
    """Of several outputs, the one taken as the logits must agree with the labels."""
    rows, truth, _, _ = validation
    logits = (class_logits(layer.logits(batch.features)) for batch in rows.batches())
    answers = np.concatenate([each.argmax(axis=1) for each in logits])
    accuracy = np.mean(answers == truth)
    # What the same answers would score in any order, however unequal the classes are.
    shares = np.bincount(truth, minlength=layer.class_count)[answers] / len(truth)
    chance = shares.mean()
    if not is_named and np.mean(shares == 0) > 0.5:  # An embedding may hit one class by luck.
        symptom = "mostly answers with classes that no validation image has"
    elif accuracy - chance < chance_margin(chance):
        symptom = (
            f"is right for {accuracy:.1%} of the images, near chance ({chance:.1%}) or below it"
        )
    else:
        return
    raise ModelError(
        f"The network returns several tensors, and the one taken as its logits {symptom}. "
        'Return only the logits, or a dict with them under "logits"; if the tensors differ in '
        "width, --classes tells them apart. If it is the right one, check --size, --mean, --std "
        "and the order of the classes."
    )
