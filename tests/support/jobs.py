"""A client of /v1/jobs."""

import json
import sys
from pathlib import Path

from .archives import zip_of
from .server import wait_until

FAULTY_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("faulty_server.py")))


def numbered(images):
    return zip_of((f"{number}.png", image) for number, image in enumerate(images))


def submit(server, archive, **query):
    """The job's path."""
    response = server.client.post("/v1/jobs", content=archive, params=query)
    assert response.status_code == 202, response.text
    return response.headers["location"]


def ended(server, path):
    wait_until(lambda: server.client.get(path).json()["finished"])
    return server.client.get(path).json()


def wait_for_progress(server, path):
    wait_until(lambda: server.client.get(path).json()["progress"]["done"])


def results(server, path, **query):
    response = server.client.get(f"{path}/results", params=query)
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.content.splitlines()]


def refusal(response):
    return response.status_code, response.json()["error"]["code"]
