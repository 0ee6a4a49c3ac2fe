"""The load check: an engine must reproduce the activations that the fit recorded for a few
synthetic reference inputs. Bundles and messages call these inputs "probes".
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..base.backbone import Activations, Floats, Normalisation, per_channel
from ..base.errors import DeviceError
from ..engines import Engine, run_engine, warmed_sizes
from ..engines.base import DeviceEngine
from ..engines.factory import inner_engines

# benchmarks/README.md#the-load-checks-limit has the measurements behind this.
TOLERANCE = 0.01

_SIDE = 16
_BLOCKS = (4, 2, 1)  # one input each: the side of its blocks of equal cells

Normalise = Callable[[Floats], Floats]


@dataclass(frozen=True)
class ReferenceInputs:
    patterns: NDArray[np.uint8]  # (n, channels, side, side)
    features: Floats
    stages: Floats

    @classmethod
    def record(
        cls, engine: Engine, shape: tuple[int, int, int], normalise: Normalise
    ) -> Self | None:
        """None if the network overflows on them."""
        patterns = new_patterns(shape[0])
        activations = engine.run(normalise(expand(patterns, *shape[1:])))
        return cls(patterns, *activations) if np.isfinite(np.hstack(activations)).all() else None

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], channels: int) -> Self | None:
        names = [f"probes.{field.name}" for field in fields(cls)]
        if not any(name in arrays for name in names):
            return None
        patterns, features, stages = (arrays.get(name, np.empty(0)) for name in names)
        if not (
            patterns.shape[1:] == (channels, _SIDE, _SIDE)
            and features.ndim == stages.ndim == 2
            and len(patterns) == len(features) == len(stages) > 0
        ):
            raise ValueError("the probes are incomplete or have the wrong shape")
        return cls(patterns, features, stages)

    def error(self, activations: Activations) -> float:
        """The worst relative distance from the fitted activations. Row i is of input i mod n."""
        rows = np.arange(len(activations.features)) % len(self.patterns)
        return max(
            _relative_error(activations.features, self.features, rows),
            _relative_error(activations.stages, self.stages, rows),
        )


def check_engine(
    engine: Engine,
    references: ReferenceInputs | None,
    shape: tuple[int, int, int],
    normalisation: Normalisation,
) -> None:
    """The load check, for each way in which `engine` may answer. Raises DeviceError."""
    mean, std = per_channel(normalisation.mean), per_channel(normalisation.std)
    for inner in inner_engines(engine):
        run_load_check(inner, references, shape, lambda pixels: (pixels - mean) / std)
        if isinstance(inner, DeviceEngine):
            patterns = new_patterns(shape[0])
            levels = (expand(patterns, *shape[1:]) * 255).astype(np.uint8).transpose(0, 2, 3, 1)
            on_host = ReferenceInputs(patterns, *inner.run(normalisation.apply(levels)))
            error = on_host.error(run_engine(inner, levels, normalisation))
            if error > TOLERANCE and np.isfinite(on_host.features).all():
                raise DeviceError(_refusal(inner, error))


def run_load_check(
    engine: Engine,
    references: ReferenceInputs | None,
    shape: tuple[int, int, int],
    normalise: Normalise,
) -> Activations:
    """Run each of the engine's batch sizes, as each has kernels of its own. Gives the most rows.

    Raises DeviceError unless all reproduce `references`. With none, it only warms the engine.
    """
    if references is None and engine.precision != "float32":
        raise DeviceError(
            f"This bundle has no probes, so nothing can show that its calibration holds in "
            f"{engine.precision}. Fit it again, or use --precision float32."
        )
    patterns = new_patterns(shape[0])[:1] if references is None else references.patterns
    pixels = normalise(expand(patterns, *shape[1:]))
    sizes = warmed_sizes(engine, *shape[1:]) or [1]
    # The largest first, so that the others fit into the memory that it has freed.
    counts = [max(sizes[-1], len(pixels)), *reversed(sizes[:-1])]
    runs = [engine.run(pixels[np.arange(count) % len(pixels)]) for count in counts]
    if references is not None and (error := max(map(references.error, runs))) > TOLERANCE:
        raise DeviceError(_refusal(engine, error))
    return runs[0]


def _refusal(engine: Engine, error: float) -> str:
    if engine.precision != "float32":
        remedy = "Use --precision float32"
    elif engine.device != "cpu":
        remedy = "Use --device cpu, or serve with the other --engine"
    elif engine.name == "torch":
        remedy = "Use --engine onnxruntime"
    else:
        remedy = "Fit again on this machine"
    amount = f"by {error:.2%}" if np.isfinite(error) else "in shape, or overflow"
    return (
        f"With {engine.name} on {engine.device} in {engine.precision}, the features of the "
        f"bundle's probes differ from the fitted ones {amount}. The calibration is trusted "
        f"only within {TOLERANCE:.0%}. {remedy}."
    )


def new_patterns(channels: int) -> NDArray[np.uint8]:
    shape = (len(_BLOCKS), channels, _SIDE, _SIDE)
    noise = np.frombuffer(hashlib.shake_256(b"probes").digest(int(np.prod(shape))), np.uint8)
    cells = [np.arange(_SIDE) // block for block in _BLOCKS]
    pairs = zip(noise.reshape(shape), cells, strict=True)
    return np.stack([each[:, kept][:, :, kept] for each, kept in pairs])


def expand(patterns: NDArray[np.uint8], height: int, width: int) -> Floats:
    """Images from 0 to 1, with no rounding. Stored bundles depend on this very rule."""
    side, rows, columns = patterns.shape[-1], np.arange(height), np.arange(width)
    stretched = patterns[:, :, rows * side // height][..., columns * side // width]
    tiled = patterns[:, :, rows % side][..., columns % side]
    return np.ascontiguousarray((3 * stretched.astype(np.float32) + tiled) / 1024)


def _relative_error(given: Floats, fitted: Floats, rows: np.ndarray) -> float:
    if given.shape[1:] != fitted.shape[1:] or not np.isfinite(given).all():
        return np.inf
    distance = np.linalg.norm(given.astype(np.float64) - fitted[rows], axis=1).max()
    return float(distance / (np.linalg.norm(fitted.astype(np.float64), axis=1).max() + 1e-30))
