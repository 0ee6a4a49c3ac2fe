"""Finding where in a torch network the ONNX backbone's outputs arise, by their values."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import nn

from ...models.base.arrays import Activations
from ...models.networks.taps import Tap, as_features, as_peak, as_stage
from .quiet import quiet

Shape = tuple[int, int, int]

# As a share of the largest value. Float32 sums in another order differ by about 1e-6.
TOLERANCE = 1e-3


def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and bool(
        np.abs(ours - theirs).max() <= TOLERANCE * np.abs(theirs).max()
    )


def find_taps(
    network: nn.Module, probes: np.ndarray, activations: Activations, stage_shapes: Sequence[Shape]
) -> tuple[Tap, tuple[Tap, ...]] | None:
    """The taps of the features and of each stage, or None if one of them has none."""
    features, stages = _record(network, probes, activations.features.shape[1], stage_shapes)
    ends = np.cumsum([channels for channels, _, _ in stage_shapes[:-1]], dtype=int)
    pooled = np.split(activations.stages, ends, axis=1) if stage_shapes else []
    wanted = [(features, activations.features)] + [
        (stages[shape], values) for shape, values in zip(stage_shapes, pooled, strict=True)
    ]
    taps = []
    for candidates, values in wanted:
        # The last match: a ReLU before it may just have had nothing to clip on these probes.
        tap = next((tap for tap in reversed(candidates) if agree(candidates[tap], values)), None)
        if tap is None:
            return None
        taps.append(tap)
    return taps[0], tuple(taps[1:])


def _record(
    network: nn.Module, probes: np.ndarray, width: int, shapes: Sequence[Shape]
) -> tuple[dict[Tap, np.ndarray], dict[Shape, dict[Tap, np.ndarray]]]:
    """Every tensor that could be the features, or a stage of each shape, in the order computed."""
    features: dict[Tap, np.ndarray] = {}
    stages: dict[Shape, dict[Tap, np.ndarray]] = defaultdict(dict)
    seen: set[Tap] = set()

    def read(tap: Tap, tensor: torch.Tensor) -> None:
        if tap in seen:  # a module that runs twice names no one tensor
            for candidates in (features, *stages.values()):
                candidates.pop(tap, None)
            return
        seen.add(tap)
        if tensor.ndim > 1 and tensor.numel() == len(probes) * width:
            features[tap] = as_features(tensor).numpy()
        for shape in shapes:
            if tensor.shape[1:] == shape:
                pool = as_peak if shape == shapes[-1] else as_stage
                stages[shape][tap] = pool(tensor).numpy()

    with ExitStack() as hooks, quiet(), torch.no_grad():
        for name, _ in network.named_modules():
            for tap in (Tap(name, "input"), Tap(name, "output")):
                hooks.enter_context(tap.attach(network, partial(read, tap)))
        network(torch.tensor(probes))
    return features, stages
