"""The parts of a run, in a process that can import the checkout and the packed wheels."""

import json
import signal
import sys
import time
from importlib import import_module

import onnxruntime
import torch

from laplace_serve.models.base.errors import DeviceError, LaplaceServeError
from laplace_serve.models.base.machine import available_cpus
from laplace_serve.models.engines.onnx_cuda import CUDA_PROVIDER

from .engines import check_engines
from .options import Options
from .packages import PYTHON


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _run(Options.of(json.loads(sys.argv[1])))
    except LaplaceServeError as error:
        sys.exit(str(error))


def _run(options: Options) -> None:
    began, engines, faults = time.monotonic(), _usable_engines(options), []
    if has_commands := set(options.parts) != {"engines"}:
        _require_packages()
    print(
        f"{options.network} at {options.size} px on {options.device}, {available_cpus()} CPUs, "
        f"torch {torch.__version__}, onnxruntime {onnxruntime.__version__}."
    )
    for number in range(torch.cuda.device_count() if options.on_gpu else 0):
        print(f"cuda:{number} is {torch.cuda.get_device_name(number)}")
    if "engines" in options.parts:
        faults += check_engines(options, engines)
    if has_commands:
        from .commands import time_commands  # The engines alone need no packed wheel.

        # On the CPU the aim is only to try this code.
        faults += time_commands(options, engines if options.on_gpu else engines[:1])
    if faults:
        sys.exit("\n".join(["FAILED", *faults]))
    print(
        f"\nAll checks passed on {options.device} for {' and '.join(engines)}, "
        f"in {time.monotonic() - began:.0f} s."
    )


def _usable_engines(options: Options) -> list[str]:
    has_gpu = {
        "onnxruntime": CUDA_PROVIDER in onnxruntime.get_available_providers(),
        "torch": torch.cuda.is_available(),
    }
    usable = [name for name in options.engines if has_gpu[name] or not options.on_gpu]
    if not usable:
        raise DeviceError("No engine finds a GPU. Check nvidia-smi, or pass --device cpu.")
    for name in (name for name in options.engines if name not in usable):
        print(f"NOT TESTED: {name}, which has no CUDA device here.")
    return usable


def _require_packages() -> None:
    try:
        for module in ("cli.main", "service.server.run"):
            import_module(f"laplace_serve.{module}")
    except ImportError as error:
        sys.exit(
            f"`serve` and `score` cannot run here: {error}. On a connected machine, run "
            f"`python benchmarks/gpu --pack {PYTHON}` and copy .wheels/ with the checkout; "
            "or pass --parts engines."
        )
