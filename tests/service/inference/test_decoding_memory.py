"""Small files that decode to large pictures, on every route at once."""

import base64
import io
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from support.jobs import FAULTY_COMMAND, ended, numbered, refusal, submit
from support.server import running_server, wait_until

BUDGET = 200 * 2**20


def flat(side, format="WEBP"):
    file = io.BytesIO()
    Image.new("RGB", (side, side), "teal").save(file, format, lossless=True, method=0)
    return file.getvalue()


@pytest.fixture(scope="module")
def large():
    """Of which the budget holds one at a time."""
    return flat(2400)


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("memory") / "gate"


@pytest.fixture(scope="module")
def server(tiny_bundle, gate):
    options = ["--max-decode-bytes", BUDGET, "--workers", 4]
    env = {"GATE": str(gate)}
    with running_server(tiny_bundle, *options, env=env, command=FAULTY_COMMAND) as server:
        yield server
        assert "Traceback" not in server.output()


def memory(server, name):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(rf"{name}:\s+(\d+)", status)[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_all_routes_and_jobs_share_the_budget(server, large, predictor, assert_answers):
    text = base64.b64encode(large).decode()
    tensor = {"name": "image", "datatype": "BYTES", "shape": [2], "data": [text] * 2}
    requests = [
        {"url": "/v1/predict", "content": large},
        {"url": "/v1/predict/batch", "json": {"images": [text] * 2}},
        {"url": f"/v2/models/{predictor.name}/infer", "json": {"inputs": [tensor]}},
    ]
    before = memory(server, "VmRSS")
    job = submit(server, numbered([large] * 2))
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(lambda request: server.client.post(**request), requests))
    assert ended(server, job)["summary"]["scored"] == 2
    assert [reply.status_code for reply in replies] == [200] * 3
    for result in [replies[0].json(), *replies[1].json()["results"]]:
        assert_answers(result, large)
    assert memory(server, "VmHWM") - before < BUDGET


def test_what_can_never_fit_is_refused_by_its_cost_and_not_its_pixels(server):
    reply = server.client.post("/v1/predict", content=flat(3000))
    assert refusal(reply) == (413, "image_too_large")
    assert "--max-decode-bytes" in reply.text
    assert server.client.post("/v1/predict", content=flat(3000, "JPEG")).status_code == 200


def test_small_images_pass_more_large_ones_than_there_are_workers(server, gate, large, images):
    gate.touch()
    files = [("files", large + b"HOLD")] * 6
    with ThreadPoolExecutor(1) as pool:
        try:
            held = pool.submit(server.client.post, "/v1/predict/batch", files=files)
            wait_until(gate.read_text)
            for image in (images[0], flat(1000)):
                assert server.client.post("/v1/predict", content=image).status_code == 200
            assert gate.read_text() == "holding\n"  # The others wait for its memory.
        finally:
            gate.unlink()
        assert all("label" in result for result in held.result().json()["results"])
