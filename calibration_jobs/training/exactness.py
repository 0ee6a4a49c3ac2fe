"""Trying on an example whether a network's layers scale as Cooling assumes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..sources.export import scores_in
from .layers import Layer, evaluating
from .scales import ActivationScales

# As a share of the largest logit. A layer that does not scale is off by far more.
_TOLERANCE = 1e-2


def scales_cancel(network: nn.Module, example: Tensor, layers: list[Layer]) -> bool:
    """Whether sρ(·/s) = ρ throughout, as in a chain of ReLU layers. No scales are needed then."""
    with _on_trial(network):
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
    with _on_trial(network):
        expected = _logits(network, example) / 4
        multiply(1 / 4)
        error = (_logits(network, example) - expected).abs().max()
        return bool(error <= _TOLERANCE * expected.abs().max())


def centred(logits: Tensor) -> Tensor:
    """A softmax ignores the mean of a row, and a closing log-softmax changes only that."""
    return logits - logits.mean(dim=1, keepdim=True) if logits.shape[1] > 1 else logits


@contextmanager
def _on_trial(network: nn.Module) -> Iterator[None]:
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
