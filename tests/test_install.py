"""The base install with no extra, from Git into a clean environment."""

import shutil
import subprocess
import sys

from support import dockerfile
from support.command import flags, run
from support.server import running_server
from support.toy import CLASSES, png, toy_images, toy_logits, write_toy

GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")


def call(*words, cwd=None):
    run(*words[1:], command=words[0], cwd=cwd)


def repository_of_the_working_tree(folder):
    """Only what the wheel is built from, as .dockerignore lists it."""
    rules = (dockerfile.ROOT / ".dockerignore").read_text().splitlines()
    folder.mkdir()
    for source in (dockerfile.ROOT / rule[1:] for rule in rules if rule.startswith("!")):
        if source.is_dir():
            caches = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, folder / source.name, symlinks=True, ignore=caches)
        else:
            shutil.copy(source, folder)
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        call(*GIT, *step, cwd=folder)
    return f"git+{folder.as_uri()}"


def test_an_install_from_git_fits_and_serves_without_torch(tmp_path):
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/laplace-serve"
    address = repository_of_the_working_tree(tmp_path / "source")
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", address)
    no_torch = subprocess.run([python, "-c", "import torch"], capture_output=True)
    assert b"No module named 'torch'" in no_torch.stderr
    refusal = subprocess.run(
        [python, "-Pc", "from laplace_serve import train"], capture_output=True
    )
    assert b'pip install ".[torch]"' in refusal.stderr

    options = write_toy(tmp_path) | {"out": tmp_path / "bundle"}
    call(command, "fit", *flags(options), cwd=tmp_path)
    needs_torch = flags(options | {"model": "timm:resnet18"})
    refusal = run("fit", *needs_torch, command=command, succeeds=False)
    assert 'pip install ".[torch]"' in refusal.stderr

    images, _ = toy_images(1)
    with running_server(tmp_path / "bundle", command=(str(command),)) as server:
        answer = server.client.post("/v1/predict", content=png(images[0])).json()
        assert answer["label"] == CLASSES[toy_logits(images).argmax()]
        for page in ("/", "/docs", "/static/swagger-ui-bundle.js"):
            assert server.client.get(page).status_code == 200
