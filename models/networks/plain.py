"""Networks that are one chain of layers, with no normalisation: MLP, LeNet and VGG."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

_MLP_DEPTH = 5


class CReLU(nn.Module):
    """Keeps the positive and the negative part, which doubles the channels."""

    def forward(self, values: Tensor) -> Tensor:
        return torch.cat([values, -values], dim=1).relu_()


class PlainNetwork(nn.Sequential):
    """Its name fixes the kinds of its layers, and its weights fix all their sizes."""

    def add(self, *layers: nn.Module) -> None:
        for layer in layers:
            count = sum(type(other) is type(layer) for other in self)
            self.add_module(f"{type(layer).__name__.lower()}_{count + 1}", layer)

    def take_sizes(self, weights: Mapping[str, Tensor]) -> None:
        for key, parameter in self.named_parameters():
            if key in weights and weights[key].ndim == parameter.ndim:
                parameter.data = torch.empty(weights[key].shape)


def mlp(*, class_count: int, channels: int, size: tuple[int, int], width: int) -> PlainNetwork:
    network = PlainNetwork()
    network.add(nn.Flatten())
    for inputs in [channels * size[0] * size[1]] + [width] * (_MLP_DEPTH - 1):
        network.add(_he(nn.Linear(inputs, width)), nn.ReLU())
    network.add(nn.Linear(width, class_count))
    return network


def lenet(*, class_count: int, channels: int, size: tuple[int, int], width: int) -> PlainNetwork:
    rows, columns = ((side - 12) // 4 for side in size)
    network = PlainNetwork()
    network.add(nn.Conv2d(channels, width, 5), nn.ReLU(), nn.MaxPool2d(2))
    network.add(nn.Conv2d(width, 2 * width, 5), nn.ReLU(), nn.MaxPool2d(2))
    network.add(nn.Flatten(), nn.Linear(2 * width * rows * columns, 32 * width), nn.ReLU())
    network.add(nn.Linear(32 * width, class_count))
    return network


def vgg(
    *, class_count: int, channels: int, size: tuple[int, int], width: int, crelu: bool = False
) -> PlainNetwork:
    activation, growth = (CReLU, 2) if crelu else (nn.ReLU, 1)
    network = PlainNetwork()
    for filters in (width, 2 * width, 4 * width):
        for _ in range(2):
            network.add(_he(nn.Conv2d(channels, filters, 3, padding=1)), activation())
            channels = growth * filters
        network.add(nn.MaxPool2d(2))
    inputs = channels * (size[0] // 8) * (size[1] // 8)
    network.add(nn.Flatten(), _he(nn.Linear(inputs, 8 * width)), activation())
    network.add(nn.Linear(growth * 8 * width, class_count))
    return network


vgg_crelu = partial(vgg, crelu=True)


def _he(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    """With torch's default, the signal fades over this many layers."""
    nn.init.kaiming_normal_(layer.weight)
    return layer
