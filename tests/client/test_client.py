"""The Python client, against a real server."""

import io
import itertools
import multiprocessing
import pickle
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate

import numpy as np
import pytest
import uvicorn
from PIL import Image, ImageSequence
from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse

from laplace_serve.client import Client, Job, Receipt, ServerError, UnreachableError
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.service import create_app
from support.archives import zip_of
from support.server import wait_until
from support.toy import png, toy_images

KEY = "a-key-that-is-long-enough"
PIXELS = toy_images(30, seed=5)[0]
FILES = [png(image) for image in PIXELS]


class Proxy:
    """Stands before the server. It notes each status, and first gives the replies in `planned`."""

    def __init__(self, app):
        self.app, self.planned, self.statuses, self.peer = app, [], [], None

    async def __call__(self, scope, receive, send):
        async def note(message):
            if "status" in message:
                self.statuses.append(message["status"])
            await send(message)

        self.peer = scope["client"]
        await (self.planned.pop(0) if self.planned else self.app)(scope, receive, note)


@pytest.fixture(scope="module")
def served(tiny_bundle, tmp_path_factory):
    limits = {"max_batch_images": 6, "max_body_bytes": 50_000, "access_log": False}
    host = Starlette()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAPLACE_SERVE_API_KEYS", KEY)
        app = create_app(
            tiny_bundle, device="cpu", state_dir=tmp_path_factory.mktemp("s"), **limits
        )
    host.mount("/vision", app)
    proxy = Proxy(host)
    server = uvicorn.Server(uvicorn.Config(proxy, lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy.url = f"127.0.0.1:{listener.getsockname()[1]}/vision/"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_until(lambda: server.started)
        yield proxy
        server.should_exit = True
        thread.join()


@pytest.fixture
def client(served):
    served.planned.clear()
    served.statuses.clear()
    with Client(served.url, api_key=f"{KEY}\n", retry_for=3) as client:
        yield client


@pytest.fixture(scope="module")
def expected(tiny_bundle):
    return Predictor.load(tiny_bundle, device="cpu", threads=1).predict_batch(FILES)


def scores(results):
    return pytest.approx([each["ood_score"] for each in results], abs=1e-3)


@contextmanager
def refused(code, status):
    with pytest.raises(ServerError) as caught:
        yield
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.status, str(error)) == (code, status, str(caught.value))


def test_every_kind_of_image_gets_the_predictors_answer(client, expected, tmp_path):
    path = tmp_path / 'caf\udce9 "1"\n.png'
    path.write_bytes(FILES[0])
    for many in (False, True):
        kinds = [path, FILES[0], io.BytesIO(FILES[0]), PIXELS[0], Image.fromarray(PIXELS[0])]
        results = list(client.predict_batch(kinds) if many else map(client.predict, kinds))
        assert [each["ood_score"] for each in results] == scores(expected[:1] * 5)
        assert [each["input"] for each in results] == [str(path), None, None, None, None]
        assert results[0].keys() == expected[0].keys()
    assert len(client.predict(FILES[0], top_k=1)["top"]) == 1


def test_a_batch_finds_the_limits_and_keeps_its_order(client, served, expected):
    bad = [b"text", "no/such.png", FILES[0] + bytes(60_000), 7]
    padded = [each + bytes(15_000) for each in FILES[20:]]
    results = list(client.predict_batch([*FILES[:20], *bad, *padded]))
    codes = [each["error"]["code"] for each in results[20:24]]
    assert codes == ["invalid_image", "invalid_image", "body_too_large", "invalid_image"]
    assert [each["ood_score"] for each in results[:20] + results[24:]] == scores(expected)

    served.statuses.clear()
    assert len(client.predict_batch(itertools.islice(itertools.cycle(FILES + padded), 80))) == 80
    assert set(served.statuses) == {200}, "The limits were forgotten."
    assert len(served.statuses) < 40
    assert client.predict_batch([]) == []
    assert client.predict_batch([b"text"])[0]["error"]["code"] == "invalid_image"


def test_images_that_a_drain_cut_off_are_sent_again(client, served, expected):
    cut = {"input": None, "error": {"code": "shutting_down", "message": ""}}
    served.planned.append(JSONResponse({"results": [cut, expected[1], cut]}))
    assert [each["ood_score"] for each in client.predict_batch(FILES[:3])] == scores(expected[:3])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_has_its_own_connection_and_spares_the_parents(client, served, expected):
    def in_child():
        with client:
            pipe.put(client.predict(FILES[1])["ood_score"])

    client.predict(FILES[0])
    parents, forking = served.peer, multiprocessing.get_context("fork")
    pipe, child = forking.SimpleQueue(), forking.Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert [pipe.get()] == scores(expected[1:2])
    assert served.peer != parents
    assert [client.predict(FILES[2])["ood_score"]] == scores(expected[2:3])


def test_a_used_client_pickles_with_its_key_and_options(client, served, expected):
    client.predict(FILES[0])
    assert [pickle.loads(pickle.dumps(client)).predict(FILES[1])["ood_score"]] == scores(
        expected[1:2]
    )
    with refused("model_not_found", 404):
        pickle.loads(pickle.dumps(Client(served.url, KEY, model="other"))).predict(FILES[0])


def test_each_page_of_one_file_gets_its_own_answer(client, expected):
    file, (first, *others) = io.BytesIO(), map(Image.fromarray, PIXELS[:4])
    first.save(file, "TIFF", save_all=True, append_images=others)
    results = client.predict_batch(ImageSequence.Iterator(Image.open(file)))
    assert [each["ood_score"] for each in results] == scores(expected[:4])


def test_a_batch_that_fails_part_way_keeps_what_was_finished(client, served, expected):
    cut = {"input": None, "error": {"code": "shutting_down", "message": ""}}
    first_reply = JSONResponse({"results": [*expected[:2], cut]})
    served.planned += [first_reply, PlainTextResponse("", 502)]
    with pytest.raises(ServerError) as caught:
        client.predict_batch(FILES[:3])
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert [each["ood_score"] for each in error.results] == scores(expected[:2])


def test_the_wait_for_a_job_outlasts_an_outage_within_bounds(client, served):
    async def break_off(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})

    away = PlainTextResponse("", 502)
    served.planned += [away, break_off, JSONResponse({"state": "succeeded"})]
    assert client.wait_for_job("a") == {"state": "succeeded"}
    with refused("job_not_found", 404):
        client.wait_for_job("a")
    assert served.statuses == [502, 200, 200, 404]
    served.planned += [away] * 20
    with pytest.raises(TimeoutError, match="out of reach"):
        client.wait_for_job("a", timeout=0)
    with refused("unexpected_reply", 502):
        Client(served.url, retry_for=0.1).wait_for_job("a")


