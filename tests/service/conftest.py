import http.client
import json
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from laplace_serve.models.base.machine import available_cpus
from laplace_serve.models.predictor import Predictor
from support.server import PATIENCE, running_server, wait_until
from support.toy import png, toy_images


@pytest.fixture(scope="session")
def images():
    return [png(image) for image in toy_images(12, seed=99)[0]]


@pytest.fixture(scope="session")
def predictor(tiny_bundle):
    return Predictor.load(tiny_bundle, device="cpu", threads=1)


@pytest.fixture(scope="session")
def assert_answers(predictor):
    """Checks a result against the Python API's answer for the same image alone."""

    def check(result, image):
        expected = predictor.predict(image)
        assert result.keys() == expected.keys()
        assert (result["label"], result["decision"]) == (expected["label"], expected["decision"])
        assert result["confidence"] == pytest.approx(expected["confidence"], abs=1e-5)
        assert result["ood_score"] == pytest.approx(expected["ood_score"], abs=1e-3)
        step = 1.001 / (predictor.manifest.validation.images + 1)
        assert result["ood_p_value"] == pytest.approx(expected["ood_p_value"], abs=step)
        probabilities = [[entry["probability"] for entry in r["top"]] for r in (result, expected)]
        assert probabilities[0] == pytest.approx(probabilities[1], abs=1e-5)

    return check


@pytest.fixture(scope="session")
def server(tiny_bundle):
    limits = ["--max-body-bytes", "1MiB", "--max-pixels", 1_000_000, "--max-batch-images", 16]
    with running_server(tiny_bundle, *limits) as server:
        yield server
        assert "Traceback" not in server.output()


class GatedServer:
    """A server whose one engine worker can be held up."""

    def __init__(self, server, gate):
        self.server, self.gate = server, gate

    def batch_sizes(self):
        return [int(size) for size in self.gate.with_suffix(".calls").read_text().split()]

    @contextmanager
    def stalled(self, image):
        """With one request stuck in the engine. Gives that request."""
        self.wait_for_queue(0)
        self.gate.with_suffix(".calls").write_text("")
        self.gate.touch()
        try:
            first = self.send(image)
            wait_until(self.batch_sizes)
            yield first
        finally:
            self.gate.unlink()

    def wait_for_queue(self, images):
        wait_until(lambda: self.server.metric("laplace_serve_queue_images") == images)

    def send(self, body, path="/v1/predict", headers=None):
        """Start a request without waiting for its reply."""
        address = self.server.url.removeprefix("http://")
        connection = http.client.HTTPConnection(address, timeout=PATIENCE)
        connection.request("POST", path, body, headers or {})
        return connection

    @staticmethod
    def reply(connection):
        try:
            response = connection.getresponse()
            return response.status, json.load(response)
        finally:
            connection.close()


@pytest.fixture(scope="session")
def start_gated(tiny_bundle, tmp_path_factory):
    @contextmanager
    def start(*options, bundle=tiny_bundle):
        gate = tmp_path_factory.mktemp("gate") / "gate"
        command = (
            sys.executable,
            "-P",
            str(Path(__file__).parents[1] / "support" / "gated_server.py"),
        )
        options = ("--workers", 2, "--engine-threads", available_cpus(), *options)  # One call.
        with running_server(bundle, *options, env={"GATE": str(gate)}, command=command) as server:
            yield GatedServer(server, gate)
            assert "Traceback" not in server.output()

    return start
