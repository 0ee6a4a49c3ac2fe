"""From a Gaussian over the logits to class probabilities.

The default `shared` link is softmax(f / √(T² + πv/8)), where v is the variance of a difference of
two logits. One divisor serves all classes, so the label cannot change. `probit` gives each logit
its own divisor, and `mc` averages over draws. `Moderation` then raises the divisor of unusual
images.

MacKay (1992), The evidence framework applied to classification networks.
Guo, Pleiss, Sun and Weinberger (2017), On calibration of modern neural networks.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ..base.backbone import Floats
from ..base.choices import Link
from .posteriors import Posterior
from .reasons import SURPRISE_A_STRENGTH

PROBIT_FACTOR = np.pi / 8
_DRAWS = 256
_ELEMENTS_AT_ONCE = 4_000_000

# Nothing that the weights are fitted on says how much a still greater surprise should count.
_MAX_EXCESS = 50


@dataclass(frozen=True)
class Predictive:
    """A posterior with the link and the tuned settings that turn it into probabilities."""

    posterior: Posterior
    link: Link = "shared"
    temperature: float = 1.0  # of the `shared` link only
    covariance_scale: float = 1.0
    offsets: Floats | None = None  # (logits,), added to the logits before the link
    draws: Floats | None = None  # (draws, logits); stored, as generators change between releases

    def on(self, posterior: Posterior) -> Self:
        """The same tuning for another posterior."""
        if posterior is self.posterior:
            return self
        return replace(self, posterior=replace(posterior, prior=self.posterior.prior))

    def variance(self, features: Floats, terms: Floats | None = None) -> Floats:
        """v: the posterior variance of the difference between two logits."""
        return self.covariance_scale * self.posterior.shared_variance(features, terms)

    def probabilities(self, features: Floats, logits: Floats, variance: Floats) -> Floats:
        if self.offsets is not None:
            logits = logits + self.offsets
        if self.link == "shared":
            scale = np.sqrt(self.temperature**2 + PROBIT_FACTOR * variance)
            return softmax(logits / scale[:, None])
        if self.link == "probit":
            variances = self.covariance_scale * self.posterior.logit_variances(features)
            return softmax(logits / np.sqrt(1 + PROBIT_FACTOR * variances))
        step = max(1, _ELEMENTS_AT_ONCE // self._noise.size)
        pieces = (slice(start, start + step) for start in range(0, len(logits), step))
        return np.concatenate([self._sampled(features[rows], logits[rows]) for rows in pieces])

    def _sampled(self, features: Floats, logits: Floats) -> Floats:
        shifts = self.posterior.logit_draws(features, self._noise)
        return softmax(logits[:, None, :] + shifts).mean(axis=1)

    @cached_property
    def _noise(self) -> Floats:
        assert self.draws is not None
        return self.draws * self.covariance_scale**0.5


@dataclass(frozen=True)
class Moderation:
    """The link's divisor is multiplied by exp(Σ weight · log(1 + excess surprise)), so by ≥ 1."""

    weights: Floats  # (measures × allowances,), none below 0
    allowances: Floats  # each measure counts once for each of these, by how far it passes it

    def excess(self, surprises: Floats) -> Floats:
        passed = (surprises[:, :, None] - self.allowances).reshape(-1, len(self.weights))
        return np.log1p(passed.clip(0, _MAX_EXCESS))

    def apply(self, probabilities: Floats, surprises: Floats) -> Floats:
        factors = np.exp(self.excess(surprises) @ self.weights)
        rows = (factors > 1).nonzero()[0]
        if not len(rows):
            return probabilities
        moderated = probabilities.copy()
        moderated[rows] = softmax(logarithms(probabilities[rows]) / factors[rows, None])
        return moderated


def class_logits(logits: Floats) -> Floats:
    """One column a class: a single logit f becomes [0, f]. Never for curvature or variance."""
    if logits.shape[-1] > 1:
        return logits
    return np.concatenate([np.zeros_like(logits), logits], axis=-1)


def softmax(logits: Floats) -> Floats:
    """Class probabilities in float64, where small ones do not round to zero."""
    scores = class_logits(logits).astype(np.float64)
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores


def fixed_draws(logits: int) -> Floats:
    """Noise for the `mc` link. All images share it, so its sampling error never averages out.

    Hence the draws are evenly spread, whitened, and each comes with its mirror image.
    """
    from scipy.special import ndtri  # Serving has no need of its 10 MB.

    rng, count = np.random.default_rng(0), _DRAWS // 2
    sizes = ndtri(0.5 + (np.arange(count) + 0.5) / _DRAWS)
    half = rng.permuted(np.tile(sizes[:, None], logits), axis=0)
    left, _, right = np.linalg.svd(half * rng.choice([-1, 1], half.shape), full_matrices=False)
    half = left @ right * max(count, logits) ** 0.5
    return np.concatenate([half, -half])


def unusualness(surprises: Floats, reason_strengths: Floats) -> Floats:
    """(n, measures): the flag's signals, then the reasons that pixels show, all as surprises."""
    return np.hstack([surprises, SURPRISE_A_STRENGTH * reason_strengths[:, :-1]])


def logarithms(probabilities: Floats) -> Floats:
    return np.log(np.maximum(probabilities, 1e-300))
