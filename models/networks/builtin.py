"""The built-in networks: CIFAR ResNets (He et al. 2016, section 4.2), and MLP, LeNet and VGG.

The ResNets' layers are named as in the widely shared checkpoints, so that those load as they are.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

_MLP_DEPTH = 5


class ResidualBlock(nn.Module):
    """Two convolutions and a parameter-free shortcut. A block that widens halves the image."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.zero_channels = (outputs - inputs) // 2
        self.conv1 = _convolution(inputs, outputs, stride=2 if self.zero_channels else 1)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _convolution(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, maps: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu()))
        return (residual + self.shortcut(maps)).relu()

    def shortcut(self, maps: Tensor) -> Tensor:
        if not self.zero_channels:
            return maps
        padding = (0, 0, 0, 0, self.zero_channels, self.zero_channels)
        return functional.pad(maps[:, :, ::2, ::2], padding)


class PreActivationBlock(ResidualBlock):
    """Batch norm and ReLU come before each convolution, and nothing follows the sum."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.bn1 = nn.BatchNorm2d(inputs)

    def forward(self, maps: Tensor) -> Tensor:
        residual = self.conv2(self.bn2(self.conv1(self.bn1(maps).relu())).relu())
        return residual + self.shortcut(maps)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def _stage(
    inputs: int, outputs: int, blocks: int, block: type[ResidualBlock] = ResidualBlock
) -> nn.Sequential:
    widths = [inputs] + [outputs] * (blocks - 1)
    return nn.Sequential(*(block(width, outputs) for width in widths))


class CifarResNet(nn.Module):
    """Three stages of `blocks` residual blocks: 6·blocks + 2 layers."""

    def __init__(self, blocks: int, *, class_count: int, channels: int) -> None:
        super().__init__()
        self.conv1 = _convolution(channels, 16)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = _stage(16, 16, blocks)
        self.layer2 = _stage(16, 32, blocks)
        self.layer3 = _stage(32, 64, blocks)
        self.linear = nn.Linear(64, class_count)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = self.bn1(self.conv1(pixels)).relu()
        maps = self.layer3(self.layer2(self.layer1(maps)))
        return self.linear(functional.adaptive_avg_pool2d(maps, 1).flatten(1))


class PreActivationResNet(nn.Module):
    def __init__(self, blocks: int, *, class_count: int, channels: int) -> None:
        super().__init__()
        self.conv1 = _convolution(channels, 16)
        self.layer1 = _stage(16, 16, blocks, PreActivationBlock)
        self.layer2 = _stage(16, 32, blocks, PreActivationBlock)
        self.layer3 = _stage(32, 64, blocks, PreActivationBlock)
        self.bn = nn.BatchNorm2d(64)
        self.linear = nn.Linear(64, class_count)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = self.bn(self.layer3(self.layer2(self.layer1(self.conv1(pixels))))).relu()
        return self.linear(functional.adaptive_avg_pool2d(maps, 1).flatten(1))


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


class CReLU(nn.Module):
    """Keeps the positive and the negative part, which doubles the channels."""

    def forward(self, values: Tensor) -> Tensor:
        return torch.cat([values, -values], dim=1).relu_()


def _he(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    """With torch's default, the signal fades over this many layers."""
    nn.init.kaiming_normal_(layer.weight)
    return layer
