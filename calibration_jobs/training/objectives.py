"""The loss of a batch: cross-entropy, alone or with CEDA's or ACET's term (Hein et al. 2019)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...models.base.choices import Objective

_ATTACK_STEPS = 10
_ATTACK_STEP_SIZE = 0.0075
_ATTACK_RADIUS = 0.3


class Loss(NamedTuple):
    total: Tensor
    cross_entropy: Tensor
    logits: Tensor  # of the labelled images


def batch_loss(classifier: nn.Module, pixels: Tensor, labels: Tensor, objective: Objective) -> Loss:
    """`pixels` go from 0 to 1, and so does the noise."""
    if objective != "plain":
        noise = torch.rand_like(pixels)
        if objective == "acet":
            noise = most_confident_near(classifier, noise)
        # In one batch, or batch norm would scale the noise in a way that it cannot when serving.
        pixels = torch.cat([pixels, noise])
    logits = classifier(pixels)
    labelled, of_noise = logits[: len(labels)], logits[len(labels) :]
    cross_entropy = nn.functional.cross_entropy(labelled, labels)
    penalty = _log_confidence(of_noise).mean() if len(of_noise) else 0
    return Loss(cross_entropy + penalty, cross_entropy, labelled)


def most_confident_near(classifier: nn.Module, noise: Tensor) -> Tensor:
    """Projected gradient ascent on the confidence, within a box around each image."""
    lowest, highest = (noise - _ATTACK_RADIUS).clamp(min=0), (noise + _ATTACK_RADIUS).clamp(max=1)
    was_training = classifier.training
    classifier.eval()  # The search must leave batch norm's statistics alone.
    for _ in range(_ATTACK_STEPS):
        noise = noise.detach().requires_grad_()
        (slope,) = torch.autograd.grad(_log_confidence(classifier(noise)).sum(), noise)
        noise = (noise.detach() + _ATTACK_STEP_SIZE * slope.sign()).clamp(lowest, highest)
    classifier.train(was_training)
    return noise


def _log_confidence(logits: Tensor) -> Tensor:
    return logits.log_softmax(dim=1).amax(dim=1)
