"""The guard and the audit at each entrance: a server, a job, `score`, `evaluate` and Python."""

import json
import pickle
import shutil
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient

from laplace_serve.calibration_jobs import evaluate, score
from laplace_serve.models import Predictor
from laplace_serve.service import create_app
from laplace_serve.service.monitoring.flagged import images as stored_images
from support import jobs
from support.command import run
from support.server import running_server, wait_until
from support.tensors import LENGTH, files_message, outputs_of
from support.toy import CLASSES, png, toy_images

PICTURES = toy_images(400, seed=5)[0]
USUAL, DARK = [png(each) for each in PICTURES], [png(each // 4) for each in PICTURES[:40]]
STORY = USUAL[:50] + DARK + USUAL
CHANGED, OVER = "source_changed", "errors_over_budget"


def reasons(results):
    assert all((each["decision"] == "review") == bool(each["review_reason"]) for each in results)
    return [each["review_reason"] for each in results]


def send(server, source, images, **headers):
    """On a connection of its own, so that requests take turns among the processes."""
    form = [("files", image) for image in images]
    url, query = f"{server.url}/v1/predict/batch", {"source": source}
    reply = httpx.post(url, params=query, files=form, headers=headers, timeout=60, verify=False)
    return reply.json()["results"]


@pytest.fixture(scope="module")
def expected(deciding_bundle):
    return reasons(Predictor.load(deciding_bundle, device="cpu").predict_batch(STORY))


@contextmanager
def serving(bundle, folder, processes):
    options = ("--state-dir", folder / "state", "--flagged-dir", folder / "kept")
    options += ("--sample-rate", 1, "--max-sources", 1, "--processes", processes)
    with running_server(bundle, *options) as server:
        yield server
        assert "Traceback" not in server.output()


@pytest.fixture(scope="module")
def server(deciding_bundle, tmp_path_factory):
    with serving(deciding_bundle, tmp_path_factory.mktemp("guarded"), 2) as server:
        yield server


def test_a_predictor_stops_and_trusts_again_one_image_at_a_time_too(deciding_bundle, expected):
    held = np.flatnonzero(np.array(expected) == CHANGED)
    assert 50 < held[0] < 70
    assert 100 < held[-1] < 450
    assert len(held) == held[-1] - held[0] + 1
    assert set(expected) == {None, "flagged", "low_confidence", CHANGED}
    predictor = Predictor.load(deciding_bundle, device="cpu")
    assert reasons([predictor.predict(image) for image in STORY[:100]]) == expected[:100]
    assert pickle.loads(pickle.dumps(predictor)).predict(USUAL[0])["review_reason"] == CHANGED


def test_a_new_name_for_each_image_does_not_escape_a_predictor(deciding_bundle):
    predictor = Predictor.load(deciding_bundle, device="cpu")
    predictor.predict(USUAL[0], source="dock")
    results = [predictor.predict(image, source=f"file {at}") for at, image in enumerate(DARK)]
    assert set(reasons(results[20:])) == {CHANGED}
    assert CHANGED not in reasons(predictor.predict_batch(USUAL[:20], source="dock"))
    assert CHANGED not in reasons(predictor.predict_batch(USUAL[:60], source="new camera")[-20:])


def test_score_and_evaluate_stop_at_the_same_image_and_say_why(deciding_bundle, expected, tmp_path):
    (tmp_path / "day").mkdir()
    for number, image in enumerate(STORY):
        (tmp_path / "day" / f"{number:03}.png").write_bytes(image)
    printed = run("score", deciding_bundle, tmp_path / "day", "--out", tmp_path / "a.jsonl").stdout
    assert (
        reasons(list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines()))) == expected
    )
    first = expected.index(CHANGED)
    assert f"Stopped accepting at row {first + 1} ({first:03}.png)" in printed
    assert "mostly: darker" in printed

    metrics = evaluate(deciding_bundle, tmp_path / "day", out=tmp_path / "report", device="cpu")
    assert metrics["decision"]["accepted"]["count"] == expected.count(None)
    [stop] = score(deciding_bundle, tmp_path / "day", out=tmp_path / "a.csv", device="cpu").stops
    assert metrics["stops"] == [stop]
    assert (stop["last_row"] - first, stop["trusted_again"]) == (expected.count(CHANGED), True)
    assert (tmp_path / "a.csv").read_text().count(CHANGED) == expected.count(CHANGED)


def test_processes_share_a_sources_guard_and_its_neighbours_are_untouched(server, expected):
    gate, dock = [], []
    for at, image in enumerate(STORY[:100]):
        gate += send(server, "gate", [image])
        dock += send(server, "dock", [USUAL[at]]) if at % 4 == 0 else []
    assert reasons(gate) == expected[:100]
    assert CHANGED not in reasons(dock)

    head, tensor = files_message(USUAL[:1], parameters={"source": "gate"})
    headers = {LENGTH: str(len(head))}
    reply = server.client.post("/v2/models/toy/infer", content=head + tensor, headers=headers)
    assert outputs_of(reply)["review_reason"] == [CHANGED]

    for _ in range(2):  # Tries from a page see the doubt, and cannot clear it.
        tries = send(server, "gate", USUAL[:200], **{"X-Laplace-Serve-Trial": "1"})
        assert set(reasons(tries)) == {CHANGED}
    send(server, "gate", USUAL[:200])
    assert CHANGED not in reasons(send(server, "gate", USUAL[200:])[-50:])


