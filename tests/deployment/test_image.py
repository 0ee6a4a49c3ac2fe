"""The `cpu` image, really built and run. `make test-image` makes the stand-in for its base."""

import os
import socket
import subprocess

import httpx
import psutil
import pytest

from support.archives import zip_of
from support.buildah import Buildah, Container
from support.command import flags
from support.dockerfile import ROOT
from support.programs import program
from support.server import PATIENCE, wait_until
from support.toy import CLASSES, PREPROCESSING, png, toy_images, toy_logits, write_toy

STAND_IN = ROOT / ".image-base"
IMAGES, _ = toy_images(1)
KEY = "a-key-for-this-test"
USER = 10001


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    """One in which the image's user has fitted /models/toy."""
    if os.geteuid() != 0 or not (STAND_IN / ".wheels").exists():
        lack = pytest.fail if os.environ.get("CI") else pytest.skip
        lack("needs root and a base image: sudo make test-image")
    buildah = Buildah(program("buildah"), tmp_path_factory.mktemp("buildah"))
    data = tmp_path_factory.mktemp("data")
    write_toy(data)
    subprocess.run(["chmod", "-R", "a+rX", data], check=True)
    try:
        container = Container(buildah, buildah.build("cpu", ROOT, STAND_IN), {"/data": data})
        done = fit(container, "/data/toy.onnx", "/models/toy")
        assert done.returncode == 0, done.stderr
        yield container
    finally:
        buildah.clear()


def fit(container, model, out):
    options = {"model": model, "data": "/data/train.npz", "val": "/data/val.npz", "out": out}
    return container.run(*container.config["Entrypoint"], "fit", *flags(options | PREPROCESSING))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_the_image_reaches_object_stores_and_has_no_torch(container):
    imports = container.run("python", "-c", "import s3fs, torch")
    assert "No module named 'torch'" in imports.stderr


@pytest.mark.parametrize("processes", [1, 2])
def test_the_image_serves_reports_its_health_and_drains(container, processes):
    config, port = container.config, free_port()
    command = [*config["Entrypoint"], *config["Cmd"], f"--processes={processes}"]
    env = {
        "LAPLACE_SERVE_HOST": "127.0.0.1",
        "LAPLACE_SERVE_PORT": port,
        "LAPLACE_SERVE_API_KEYS": KEY,
        "LAPLACE_SERVE_SHUTDOWN_GRACE": 4,
    }
    kind, *health_command = config["Healthcheck"]["Test"]
    assert kind == "CMD"

    def health():
        return container.run(*health_command, env=env).returncode

    def listens():
        assert runner.poll() is None, "The server exited."
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    url = f"http://127.0.0.1:{port}"
    client = httpx.Client(
        base_url=url, headers={"X-API-Key": KEY}, timeout=PATIENCE, trust_env=False
    )
    assert health() == 1
    with container.start(command, env) as runner, client:
        wait_until(lambda: listens() and health() == 0)
        answer = client.post("/v1/predict", content=png(IMAGES[0])).json()
        assert answer["label"] == CLASSES[toy_logits(IMAGES).argmax()]
        for page in ("/", "/docs", "/static/swagger-ui-bundle.js"):
            assert client.get(page).status_code == 200
        job = client.post("/v1/jobs", content=zip_of([("a.png", png(IMAGES[0]))])).json()
        wait_until(lambda: client.get(f"/v1/jobs/{job['id']}").json()["state"] == "succeeded")

        # As in Docker, only the entry point gets the signal.
        server = next(p for p in runner.children(recursive=True) if p.name() == "laplace-serve")
        helpers = server.children(recursive=True)
        assert server.uids().real == USER
        assert len(helpers) > processes or processes == 1
        server.terminate()
        wait_until(lambda: client.get("/readyz").status_code == 503)
        refused = container.run(*health_command, env=env)
        assert (refused.returncode, "Traceback" in refused.stderr) == (1, False)
        assert runner.wait(PATIENCE) == 0
        wait_until(lambda: all(map(has_ended, helpers)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
