"""Find the torch modules that compute the ONNX backbone's outputs, by comparing values."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import nn

from ...models.base.arrays import Activations
from ...models.networks.hooks import HookPoint, as_features, as_peak, as_stage
from .torch_source import suppress_warnings

Shape = tuple[int, int, int]

# As a share of the largest value. Float32 sums in another order differ by about 1e-6.
TOLERANCE = 1e-3


def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and bool(
        np.abs(ours - theirs).max() <= TOLERANCE * np.abs(theirs).max()
    )


def find_taps(
    network: nn.Module, samples: np.ndarray, activations: Activations, stage_shapes: Sequence[Shape]
) -> tuple[HookPoint, tuple[HookPoint, ...]] | None:
    """The taps of the features and of each stage, or None if one of them has none."""
    features, stages = _record(network, samples, activations.features.shape[1], stage_shapes)
    ends = np.cumsum([channels for channels, _, _ in stage_shapes[:-1]], dtype=int)
    pooled = np.split(activations.stages, ends, axis=1) if stage_shapes else []
    wanted = [(features, activations.features)] + [
        (stages[shape], values) for shape, values in zip(stage_shapes, pooled, strict=True)
    ]
    taps = []
    for candidates, values in wanted:
        # The last match: a ReLU before it may just have had nothing to clip on these samples.
        point = next(
            (point for point in reversed(candidates) if agree(candidates[point], values)), None
        )
        if point is None:
            return None
        taps.append(point)
    return taps[0], tuple(taps[1:])


def _record(
    network: nn.Module, samples: np.ndarray, width: int, shapes: Sequence[Shape]
) -> tuple[dict[HookPoint, np.ndarray], dict[Shape, dict[HookPoint, np.ndarray]]]:
    """Every tensor that could be the features, or a stage of each shape, in the order computed."""
    features: dict[HookPoint, np.ndarray] = {}
    stages: dict[Shape, dict[HookPoint, np.ndarray]] = defaultdict(dict)
    seen: set[HookPoint] = set()

    def read(point: HookPoint, tensor: torch.Tensor) -> None:
        if point in seen:  # a module that runs twice names no one tensor
            for candidates in (features, *stages.values()):
                candidates.pop(point, None)
            return
        seen.add(point)
        if tensor.ndim > 1 and tensor.numel() == len(samples) * width:
            features[point] = as_features(tensor).numpy()
        for shape in shapes:
            if tensor.shape[1:] == shape:
                pool = as_peak if shape == shapes[-1] else as_stage
                stages[shape][point] = pool(tensor).numpy()

    with ExitStack() as hooks, suppress_warnings(), torch.no_grad():
        for name, _ in network.named_modules():
            for point in (HookPoint(name, "input"), HookPoint(name, "output")):
                hooks.enter_context(point.attach(network, partial(read, point)))
        network(torch.tensor(samples))
    return features, stages
