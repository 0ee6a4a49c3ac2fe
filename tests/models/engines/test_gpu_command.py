"""The command that tests and times the engines on a GPU machine that can install nothing."""

import runpy
import subprocess
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

COMMAND = Path(__file__).parents[3] / "benchmarks/gpu"
PACKAGES = runpy.run_path(str(COMMAND / "packages.py"))

on_gpu = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)


def with_all_they_require(requirements):
    """By name, the files of each that are in site-packages."""
    found, waiting = {}, list(map(Requirement, requirements))
    while waiting:
        wanted = waiting.pop()
        if (name := canonicalize_name(wanted.name)) not in found:
            found[name] = metadata.distribution(name)
            extras = [{"extra": extra} for extra in ("", *wanted.extras)]
            needs = map(Requirement, found[name].requires or [])
            waiting += [n for n in needs if not n.marker or any(map(n.marker.evaluate, extras))]
    return {
        name: [file for file in each.files if not {"..", "__pycache__"} & set(file.parts)]
        for name, each in found.items()
    }


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """An environment with only the eight packages, in which child processes are as bare."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    files = with_all_they_require(PACKAGES["EXPECTED"]).values()
    for top in {file.parts[0] for each in files for file in each}:
        (site / top).symlink_to(Path(sysconfig.get_path("purelib"), top))
    assert not any((site / name).exists() for name in ("pydantic", "pytest", "rich", "timm"))
    return folder / "bin/python"


@pytest.fixture
def wheels(tmp_path):
    """What --pack would download, from what is installed."""
    folder = tmp_path / PACKAGES["PYTHON"]
    folder.mkdir()
    for name, files in with_all_they_require(PACKAGES["requirements"]()).items():
        with zipfile.ZipFile(folder / f"{name}.whl", "w", strict_timestamps=False) as wheel:
            for file in files:
                wheel.write(file.locate(), str(file))
    return tmp_path


def run(python, wheels, *options):
    command = [python, COMMAND, "--wheels", wheels, "--seconds", "0", *options]
    return subprocess.run(command, capture_output=True, text=True, check=False, cwd=wheels)


@pytest.mark.parametrize("device", ["cpu", on_gpu])
def test_all_passes_with_eight_packages_and_the_packed_wheels(bare_python, wheels, device):
    options = ["--device", device, "--size", "8" if device == "cpu" else "224", "--processes", "2"]
    done = run(bare_python, wheels, *options, "--load-seconds", "0.1", "--connections", "4")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| 7/7 |") == 8 - 4 * done.stdout.count("NOT TESTED")
    for expected in ("| `serve --processes=2`", "2 front ends", "| `score`", "All checks passed"):
        assert expected in done.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_a_failure_that_needs_no_wheel_to_tell(bare_python, tmp_path):
    done = run(bare_python, tmp_path)
    assert done.returncode == 1
    assert done.stderr.strip().endswith("or pass --device cpu.")
