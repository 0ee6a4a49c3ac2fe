"""The engine that runs a backbone's ONNX graph on the CPU."""

import warnings
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import onnxruntime

from ..base import processes
from ..base.backbone import FEATURES, INPUT, STAGES, Activations, Backbone, Floats
from ..base.choices import Precision
from ..base.errors import ModelError

CPU_PROVIDER = "CPUExecutionProvider"

# The memory arena keeps the size of the largest run for good, so runs are bounded. On a CPU,
# larger pieces are no faster: the activations fall out of the cache.
CPU_PIECE_PIXELS = 224 * 224


class OnnxRuntimeEngine:
    name = "onnxruntime"

    def __init__(
        self,
        backbone: Backbone,
        *,
        device: Literal["cpu"],
        threads: int,
        precision: Precision = "float32",
        piece_pixels: int | None = None,
    ) -> None:
        self.device: str = device
        self.precision: str = precision
        graph = graph_in(precision, backbone.onnx)
        self._session = open_session(graph, device=device, threads=threads)
        self._outputs, self._fixed_batch = read_signature(self._session)
        self._piece_pixels = piece_pixels or CPU_PIECE_PIXELS

    def run(self, pixels: Floats) -> Activations:
        count, _, height, width = pixels.shape
        step = self._fixed_batch or max(1, self._piece_pixels // (height * width))
        pieces = [self._run_piece(pixels[start : start + step]) for start in range(0, count, step)]
        features, *stages = (np.concatenate(parts) for parts in zip(*pieces, strict=True))
        return Activations(features, stages[0] if stages else np.empty((count, 0), np.float32))

    def _run_piece(self, pixels: Floats) -> list[Floats]:
        padding = (self._fixed_batch or len(pixels)) - len(pixels)
        if padding:
            pixels = np.pad(pixels, [(0, padding), (0, 0), (0, 0), (0, 0)])
        feed = {INPUT: np.ascontiguousarray(pixels, np.float32)}
        outputs = map(np.asarray, self._session.run(self._outputs, feed))
        return [rows[: len(rows) - padding] for rows in outputs]


def read_signature(session: onnxruntime.InferenceSession) -> tuple[list[str], int | None]:
    """The outputs to ask for, and the batch size if the graph takes only one."""
    inputs = {value.name: value.shape for value in session.get_inputs()}
    outputs = [value.name for value in session.get_outputs()]
    if list(inputs) != [INPUT] or FEATURES not in outputs:
        raise ModelError(
            f"The graph leads from {list(inputs)} to {outputs}, so it is not a backbone. "
            "Make a bundle of the model with `laplace-serve fit`."
        )
    batch = inputs[INPUT][0]
    wanted = [FEATURES, STAGES] if STAGES in outputs else [FEATURES]
    return wanted, batch if isinstance(batch, int) else None


def open_session(
    graph: bytes, *, device: Literal["cpu"], threads: int
) -> onnxruntime.InferenceSession:
    try:
        return load_session(graph, [CPU_PROVIDER], threads)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise ModelError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load the network: {error}. "
            "Upgrade onnxruntime, or export the model again with standard operators."
        ) from error


def load_session(graph: bytes, providers: list[Any], threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    # A GPU's arena would keep the first run's blocks, and the pattern's one block beside them.
    options.enable_mem_pattern = providers == [CPU_PROVIDER]
    options.log_severity_level = 4  # errors reach the caller as exceptions
    # Spinning threads starve image decoding.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    source: bytes | str = graph
    if processes.ARE_SUPPORTED:  # A session keeps bytes for good, but not a file's.
        with suppress(OSError):  # `ulimit -f` holds for a file in memory too.
            file = processes.SharedMemory(len(graph))
            file.buffer[:], source = graph, file.own_path
    session = onnxruntime.InferenceSession(source, options, providers, enable_fallback=False)
    session.disable_fallback()  # releases that ignore the keyword
    return session


def graph_in(precision: Precision, graph: bytes) -> bytes:
    """With float16, float32 still goes in and comes out."""
    if precision == "float32":
        return graph
    # Imported late: they cost time and memory that float32 has no need of.
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    try:
        with warnings.catch_warnings(action="ignore"):
            half = convert_float_to_float16(onnx.load_from_string(graph), keep_io_types=True)
        return half.SerializeToString()
    except Exception as error:  # the converter's errors share no narrower base
        raise ModelError(
            f"The network cannot be converted to float16 ({error}). Use --precision float32."
        ) from error
