"""Any network as one function from pixels between 0 and 1 to a logit for each class.

A network's linear and convolutional layers, as one forward pass meets them.

Multiplying a network's logits by a factor, in its last layer or over all layers.

Distributed Cooling turns the activation ρ after layer i into sρ(·/s), with s = βⁱ. Here layer i
divides its output by s, and layer i + 1 multiplies its input by s. All that lies between them
then sees the values that it saw before, be it tanh, batch norm or a skip connection.
`scales_cancel` and `multiplies_logits` test on an example that the layers scale like this.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ...models.base.errors import ModelError
from ...models.images.preprocessing import Preprocessing
from ..sources.export import scores_in

Layer = nn.Linear | nn.Conv2d


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode with no gradients. Each module gets its own mode back."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def layers_in_order(network: nn.Module, example: Tensor) -> list[Layer]:
    """Each layer that runs, placed by its last call."""
    calls: list[Layer] = []
    with ExitStack() as hooks, evaluating(network):
        for module in network.modules():
            # TorchScript modules are of another class, and take no hooks.
            if isinstance(module, Layer):
                hooks.enter_context(module.register_forward_hook(lambda *a: calls.append(a[0])))
        network(example)
    if not calls:
        raise ModelError(
            "The network runs no torch.nn.Linear or Conv2d, so its last layer cannot be found. "
            "Give it as a plain torch module, not as TorchScript."
        )
    return list(dict.fromkeys(reversed(calls)))[::-1]


# Small enough that there is nothing to unlearn, and not zero, so that checks can see the layer.
_NEW_HEAD_DEVIATION = 1e-3


def as_class_logits(logits: Tensor) -> Tensor:
    """A single logit f becomes [0, f]."""
    return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


class Classifier(nn.Module):
    """If the network ends in a softmax or a sigmoid, the logits are read before it."""

    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network = network
        self.head_is_new = False
        self._statistics = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        example = torch.zeros(2, *preprocessing.shape)
        head = layers_in_order(network, example)[-1]
        self._head_name = next(name for name, module in network.named_modules() if module is head)
        with evaluating(network):
            logits, scores = self._run(example)
        self._gives_probabilities = logits.shape == scores.shape and any(
            torch.allclose(scores, closed) for closed in (logits.softmax(dim=1), logits.sigmoid())
        )

    @property
    def head(self) -> Layer:
        head = self.network.get_submodule(self._head_name)
        assert isinstance(head, Layer)
        return head

    @property
    def class_count(self) -> int:
        return max(len(self.head.weight), 2)

    def replace_head(self, class_count: int) -> None:
        # A binary network keeps its single logit: a sigmoid may follow it.
        count = len(self.head.weight) if class_count == self.class_count else class_count
        weight = _NEW_HEAD_DEVIATION * torch.randn(count, *self.head.weight.shape[1:])
        self._set_head(weight, torch.zeros(count))
        self.head_is_new = True

    def select_outputs(self, rows: list[int]) -> None:
        weight, bias = self.head.weight, self.head.bias
        self._set_head(weight[rows], None if bias is None else bias[rows])

    def _set_head(self, weight: Tensor, bias: Tensor | None) -> None:
        self.head.weight = nn.Parameter(weight.detach())
        if self.head.bias is not None and bias is not None:
            self.head.bias = nn.Parameter(bias.detach())

    def forward(self, pixels: Tensor) -> Tensor:
        mean, std = (values.to(pixels.device).view(-1, 1, 1) for values in self._statistics)
        of_head, of_network = self._run((pixels - mean) / std)
        return as_class_logits(of_head if self._gives_probabilities else of_network)

    def _run(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs: list[Tensor] = []
        # A copy, since the next layer may work in place.
        with self.head.register_forward_hook(lambda *call: outputs.append(call[-1].clone())):
            # Some networks return more while they train than the one tensor that was chosen.
            scores = scores_in(self.network(inputs), len(self.head.weight))
        return outputs[-1].reshape(len(inputs), -1), scores.reshape(len(inputs), -1)


# A buffer, so that it is saved with the weights, and a network without it refuses them.
_BUFFER = "cooling_scales"
# As a share of the largest logit. A layer that does not scale is off by far more.
_TOLERANCE = 1e-2


@torch.no_grad()
def multiply_layer(layer: Layer, weight_factor: float, bias_factor: float) -> None:
    layer.weight.mul_(weight_factor)
    if layer.bias is not None:
        layer.bias.mul_(bias_factor)


def multiply_all_layers(layers: Sequence[Layer], factor: float) -> None:
    """Wᵢ ← βWᵢ and bᵢ ← βⁱbᵢ, for β = factor^(1/L)."""
    beta = factor ** (1 / len(layers))
    for depth, layer in enumerate(layers, 1):
        multiply_layer(layer, beta, beta**depth)


def has_scales(network: nn.Module) -> bool:
    return any(hasattr(module, _BUFFER) for module in network.modules())


class ActivationScales:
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

    def follow(self, factor: float) -> None:
        """The change that goes with `multiply_all_layers`."""
        count = len(self._layers)
        self.multiply([factor ** (depth / count) for depth in range(1, count)])

    def fold(self) -> None:
        """Move the scales into the weights, which leaves the function as it is."""
        for layer in self._layers:
            of_input, of_output = layer.get_buffer(_BUFFER).tolist()
            multiply_layer(layer, of_input / of_output, 1 / of_output)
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


def scales_cancel(network: nn.Module, example: Tensor, layers: list[Layer]) -> bool:
    """Whether sρ(·/s) = ρ throughout, as in a chain of ReLU layers. No scales are needed then."""
    with _without_zero_tensors(network):
        before = _logits(network, example)
        scales = ActivationScales(layers)
        # Powers of two cause no rounding. These drive any bounded activation to its bound, and
        # differ so that a skip connection shows.
        scales.multiply([2.0 ** -(10 + depth % 23) for depth in range(1, len(layers))])
        try:
            return torch.equal(_logits(network, example), before)
        finally:
            scales.discard()


def multiplies_logits(
    network: nn.Module, example: Tensor, multiply: Callable[[float], None]
) -> bool:
    with _without_zero_tensors(network):
        expected = _logits(network, example) / 4
        multiply(1 / 4)
        error = (_logits(network, example) - expected).abs().max()
        return bool(error <= _TOLERANCE * expected.abs().max())


def centred(logits: Tensor) -> Tensor:
    """A softmax ignores the mean of a row, and a closing log-softmax changes only that."""
    return logits - logits.mean(dim=1, keepdim=True) if logits.shape[1] > 1 else logits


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
