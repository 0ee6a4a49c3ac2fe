"""The CIFAR ResNets of He et al. 2016, section 4.2, and their pre-activation form.

The layers are named as in the widely shared checkpoints, so that those load as they are.
"""

from torch import Tensor, nn
from torch.nn import functional


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return layer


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
