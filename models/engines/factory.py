"""From the engine and device that were asked for to a running engine.

Each engine is imported as it is opened, so that a process which opens none stays small.
"""

import logging
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from ..base.backbone import Backbone
from ..base.choices import Precision
from ..base.errors import DeviceError, MissingExtraError, SettingsError, require
from ..base.machine import available_cpus, has_nvidia_device, is_fatal_to_cuda, parse_device
from .base import AdaptiveEngine, Engine, OneByOneEngine, quantises_dynamically
from .batcher import PaddedEngine
from .int8 import Int8Engine, Int8Network, with_int8

if TYPE_CHECKING:
    from .pytorch import TorchEngine

logger = logging.getLogger("laplace_serve")


def open_engine(
    backbone: Backbone,
    *,
    engine: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
) -> Engine:
    """Open the best engine that the settings allow. Only device "auto" may settle for the CPU.

    `threads` is for each call. Without it, a call takes all cores while no other needs them.
    """
    if engine not in ("auto", "onnxruntime", "torch"):
        raise SettingsError(f"{engine!r} is not an engine. Use auto, onnxruntime or torch.")
    if precision not in ("float32", "float16"):
        raise SettingsError(f"{precision!r} is not a precision. Use float32 or float16.")
    if threads is not None and threads < 1:
        raise SettingsError(f"The number of threads must be at least 1, not {threads}.")
    device = parse_device(device)
    request = _Request(backbone, engine, threads, precision)

    opened = _open_on_best_device(request) if device == "auto" else _open_on(device, request)
    if "auto" in (engine, device):
        logger.info("Running on %s with %s", opened.device, opened.name)
    runs_int8 = (opened.name, opened.device, precision) == ("onnxruntime", "cpu", "float32")
    if backbone.int8 and not runs_int8:
        logger.info("Running the bundle's float graph: int8 is for ONNX Runtime on a CPU.")
    if opened.device == "cpu" and precision == "float16":
        logger.warning("float16 is meant for a GPU. On most CPUs, --precision float32 is faster.")
    return OneByOneEngine(opened) if quantises_dynamically(backbone.onnx) else opened


def open_for_gpu(
    backbone: Backbone,
    *,
    engine: str,
    device: str,
    threads: int,
    precision: Precision,
    channels_last: bool | None = None,
) -> PaddedEngine:
    """What runs on a GPU. It takes device "cpu" too, so that it can be tested without one."""
    from .onnx_cuda import BoundOnnxRunner

    runner = _torch_engine(backbone) if engine == "torch" else BoundOnnxRunner
    # That layout is for tensor cores, which float32 without TF32 does not use.
    layout = precision == "float16" if channels_last is None else channels_last
    return PaddedEngine(
        lambda: runner(
            backbone, device=device, threads=threads, precision=precision, channels_last=layout
        )
    )


def inner_engines(engine: Engine) -> list[Engine]:
    """Each engine that may answer for this one."""
    if isinstance(engine, OneByOneEngine):
        engine = engine.batched  # The reference inputs were recorded in whole batches.
    engines = (
        [engine.one_core, engine.all_cores] if isinstance(engine, AdaptiveEngine) else [engine]
    )
    # An int8 graph has a check of its own, when it is opened.
    return [each.exact if isinstance(each, Int8Engine) else each for each in engines]


class _Request(NamedTuple):
    backbone: Backbone
    engine: str
    threads: int | None
    precision: Precision

    def options(self, device: str) -> dict[str, Any]:
        threads = self.threads or (available_cpus() if device == "cpu" else 1)
        return {"device": device, "threads": threads, "precision": self.precision}


def _open_on_best_device(request: _Request) -> Engine:
    if has_nvidia_device():
        try:
            return _open_on("cuda:0", request)
        except DeviceError as error:
            if is_fatal_to_cuda(error):  # The CPU would hide that this process has lost its GPU.
                raise
            logger.info("Leaving the GPU unused. %s", error)
    return _open_on("cpu", request)


def _open_on(device: str, request: _Request) -> Engine:
    if request.engine == "torch":
        return _open_torch(device, request)
    try:
        return _open_onnx(device, request)
    except DeviceError as error:
        if request.engine != "auto" or not _torch_is_worth_trying(request.backbone):
            raise
        try:
            return _open_torch(device, request)
        except (DeviceError, MissingExtraError) as torch_error:
            raise DeviceError(f"{error} The torch engine failed too: {torch_error}") from error


def _open_onnx(device: str, request: _Request) -> Engine:
    if device != "cpu":
        graph = request.backbone.onnx
        if b"QuantizeLinear" in graph or quantises_dynamically(graph):
            raise DeviceError(
                f"This network is quantised to integers. On {device}, ONNX Runtime would leave its "
                "integer layers to the CPU, or compute them otherwise. Use --device cpu, or fit "
                "the float network."
            )
        return open_for_gpu(request.backbone, engine="onnxruntime", **request.options(device))
    from .onnx_runtime import OnnxRuntimeEngine

    int8 = request.backbone.int8 if request.precision == "float32" else None

    def on_cpu(threads: int) -> Engine:
        open_graph = partial(OnnxRuntimeEngine, device=device, threads=threads)
        exact = open_graph(request.backbone, precision=request.precision)
        return with_int8(Int8Network.from_bytes(int8), exact, open_graph) if int8 else exact

    if request.threads or available_cpus() == 1:
        return on_cpu(threads=request.threads or 1)
    return AdaptiveEngine(on_cpu(threads=1), on_cpu(threads=available_cpus()))


def _open_torch(device: str, request: _Request) -> Engine:
    if device == "cpu":
        return _torch_engine(request.backbone)(request.backbone, **request.options(device))
    return open_for_gpu(request.backbone, engine="torch", **request.options(device))


def _torch_is_worth_trying(backbone: Backbone) -> bool:
    # Importing torch costs seconds and hundreds of megabytes.
    return backbone.torch_recipe is not None and has_nvidia_device() and bool(find_spec("torch"))


def _torch_engine(backbone: Backbone) -> "type[TorchEngine]":
    if backbone.torch_recipe is None:
        raise DeviceError(
            "The torch engine runs only timm, torchvision and built-in networks, and this model "
            "is kept as ONNX alone. Use --engine onnxruntime."
        )
    require("torch", extra="torch", purpose="The torch engine")
    from .pytorch import TorchEngine

    return TorchEngine
