"""The engine that runs a backbone's ONNX graph."""

import contextlib
import io
from importlib import metadata
from typing import Any

import numpy as np
import onnxruntime

from ..arrays import Activations, Floats
from ..backbone import FEATURES, INPUT, STAGES, Backbone
from ..errors import DeviceError, ModelError

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"

# The memory arena keeps the size of the largest run for good, so runs are bounded. On a CPU,
# larger pieces are no faster: the activations fall out of the cache.
CPU_PIECE_PIXELS = 224 * 224
CUDA_PIECE_PIXELS = 32 * 224 * 224


class OnnxRuntimeEngine:
    name = "onnxruntime"

    def __init__(
        self, backbone: Backbone, *, device: str, threads: int, piece_pixels: int | None = None
    ) -> None:
        self.device = device
        self._session = open_session(backbone.onnx, device=device, threads=threads)
        inputs = {value.name: value.shape for value in self._session.get_inputs()}
        outputs = [value.name for value in self._session.get_outputs()]
        if list(inputs) != [INPUT] or FEATURES not in outputs:
            raise ModelError(
                f"The graph leads from {list(inputs)} to {outputs}, so it is not a backbone. "
                "Make a bundle of the model with `laplace-serve fit`."
            )
        self._outputs = [FEATURES, STAGES] if STAGES in outputs else [FEATURES]
        batch = inputs[INPUT][0]
        self._fixed_batch = batch if isinstance(batch, int) else None
        usual_pixels = CPU_PIECE_PIXELS if device == "cpu" else CUDA_PIECE_PIXELS
        self._piece_pixels = piece_pixels or usual_pixels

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


def open_session(graph: bytes, *, device: str, threads: int) -> onnxruntime.InferenceSession:
    """Load a graph on exactly this device, or say why not."""
    if device == "cpu":
        try:
            return _load(graph, [CPU_PROVIDER], threads)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise ModelError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load the network: {error}. "
                "Upgrade onnxruntime, or export the model again with standard operators."
            ) from error
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise DeviceError(f"ONNX Runtime cannot use {device}: {_why_no_cuda_provider()}")
    return _open_cuda_session(graph, device, threads)


def _open_cuda_session(graph: bytes, device: str, threads: int) -> onnxruntime.InferenceSession:
    # TF32 keeps 10 bits of mantissa: features would drift from those fitted on a CPU.
    # The default search times every algorithm again for each new batch size.
    options = {
        "device_id": device.removeprefix("cuda:"),
        "use_tf32": "0",
        "cudnn_conv_algo_search": "HEURISTIC",
    }
    try:
        if preload := getattr(onnxruntime, "preload_dlls", None):
            # Finds CUDA libraries that pip installed; it prints what it misses.
            with contextlib.redirect_stdout(io.StringIO()):
                preload()
        session = _load(graph, [(CUDA_PROVIDER, options), CPU_PROVIDER], threads)
    except Exception as error:
        open_session(graph, device="cpu", threads=threads)  # a bad graph is not the GPU's fault
        cause = str(error)
    else:
        if CUDA_PROVIDER in session.get_providers():
            return session
        cause = "its CUDA provider did not start"
    raise DeviceError(
        f"ONNX Runtime cannot use {device}: {cause}. Check that nvidia-smi lists that GPU, and "
        'install the CUDA libraries with pip install "onnxruntime-gpu[cuda,cudnn]"; '
        "or use --device cpu."
    )


def _load(graph: bytes, providers: list[Any], threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4  # errors reach the caller as exceptions
    # Spinning threads starve image decoding.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)
    session.disable_fallback()  # releases that ignore the keyword
    return session


def _why_no_cuda_provider() -> str:
    try:
        metadata.version("onnxruntime-gpu")
    except metadata.PackageNotFoundError:
        cause = "this build has no CUDA provider"
    else:
        cause = "onnxruntime is installed beside onnxruntime-gpu and hides its CUDA provider"
    return (
        f"{cause}. Run: pip uninstall -y onnxruntime onnxruntime-gpu && "
        'pip install "onnxruntime-gpu[cuda,cudnn]"; or use --device cpu.'
    )
