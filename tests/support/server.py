"""A real `laplace-serve serve` process on a free loopback port."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

COMMAND = (str(Path(sys.executable).with_name("laplace-serve")),)
PATIENCE = 60  # seconds; only a failing test waits this long
_SETTINGS = {
    "LAPLACE_SERVE_SHUTDOWN_GRACE": "0",
    "LAPLACE_SERVE_DEVICE": "cpu",
    "LAPLACE_SERVE_PROCESSES": os.environ.get("LAPLACE_TEST_PROCESSES", "1"),
}


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    client: httpx.Client
    log: Path

    def output(self):
        return self.log.read_text()

    @property
    def grpc_address(self):
        return re.search(r"gRPC at (\S+)", self.output())[1]

    def metric(self, name, **labels):
        """The sum of the series that have these labels, or None where there is none."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.client.get("/metrics").text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def connect(self):
        """A bare socket, for what no HTTP client would do."""
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), PATIENCE)


@contextmanager
def running_server(bundle, *options, env=None, command=COMMAND):
    settings = _SETTINGS | (env or {})
    arguments = [*command, "serve", str(bundle), "--port", "0", *map(str, options)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "server.log"
        # The guard's doubts outlast a server, and must not reach another test's.
        settings = {"XDG_STATE_HOME": folder} | settings
        with log.open("wb") as output:
            process = subprocess.Popen(
                arguments, stdout=output, stderr=output, env=os.environ | settings
            )
        try:
            url = wait_until(lambda: _announced_url(process, log))
            with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
                yield Server(process, url, client, log)
        finally:
            _stop(process)


def wait_until(condition):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.02)
    return value


def _announced_url(process, log):
    assert process.poll() is None, f"The server exited:\n{log.read_text()}"
    announced = re.search(r"Ready at (http://\S+) ", log.read_text())
    return announced and announced[1]


def _stop(process):
    process.terminate()
    try:
        process.wait(PATIENCE)
    finally:
        process.kill()
        process.wait()
