"""Which labels a running server counts for a candidate that `update` made."""

import shutil

import numpy as np
import pytest

from laplace_serve.calibration_jobs import update
from laplace_serve.models.bundle import repository
from laplace_serve.models.results import read_id
from laplace_serve.service.monitoring.flagged.records import Change, TrueLabel
from laplace_serve.service.monitoring.flagged.store import Limits, Store
from support.server import running_server, wait_until
from support.toy import CLASSES, png, toy_images

CANDIDATE = "/v1/models/toy/candidate"


def turned(count, seed):
    images, labels = toy_images(count, seed)
    return np.ascontiguousarray(images.swapaxes(1, 2) // 2), labels


@pytest.fixture(scope="module")
def served(tiny_bundle, tmp_path_factory):
    root = tmp_path_factory.mktemp("repair")
    shutil.copytree(tiny_bundle, root / "models/toy/first")
    result = update(tiny_bundle, turned(80, 1), out=root / "new", source="gate")
    repository.release(root / "new", root / "models/toy", 0)
    options = "--flagged-dir", root / "store", "--sample-rate", 1
    with running_server(root / "models", *options) as server:
        wait_until(lambda: server.client.get(CANDIDATE).json().get("verdict") == "pass")
        yield server, root / "store", result


def send(server, images):
    before = server.client.get(CANDIDATE).json()["images"]
    files = [("files", png(image)) for image in images]
    reply = server.client.post("/v1/predict/batch", files=files, params={"source": "gate"})
    wait_until(lambda: server.client.get(CANDIDATE).json()["images"] == before + len(images))
    return [each["id"] for each in reply.json()["results"]]


def labelled(server):
    return server.client.get(CANDIDATE).json()["labelled"]


def test_the_server_judges_the_trial_as_update_did(served):
    server, _, result = served
    [accuracy] = [each for each in result.verdict.findings if each.figure == "accuracy"]
    assert (accuracy.verdict, result.verdict.faults) == ("better", [])
    assert accuracy.phrase in server.client.get(CANDIDATE).json()["notes"][0]


def test_a_picture_that_taught_it_does_not_count_when_it_is_sent_again(served):
    server, _, _ = served
    before = labelled(server)
    for (images, labels), counted in ((turned(80, 1), 0), (turned(80, 2), 10)):
        pairs = zip(send(server, images[:10]), labels, strict=False)
        feedback = [{"id": id, "label": CLASSES[label]} for id, label in pairs]
        assert server.client.post("/v1/feedback", json=feedback).is_success
        assert labelled(server) == before + counted


def test_labels_that_another_replica_stores_or_takes_back_are_followed(served):
    server, folder, _ = served
    (images, labels), before = turned(5, 3), labelled(server)
    other = Store(folder, Limits(2**30, 10_000))
    ids = send(server, images)
    wait_until(lambda: other.catch_up() or all(map(other.get, ids)))
    for id, label in zip(ids, labels.tolist(), strict=True):
        other.set_labels([Change(id, TrueLabel(CLASSES[label], label, True, str(label)))])
    wait_until(lambda: server.metric("laplace_serve_candidate_labelled_images") == before + 5)
    other.set_labels([Change(ids[0], None)])
    assert labelled(server) == before + 4


def test_the_overview_s_verdict_follows_them_too(served):
    server, folder, _ = served
    pictures = toy_images(60, 4)[0] // 2
    other, ids = Store(folder, Limits(2**30, 10_000)), send(server, pictures)
    wait_until(lambda: other.catch_up() or all(map(other.get, ids)))

    def step():
        [model] = server.client.get("/v1/overview").json()["models"]
        return next(row for row in model["sources"] if row["source"] == "gate")["next_step"]["kind"]

    assert step() == "promote"
    # They side with the serving version, whose stripes still run the old way.
    guesses = [read_id(id).class_index for id in ids]
    labels = [TrueLabel(CLASSES[at], at, True, str(at)) for at in guesses]
    other.set_labels(list(map(Change, ids, labels)))
    assert step() == "withdraw"
    other.set_labels([Change(id, None) for id in ids])
