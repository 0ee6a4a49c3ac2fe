"""What a wheel holds, and what Python and a type checker see of it and of an editable install."""

import json
import re
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from support.command import run

ROOT = Path(__file__).parents[1]
TOP_FOLDERS = ("calibration_jobs", "cli", "client", "models", "service")
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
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

assert_type(laplace_serve.__version__, str)
assert_type(laplace_serve.fit("model.onnx", data, out="b").version, str)
assert_type(laplace_serve.update("b", data, out="c").manifest.version, str)
assert_type(laplace_serve.evaluate("b", data, out="r")["passed"], bool)
assert_type(laplace_serve.score("b", data, out="r.csv").flagged, int)
assert_type(laplace_serve.Predictor.load("b").predict(b""), Prediction)
assert_type(laplace_serve.Client("url"), Client)

fit("model.onnx", data)  # wrong
predictor.predict(b"")["confidense"]  # wrong
predictor.predict(3)  # wrong
from laplace_serve.models import Predicter  # wrong
from laplace_serve import fitt  # wrong
import models  # wrong
"""


def build(kind, source, out):
    code = f"import sys, hatchling.build as backend; print(backend.build_{kind}(sys.argv[1]))"
    return out / run("-Pc", code, out, command=sys.executable, cwd=source).stdout.strip()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """By way of the sdist, which must then hold all that the wheel needs."""
    folder = tmp_path_factory.mktemp("build")
    with tarfile.open(build("sdist", ROOT, folder)) as sdist:
        sdist.extractall(folder, filter="data")
    return build("wheel", folder / f"laplace_serve-{VERSION}", folder)


@pytest.fixture(scope="module", params=["wheel", "editable"])
def python(request, wheel, tmp_path_factory):
    """That of a new environment, which borrows the dependencies."""
    folder = tmp_path_factory.mktemp(request.param)
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    archive = wheel if request.param == "wheel" else build("editable", ROOT, folder)
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(packages)
    (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin" / "python"


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_the_wheel_holds_every_file_under_one_name(wheel):
    files = (each for name in TOP_FOLDERS for each in (ROOT / name).rglob("*") if each.is_file())
    wanted = {each.relative_to(ROOT).as_posix() for each in files if each.suffix != ".pyc"}
    wanted |= {"__init__.py", "__init__.pyi", "__main__.py", "py.typed"}
    with zipfile.ZipFile(wheel) as opened:
        held = [name for name in opened.namelist() if ".dist-info/" not in name]
    assert sorted(held) == sorted(f"laplace_serve/{name}" for name in wanted)


def test_the_top_names_are_lazy_and_those_of_the_packages(python):
    code = f"""
import sys, importlib.util, laplace_serve
assert laplace_serve.__version__ == {VERSION!r}
assert not {{"numpy", "httpx", "pydantic"}} & sys.modules.keys()
assert not any(map(importlib.util.find_spec, {TOP_FOLDERS}))
from laplace_serve import Client, LaplaceServeError, Predictor, evaluate, fit, score, update
from laplace_serve import *
assert all(getattr(laplace_serve, name) for name in dir(laplace_serve))
from laplace_serve import calibration_jobs as jobs, client, models
assert (fit, update, evaluate, score) == (jobs.fit, jobs.update, jobs.evaluate, jobs.score)
assert (Predictor, Client) == (models.Predictor, client.Client)
assert not {{"torch", "fastapi"}} & sys.modules.keys()
"""
    run("-c", code, command=python)


def test_the_package_runs_as_the_command(python):
    assert run("-m", "laplace_serve", "--version", command=python).stdout == f"{VERSION}\n"


def test_the_changelog_and_the_image_tags_have_the_version():
    assert f"\n## {VERSION}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")
    manifests = "".join(each.read_text() for each in ROOT.glob("docker/kubernetes/**/*.yaml"))
    assert set(re.findall(r"([\d.]+)-(?:cpu|cuda|fit)\b", manifests)) == {VERSION}


def test_pyright_sees_the_types(python, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # Without py.typed, it then takes every name as unknown, as mypy does.
    (tmp_path / "pyrightconfig.json").write_text('{"useLibraryCodeForTypes": false}')
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", python]
    report = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
    lines = PROGRAM.split("\n")
    found = {
        lines[each["range"]["start"]["line"]]: each["message"]
        for each in report["generalDiagnostics"]
        if each["severity"] == "error"
    }
    assert set(found) == {line for line in lines if line.endswith("# wrong")}, found
