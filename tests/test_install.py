"""The base install, in a clean environment outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.command import flags, run
from support.server import running_server
from support.toy import CLASSES, png, toy_images, toy_logits, write_toy

ROOT = Path(__file__).parents[1]
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")


def call(*words, cwd=None):
    return run(*words[1:], command=words[0], cwd=cwd).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, so that changes that are not yet committed count too."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("calibration_jobs", "cli", "models", "service"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        call(*GIT, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", folder)
    return folder / "bin"


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_install_without_torch_fits_and_serves(form, source, programs, tmp_path):
    if form == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source)
    target = next(tmp_path.glob("*.whl"), f"git+{source.as_uri()}")
    call(programs / "pip", "uninstall", "--yes", "laplace-serve")
    call(programs / "pip", "install", "--no-compile", target)
    no_torch = subprocess.run([programs / "python", "-c", "import torch"], capture_output=True)
    assert b"No module named 'torch'" in no_torch.stderr

    command = programs / "laplace-serve"
    options = write_toy(tmp_path) | {"out": tmp_path / "bundle"}
    run("fit", *flags(options), command=command, cwd=tmp_path)
    images, _ = toy_images(1)
    with running_server(tmp_path / "bundle", command=(str(command),)) as server:
        answer = server.client.post("/v1/predict", content=png(images[0])).json()
        for page in ("/", "/docs", "/static/swagger-ui-bundle.js"):
            assert server.client.get(page).status_code == 200
    assert answer["label"] == CLASSES[toy_logits(images).argmax()]

    needs_torch = flags(options | {"model": "timm:resnet18"})
    refusal = run("fit", *needs_torch, command=command, succeeds=False)
    assert 'pip install ".[torch]"' in refusal.stderr
