"""Carry the missing packages to a machine with no network. Needs only the standard library."""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".wheels"  # holds a folder for each version of Python
PYTHON = "{}.{}".format(*sys.version_info)
# Too large to carry, or tied to that machine's CUDA.
EXPECTED = "torch torchvision onnx onnxruntime numpy scipy pillow safetensors".split()  # noqa: SIM905
# pip takes each tag literally.
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 29))]


def requirements() -> list[str]:
    """Those of the project that a machine with a GPU may well lack."""
    needs = _project()["dependencies"]
    return [each for each in needs if re.split(r"[^\w-]", each)[0] not in EXPECTED]


def pack(wheels: Path, python: str) -> int:
    """Gives the exit status."""
    if not re.fullmatch(r"3\.\d+", python):
        sys.exit(f"--pack takes the other machine's version of Python, as in 3.12, not {python}.")
    with tempfile.TemporaryDirectory() as fresh:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
        command += [f"--python-version={python}", *(f"--platform={each}" for each in _PLATFORMS)]
        if status := subprocess.call([*command, f"--dest={fresh}", *requirements()]):
            return status
        for old in wheels.glob(f"{python}/*.whl"):  # Two versions of one package would mix.
            old.unlink()
        shutil.copytree(fresh, wheels / python, dirs_exist_ok=True)
    sizes = [file.stat().st_size for file in wheels.glob(f"{python}/*.whl")]
    print(f"Packed {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB, in {wheels / python}.")
    return 0


def install(wheels: Path, site: Path) -> Path:
    """Fill a folder for PYTHONPATH with the packed wheels, and with this checkout."""
    for file in wheels.glob(f"{PYTHON}/*.whl"):
        with zipfile.ZipFile(file) as wheel:  # There may be no pip.
            wheel.extractall(site)
    name, version = (_project()[key] for key in ("name", "version"))
    files = {
        "laplace_serve/__init__.py": f"__path__ = [{str(ROOT)!r}]\n",
        "benchmarks/__init__.py": f"__path__ = [{str(ROOT / 'benchmarks')!r}]\n",
        f"laplace_serve-{version}.dist-info/METADATA": f"Name: {name}\nVersion: {version}\n",
    }
    for path, content in files.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(content, "utf-8")
    return site


def _project() -> dict[str, Any]:
    return tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
