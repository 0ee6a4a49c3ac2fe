"""A torch network as its source gives it, and how to run and export it whatever its code does."""

import io
import logging
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...models.base.errors import ModelError, require
from ...models.networks.recipe import Architecture
from ..data.class_lists import ClassList

_OPSET = 18
_OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)
_CASTS = (torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.double)
_GPU = re.compile(r"(cuda|mps|xpu)(:\d+)?")
_ADAPTIVE_POOL = re.compile(r"adaptive_(avg|max)_pool(\d)d")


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


class ScoresOnly(nn.Module):
    """A network in evaluation mode and float32 whose output is one tensor."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.cpu().float().eval()
        for layer in self.modules():
            if isinstance(layer, nn.DataParallel):
                layer.device_ids = []  # It then only calls its module.

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return scores_in(self.outputs(pixels))

    def outputs(self, pixels: torch.Tensor) -> Any:
        with _PlainOperations():
            return self.network(pixels)


def call_module(network: Callable[[torch.Tensor], Any], pixels: np.ndarray) -> Any:
    try:
        with _uncompiled(), torch.no_grad():
            return network(torch.tensor(pixels))
    except ModelError:
        raise
    except Exception as error:  # the user's code may raise anything
        size = "×".join(map(str, pixels.shape[1:]))
        raise ModelError(
            f"The network failed on {size} images with {located(error)}. "
            "Check that --size is the size it was trained on."
        ) from error


def run_module(network: ScoresOnly, pixels: np.ndarray) -> np.ndarray:
    """The network's outputs, a row for each image."""
    scores = call_module(network, pixels)
    if scores.ndim == 0 or len(scores) != len(pixels):
        raise ModelError(
            f"For {len(pixels)} images the network gives a tensor of shape {tuple(scores.shape)}. "
            "It must give a row of logits for each."
        )
    if not scores.isfinite().all():
        raise ModelError("The network gives NaN or infinity. Check its weights, --mean and --std.")
    return scores.reshape(len(pixels), -1).numpy()


def scores_in(output: Any, width: int | None = None) -> torch.Tensor:
    """Of several tensors, the first with rows of `width`, or else the first."""
    tensors = tensors_in(output)
    return next((each for each in tensors if width and each.shape[1:] == (width,)), tensors[0])


def tensors_in(output: Any) -> list[torch.Tensor]:
    """Those that may be the logits: one where the output names them, and never none."""
    if tensors := _tensors(output):
        return tensors
    keys = f" with the keys {', '.join(map(str, output))}" if isinstance(output, Mapping) else ""
    raise ModelError(
        f"The network returns a {type(output).__name__}{keys}, in which no logits can be found. "
        'Return them as a tensor, in a tuple, or under the name "logits".'
    )


def _tensors(output: Any) -> list[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        return [output]
    if isinstance(output, Mapping):
        named = [key for key in ("logits", "logit", "out", "output") if key in output]
        return _tensors(output[(named or list(output))[0]]) if named or len(output) == 1 else []
    if hasattr(output, "logits"):
        return _tensors(output.logits)
    if isinstance(output, tuple | list):
        return [tensor for item in output for tensor in _tensors(item)]
    return []


def export_onnx(
    network: ScoresOnly, shape: tuple[int, ...], names: Sequence[str] = ("scores",)
) -> onnx.ModelProto:
    example = torch.zeros(2, *shape)  # traced with one image, the batch axis may stay 1
    options = {"input_names": ["images"], "output_names": list(names), "opset_version": _OPSET}
    is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in network.modules())
    with _uncompiled():
        # The older exporter goes first. It takes TorchScript, and in CPU time it needs 0.02 s for
        # a tiny network and 0.9 s for ResNet-18, where the current one needs 1.2 s and 3.1 s.
        try:
            return _by_tracing(network, example, is_scripted, options)
        except Exception as error:  # tracing runs the user's code
            if is_scripted:
                raise ModelError(
                    f"The network cannot be exported to ONNX ({summary(error)}). Give it as it "
                    "was before torch.jit.script or torch.jit.trace, in all its parts."
                ) from error
        require("onnxscript", extra="torch", purpose="Exporting this network")
        try:
            return _by_torch_export(network, example, options)
        except Exception as error:
            raise ModelError(
                f"The network cannot be exported to ONNX ({_first_cause(error)}). Write that step "
                "with other torch operations, and with torch.where for an `if` on a tensor."
            ) from error


