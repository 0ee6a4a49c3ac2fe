"""Test and time both engines, `serve` and `score` on a GPU, from a checkout and with no network.

    python benchmarks/gpu --pack 3.12    on a connected machine, before the checkout is copied
    python benchmarks/gpu                on the machine with the GPU

That machine needs Linux, torch, torchvision, onnx, onnxruntime, numpy, scipy, pillow and
safetensors. Nothing is installed on it.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from packages import PYTHON, WHEELS, install, pack

_PARTS = ("engines", "serve", "score")
_ENGINES = ("onnxruntime", "torch")
_RUN = "from benchmarks.gpu.run import main; main()"
_SECONDS_TO_END = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python benchmarks/gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--pack", nargs="?", const=PYTHON, metavar="PYTHON", help="only download, for that version")
    add("--wheels", type=Path, default=WHEELS, help="the folder of what is packed")
    add("--device", default="cuda", help="cuda[:N], or cpu to try the same code")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="default: all")
    add("--engines", nargs="+", choices=_ENGINES, default=_ENGINES, help="default: both")
    add(
        "--network",
        choices=("resnet8", "resnet18", "resnet50"),
        help="default: resnet50 on a GPU, resnet8 on the CPU",
    )
    add("--size", type=int, help="of the network's input; default: 224, or 16 on the CPU")
    add("--seconds", type=float, default=0.5, help="for each timing of an engine")
    add("--load-seconds", type=float, help="for `serve` and `score`; default: 8, or 1 on the CPU")
    add("--processes", type=int, nargs="+", help="of `serve`; default: its own choice, then 1")
    add("--connections", type=int, help="to `serve`; default: 32 a CPU, up to 512")
    add("--options", default="", help="for `serve`: --options='--workers 3'")
    add("--limit", type=float, default=560, help="seconds, after which the run stops and fails")
    arguments = parser.parse_args()
    numbers = [arguments.size, arguments.load_seconds, arguments.connections, arguments.limit]
    if not all(each is None or each > 0 for each in numbers + (arguments.processes or [])):
        parser.error("sizes, counts and times must be above 0")
    return arguments


def main() -> int:
    options = vars(parse_arguments())
    python, wheels, limit = map(options.pop, ("pack", "wheels", "limit"))
    if python:
        return pack(wheels, python)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="gpu-benchmark-") as work:
        site = install(wheels, Path(work, "site"))
        # In the environment, so that every process below finds the same packages.
        path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        defaults = {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}  # as in the server
        environment = defaults | dict(os.environ) | {"PYTHONPATH": path, "TMPDIR": work}
        command = [sys.executable, "-u", "-P", "-c", _RUN, json.dumps(options)]
        run = subprocess.Popen(command, env=environment)
        try:
            return run.wait(limit)
        except subprocess.TimeoutExpired:
            sys.exit(f"FAILED: stopped after {limit:g} s. Run fewer --parts, or raise --limit.")
        finally:
            _end(run)


def _end(run: "subprocess.Popen[bytes]") -> None:
    run.terminate()  # It then ends the commands that it has started.
    try:
        run.wait(_SECONDS_TO_END)
    except subprocess.TimeoutExpired:
        run.kill()


if __name__ == "__main__":
    sys.exit(main())
