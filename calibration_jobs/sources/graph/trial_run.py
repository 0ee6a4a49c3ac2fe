"""Run the whole model on sample images, to learn its tensor shapes and its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from ....models.base.backbone import INPUT
from ....models.base.errors import ModelError
from ....models.engines import available_cpus
from ....models.engines.onnx_runtime import open_session
from .dataflow import Dataflow, NodeBuilder
from .inputs import InputLayout, input_adapter, pixels_input

_IMAGE_COUNT = 4


@dataclass(frozen=True)
class TrialRun:
    batch: int  # images a run, at which `shapes` were seen
    pixels: np.ndarray
    values: dict[str, np.ndarray]  # one flat row an image
    shapes: dict[str, tuple[int, ...]]


def run_trial(
    flow: Dataflow,
    layout: InputLayout,
    shape: tuple[int, int, int],
    *,
    values: Sequence[str],
    shapes: Sequence[str],
    alone: bool = False,
) -> TrialRun:
    """Shapes are measured, as inference loses them at the first computed Pad or Reshape.

    With `alone`, each batch is filled with copies of one image.
    """
    new = NodeBuilder("trial")
    names = [new.add("Identity", name) for name in values]
    names += [new.add("Shape", name) for name in shapes]
    graph = flow.extract(
        # The declared sizes, so that a size that does not fit is a failed run, not a bad graph.
        [pixels_input(layout.batch, (layout.channels, layout.height, layout.width))],
        [onnx.ValueInfoProto(name=name) for name in names],
        [*input_adapter(flow.model, layout), *new.nodes],
    )
    session = open_session(graph, device="cpu", threads=available_cpus())

    failure = None
    # A batch axis may be declared free while the graph works for one image only.
    for batch in [layout.batch] if layout.batch else [2, 1]:
        copies = batch if alone else 1
        run_count = -(-_IMAGE_COUNT * copies // batch)
        pixels = _images(run_count * batch // copies, shape)
        pieces = np.split(pixels.repeat(copies, axis=0), run_count)
        try:
            runs = [session.run(names, {INPUT: piece}) for piece in pieces]
            rows = {
                name: np.concatenate([np.reshape(np.asarray(run[i]), (batch, -1)) for run in runs])
                for i, name in enumerate(values)
            }
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            failure = error
            continue
        sizes = [tuple(np.asarray(size).tolist()) for size in runs[0][len(values) :]]
        rows = {name: each[::copies] for name, each in rows.items()}
        return TrialRun(batch, pixels, rows, dict(zip(shapes, sizes, strict=True)))
    raise ModelError(
        f"The model does not run on images of {'×'.join(map(str, shape))} (channels × height × "
        f"width). Set --size or --preprocess to what it was trained on. The cause: {failure}"
    ) from failure


def _images(count: int, shape: tuple[int, int, int]) -> np.ndarray:
    """Noise in 0–1, each with its own colour and contrast: pure noise all looks alike."""
    random = np.random.default_rng(0)
    colour = random.random((count, shape[0], 1, 1), np.float32)
    contrast = random.uniform(0.1, 0.9, (count, 1, 1, 1)).astype(np.float32)
    return (1 - contrast) * colour + contrast * random.random((count, *shape), np.float32)
