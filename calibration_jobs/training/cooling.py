"""Cooling: temperature scaling after each epoch, folded into the network that goes on training."""

from collections.abc import Mapping
from typing import Any, get_args

import torch
from torch import Tensor, nn

from ...models.choices import CoolingMode
from ...models.errors import DataError, DivergenceError, ModelError, SettingsError
from ..likelihood import Likelihood, minimise_positive
from ..sources.export import scores_in
from .layers import Layer, evaluating, layers_in_order
from .scales import ActivationScales, multiply_all_layers, multiply_layer
from .settings import DEFAULT_PERIOD

# Activation scales are kept well inside float32. Beyond this, the last layer takes the factor.
_MOST_SPREAD = 1e4
# As a share of the largest logit. A layer that does not scale is off by far more.
_TOLERANCE = 1e-2


class Cooling:
    """Cooling for your own training loop.

        cooling = Cooling(network, example_images)
        for epoch in range(epochs):
            train_one_epoch(network)
            cooling.step(held_out_logits, held_out_labels)
        cooling.finish()

    `example` is a small batch on the network's device. It is run to find the layers, and to
    prove that they scale the logits exactly; if they do not, LaplaceServeError says why.
    """

    def __init__(
        self,
        network: nn.Module,
        example: Tensor,
        mode: CoolingMode = "last-layer",
        *,
        period: int = DEFAULT_PERIOD,
        limits: tuple[float, float] = (0.1, 10.0),
    ) -> None:
        if mode not in get_args(CoolingMode):
            raise SettingsError(f"{mode!r} is not one of {', '.join(get_args(CoolingMode))}.")
        if period < 1 or not 0 < limits[0] <= 1 <= limits[1] < float("inf"):
            raise SettingsError("Give a period of 1 or more, and finite limits 0 < low ≤ 1 ≤ high.")
        self._mode, self._period, self._limits = mode, period, limits
        self._steps = 0
        self._pending = 1.0  # in the last layer, and due to be spread
        self._spread = 1.0  # over all layers so far
        self._finished = False
        self._layers = layers_in_order(network, example)
        self._scales: ActivationScales | None = None
        if mode == "last-layer":
            del self._layers[:-1]
        elif not _scales_cancel(network, example, self._layers):
            self._scales = ActivationScales(self._layers)
        self._prove(network, example)

    def step(self, logits: Tensor, labels: Tensor) -> float:
        """Multiply the network's logits by the τ that suits these held-out ones, and return τ."""
        if self._finished:
            raise SettingsError("This Cooling has finished. Make a new one to train on.")
        tau = best_factor(logits, labels, self._limits)
        multiply_layer(self._layers[-1], tau, tau)
        self._steps += 1
        if self._mode != "last-layer":
            self._pending *= tau
            if self._mode == "distributed" or self._steps % self._period == 0:
                self._spread_pending()
        return tau

    def finish(self) -> None:
        """Leave a network of the same function whose weights load into its own, plain class."""
        if self._scales is not None:
            self._scales.fold()
        self._scales, self._finished = None, True

    def state_dict(self) -> dict[str, Any]:
        """To save beside the network's own, which holds the activation scales."""
        return {"steps": self._steps, "pending": self._pending, "spread": self._spread}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps, self._pending = state["steps"], state["pending"]
        self._spread = state["spread"]

    def _spread_pending(self) -> None:
        factor, self._pending = self._pending, 1.0
        if self._scales is not None:
            total = min(max(self._spread * factor, 1 / _MOST_SPREAD), _MOST_SPREAD)
            factor, self._spread = total / self._spread, total
        multiply_layer(self._layers[-1], 1 / factor, 1 / factor)
        self._multiply_all(factor)

    def _multiply_all(self, factor: float) -> None:
        multiply_all_layers(self._layers, factor)
        if self._scales is not None:
            self._scales.follow(factor)

    def _prove(self, network: nn.Module, example: Tensor) -> None:
        tensors = [t for layer in self._layers for t in layer.state_dict().values()]
        saved = [tensor.clone() for tensor in tensors]
        before = _logits(network, example)
        self._multiply_all(0.25)
        after = _logits(network, example)
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.copy_(value)
        if _agree(after, before / 4):
            return
        if self._scales is not None:
            self._scales.discard()
        cause = "Let the network end in a plain linear layer, with no softmax or sigmoid after it."
        if self._mode != "last-layer":
            cause = (
                "Its weights may be shared, standardised or normalised, or a softmax may follow "
                "them. Use last-layer Cooling, which needs only the last layer to be plain."
            )
        raise ModelError(
            f"{self._mode.capitalize()} Cooling would not scale this network's logits. {cause}"
        )


def best_factor(logits: Tensor, labels: Tensor, limits: tuple[float, float]) -> float:
    """The factor within `limits` that minimises the NLL. One logit a row means two classes."""
    values = torch.as_tensor(logits).detach().cpu().double()
    targets = torch.as_tensor(labels).detach().cpu().flatten()
    if values.ndim not in (1, 2) or not 0 < len(values) == len(targets):
        raise DataError(
            f"There are logits of shape {tuple(values.shape)} and {len(targets)} labels. "
            "Give a row of logits and one class index for each held-out image."
        )
    values = values.reshape(len(values), -1)
    class_count = max(values.shape[1], 2)
    if not torch.isin(targets.double(), torch.arange(class_count).double()).all():
        raise DataError(f"Give the labels as class indices from 0 to {class_count - 1}.")
    if not values.isfinite().all():
        raise DivergenceError("The logits hold NaN or infinity. Lower the learning rate.")
    likelihood = Likelihood(values.numpy(), targets.long().numpy())

    def loss(factor: float) -> float:
        return likelihood.of_divisors(1 / factor)

    # The search never quite reaches a limit. And where the loss is flat, the first one wins.
    return min(1.0, *limits, minimise_positive(loss, *limits, tolerance=1e-4)[0], key=loss)


def _scales_cancel(network: nn.Module, example: Tensor, layers: list[Layer]) -> bool:
    """Whether sρ(·/s) = ρ throughout, as in a chain of ReLU layers. No scales are needed then."""
    theirs = {id(tensor) for layer in layers for tensor in layer.parameters()}
    # A new batch norm would pass the test below, since it has no statistics yet.
    if any(id(tensor) not in theirs for tensor in (*network.parameters(), *network.buffers())):
        return False
    before = _logits(network, example)
    scales = ActivationScales(layers)
    # Powers of two cause no rounding. These drive any bounded activation to its bound, and
    # differ so that a skip connection shows.
    scales.multiply([2.0 ** -(10 + depth % 23) for depth in range(1, len(layers))])
    try:
        return torch.equal(_logits(network, example), before)
    finally:
        scales.discard()


def _logits(network: nn.Module, example: Tensor) -> Tensor:
    """Less their mean, so that a closing log-softmax makes no difference."""
    with evaluating(network):
        logits = scores_in(network(example)).reshape(len(example), -1).double()
    return logits - logits.mean(dim=1, keepdim=True) if logits.shape[1] > 1 else logits


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max())
