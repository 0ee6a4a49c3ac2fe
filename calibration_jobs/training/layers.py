"""A network's linear and convolutional layers, as one forward pass meets them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ...models.base.errors import ModelError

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
