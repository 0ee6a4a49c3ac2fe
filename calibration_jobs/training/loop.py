"""A seeded training loop for images that fit in memory."""

import math

import torch
from torch import nn

from ...models.arrays import Floats, Ints
from ..progress import progress

_BATCH = 64
_PEAK_RATE = 0.01


def train_network(network: nn.Module, pixels: Floats, labels: Ints, epochs: int) -> None:
    inputs, targets = torch.from_numpy(pixels), torch.from_numpy(labels)
    steps = epochs * math.ceil(len(inputs) / _BATCH)
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _PEAK_RATE, total_steps=steps)
    order = torch.Generator().manual_seed(0)
    network.train()
    with progress("Training", steps) as advance:
        for _ in range(epochs):
            for rows in torch.randperm(len(inputs), generator=order).split(_BATCH):
                optimiser.zero_grad()
                nn.functional.cross_entropy(network(inputs[rows]), targets[rows]).backward()
                optimiser.step()
                schedule.step()
                advance(1)
    network.eval()
