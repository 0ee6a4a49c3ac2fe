"""ONNX Runtime on a GPU. With device "cpu" the same code runs, short of the CUDA provider."""

import contextlib
import io
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import numpy as np
import onnxruntime

from ..base.backbone import INPUT, Activations, Backbone, Normalisation, per_channel
from ..base.choices import Precision
from ..base.errors import DeviceError, LaplaceServeError
from .onnx_runtime import CPU_PROVIDER, graph_in, load_session, open_session, read_signature

CUDA_PROVIDER = "CUDAExecutionProvider"
_INSTALL = 'install the CUDA libraries with pip install "onnxruntime-gpu[cuda,cudnn]"'

_Batch = tuple[np.ndarray, Normalisation | None]


class _BoundSession(NamedTuple):
    session: onnxruntime.InferenceSession
    binding: onnxruntime.IOBinding
    pixels: onnxruntime.OrtValue  # its input, on the device

    def run(self) -> None:
        # Each time, since binding takes a copy if the first layer is on the CPU.
        self.binding.bind_ortvalue_input(self.session.get_inputs()[0].name, self.pixels)
        self.session.run_with_iobinding(self.binding)


class BoundOnnxRunner:
    """A session for each input shape: a session plans its convolutions again at every change.

    Only the thread of `run` touches the device, since no other has selected it. Nothing waits for
    the whole device, as `synchronize_inputs`, `synchronize_outputs` and freeing its memory would,
    with the GIL held: `update_inplace` and a session's run return when their own work is done.
    """

    name = "onnxruntime"

    def __init__(
        self,
        backbone: Backbone,
        *,
        device: str,
        threads: int,
        precision: Precision = "float32",
        channels_last: bool = False,
    ) -> None:
        if device != "cpu" and CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise DeviceError(f"ONNX Runtime cannot use {device}: {_why_no_cuda_provider()}")
        self.device, self.precision = device, precision
        self._threads, self._channels_last = threads, channels_last
        self._graph = graph_in(precision, backbone.onnx)
        self._by_shape: dict[tuple[int, ...], _BoundSession] = {}
        self._normalisers: dict[tuple[Normalisation, tuple[int, ...]], _BoundSession] = {}
        kind, _, number = device.partition(":")
        self._place = kind, int(number or 0)
        self._unused = [self._open_network()]
        self._outputs, self.fixed_batch = read_signature(self._unused[0])
        if device != "cpu":
            self._check_runs(self._unused[0])

    def host_buffer(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return np.empty(shape, dtype)

    def upload(self, pixels: np.ndarray, normalisation: Normalisation | None) -> _Batch:
        return pixels, normalisation

    def run(self, pixels: _Batch) -> Activations:
        with self._failure_explained():
            network = self._fill(*pixels)
            network.run()
            # These may be views of buffers that the next run overwrites.
            features, *stages = map(np.array, network.binding.copy_outputs_to_cpu())
        return Activations(features, stages[0] if stages else features[:, :0])

    def _fill(self, pixels: np.ndarray, normalisation: Normalisation | None) -> _BoundSession:
        """The network for a batch of this shape, with the batch as its input."""
        shape = pixels.transpose(0, 3, 1, 2).shape if normalisation else pixels.shape
        if not (network := self._by_shape.get(shape)):
            session = self._unused.pop() if self._unused else self._open_network()
            network = self._bind(session, shape, np.float32)
            for name in self._outputs:
                network.binding.bind_output(name, "cpu")
            self._by_shape[shape] = network
        if normalisation is None:
            network.pixels.update_inplace(pixels)
            return network
        if not (normaliser := self._normalisers.get((normalisation, shape))):
            session = self._open_session(_normalisation_graph(normalisation), channels_last=False)
            normaliser = self._bind(session, pixels.shape, np.uint8)
            normaliser.binding.bind_ortvalue_output(INPUT, network.pixels)
            self._normalisers[normalisation, shape] = normaliser
        normaliser.pixels.update_inplace(pixels)
        normaliser.run()
        return network

    def _bind(
        self, session: onnxruntime.InferenceSession, shape: tuple[int, ...], dtype: type
    ) -> _BoundSession:
        pixels = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, dtype, *self._place)
        return _BoundSession(session, session.io_binding(), pixels)

    def _check_runs(self, session: onnxruntime.InferenceSession) -> None:
        """A session opens without parts of cuDNN, and without kernels for its GPU."""
        shape = [size if isinstance(size, int) else 1 for size in session.get_inputs()[0].shape]
        with self._failure_explained():
            session.run(self._outputs, {INPUT: np.zeros(shape, np.float32)})

    @contextlib.contextmanager
    def _failure_explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            if self.device == "cpu" or isinstance(error, LaplaceServeError):
                raise
            cause = str(error).strip().partition("\n")[0]  # cuDNN's whole graph may follow
            raise DeviceError(
                f"ONNX Runtime opened {self.device}, but cannot run the network there: {cause}. "
                "cuDNN may be missing, this build may have no kernels for that GPU, or its memory "
                f"may be full. Check nvidia-smi, and {_INSTALL}; or use --device cpu."
            ) from error

    def _open_network(self) -> onnxruntime.InferenceSession:
        return self._open_session(self._graph, self._channels_last)

    def _open_session(self, graph: bytes, channels_last: bool) -> onnxruntime.InferenceSession:
        if self.device == "cpu":
            return open_session(graph, device="cpu", threads=self._threads)
        return _open_cuda_session(graph, self.device, self._threads, self.precision, channels_last)


