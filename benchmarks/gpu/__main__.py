"""Test and time both engines on a GPU, from a checkout, with nothing installed from it.

    python benchmarks/gpu [--device cuda]

It needs only torch, torchvision, onnx, onnxruntime, numpy, scipy, pillow and safetensors.
"""

import argparse
import os
import sys
import types
from pathlib import Path


def use_this_checkout() -> None:
    package = types.ModuleType("laplace_serve")
    package.__path__ = [str(Path(__file__).resolve().parents[2])]
    sys.modules[package.__name__] = package


def main() -> None:
    parser = argparse.ArgumentParser(
        "python benchmarks/gpu", description=__doc__.partition("\n")[0]
    )
    parser.add_argument("--device", default="cuda", help="cuda[:N], or cpu to try the same code")
    parser.add_argument(
        "--network",
        choices=("resnet8", "resnet18", "resnet50"),
        help="default: resnet50 on a GPU, resnet8 on the CPU",
    )
    parser.add_argument("--size", type=int, help="of the images; default: 224, or 16 on the CPU")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    arguments = parser.parse_args()
    if arguments.size is not None and arguments.size < 1:
        parser.error("--size must be at least 1")

    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as in the server
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    use_this_checkout()
    from report import run

    from laplace_serve.models.base.errors import LaplaceServeError

    try:
        run(**vars(arguments))
    except LaplaceServeError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