def _by_tracing(
    network: Any, example: torch.Tensor, is_scripted: bool, options: dict[str, Any]
) -> onnx.ModelProto:
    if is_scripted:  # The exporter's own tracer cannot enter a TorchScript part.
        network = torch.jit.trace(network, example, check_trace=False)
    content: Any = io.BytesIO()
    axes = {name: {0: "batch"} for name in ("images", *options["output_names"])}
    # On a failure the exporter prints the whole graph from C++, whatever `verbose` says.
    with mock.patch("torch._C._jit_onnx_log", create=True):
        torch.onnx.export(network, (example,), content, dynamic_axes=axes, dynamo=False, **options)
    return onnx.load_from_string(content.getvalue())


def _by_torch_export(
    network: nn.Module, example: torch.Tensor, options: dict[str, Any]
) -> onnx.ModelProto:
    shapes = ({0: torch.export.Dim.AUTO},)
    with redirect_stderr(io.StringIO()):  # where a failure prints the graph so far
        program: Any = torch.onnx.export(
            network, (example,), dynamic_shapes=shapes, dynamo=True, verbose=False, **options
        )
    return program.model_proto


def _first_cause(error: BaseException) -> str:
    """The exporter's own errors say only which of its steps failed."""
    return _first_cause(error.__cause__) if error.__cause__ else located(error)


class _PlainOperations(TorchFunctionMode):
    """Float32 on the CPU, whatever forward() asks for; in an export, only pools that ONNX has.

    Under any such mode, torch's attention layers also leave their fused path, which ONNX lacks.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self.__torch_function__(func, types, args, kwargs)
        if func is torch.Tensor.cuda:
            return args[0]
        args = [_plain(each) for each in args]
        kwargs = {key: _plain(each) for key, each in (kwargs or {}).items()}
        pool = _ADAPTIVE_POOL.fullmatch(getattr(func, "__name__", ""))
        is_traced = torch.jit.is_tracing()  # pyright: ignore[reportPrivateImportUsage]
        if pool and (is_traced or torch.compiler.is_exporting()):
            maps, sizes, *_ = *args, *kwargs.values()
            sizes = sizes if isinstance(sizes, tuple | list) else [sizes] * int(pool[2])
            if any(size != 1 for size in sizes):
                return _adaptive_pool(pool[1], maps, sizes)
        return (torch.Tensor.float if func in _CASTS else func)(*args, **kwargs)


def _plain(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return argument.float() if argument.dtype in _OTHER_FLOATS else argument
    if isinstance(argument, torch.dtype) and argument in _OTHER_FLOATS:
        return torch.float32
    is_gpu = isinstance(argument, torch.device | str) and _GPU.fullmatch(str(argument))
    return torch.device("cpu") if is_gpu else argument


def _adaptive_pool(kind: str, maps: torch.Tensor, sizes: Any) -> torch.Tensor:
    """Neither exporter takes a max pool whose windows differ in length."""
    first = maps.ndim - len(sizes)
    lengths = [int(length) for length in maps.shape[first:]]
    sizes = [int(size or length) for size, length in zip(sizes, lengths, strict=True)]
    kernel, rest = np.divmod(lengths, sizes)
    if not rest.any():
        return getattr(nn.functional, f"{kind}_pool{len(sizes)}d")(maps, *[kernel.tolist()] * 2)
    for axis, (length, size) in enumerate(zip(lengths, sizes, strict=True), first):
        window = np.arange(size)[:, None]
        start, end = window * length // size, -(-(window + 1) * length // size)
        places = start + np.arange((end - start).max())
        # A short window repeats its last value, which a mean gives no weight.
        windows = maps[(*[slice(None)] * axis, torch.tensor(np.minimum(places, end - 1)))]
        shares = ((places < end) / (end - start)).astype(np.float32)
        weights = torch.tensor(shares.reshape(size, -1, *[1] * (maps.ndim - axis - 1)))
        maps = windows.amax(axis + 1) if kind == "max" else (windows * weights).sum(axis + 1)
    return maps


@contextmanager
def _uncompiled() -> Iterator[None]:
    # Setting the stance imports the compiler, which takes over a second.
    has_compiler = "torch._dynamo" in sys.modules
    eager = torch.compiler.set_stance("force_eager") if has_compiler else nullcontext()
    with eager, suppress_warnings():
        yield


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