def _open_cuda_session(
    graph: bytes, device: str, threads: int, precision: str, channels_last: bool
) -> onnxruntime.InferenceSession:
    options = {
        "device_id": device.removeprefix("cuda:"),
        # TF32 keeps 10 bits of mantissa, as float16 does. Turning it off bars every convolution
        # from the tensor cores, whatever its type.
        "use_tf32": "0" if precision == "float32" else "1",
        "cudnn_conv_algo_search": "HEURISTIC",  # the default times every algorithm, at each load
        "arena_extend_strategy": "kSameAsRequested",  # a session's needs never grow
        "prefer_nhwc": str(int(channels_last)),
    }
    try:
        if preload := getattr(onnxruntime, "preload_dlls", None):
            # Finds CUDA libraries that pip installed; it prints what it misses.
            with contextlib.redirect_stdout(io.StringIO()):
                preload()
        session = load_session(graph, [(CUDA_PROVIDER, options), CPU_PROVIDER], threads)
    except Exception as error:
        open_session(graph, device="cpu", threads=threads)  # a bad graph is not the GPU's fault
        cause = str(error)
    else:
        if CUDA_PROVIDER in session.get_providers():
            return session
        cause = "its CUDA provider did not start"
    raise DeviceError(
        f"ONNX Runtime cannot use {device}: {cause}. Check that nvidia-smi lists that GPU, and "
        f"{_INSTALL}; or use --device cpu."
    )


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


def _normalisation_graph(normalisation: Normalisation) -> bytes:
    """`Normalisation.apply` in ONNX, so that a GPU can run it."""
    from onnx import TensorProto, helper, numpy_helper  # A CPU has no need of it.

    constants: dict[str, np.ndarray] = {
        "white": np.array(255, np.float32),
        "mean": per_channel(normalisation.mean),
        "std": per_channel(normalisation.std),
    }
    steps = [("Cast", [], {"to": TensorProto.FLOAT}), ("Transpose", [], {"perm": [0, 3, 1, 2]})]
    if normalisation.is_bgr:
        constants["order"] = np.array([2, 1, 0], np.int64)
        steps.append(("Gather", ["order"], {"axis": 1}))
    steps += [("Div", ["white"], {}), ("Sub", ["mean"], {}), ("Div", ["std"], {})]
    names = ["levels", *(f"step_{number}" for number in range(1, len(steps))), INPUT]
    graph = helper.make_graph(
        [
            helper.make_node(operator, [names[number], *inputs], [names[number + 1]], **attributes)
            for number, (operator, inputs, attributes) in enumerate(steps)
        ],
        "normalisation",
        [helper.make_tensor_value_info("levels", TensorProto.UINT8, list("nhwc"))],
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, [None] * 4)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()
