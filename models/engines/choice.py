"""From the engine and device that were asked for to a running engine."""

import logging
from importlib.util import find_spec

from ..backbone import Backbone
from ..errors import DeviceError, MissingExtraError, SettingsError
from ..extras import require
from .base import Engine
from .devices import available_cpus, has_nvidia_device, parse_device
from .onnx_runtime import OnnxRuntimeEngine

logger = logging.getLogger("laplace_serve")


def open_engine(
    backbone: Backbone, *, engine: str = "auto", device: str = "auto", threads: int | None = None
) -> Engine:
    """Open the best engine that the settings allow. Only device "auto" may settle for the CPU."""
    if engine not in ("auto", "onnxruntime", "torch"):
        raise SettingsError(f"{engine!r} is not an engine. Use auto, onnxruntime or torch.")
    if threads is not None and threads < 1:
        raise SettingsError(f"The number of threads must be at least 1, not {threads}.")
    device = parse_device(device)
    threads = threads or available_cpus()

    if device == "auto":
        opened = _open_on_best_device(backbone, engine, threads)
    else:
        opened = _open_on(device, backbone, engine, threads)
    if "auto" in (engine, device):
        logger.info("Running on %s with %s (CPU threads: %d)", opened.device, opened.name, threads)
    return opened


def _open_on_best_device(backbone: Backbone, engine: str, threads: int) -> Engine:
    if has_nvidia_device():
        try:
            return _open_on("cuda:0", backbone, engine, threads)
        except DeviceError as error:
            logger.info("Leaving the GPU unused. %s", error)
    return _open_on("cpu", backbone, engine, threads)


def _open_on(device: str, backbone: Backbone, engine: str, threads: int) -> Engine:
    if engine == "torch":
        return _open_torch(backbone, device, threads)
    try:
        return OnnxRuntimeEngine(backbone, device=device, threads=threads)
    except DeviceError as error:
        if engine != "auto" or not _torch_is_worth_trying(backbone):
            raise
        try:
            return _open_torch(backbone, device, threads)
        except (DeviceError, MissingExtraError) as torch_error:
            raise DeviceError(f"{error} The torch engine failed too: {torch_error}") from error


def _torch_is_worth_trying(backbone: Backbone) -> bool:
    # Importing torch costs seconds and hundreds of megabytes.
    return backbone.torch_recipe is not None and has_nvidia_device() and bool(find_spec("torch"))


def _open_torch(backbone: Backbone, device: str, threads: int) -> Engine:
    if backbone.torch_recipe is None:
        raise DeviceError(
            "The torch engine runs only timm, torchvision and built-in networks, and this model "
            "is kept as ONNX alone. Use --engine onnxruntime."
        )
    require("torch", extra="torch", purpose="The torch engine")
    from .pytorch import TorchEngine

    return TorchEngine(backbone, device=device, threads=threads)