def test_a_server_that_asks_for_a_retry_cannot_stretch_the_wait_for_a_job(client, served):
    served.planned += [PlainTextResponse("", 503, {"Retry-After": "0"})] * 2
    with pytest.raises(TimeoutError, match="out of reach"):
        client.wait_for_job("a", timeout=0)
    assert served.statuses == [503]


def test_retry_after_is_honoured_within_a_bound(client, served):
    def busy(wait):
        error = {"code": "overloaded", "message": "Full."}
        return JSONResponse({"error": error}, 429, {"Retry-After": wait})

    served.planned += [busy("1"), busy(formatdate(0, usegmt=True))]
    began = time.monotonic()
    client.predict(FILES[0])
    assert (served.statuses, time.monotonic() - began > 1) == ([429, 429, 200], True)
    served.planned.append(busy("3600"))
    with refused("overloaded", 429):
        client.predict(FILES[0])
    served.planned += [busy("0")] * 20
    with refused("overloaded", 429):
        Client(served.url, retry_for=0.3).predict(FILES[0])


def test_errors_carry_the_servers_code(client, served):
    with refused("unauthorized", 401):
        Client(served.url).predict(FILES[0])
    with refused("model_not_found", 404):
        list(Client(served.url, KEY, model="other").predict_batch(FILES[:2]))
    for no_image in (FILES[0][:60], b"", b'{"labels": []}'):
        with refused("invalid_image", 422):
            client.predict(no_image)
    for status in (200, 307, 502):
        served.planned.append(
            PlainTextResponse("<html>", status, {"Location": "/vision/v1/predict"})
        )
        with refused("unexpected_reply", status):
            client.predict(FILES[0])


def test_a_silent_or_absent_server_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        client = Client(f"http://user:secret@{address}", timeout=0.2)
        with pytest.raises(UnreachableError, match=rf"^http://{address} was silent for 0.2 s"):
            client.jobs()
    with pytest.raises(UnreachableError, match=f"Cannot reach http://{address}"):
        client.jobs()


def test_mistakes_are_explained_before_anything_is_sent(client, served):
    for message, call in {
        "address": lambda: Client("ftp://127.0.0.1"),
        "line break": lambda: Client(served.url, "two\nkeys"),
        "Cannot read no.png": lambda: client.predict("no.png"),
        "got the one path": lambda: client.predict_batch("photos"),
        "which is one image": lambda: client.predict_batch(PIXELS[0]),
        "Cannot read no.zip": lambda: client.submit_job("no.zip"),
        "no id": lambda: client.delete_job(".."),
    }.items():
        with pytest.raises(LaplaceServeError, match=message):
            call()
    assert served.statuses == []


def test_feedback(client):
    result = client.predict(FILES[0])
    receipt = client.feedback(result["id"], result["label"])
    assert (receipt.keys(), receipt["correct"]) == (Receipt.__annotations__.keys(), True)
    same = client.feedback(result["id"], class_index=np.int64(result["class_index"]))
    assert same["status"] == "repeated"
    neither = client.feedback(result["id"], none_of_these=True)
    assert (neither["label"], neither["correct"]) == (None, False)
    with refused("unknown_label", 422):
        client.feedback(result["id"], "no such class")


def test_jobs(client, served, expected, tmp_path):
    entries = {f"{number}\u2028.png": file for number, file in enumerate(FILES)}
    (tmp_path / "a.zip").write_bytes(zip_of(entries.items()))
    served.planned.append(PlainTextResponse("", 503, {"Retry-After": "0"}))
    id = client.submit_job(tmp_path / "a.zip")["id"]
    job = client.wait_for_job(id, timeout=60)
    assert job.keys() == Job.__annotations__.keys()
    assert (job["state"], job["input"]) == ("succeeded", "a.zip")
    results = list(client.job_results(id))
    assert [each["input"] for each in results] == list(entries)
    assert [each["ood_score"] for each in results] == scores(expected)
    assert client.jobs() == [client.cancel_job(id)] == [job]

    served.planned.append(JSONResponse(job | {"state": "running"}))
    with pytest.raises(TimeoutError, match="still running"):
        client.wait_for_job(id, timeout=0)
    unread = client.job_results(id)
    client.delete_job(id)
    assert list(unread) == results
    with refused("job_not_found", 404):
        client.job_results(id)


def test_the_import_leaves_the_heavy_packages_out():
    code = "import sys, laplace_serve.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert not {"numpy", "PIL", "pydantic", "fastapi", "onnxruntime"} & set(loaded)
