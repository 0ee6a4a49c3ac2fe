"""Teach the last layer from a few labels, with the bundle's Laplace posterior as the prior.

With the network's logits f, its temperature T, and inputs ψ (features and stage means):

    minimise over Δ:  Σ cross-entropy(f/T + Δψ, y)  +  ½ Σ_c Δ_cᵀ (γH + τI) Δ_c

H is the fit set's curvature for one class's row, averaged over the classes. That serves every
structure and any new class, and lets the problem shrink to as many inputs as there are labels.

The bundle remembers the examples, and each update starts again from the network's own layer. An
image that comes again replaces its earlier self, so no label is forgotten and none counts twice.

Ritter, Botev and Barber (2018), Online structured Laplace approximations for overcoming
catastrophic forgetting.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from scipy.optimize import minimize
from scipy.special import log_softmax
from threadpoolctl import threadpool_limits

from ...models.base.backbone import (
    Activations,
    Bools,
    Floats,
    Ints,
    concatenate,
    in_float32,
    select,
)
from ...models.bundle.bundle import Bundle
from ...models.head.flag import Gaussians, unit_length
from ...models.head.laplace import (
    DiagPosterior,
    FullPosterior,
    KronPosterior,
    Posterior,
    class_logits,
    eigendecompose,
    softmax,
)
from ...models.head.update import Model, Update, UpdatedLayer, same_pictures
from ..base.progress import progress
from ..fitting.tuning import Likelihood

# τ, in units of the features' mean squared length, is searched first, and then γ.
_RIDGES = (0.3, 0.03, 0.003, 0.0003, 0.00003)
_ALWAYS_TRIED = 0.003
_FIT_WEIGHTS = (0.05, 1.0, 0.0025)
_BIAS_RIDGE = 10
_NO_PRIOR = 1e-4
# A centre of the flag starts from a guess that counts as this many images.
_GUESS_IMAGES = 5
# Stand-ins for the fit set. Some keep what the network knew of the old images, where the curvature
# alone lost up to 40 points. More keep a new class from taking over an old one that has no labels.
_REHEARSED, _REHEARSED_FOR_MISSING = 100, 400
# With only those, a new class cost the old ones 4 points. So many would slow the search, and the
# strength hardly matters beside them, so they join after it.
_REHEARSED_FOR_NEW = 1500
_WORTH_FORGETTING = 0.8  # of the NLL with the stand-ins
_MIN_OF_A_CLASS = 3
_CLEAR = 2  # standard errors
NO_FOLD = -1  # for a row that always teaches, and judges nothing

# Four bits a value keep a head of 200 labels on a ResNet-50 under a megabyte. The steps are finest
# at the low end, where most activations lie.
_TOP_CODE = 15


class Examples(NamedTuple):
    features: Floats
    stages: Floats
    labels: Ints
    folds: Ints

    @property
    def activations(self) -> Activations:
        return Activations(self.features, self.stages)


class Remembered(NamedTuple):
    features: Floats
    stages: Floats
    pixels: Floats  # the pixel statistics, by which an image is known again
    labels: Ints

    def merged_with(self, earlier: "Remembered | None") -> "Remembered":
        """These, and then the earlier ones that are not among them."""
        if earlier is None:
            return self
        kept = same_pictures(earlier.pixels, self.pixels) < 0
        return concatenate([self, select(earlier, kept)])


class Strength(NamedTuple):
    """Of the prior."""

    fit_weight: float  # γ
    ridge: float  # τ


class Lesson(NamedTuple):
    strength: Strength
    update: Update
    without_each_fold: list[Update]
    held_out_logits: Floats  # for the rows that have a fold, each from a layer without that fold


class _Tried(NamedTuple):
    loss: float
    strength: Strength
    logits: Floats


def teach(fit: Model, temperature: float, examples: Examples, class_count: int) -> Lesson:
    """Choose the prior's strength by the held-out NLL, and learn from all examples."""
    old = fit.layer.class_count
    missing = np.flatnonzero(np.bincount(examples.labels, minlength=old)[:old] < _MIN_OF_A_CLASS)
    count = _REHEARSED_FOR_MISSING * len(missing) // old if class_count > old else 0
    expected = concatenate([examples, _stand_ins(fit, examples, missing, count)])
    everything = concatenate([expected, _stand_ins(fit, examples, np.arange(old), _REHEARSED)])
    teachers = [
        Teacher(fit, temperature, each, len(expected.labels), class_count)
        for each in (everything, expected)
    ]
    # The products are small, and the idle threads of NumPy's and SciPy's BLAS fight for the cores.
    with threadpool_limits(1), progress("Teaching the last layer", 3) as advance:
        found = []
        for teacher in teachers:
            found.append(_search(teacher))
            advance(1)
        # Labels that mean something else now must not have to outvote the stand-ins.
        choice = int(found[1].loss < _WORTH_FORGETTING * found[0].loss)
        (_, strength, logits), teacher = found[choice], teachers[choice]
        if class_count > old:
            kept = missing if choice else np.arange(old)
            more = _stand_ins(fit, examples, kept, _REHEARSED_FOR_NEW * len(kept) // old)
            teacher = replace(teacher, examples=concatenate([teacher.examples, more]))
        folds, count = teacher.examples.folds, examples.folds.max() + 1
        whole, *parts = (teacher.update(strength, folds != k) for k in (count, *range(count)))
        advance(1)
    return Lesson(strength, whole, parts, logits)


def _search(teacher: "Teacher") -> _Tried:
    """From a strong prior to weaker ones, for as long as the held-out NLL falls."""
    judged = teacher.examples.folds != NO_FOLD

    def attempt(fit_weight: float, ridge: float) -> _Tried:
        logits = teacher.held_out_logits(strength := Strength(fit_weight, ridge))[judged]
        _, loss = Likelihood(logits, teacher.examples.labels[judged]).best_temperature()
        return _Tried(loss, strength, logits)

    best = attempt(_FIT_WEIGHTS[0], _RIDGES[0])
    for ridge in _RIDGES[1:]:
        tried = attempt(_FIT_WEIGHTS[0], ridge)
        if tried.loss < best.loss:
            best = tried
        elif ridge <= _ALWAYS_TRIED:
            break
    others = (attempt(weight, best.strength.ridge) for weight in _FIT_WEIGHTS[1:])
    return min(best, *others, key=lambda each: each.loss)


def shows_gain(before: Floats, after: Floats, labels: Ints, *, images_changed: bool) -> bool:
    """Whether held-out logits beat the network's own, each at their best temperature.

    On images like the validation set the network is hard to beat, and chance or a few wrong labels
    often seem to. There the gain must be clear.
    """
    rows, losses = np.arange(len(labels)), []
    for logits in (before, after):
        temperature, _ = Likelihood(logits, labels).best_temperature()
        losses.append(-log_softmax(class_logits(logits) / temperature, axis=1)[rows, labels])
    gains = losses[0] - losses[1]
    if images_changed:
        return bool(gains.mean() > 0)
    right = [(class_logits(logits).argmax(axis=1) == labels).sum() for logits in (before, after)]
    return bool(right[1] > right[0] and gains.mean() > _CLEAR * gains.std() / len(gains) ** 0.5)


def recall(bundle: Bundle, source: str) -> Remembered | None:
    """Those of this source's head, or with no source of the bundle's own."""
    stored = _stored_arrays(bundle)
    if (codes := stored.get(f"{source}/codes")) is None:
        return None
    low, span = stored[f"{source}/ranges"]
    steps = np.stack([codes >> 4, codes & _TOP_CODE], axis=2).reshape(len(codes), -1)[:, : len(low)]
    values = low + span * np.square(steps / np.float32(_TOP_CODE))
    features, stages = np.hsplit(values, [bundle.head.fit.layer.weight.shape[1]])
    return Remembered(features, stages, stored[f"{source}/pixels"], stored[f"{source}/labels"])


def remember(bundle: Bundle, source: str, examples: Remembered) -> bytes:
    """The bundle's file of examples, with these as the source's."""
    values = np.hstack([examples.features, examples.stages])
    low, span = values.min(axis=0), np.ptp(values, axis=0)
    steps = np.rint(_TOP_CODE * np.sqrt((values - low) / np.where(span > 0, span, 1))).astype(
        np.uint8
    )
    steps = np.pad(steps, [(0, 0), (0, len(low) % 2)])
    own = {
        "codes": steps[:, ::2] << 4 | steps[:, 1::2],
        "ranges": np.array([low, span], np.float32),
        "pixels": examples.pixels,
        "labels": examples.labels,
    }
    named = {f"{source}/{name}": np.ascontiguousarray(array) for name, array in own.items()}
    return safetensors.numpy.save(_stored_arrays(bundle) | named)


@dataclass(frozen=True)
class Teacher:
    fit: Model
    temperature: float
    examples: Examples
    expected: int  # the first so many are like the traffic to come
    class_count: int

    def held_out_logits(self, strength: Strength) -> Floats:
        inputs = self._rotated * self._deviations(strength)
        logits, (*_, labels, folds) = self._logits.copy(), self.examples
        for fold in range(folds.max() + 1):
            kept = folds != fold
            logits[~kept] += inputs[~kept] @ solve(inputs[kept], self._logits[kept], labels[kept])
        return logits * self.temperature

    def update(self, strength: Strength, kept: Bools) -> Update:
        """What the `kept` examples teach."""
        deviations, start = self._deviations(strength), self._start
        inputs, logits = self._rotated[kept] * deviations, self._logits[kept]
        whitened = solve(inputs, logits, self.examples.labels[kept])
        change = self.temperature * whitened.T * deviations
        if (vectors := self._fit_curvature[1]) is not None:
            change[:, : len(vectors)] = change[:, : len(vectors)] @ vectors.T
        weight, bias = start.weight + change[:, : start.weight.shape[1]], start.bias
        bias = None if bias is None else bias + change[:, -1]
        if self.class_count == 2 and len(self.fit.layer.weight) == 1:
            weight, bias = np.diff(weight, axis=0), None if bias is None else np.diff(bias)
        probabilities = softmax(logits + inputs @ whitened)[: kept[: self.expected].sum()]
        kept = kept & (np.arange(len(kept)) < self.expected)
        update = Update(
            weight,
            start.stage_centre,
            start.stage_scales,
            self._curvature(probabilities, kept),
            bias=bias,
            **self._centres(kept),
        )
        return in_float32(update)

    def _deviations(self, strength: Strength) -> Floats:
        """The prior's, for each column of `_rotated`."""
        values, stages, size = self._fit_curvature[0], len(self._start.stage_centre), self._size
        precisions = [
            strength.fit_weight * values + strength.ridge * size,
            np.full(stages, strength.fit_weight * self._stage_curvature + strength.ridge * size),
        ]
        if self._start.bias is not None:
            bias = strength.fit_weight * values.sum() / size + strength.ridge * _BIAS_RIDGE
            precisions.append(np.array([bias]))
        return np.concatenate(precisions) ** -0.5

    def _curvature(self, probabilities: Floats, kept: Bools) -> Floats:
        """Of the difference of two logits, which has half the curvature of one."""
        stages = self._inputs[kept, self.examples.features.shape[1] :]
        terms = np.hstack([self._variance_terms[kept], np.square(stages)])
        spreads = 1 - np.square(probabilities).sum(axis=1)
        from_labels = spreads @ terms / (2 * (self.class_count - 1) * self.temperature**2)
        from_fit = 1 / replace(self.fit.posterior, prior=_NO_PRIOR).variance_weights()
        return from_labels + np.append(from_fit, [self._stage_curvature / 2] * stages.shape[1])

    def _centres(self, kept: Bools) -> dict[str, Floats]:
        """So that the flag measures from the new images, and sees a return to the old ones too."""
        features, stages, labels, _ = select(self.examples, kept)
        signals, points = self.fit.signals, unit_length(features)

        def moved(guess: Floats, seen: Floats) -> Floats:
            return (_GUESS_IMAGES * guess + seen.sum(axis=0)) / (_GUESS_IMAGES + len(seen))

        centres = {"mean_features": moved(signals.mean_features, features)}
        if signals.stages:
            centres["stage_means"] = moved(signals.stages.means, stages[:, :-1])
        if signals.background:
            centres["background_means"] = moved(signals.background.means, points)
        if signals.features:
            guesses = _with_rows(signals.features.means, self.class_count)
            guesses = guesses + moved(np.zeros(1), points - guesses[labels])
            means = [moved(guess, points[labels == at]) for at, guess in enumerate(guesses)]
            centres["class_means"] = np.array(means)
        return centres

    @cached_property
    def _start(self) -> UpdatedLayer:
        """The network's own layer, with a row for each class and no weight on the stages."""
        layer, means = self.fit.layer, self.examples.stages[: self.expected, :-1].astype(np.float64)
        count, spreads = self.class_count, means.std(axis=0)
        scales = 1 / (spreads + 0.1 * spreads.sum() / max(len(spreads), 1) + 1e-12)
        # Together they weigh as much as the features.
        scales *= np.sqrt(self._size / (np.square(spreads * scales).sum() + 1e-12))
        weight = np.pad(class_logits(layer.weight.T).T, [(0, 0), (0, len(scales))])
        bias = None if layer.bias is None else _with_rows(class_logits(layer.bias), count)
        return UpdatedLayer(_with_rows(weight, count), bias, means.mean(axis=0), scales)

    @cached_property
    def _inputs(self) -> Floats:
        return self._start.inputs(self.examples.activations)

    @cached_property
    def _logits(self) -> Floats:
        return self._start.logits(self._inputs) / self.temperature

    @cached_property
    def _rotated(self) -> Floats:
        """The inputs along the axes on which the prior is diagonal, and a 1 for the bias."""
        inputs = self._inputs.copy()
        if (vectors := self._fit_curvature[1]) is not None:
            inputs[:, : len(vectors)] = inputs[:, : len(vectors)] @ vectors
        return np.pad(inputs, [(0, 0), (0, int(self._start.bias is not None))], constant_values=1)

    @cached_property
    def _variance_terms(self) -> Floats:
        return self.fit.posterior.variance_terms(self.examples.features)

    @cached_property
    def _size(self) -> float:
        return float(np.square(self.examples.features, dtype=np.float64).sum(axis=1).mean()) + 1e-12

    @cached_property
    def _fit_curvature(self) -> tuple[Floats, Floats | None]:
        return _row_curvature(self.fit.posterior, *self.fit.layer.weight.shape)

    @cached_property
    def _stage_curvature(self) -> float:
        return float(self._fit_curvature[0].sum()) / max(len(self._start.stage_centre), 1)


def solve(inputs: Floats, logits: Floats, labels: Ints) -> Floats:
    """The W, as (inputs, classes), that minimises Σ cross-entropy(logits + inputs·W) + ½‖W‖²."""
    # W lies in the span of the rows. Along their principal axes, the problem is well scaled too.
    is_wide = len(inputs) < inputs.shape[1]
    values, vectors = eigendecompose(inputs @ inputs.T if is_wide else inputs.T @ inputs)
    kept = values > 1e-10 * values[-1]
    values, vectors = values[kept], vectors[:, kept]
    steps = (1 + values * 0.1 / logits.shape[1]) ** -0.5
    along = (vectors * np.sqrt(values) if is_wide else inputs @ vectors) * steps
    rows, shape = np.arange(len(labels)), (len(values), logits.shape[1])

    def objective(flat: Floats) -> tuple[float, Floats]:
        point = flat.reshape(shape)
        # One exponential serves the loss and its gradient.
        shifted = logits + along @ point
        shifted -= shifted.max(axis=1, keepdims=True)
        errors, pull = np.exp(shifted), point * steps[:, None] ** 2
        sums = errors.sum(axis=1, keepdims=True)
        errors /= sums
        errors[rows, labels] -= 1
        value = np.vdot(point, pull) / 2 + np.log(sums).sum() - shifted[rows, labels].sum()
        return float(value), (along.T @ errors + pull).ravel()

    options = {"maxiter": 300, "maxcor": 5, "ftol": 1e-6}
    start = np.zeros(shape).ravel()
    best = minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
    weights = steps[:, None] * best.reshape(shape)
    return inputs.T @ (vectors / np.sqrt(values) @ weights) if is_wide else vectors @ weights


def _row_curvature(posterior: Posterior, logits: int, width: int) -> tuple[Floats, Floats | None]:
    """H, as its eigenvalues and eigenvectors. None stands for the features' own axes."""
    # All rows together can move with no effect, and one logit stands for a difference of two.
    rows = logits - 1 or 0.5
    if isinstance(posterior, KronPosterior):
        scale = float(posterior.class_values.sum()) / rows
        return scale * posterior.feature_values.astype(np.float64), posterior.feature_vectors
    if isinstance(posterior, FullPosterior):
        roots = (posterior.eigenvectors[:width] * np.sqrt(posterior.eigenvalues)).reshape(width, -1)
        return eigendecompose((roots @ roots.T).astype(np.float64) / rows)
    assert isinstance(posterior, DiagPosterior)
    return posterior.curvature[:, :width].sum(axis=0, dtype=np.float64) / rows, None


def _with_rows(rows: Floats, count: int) -> Floats:
    """A new class starts at the mean of the old ones."""
    return np.concatenate([rows, np.repeat(rows.mean(0, keepdims=True), count - len(rows), 0)])


def _stand_ins(fit: Model, examples: Examples, classes: Ints, count: int) -> Examples:
    """For images of the fit set, drawn from the flag's Gaussians and labelled by the network."""
    features, stages = fit.signals.features, fit.signals.stages
    if features is None or not count:
        return select(examples, slice(0))
    rng = np.random.default_rng(count)
    length = np.linalg.norm(fit.signals.mean_features) / np.linalg.norm(features.means.mean(axis=0))
    drawn = length * _draw(features, np.resize(rng.permutation(classes), count), rng)
    means = examples.stages[rng.integers(len(examples.stages), size=count)]
    if stages is not None:
        means[:, :-1] = _draw(stages, np.zeros(count, int), rng)
    labels = class_logits(fit.layer.logits(drawn)).argmax(axis=1)
    return Examples(drawn.astype(np.float32), means, labels, np.full(count, NO_FOLD))


def _draw(gaussians: Gaussians, groups: Ints, rng: np.random.Generator) -> Floats:
    noise = rng.standard_normal((len(groups), len(gaussians.scales)))
    lengths = np.linalg.norm(gaussians.directions, axis=0)
    axes = gaussians.directions / np.maximum(lengths, 1e-9)
    noise += (noise @ axes * (np.maximum(1 - lengths**2, 1e-6) ** -0.5 - 1)) @ axes.T
    return gaussians.means[groups] + noise / gaussians.scales


def _stored_arrays(bundle: Bundle) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(bundle.examples) if bundle.examples else {}
