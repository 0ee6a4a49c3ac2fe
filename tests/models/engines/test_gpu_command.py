"""The command that tests and times the engines on a GPU machine that can install nothing."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

COMMAND = Path(__file__).parents[3] / "benchmarks/gpu"

# Leaves only those packages and what they themselves require.
BARE_MACHINE = """
import os, runpy, sys
from importlib import metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

kept, waiting = set(), "torch torchvision onnx onnxruntime numpy scipy pillow safetensors".split()
while waiting:
    name = canonicalize_name(waiting.pop())
    if name not in kept:
        kept.add(name)
        needs = map(Requirement, metadata.requires(name) or [])
        waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
absent = {
    module
    for module, owners in metadata.packages_distributions().items()
    if not kept & set(map(canonicalize_name, owners)) and module not in sys.stdlib_module_names
}
assert {"pydantic", "pytest", "rich", "timm", "onnxscript"} <= absent
sys.modules.update(dict.fromkeys(absent | {"laplace_serve"}))
sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in repr(each).lower()]
os.chdir(os.path.dirname(sys.executable))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""

on_gpu = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)


def run(*options):
    command = [sys.executable, "-c", BARE_MACHINE, COMMAND, "--seconds", "0", *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("device", ["cpu", on_gpu])
def test_every_check_passes_with_eight_packages_and_no_install(device):
    done = run("--device", device, "--size", "8" if device == "cpu" else "224")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| 5/5 |") == 8 - 4 * done.stdout.count("NOT TESTED")
    assert "All checks passed" in done.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_a_failure():
    done = run()
    assert done.returncode == 1
    assert done.stderr.strip().endswith("or pass --device cpu.")
