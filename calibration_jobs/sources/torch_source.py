"""A torch network before it is exported, and helpers for calling the code that builds it.

Find the torch modules that compute the ONNX backbone's outputs, by comparing values.
"""

import logging
import sysconfig
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ...models.base.backbone import Activations
from ...models.networks.recipe import Architecture, HookPoint, as_features, as_peak, as_stage
from ..data.class_lists import ClassList


@dataclass(frozen=True)
class TorchSource:
    module: nn.Module
    title: str  # the source as the user named it, less any folders
    name: str
    libraries: tuple[str, ...] = ()  # beside torch, those whose versions are recorded
    checkpoint: Path | None = None
    architecture: Architecture | None = None  # None where a bundle could not rebuild it
    preprocessing: dict[str, Any] = field(default_factory=dict)
    classes: ClassList | None = None
    notes: tuple[str, ...] = ()
    output_is_guessed: bool = False  # Another of its outputs could be the logits too.


def summary(error: BaseException) -> str:
    """A library's exception in one line."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.')}" if lines else repr(error)


def located(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it passed."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})"
    here = Path(__file__).parent
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    not_theirs = ("<", str(here), str(here.parents[1] / "models" / "networks"), *libraries)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(not_theirs):
            return f"{summary(error)} ({frame.filename}, line {frame.lineno})"
    return summary(error)


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Hide warnings and log lines. What they warn of is checked directly instead."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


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
