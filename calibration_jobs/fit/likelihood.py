"""Validation NLL as a function of how the logits are scaled and shifted."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import chdtri

from ...models.base.arrays import Floats, Ints
from ...models.head.links import class_logits, softmax

_TEMPERATURES = (1e-3, 1e3)
_OFFSET_DEVIATIONS = (0.1, 0.3, 1.0, 3.0, 10.0)


@dataclass(frozen=True)
class Likelihood:
    """Targets are smoothed by 1/(n+2): a set with no errors would otherwise drive T to 0."""

    logits: Floats
    labels: Ints

    def of_probabilities(self, probabilities: Floats) -> float:
        return -float(self._expected(np.log(np.maximum(probabilities, 1e-300))).mean())

    def of_divisors(self, divisors: Floats | float) -> float:
        """The NLL of softmax(logits / divisor), with one divisor or one a row."""
        factors = np.broadcast_to(1 / divisors, len(self.labels))
        scaled = self._below_top * factors[:, None].astype(np.float32)
        # Values that would underflow make exp slow, and add nothing.
        totals = np.exp(np.maximum(scaled, -60, out=scaled), out=scaled).sum(axis=1, dtype=float)
        return float(np.mean(np.log(totals) - factors * self._target_logit))

    def best_temperature(
        self, added_variance: Floats | float = 0.0, lowest: float = _TEMPERATURES[0]
    ) -> tuple[float, float]:
        """T and the NLL of softmax(logits / √(T² + added_variance))."""
        return minimise_positive(
            lambda t: self.of_divisors(np.sqrt(t**2 + added_variance)), lowest, _TEMPERATURES[1]
        )

    def best_offsets(self) -> Floats:
        """A shift for each logit, shrunk towards 0 as far as the evidence favours."""
        fits = [self._offsets_under(deviation) for deviation in _OFFSET_DEVIATIONS]
        offsets, _ = max(fits, key=lambda fit: fit[1])
        return offsets[1:] - offsets[0] if self.logits.shape[1] == 1 else offsets

    def offsets_gain(self, chance: float) -> float:
        """The share of the NLL that offsets save, or 0 if noise does as much with that chance."""
        count, logits = self.logits.shape
        if count < 10 * logits:  # A few images a class cannot tell them from noise.
            return 0.0
        _, scaled = self.best_temperature()
        gain = (
            scaled - replace(self, logits=self.logits + self.best_offsets()).best_temperature()[1]
        )
        return gain / scaled if 2 * count * gain > chdtri(max(logits - 1, 1), chance) else 0.0

    def _offsets_under(self, deviation: float) -> tuple[Floats, float]:
        """Offsets under a Gaussian prior, with the Laplace approximation of their log evidence."""
        logits = self._below_top / np.float64(self._temperature)
        count, classes = logits.shape
        targets = np.full(logits.shape, self._smoothing / (classes - 1))
        targets[np.arange(count), self.labels] = 1 - self._smoothing

        def loss(point: Floats) -> tuple[float, Floats]:
            factor, shifts = np.exp(point[0]), point[1:]
            probabilities = softmax(factor * logits + shifts)
            errors = probabilities - targets
            value = (
                count * self.of_probabilities(probabilities) + shifts @ shifts / deviation**2 / 2
            )
            slopes = errors.sum(axis=0) + shifts / deviation**2
            return float(value), np.append(factor * np.vdot(errors, logits), slopes)

        bounds = [(-5, 5)] + [(None, None)] * classes
        options = {"maxiter": 50, "ftol": 1e-6}
        best = minimize(loss, np.zeros(classes + 1), jac=True, bounds=bounds, options=options)
        factor, shifts = np.exp(best.x[0]), best.x[1:]
        probabilities = softmax(factor * logits + shifts)
        curvature = (probabilities * (1 - probabilities)).sum(axis=0)
        evidence = (
            -best.fun - np.log1p(deviation**2 * curvature).sum() * (classes - 1) / classes / 2
        )
        return shifts * self._temperature / factor, float(evidence)

    def _expected(self, values: Floats) -> Floats:
        """Each row's mean under its smoothed target."""
        at_label = values[np.arange(len(values)), self.labels].astype(np.float64)
        elsewhere = (values.sum(axis=1, dtype=np.float64) - at_label) / (values.shape[1] - 1)
        return (1 - self._smoothing) * at_label + self._smoothing * elsewhere

    @property
    def _smoothing(self) -> float:
        return 1 / (len(self.labels) + 2)

    @cached_property
    def _temperature(self) -> float:
        return self.best_temperature()[0]

    @cached_property
    def _below_top(self) -> Floats:
        logits = class_logits(self.logits).astype(np.float32)
        return logits - logits.max(axis=1, keepdims=True)

    @cached_property
    def _target_logit(self) -> Floats:
        return self._expected(self._below_top)


def minimise_positive(
    function: Callable[[float], float], low: float, high: float, tolerance: float = 1e-3
) -> tuple[float, float]:
    """Where `function` is least between two positive bounds, and its value there."""
    best = minimize_scalar(
        lambda exponent: function(float(np.exp(exponent))),
        bounds=(np.log(low), np.log(high)),
        method="bounded",
        options={"xatol": tolerance},
    )
    return float(np.exp(best.x)), float(best.fun)  # pyright: ignore[reportAttributeAccessIssue]
