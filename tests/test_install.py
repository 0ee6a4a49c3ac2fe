"""The base install, in one clean environment that the Dockerfile's own commands make."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from support import dockerfile
from support.archives import zip_of
from support.command import flags, run
from support.server import PATIENCE, running_server, wait_until
from support.toy import CLASSES, png, toy_images, toy_logits, write_toy

GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
IMAGES, _ = toy_images(1)


def call(*words, cwd=None):
    return run(*words[1:], command=words[0], cwd=cwd).stdout


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    # No other user may enter pytest's folders. It moves there afterwards, as deleting is slow.
    root = Path(tempfile.mkdtemp())
    try:
        yield dockerfile.Image("cpu", root)
    finally:
        shutil.move(root, tmp_path_factory.mktemp("image"))


def fit_without_torch(programs, folder, bundle):
    no_torch = subprocess.run([programs / "python", "-c", "import torch"], capture_output=True)
    assert b"No module named 'torch'" in no_torch.stderr
    command, options = programs / "laplace-serve", write_toy(folder) | {"out": bundle}
    run("fit", *flags(options), command=command, cwd=folder, umask=0o022)
    needs_torch = flags(options | {"model": "timm:resnet18"})
    refusal = run("fit", *needs_torch, command=command, succeeds=False)
    assert 'pip install ".[torch]"' in refusal.stderr


def assert_serves(client):
    answer = client.post("/v1/predict", content=png(IMAGES[0])).json()
    assert answer["label"] == CLASSES[toy_logits(IMAGES).argmax()]
    for page in ("/", "/docs", "/static/swagger-ui-bundle.js"):
        assert client.get(page).status_code == 200


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextmanager
def started(image, env):
    words = dockerfile.command("cpu", "ENTRYPOINT") + dockerfile.command("cpu", "CMD")
    with image.start(words, env) as process:
        try:
            yield process
        finally:
            process.kill()


def test_the_cpu_image_fits_serves_and_reports_its_health(image, tmp_path):
    fit_without_torch(image.root / "opt/venv/bin", tmp_path, image.root / "models/toy")
    port = free_port()
    env = {
        "LAPLACE_SERVE_HOST": "127.0.0.1",
        "LAPLACE_SERVE_PORT": port,
        "LAPLACE_SERVE_API_KEYS": "a-key-for-this-test",
        "LAPLACE_SERVE_SHUTDOWN_GRACE": str(10 * PATIENCE),
    }

    def health():
        words = dockerfile.command("cpu", "HEALTHCHECK")
        return image.start(words, env, stderr=subprocess.DEVNULL).wait(PATIENCE)

    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"X-API-Key": env["LAPLACE_SERVE_API_KEYS"]},
        timeout=PATIENCE,
        trust_env=False,
    )
    assert health() == 1
    with started(image, env) as server, client:
        wait_until(lambda: server.poll() is not None or health() == 0)
        assert_serves(client)
        job = client.post("/v1/jobs", content=zip_of([("a.png", png(IMAGES[0]))])).json()
        wait_until(lambda: client.get(f"/v1/jobs/{job['id']}").json()["state"] == "succeeded")
        assert (image.root / "state/lock").stat().st_uid != 0

        server.terminate()
        wait_until(lambda: health() == 1)
        assert client.get("/healthz").status_code == 200
        server.terminate()
        assert server.wait(PATIENCE) == 0


def test_an_install_from_git_fits_and_serves(image, tmp_path):
    source, programs = tmp_path / "source", image.root / "opt/venv/bin"
    built = shutil.ignore_patterns("build", "*.egg-info")
    shutil.copytree(image.root / "src", source, ignore=built)
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        call(*GIT, *step, cwd=source)
    call(programs / "pip", "uninstall", "--yes", "laplace-serve")
    call(programs / "pip", "install", "--no-compile", f"git+{source.as_uri()}")

    fit_without_torch(programs, tmp_path, tmp_path / "bundle")
    with running_server(tmp_path / "bundle", command=(str(programs / "laplace-serve"),)) as server:
        assert_serves(server.client)
