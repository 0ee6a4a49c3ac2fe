"""What a type checker sees of the installed wheel."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROGRAM = """
from pathlib import Path
from typing import assert_type

import numpy as np
from fastapi import FastAPI

import laplace_serve.calibration_jobs
from laplace_serve import calibration_jobs
from laplace_serve.calibration_jobs import evaluate, fit, recalibrate, score
from laplace_serve.client import Client
from laplace_serve.models import Failure, Prediction, Predictor
from laplace_serve.service import create_app

data = (np.zeros((9, 8, 8), np.uint8), [0] * 9)
assert_type(fit("model.onnx", data, "val", out="b").version, str)
assert_type(calibration_jobs.fit("model.onnx", data, out="b").version, str)
assert_type(laplace_serve.calibration_jobs.fit("model.onnx", data, out="b").version, str)
assert_type(evaluate("b", data, out="r")["passed"], bool)
assert_type(score("b", data, out="r.csv").flagged, int)
assert_type(recalibrate("b", data, out="c").manifest.version, str)
predictor = Predictor.load("b")
assert_type(predictor.predict(Path("a.png").open("rb"))["confidence"], float)
assert_type(predictor.predict_batch([b""]), list[Prediction | Failure])
assert_type(create_app("b"), FastAPI)
assert_type(Client("url").predict(b""), Prediction)

fit("model.onnx", data)  # wrong
predictor.predict(b"")["confidense"]  # wrong
predictor.predict(3)  # wrong
from laplace_serve.models import Predicter  # wrong
"""


def build_wheel(folder):
    """From a copy, so that the checkout gets no build folder."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    for name in settings["package-dir"].values():
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    build = "from setuptools.build_meta import build_wheel; build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=folder, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def test_pyright_sees_the_types_of_each_public_package(tmp_path):
    environment, project = tmp_path / "environment", tmp_path / "project"
    venv.create(environment, symlinks=True)
    packages = next(environment.glob("lib/*/site-packages"))
    with zipfile.ZipFile(build_wheel(tmp_path / "source")) as wheel:
        wheel.extractall(packages)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    public = {each.name for each in (packages / "laplace_serve").iterdir()} - {"cli"}
    assert {each.parent.name for each in packages.glob("laplace_serve/*/py.typed")} == public

    project.mkdir()
    (project / "program.py").write_text(PROGRAM)
    # Without py.typed, it then takes every name as unknown, as mypy does.
    (project / "pyrightconfig.json").write_text('{"useLibraryCodeForTypes": false}')
    options = ["--outputjson", "--pythonpath", environment / "bin" / "python"]
    run = subprocess.run(
        [sys.executable, "-m", "pyright", *options], cwd=project, capture_output=True, check=False
    )
    lines = PROGRAM.split("\n")
    found = {
        lines[each["range"]["start"]["line"]]: each["message"]
        for each in json.loads(run.stdout)["generalDiagnostics"]
        if each["severity"] == "error"
    }
    assert set(found) == {line for line in lines if line.endswith("# wrong")}, found