def test_each_job_is_a_stream_of_its_own(server, expected):
    for images in (DARK, STORY):
        path = jobs.submit(server, jobs.numbered(images), source="archive")
        jobs.ended(server, path)
    assert reasons(jobs.results(server, path)) == expected
    assert CHANGED not in reasons(send(server, "archive", USUAL[:5]))


def label(server, results, *, wrongly):
    entries = [
        {"id": each["id"], "label": CLASSES[each["class_index"] - wrongly]} for each in results
    ]
    server.client.post("/v1/feedback", json=entries).raise_for_status()


def accepted(results):
    return [each for each in results if each["decision"] == "accept"]


def test_labels_stop_a_source_until_they_are_corrected(server):
    results = accepted(send(server, "belt", USUAL[:150]))
    # Errors at the budget, and feedback on those alone, as from complaints.
    label(server, results[::10], wrongly=True)
    assert OVER not in reasons(send(server, "belt", USUAL[:1]))
    label(server, results[:15], wrongly=True)
    assert set(reasons(send(server, "belt", USUAL[:10] + DARK[:1]))) == {OVER}
    jobs.ended(server, path := jobs.submit(server, jobs.numbered(DARK), source="belt"))
    assert set(reasons(jobs.results(server, path))) == {OVER}
    assert OVER not in reasons(send(server, "belt 2", USUAL[:10]))
    label(server, results[:7], wrongly=False)
    for result in results[7:15]:
        server.client.delete(f"/v1/feedback/{result['id']}").raise_for_status()
    assert OVER not in reasons(send(server, "belt", USUAL[:1]))


def test_a_small_drawn_share_of_the_sample_shows_errors_over_budget(server):
    send(server, "chute", USUAL[:200])
    send(server, "chute", USUAL[200:])
    drawn = server.client.post("/v1/flagged/next?kept_for=sample&source=chute&count=40").json()
    label(server, [each["result"] for each in drawn["images"]], wrongly=True)
    assert reasons(send(server, "chute", USUAL[:1])) == [OVER]


def test_labels_outside_the_random_sample_never_count(server):
    picked = accepted(send(server, "picky", USUAL[:60], **{"X-Laplace-Serve-Trial": "1"}))
    label(server, picked, wrongly=True)
    assert len(picked) > 20
    assert OVER not in reasons(send(server, "picky", USUAL[:1]))


def test_servers_on_two_ports_keep_their_own_doubts(deciding_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def app(port, **options):
        return TestClient(create_app(deciding_bundle, port=port, device="cpu", **options))

    def reason(client, image):
        return client.post("/v1/predict", content=image).json()["review_reason"]

    with ExitStack() as neighbour:
        with app(8000, max_jobs=0) as first:
            assert [reason(first, image) for image in DARK][-1] == CHANGED
            assert reason(neighbour.enter_context(app(8001)), USUAL[0]) != CHANGED
        with app(8000, max_jobs=0) as restarted:
            assert reason(restarted, USUAL[0]) == CHANGED


def test_a_new_replica_starts_with_the_doubts_in_the_store(deciding_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_images, "_UPKEEP_SECONDS", 0.02)

    def replica(name):
        folders = {"state_dir": tmp_path / name, "flagged_dir": tmp_path / "kept"}
        return TestClient(create_app(deciding_bundle, device="cpu", **folders))

    def last_reason(client, source, images):
        form = [("files", image) for image in images]
        reply = client.post("/v1/predict/batch", params={"source": source}, files=form)
        return reasons(reply.json()["results"])[-1]

    def in_doubt(client):
        [model] = client.get("/v1/models").json()["models"]
        return client.get(f"/v1/models/{model['name']}/drift").json()["sources_in_doubt"]

    with replica("first") as first:
        assert {last_reason(first, source, DARK) for source in ("gate", "mended")} == {CHANGED}
        wait_until(lambda: len(list(tmp_path.glob("kept/guard/*.json"))) == 2)
        wait_until(lambda: last_reason(first, "mended", USUAL[:100]) != CHANGED)
        wait_until(lambda: len(list(tmp_path.glob("kept/guard/*.json"))) == 1)
    # The source sends to one of the two, as when it is routed, or the other only takes jobs.
    with replica("second") as second, replica("idle") as idle:
        assert in_doubt(idle) == 1
        assert last_reason(second, "gate", USUAL[:1]) == CHANGED
        assert last_reason(second, "mended", USUAL[:1]) != CHANGED
        wait_until(lambda: list(tmp_path.glob("second/guard/*.json")))  # for its own restart
        wait_until(lambda: last_reason(second, "gate", USUAL[:100]) != CHANGED)
        wait_until(lambda: not in_doubt(idle))
        assert not list(tmp_path.glob("kept/guard/*.json"))


def test_both_stops_outlast_a_kill_and_the_stored_images(deciding_bundle, tmp_path):
    with serving(deciding_bundle, tmp_path, 1) as server:
        results = accepted(send(server, "belt", USUAL[:40]))
        label(server, results, wrongly=True)
        send(server, "mended", DARK)
        wait_until(lambda: CHANGED not in reasons(send(server, "mended", USUAL[:100])))
        send(server, "", DARK)
        server.process.kill()
    shutil.rmtree(tmp_path / "kept")
    with serving(deciding_bundle, tmp_path, 1) as server:
        assert reasons(send(server, "", USUAL[:1])) == [CHANGED]
        assert reasons(send(server, "belt", USUAL[:1])) == [OVER]
        assert not {CHANGED, OVER} & set(reasons(send(server, "mended", USUAL[:5])))
        label(server, results, wrongly=False)
        assert OVER not in reasons(send(server, "belt", USUAL[:1]))
