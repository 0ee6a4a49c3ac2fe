"""Cooling: temperature scaling after each epoch, folded into the network that goes on training.

Distributed Cooling turns the activation ρ after layer i into sρ(·/s), with s = βⁱ. Here layer i
divides its output by s, and layer i + 1 multiplies its input by s. All that lies between them
then sees the values that it saw before, be it tanh, batch norm or a skip connection.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, get_args

import torch
from torch import Tensor, nn

from ...models.base.choices import CoolingMode
from ...models.base.errors import DataError, DivergenceError, ModelError, SettingsError
from ..fitting.tuning import Likelihood, minimise_positive
from ..sources.torch_source import scores_in
from .classifier import Layer, centred, evaluating, layers_in_order

# Activation scales are kept well inside float32. Beyond this, the last layer takes the factor.
_MOST_SPREAD = 1e4
# Over guessing, in nats on all held-out images: what logits of no worth reach once in 40 times.
_GAIN_BY_CHANCE = 1.92
# The least product of τ over a stretch of epochs that do no better than that.
_LEAST_BY_CHANCE = 0.5
_STATE = ("steps", "pending", "spread", "by_chance", "norm")
DEFAULT_PERIOD = 10
# A buffer, so that it is saved with the weights, and a network without it refuses them.
_BUFFER = "cooling_scales"
# As a share of the largest logit. A layer that does not scale is off by far more.
_TOLERANCE = 1e-2


class Cooling:
    """Cooling for your own training loop.

        cooling = Cooling(network, example_images)
        for epoch in range(epochs):
            train_one_epoch(network)
            cooling.step(held_out_logits, held_out_labels)
        cooling.finish()

    Args:
        network: The network in training. Its weights are changed in place.
        example: A small batch of images on the network's device. It is run to find the layers,
            and to check that they scale the logits exactly.
        mode: Where τ goes: into the "last-layer", "distributed" over all layers, or into the last
            layer with a "periodic" spread over all.
        period: The steps between two spreads of periodic Cooling.
        limits: The lowest and the highest τ of one step.

    Raises:
        LaplaceServeError: An argument is invalid, the network already has a Cooling, or scaling
            its layers would not scale its logits.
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
        if period < 1 or not 0 < limits[0] <= 1 <= limits[1] < math.inf:
            raise SettingsError("Give a period of 1 or more, and finite limits 0 < low ≤ 1 ≤ high.")
        if not isinstance(example, Tensor):
            raise SettingsError("Give as the example one tensor of images, without their labels.")
        if any(hasattr(module, _BUFFER) for module in network.modules()):
            raise ModelError("This network already has a Cooling. Use that one, or finish() it.")
        self._mode, self._period, self._limits = mode, period, limits
        self._steps = 0
        self._pending = 1.0  # in the last layer, and due to be spread
        self._spread = 1.0  # over all layers so far
        self._by_chance = 1.0  # over the latest stretch of epochs that did not beat guessing
        self._finished = False
        self._layers = layers_in_order(network, example)
        self._scales: _ActivationScales | None = None
        if mode == "last-layer":
            del self._layers[:-1]
        elif not _scales_cancel(network, example, self._layers):
            self._scales = _ActivationScales(self._layers)
        self._check_scaling(network, example)
        self._norm = self._last_norm()  # as the latest spread left it

    def step(self, logits: Tensor, labels: Tensor) -> float:
        """Multiply the network's logits by the τ that suits these held-out ones.

        Args:
            logits: A row for each held-out image. One logit a row means two classes.
            labels: The class index of each.

        Returns:
            τ, which is below 1 for an overconfident network.

        Raises:
            LaplaceServeError: These are not finite logits with their labels, or it has finished.
        """
        if self._finished:
            raise SettingsError("This Cooling has finished. Make a new one to train on.")
        tau = self._choose(_likelihood(logits, labels))
        _multiply_layer(self._layers[-1], tau, tau)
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
        """The state to save beside the network's own, which holds the activation scales.

        Returns:
            Plain numbers, for `load_state_dict`.
        """
        return {name: getattr(self, f"_{name}") for name in _STATE}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state.

        Args:
            state: What `state_dict` returned, of a Cooling with the same arguments.

        Raises:
            KeyError: It is not the state of a Cooling.
        """
        for name in _STATE:
            setattr(self, f"_{name}", state[name])

    def _spread_pending(self) -> None:
        factor, self._pending = self._pending, 1.0
        if self._mode == "periodic" and self._norm > 0:
            # Training undoes much of each τ. Taking out more than the last layer still holds
            # would blow it up, and the next steps would wreck the shrunken layers below it.
            factor = _between(self._last_norm() / self._norm, factor, 1.0)
        if self._scales is not None:
            total = _between(self._spread * factor, 1 / _MOST_SPREAD, _MOST_SPREAD)
            factor, self._spread = total / self._spread, total
        _multiply_layer(self._layers[-1], 1 / factor, 1 / factor)
        self._multiply_all(factor)
        self._norm = self._last_norm()

    def _last_norm(self) -> float:
        return self._layers[-1].weight.detach().norm().item()

    def _multiply_all(self, factor: float) -> None:
        """Wᵢ ← βWᵢ and bᵢ ← βⁱbᵢ, for β = factor^(1/L)."""
        count = len(self._layers)
        beta = factor ** (1 / count)
        for depth, layer in enumerate(self._layers, 1):
            _multiply_layer(layer, beta, beta**depth)
        if self._scales is not None:
            self._scales.multiply([factor ** (depth / count) for depth in range(1, count)])

    def _choose(self, likelihood: Likelihood) -> float:
        def loss(factor: float) -> float:
            return likelihood.of_divisors(1 / factor)

        # The search never quite reaches a limit. And where the loss is flat, the first one wins.
        inside, _ = minimise_positive(loss, *self._limits, tolerance=1e-4)
        tau = min(1.0, *self._limits, inside, key=loss)
        gain = len(likelihood.labels) * (likelihood.of_divisors(math.inf) - loss(tau))
        if gain > _GAIN_BY_CHANCE:
            self._by_chance = 1.0
            return tau
        # A clip alone would compound, until no gradient is left to learn from.
        tau = max(tau, min(_LEAST_BY_CHANCE / self._by_chance, 1))
        self._by_chance *= tau
        return tau

    def _check_scaling(self, network: nn.Module, example: Tensor) -> None:
        with _without_zero_tensors(network):
            expected = _logits(network, example) / 4
            self._multiply_all(1 / 4)
            error = (_logits(network, example) - expected).abs().max()
        if error <= _TOLERANCE * expected.abs().max():
            return
        if self._scales is not None:
            self._scales.discard()
        raise ModelError(
            f"{self._mode.capitalize()} Cooling would not scale this network's logits. Let it end "
            "in a plain linear layer, with no softmax or norm after it. If other weights are "
            "shared, standardised or normalised, use last-layer Cooling."
        )


def _between(value: float, one_end: float, other_end: float) -> float:
    return sorted((value, one_end, other_end))[1]


def _likelihood(logits: Tensor, labels: Tensor) -> Likelihood:
    remedy = "Give one tensor with a row of logits for each held-out image, and one of its labels."
    try:
        values = torch.as_tensor(logits).detach().cpu().double()
        targets = torch.as_tensor(labels).detach().cpu().flatten()
    except (ValueError, TypeError, RuntimeError):
        raise DataError(f"The logits or the labels are not a tensor. {remedy}") from None
    if values.ndim not in (1, 2) or not 0 < len(values) == len(targets):
        shape = tuple(values.shape)
        raise DataError(f"There are logits of shape {shape} and {len(targets)} labels. {remedy}")
    values = values.reshape(len(values), -1)
    class_count = max(values.shape[1], 2)
    if not torch.isin(targets.double(), torch.arange(class_count).double()).all():
        raise DataError(f"Give the labels as class indices from 0 to {class_count - 1}.")
    if not values.isfinite().all():
        raise DivergenceError("The logits hold NaN or infinity. Lower the learning rate.")
    if values.min() >= 0 and (values.sum(dim=1) - 1).abs().max() < 1e-4:
        raise DataError("These are probabilities. Give the logits, from before the softmax.")
    return Likelihood(values.numpy(), targets.long().numpy())


@torch.no_grad()
def _multiply_layer(layer: Layer, weight_factor: float, bias_factor: float) -> None:
    layer.weight.mul_(weight_factor)
    if layer.bias is not None:
        layer.bias.mul_(bias_factor)


class _ActivationScales:
    """The scale s between each layer and the next. All start at 1."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self._hooks = []
        for layer in layers:
            layer.register_buffer(_BUFFER, layer.weight.new_ones(2))  # of its input and its output
            self._hooks.append(layer.register_forward_pre_hook(_scale_input))
            self._hooks.append(layer.register_forward_hook(_unscale_output, prepend=True))

    def multiply(self, factors: Sequence[float]) -> None:
        for (layer, following), factor in zip(pairwise(self._layers), factors, strict=True):
            layer.get_buffer(_BUFFER)[1] *= factor
            following.get_buffer(_BUFFER)[0] *= factor

    def fold(self) -> None:
        """Move the scales into the weights, which leaves the function as it is."""
        for layer in self._layers:
            of_input, of_output = layer.get_buffer(_BUFFER).tolist()
            _multiply_layer(layer, of_input / of_output, 1 / of_output)
        self.discard()

    def discard(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for layer in self._layers:
            delattr(layer, _BUFFER)


def _scale_input(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return inputs[0] * layer.get_buffer(_BUFFER)[0], *inputs[1:]


def _unscale_output(layer: nn.Module, _: Any, output: Tensor) -> Tensor:
    return output / layer.get_buffer(_BUFFER)[1]


def _scales_cancel(network: nn.Module, example: Tensor, layers: list[Layer]) -> bool:
    """Whether sρ(·/s) = ρ throughout, as in a chain of ReLU layers. No scales are needed then."""
    with _without_zero_tensors(network):
        before = _logits(network, example)
        scales = _ActivationScales(layers)
        # Powers of two cause no rounding. These drive any bounded activation to its bound, and
        # differ so that a skip connection shows.
        scales.multiply([2.0 ** -(10 + depth % 23) for depth in range(1, len(layers))])
        try:
            return torch.equal(_logits(network, example), before)
        finally:
            scales.discard()


@contextmanager
def _without_zero_tensors(network: nn.Module) -> Iterator[None]:
    """The network with no tensor of zeros, and afterwards as it was.

    A new last layer, residual branch or batch norm may start at zero, and would pass any test.
    """
    tensors = [each.detach() for each in (*network.parameters(), *network.buffers())]
    saved = [tensor.clone() for tensor in tensors]
    generator = torch.Generator().manual_seed(0)
    try:
        for tensor in tensors:
            if tensor.is_floating_point() and not tensor.any():
                tensor.copy_(0.1 * torch.rand(tensor.shape, generator=generator))
        yield
    finally:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.copy_(value)


def _logits(network: nn.Module, example: Tensor) -> Tensor:
    with evaluating(network):
        return centred(scores_in(network(example)).reshape(len(example), -1).double())
