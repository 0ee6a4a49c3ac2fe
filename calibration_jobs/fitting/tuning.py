"""Choose the prior precision τ and the temperature T on validation features.

The default rule, `nll`, takes the widest posterior whose validation NLL is almost the best. `mmc`
is the paper's rule, and `marglik` maximises Laplace's estimate of the marginal likelihood.

Kristiadi, Hein and Hennig (2020), Being Bayesian, even just a bit, fixes overconfidence in ReLU
networks. MacKay (1992), A practical Bayesian framework for backpropagation networks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import chdtri, logit

from ...models.base.backbone import Floats, Ints, LastLayer
from ...models.base.choices import PriorRule
from ...models.head.laplace import (
    PROBIT_FACTOR,
    Posterior,
    Predictive,
    class_logits,
    logarithms,
    margin_of,
    softmax,
)
from ..base.progress import log, progress
from ..base.rows import Folds

_TEMPERATURES = (1e-3, 1e3)
_OFFSET_DEVIATIONS = (0.1, 0.3, 1.0, 3.0, 10.0)

_LOWEST_PRIOR = 1e-4
_MARGLIK_PRIORS = (1e-6, 1e10)
_NLL_SLACK = 0.003
_CONFIDENCE_DROP = 0.03
_BISECTIONS = 6
# Keeps the cap on confidence in float32.
_ROUNDING_MARGIN = 1e-3


@dataclass(frozen=True)
class Likelihood:
    """The validation NLL, as a function of how the logits are scaled and shifted.

    Targets are smoothed by 1/(n+2): a set with no errors would otherwise drive T to 0.
    """

    logits: Floats
    labels: Ints

    def of_probabilities(self, probabilities: Floats) -> float:
        return -float(self._expected(logarithms(probabilities)).mean())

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
        shifted = replace(self, logits=self.logits + self.best_offsets())
        gain = scaled - shifted.best_temperature()[1]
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
            penalty = shifts @ shifts / deviation**2 / 2
            value = count * self.of_probabilities(probabilities) + penalty
            slopes = errors.sum(axis=0) + shifts / deviation**2
            return float(value), np.append(factor * np.vdot(errors, logits), slopes)

        bounds = [(-5, 5)] + [(None, None)] * classes
        options = {"maxiter": 50, "ftol": 1e-6}
        best = minimize(loss, np.zeros(classes + 1), jac=True, bounds=bounds, options=options)
        factor, shifts = np.exp(best.x[0]), best.x[1:]
        probabilities = softmax(factor * logits + shifts)
        curvature = (probabilities * (1 - probabilities)).sum(axis=0)
        complexity = np.log1p(deviation**2 * curvature).sum() * (classes - 1) / classes / 2
        return shifts * self._temperature / factor, float(-best.fun - complexity)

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


@dataclass(frozen=True)
class Tuner:
    layer: LastLayer
    start: Predictive  # the posterior, link and offsets; τ and T are to be found
    features: Floats
    labels: Ints
    folds: Folds | None = None

    def tune(self, rule: PriorRule | float) -> Predictive:
        if rule == "nll":
            return self._by_nll()
        if rule == "mmc":
            return self._at(self._by_confidence_drop())
        if rule == "marglik":
            return self._at(self._by_marginal_likelihood())
        return self._at(rule)

    def cap_confidence(self, tuned: Predictive, cap: float, retune: bool) -> Predictive:
        """Widen Σ until no input gets a confidence above `cap`. τ cannot: Σ stops at H⁻¹."""
        capped = self._capped(tuned, cap, retune)
        if not retune or capped.covariance_scale == 1:
            return capped
        # τ now sets only the shape of Σ, and another shape may meet the cap at less cost.
        others = [self._capped(self._at(prior), cap, retune) for prior in self._priors()]
        return min(capped, *others, key=self._shared_nll)

    def _capped(self, start: Predictive, cap: float, retune: bool) -> Predictive:
        """By Cauchy–Schwarz, z² ≤ μᵀΣ⁻¹μ / (π/8 · scale) for every input, near or far."""
        mean = margin_of(self.layer.weight.astype(np.float64))
        offset = 0.0 if start.offsets is None else float(margin_of(start.offsets))
        if self.layer.bias is not None:
            mean, offset = np.append(mean, margin_of(self.layer.bias) + offset), 0.0
        signal = float(mean @ np.linalg.solve(start.posterior.margin_covariance(), mean))
        allowed = float(logit(cap)) ** 2 * (1 - _ROUNDING_MARGIN)

        def scale_for(budget: float) -> float:
            return max(1.0, signal / PROBIT_FACTOR / budget)

        temperature = start.temperature
        if retune:
            variance = scale_for(allowed) * self._variance(start.posterior.prior)
            temperature, _ = self._best_temperature(variance)
        # With no bias an offset has no variance, and adds up to (offset / T)² to z².
        temperature = max(temperature, abs(offset) / math.sqrt(allowed / 2))
        scale = scale_for(allowed - (offset / temperature) ** 2)
        return replace(start, covariance_scale=scale, temperature=temperature)

    def _shared_nll(self, predictive: Predictive) -> float:
        variance = predictive.covariance_scale * self._variance(predictive.posterior.prior)
        return self._likelihood.of_divisors(
            np.sqrt(predictive.temperature**2 + PROBIT_FACTOR * variance)
        )

    def _by_nll(self) -> Predictive:
        """The widest posterior that costs almost no NLL.

        The very best NLL often lies at τ → ∞, which is plain temperature scaling and is as sure
        of noise as the network was.
        """
        priors = self._priors()
        with progress("Tuning the prior", len(priors)) as advance:
            losses = []
            for prior in priors:
                losses.append(self._temperature_and_nll(prior)[1])
                advance(1)
        allowed = min(losses) * (1 + _NLL_SLACK)
        first = next(index for index, loss in enumerate(losses) if loss <= allowed)
        prior = _smallest(
            lambda prior: self._temperature_and_nll(prior)[1] <= allowed,
            priors[max(first - 1, 0)],
            priors[first],
            _BISECTIONS,
        )
        return replace(self._at(prior), temperature=self._temperature_and_nll(prior)[0])

    def _by_confidence_drop(self) -> float:
        """The paper's rule: the smallest τ that lowers the mean confidence by at most 0.03."""
        offsets = 0 if self.start.offsets is None else self.start.offsets
        lowest = softmax(self.logits + offsets).max(axis=1).mean() - _CONFIDENCE_DROP

        def passes(prior: float) -> bool:
            return bool(self._probabilities(prior).max(axis=1).mean() >= lowest)

        if passes(_LOWEST_PRIOR):
            log.warning(
                "fit --prior mmc: even the smallest prior precision, %g, lowers the mean "
                "confidence by less than %g. If the bundle is still overconfident, use "
                "`fit --prior nll`.",
                *(_LOWEST_PRIOR, _CONFIDENCE_DROP),
            )
            return _LOWEST_PRIOR
        return _smallest(passes, _LOWEST_PRIOR, self._priors()[-1], 2 * _BISECTIONS)

    def _by_marginal_likelihood(self) -> float:
        def loss(prior: float) -> float:
            return -log_marginal_likelihood(self._at(prior).posterior, self.layer)

        low, high = _MARGLIK_PRIORS
        prior, _ = minimise_positive(loss, low, high, tolerance=1e-5)
        if not 1.01 * low < prior < high / 1.01:
            log.warning(
                "fit --prior marglik found no optimum, and stopped at a prior precision of %.3g. "
                "The network may be all but certain of every image in the fit set. "
                "Use `fit --prior nll`.",
                prior,
            )
        return prior

    def _priors(self) -> list[float]:
        """Powers of ten, up to one at which the posterior is as good as a point."""
        squared_norm = 1 + float(np.square(self.features).sum(axis=1).mean())
        highest = math.ceil(math.log10(1e3 * squared_norm / min(self._plain_temperature, 1) ** 2))
        return [10.0**power for power in range(round(math.log10(_LOWEST_PRIOR)), highest + 1)]

    def _temperature_and_nll(self, prior: float) -> tuple[float, float]:
        if self.start.link == "shared":
            return self._best_temperature(self._variance(prior))
        return 1.0, self._likelihood.of_probabilities(self._probabilities(prior))

    def _best_temperature(self, variance: Floats) -> tuple[float, float]:
        # With no floor T → 0 often wins, and inputs with small features become overconfident.
        floor = self._plain_temperature / 2
        return self._likelihood.best_temperature(PROBIT_FACTOR * variance, floor)

    def _probabilities(self, prior: float) -> Floats:
        return self._at(prior).probabilities(self.features, self.logits, self._variance(prior))

    def _variance(self, prior: float) -> Floats:
        if self.folds is None:
            return self._variance_terms @ self._at(prior).posterior.variance_weights()
        numbers, models = self.folds
        weights = [replace(each.posterior, prior=prior).variance_weights() for each in models]
        return (self._variance_terms @ np.transpose(weights))[np.arange(len(numbers)), numbers]

    def _at(self, prior: float) -> Predictive:
        return replace(self.start, posterior=replace(self.start.posterior, prior=prior))

    @cached_property
    def _variance_terms(self) -> Floats:
        return self.start.posterior.variance_terms(self.features)

    @cached_property
    def logits(self) -> Floats:
        logits = self.layer.logits(self.features)
        if self.folds is not None:
            for number, model in enumerate(self.folds.models):
                own = self.folds.numbers == number
                logits[own] = model.layer.logits(self.features[own])
        return logits

    @cached_property
    def _likelihood(self) -> Likelihood:
        offsets = 0 if self.start.offsets is None else self.start.offsets
        return Likelihood(self.logits + offsets, self.labels)

    @cached_property
    def _plain_temperature(self) -> float:
        return self._likelihood.best_temperature()[0]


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


def log_marginal_likelihood(
    posterior: Posterior, layer: LastLayer, log_likelihood: float = 0.0
) -> float:
    """Laplace's estimate. The data's own term does not depend on τ, so tuning needs no labels."""
    parameters = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
    squared_norm = sum(float(np.square(part, dtype=np.float64).sum()) for part in parameters)
    log_ratios = np.log(posterior.precision_eigenvalues() / posterior.prior)
    return log_likelihood - (posterior.prior * squared_norm + float(log_ratios.sum())) / 2


def _smallest(passes: Callable[[float], bool], low: float, high: float, steps: int) -> float:
    """Bisect on a log scale for the least value that passes. `high` is taken to pass."""
    for _ in range(steps if low < high else 0):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if passes(middle) else (middle, high)
    return high
