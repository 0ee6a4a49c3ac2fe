import base64
import json
import os
import pty
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from laplace_serve.service.base.logs import wants_json
from laplace_serve.service.base.settings import load_settings
from support.server import running_server, wait_until

# The real command, with a fault in one route.
FAULTY = """
import warnings
from laplace_serve.cli.main import main
from laplace_serve.service.api.status import ModelDescription

def fail(*_):
    warnings.warn("About to fail")
    raise RuntimeError("Planted fault")

ModelDescription.of = fail
main()
"""


@pytest.fixture(scope="module")
def faulty(tiny_bundle):
    command = (sys.executable, "-c", FAULTY)
    with running_server(tiny_bundle, "--log-level", "debug", command=command) as server:
        yield server


def lines_of(server, reply, count=1):
    def lines():
        whole = re.findall(r"^{.*\n", server.output(), re.MULTILINE)
        wanted = reply.headers["x-request-id"]
        found = [line for line in map(json.loads, whole) if line.get("request_id") == wanted]
        return len(found) >= count and found

    return wait_until(lines)


def test_a_request_is_one_line_without_its_image_or_query(faulty, images):
    before = datetime.now(UTC).replace(microsecond=0)
    image = base64.b64encode(images[0]).decode()
    reply = faulty.client.post("/v1/predict?token=private", json={"image": image})
    [line] = lines_of(faulty, reply)
    assert before <= datetime.fromisoformat(line.pop("time")) <= datetime.now(UTC)
    assert line.pop("duration_ms") > 0
    assert line == {
        "level": "info",
        "message": "request",
        "request_id": reply.headers["x-request-id"],
        "method": "POST",
        "path": "/v1/predict",
        "status": 200,
        "client": "127.0.0.1",
    }
    assert not re.search(f"private|IHDR|{re.escape(image[:30])}", faulty.output())


def test_concurrent_requests_keep_their_own_ids(faulty, images):
    def send(number):
        body = images[0] if number % 2 else b"broken"
        return faulty.client.post("/v1/predict", content=body)

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(send, range(20)))
    assert [line["status"] for each in replies for line in lines_of(faulty, each)] == [
        422,
        200,
    ] * 10


@pytest.mark.parametrize(
    ("given", "is_kept"),
    [(b"Root=1-5f/a.b_c", True), (b'a"b c', False), (b"x" * 129, False), (b"\xff", False)],
)
def test_a_callers_id_is_kept_if_it_is_sane(faulty, given, is_kept):
    reply = faulty.client.get("/healthz", headers={"X-Request-ID": given})
    assert (reply.headers["x-request-id"].encode() == given) == is_kept
    assert lines_of(faulty, reply)[0]["path"] == "/healthz"


def test_every_line_of_a_crash_has_the_id_of_its_reply(faulty):
    reply = faulty.client.get("/v1/models")
    warning, request, error = lines_of(faulty, reply, 3)
    assert reply.status_code == request["status"] == 500
    assert "About to fail" in warning["message"]
    assert "RuntimeError: Planted fault" in error["exception"]


def test_a_path_cannot_forge_or_flood_a_text_line(tiny_bundle):
    with running_server(tiny_bundle, "--log-format", "text") as server:
        server.client.get("/a%0Ab%1B" + "c" * 5000, headers={"X-Request-ID": "mine"})
        line = wait_until(lambda: re.search(r".*\[mine\]", server.output()))[0]
    assert re.fullmatch(r"\S+Z INFO GET /a%0Ab%1Bc{195} 404 [\d.]+ ms 127.0.0.1 \[mine\]", line)


def test_without_the_access_log_a_reply_still_has_an_id(tiny_bundle):
    with running_server(tiny_bundle, "--no-access-log") as server:
        identifier = server.client.get("/healthz").headers["x-request-id"]
        server.process.terminate()
        server.process.wait()
        assert identifier not in server.output()


def test_a_terminal_gets_text(monkeypatch):
    controller, terminal = pty.openpty()
    with os.fdopen(controller), os.fdopen(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        assert not wants_json(load_settings(bundle="b"))
        assert wants_json(load_settings(bundle="b", log_format="json"))
