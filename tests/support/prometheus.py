"""The system's Prometheus and promtool, with the shipped configuration."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import yaml

from .server import PATIENCE, wait_until

SHIPPED = Path(__file__).parents[2] / "docker" / "prometheus"


def program(name):
    """Without it the test is skipped, or in CI fails."""
    if (found := shutil.which(name)) is None:
        lack = pytest.fail if os.environ.get("CI") else pytest.skip
        lack(f"needs {name} on PATH, as in Debian's `prometheus`")
    return found


def promtool(*arguments):
    words = [program("promtool"), *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def shipped(name):
    return yaml.safe_load((SHIPPED / name).read_text())


@dataclass
class Prometheus:
    client: httpx.Client

    def get(self, path, **query):
        reply = self.client.get(f"/api/v1/{path}", params=query)
        assert reply.status_code == 200, reply.text
        return reply.json()["data"]

    def query(self, expression):
        """The labels and the value of each series."""
        series = self.get("query", query=expression)["result"]
        return [(each["metric"], float(each["value"][1])) for each in series]

    def values(self, expression):
        return [value for _, value in self.query(expression)]


@contextmanager
def running_prometheus(folder, servers, key):
    """Only the targets, the key and the waits differ from what is shipped."""
    config, rules = shipped("prometheus.yml"), shipped("rules.yml")
    config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (job,) = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [each.url.removeprefix("http://") for each in servers]}]
    job["authorization"] = {"credentials_file": "api-key"}
    drift = rules["groups"][0]
    drift["interval"] = "1s"
    for rule in drift["rules"]:
        if "for" in rule:
            rule["for"] = "1s"
    (folder / "api-key").write_text(f"{key}\n")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "rules.yml").write_text(yaml.safe_dump(rules))

    arguments = [
        program("prometheus"),
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        "--web.listen-address=127.0.0.1:0",
    ]
    log = folder / "prometheus.log"
    with log.open("wb") as output:
        process = subprocess.Popen(arguments, stdout=output, stderr=output)
    try:
        url = wait_until(lambda: _url_when_ready(process, log))
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
            yield Prometheus(client)
    finally:
        process.kill()
        process.wait()


def _url_when_ready(process, log):
    text = log.read_text()
    assert process.poll() is None, f"Prometheus exited:\n{text}"
    address = re.search(r"address=(127\.0\.0\.1:[1-9]\d*)", text)
    return address and "Server is ready" in text and f"http://{address[1]}"
