import shutil
from dataclasses import replace

import numpy as np
import pytest

from laplace_serve.calibration_jobs.base.metrics import Outcomes
from laplace_serve.models.bundle.bundle import read_bundle, write_bundle
from laplace_serve.models.comparison import ECE_BINS, confidence_bins
from laplace_serve.models.results import make_id, read_id
from laplace_serve.service.base.errors import UnknownLabelError
from laplace_serve.service.monitoring import feedback as tally
from laplace_serve.service.monitoring.feedback import Version
from laplace_serve.service.monitoring.flagged.records import TrueLabel
from support import jobs
from support.jobs import refusal
from support.repository import write_version
from support.server import running_server, wait_until
from support.toy import CLASSES, png, toy_images

COUNT = "laplace_serve_feedback_total"


def predict(server, image, path="/v1/predict"):
    return server.client.post(path, content=image).json()


def send(server, feedback):
    return server.client.post("/v1/feedback", json=feedback)


def samples(collector):
    found = {}
    for family in collector.collect():
        for sample in family.samples:
            name = sample.name.removeprefix("laplace_serve_feedback_")
            found.setdefault(name, []).append(sample.value)
    return found


def record(collector, confidence, correct, id=None, version="00000000"):
    id = id or make_id("toy", version, 0, confidence)
    index = 0 if correct else 1
    label = TrueLabel(CLASSES[index], index, name_is_unique=True, code=str(index))
    return id, collector.record(("toy", version), id, read_id(id), label)


def test_live_figures_equal_the_offline_ones_and_add_up_over_replicas(tiny_bundle, server):
    pictures, labels = toy_images(160, seed=5)
    results = [predict(server, png(picture)) for picture in pictures]
    probabilities = np.zeros((len(results), 3))
    for row, result in zip(probabilities, results, strict=True):
        for entry in result["top"]:
            row[entry["class_index"]] = entry["probability"]
    predicted = np.array([result["class_index"] for result in results])
    given = [{"id": r["id"], "label": CLASSES[k]} for r, k in zip(results, labels, strict=True)]

    # Neither of these made the predictions.
    with running_server(tiny_bundle) as first, running_server(tiny_bundle) as second:
        assert first.metric(COUNT) == 0
        assert first.metric("laplace_serve_feedback_ece") is None
        for replica, part in ((first, slice(100)), (second, slice(100, None))):
            send(replica, given[part])
            offline = Outcomes.of(probabilities[part], predicted[part], labels[part]).quality()
            assert 0 < offline.accuracy < 1
            assert replica.metric("laplace_serve_feedback_accuracy") == offline.accuracy
            assert replica.metric("laplace_serve_feedback_ece") == pytest.approx(offline.ece, 1e-12)

        def total(name, **labels):
            return sum(
                r.metric(f"laplace_serve_feedback_{name}", **labels) for r in (first, second)
            )

        bins = map(str, range(ECE_BINS))
        gaps = [total("confidence_total", bin=b) - total("correct_total", bin=b) for b in bins]
        offline = Outcomes.of(probabilities, predicted, labels).quality()
        assert total("correct_total") / total("total") == offline.accuracy
        assert np.abs(gaps).sum() / total("total") == pytest.approx(offline.ece, 1e-12)


def test_confidences_on_the_edges_of_bins_fall_as_they_do_offline():
    edges = np.arange(ECE_BINS + 1) / ECE_BINS
    confidences = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges[3:], 1)])
    collector = tally.FeedbackCounts(set)
    for confidence in confidences:
        record(collector, confidence, True)
    assert samples(collector)["total"] == np.bincount(confidence_bins(confidences)).tolist()


def test_a_repeat_is_not_counted_again(server, images):
    result, before = predict(server, images[0]), server.metric(COUNT)
    same = [{"label": "down"}, {"label": " Down "}, {"class_index": 1}, {"class_index": 1.0}]
    replies = [send(server, {"id": result["id"]} | each).json() for each in same]
    assert replies[0] == {
        **{name: result[name] for name in ("id", "model", "version")},
        **{"status": "counted", "label": "down", "class_index": 1, "stored": False},
        **{"labelled_at": None, "replaced": None, "correct": result["label"] == "down"},
    }
    replies.append(send(server, {"id": f" {result['id'].upper()}\n", "label": "down"}).json())
    assert replies[1:] == [replies[0] | {"status": "repeated"}] * 4
    assert server.metric(COUNT) == before + 1


@pytest.mark.parametrize("first", [True, False])
def test_a_correction_moves_the_gauges_and_leaves_the_counters(first):
    collector = tally.FeedbackCounts(set)
    id, _ = record(collector, 0.75, first)
    assert record(collector, 0.75, not first, id)[1] == "corrected"
    assert record(collector, 0.75, not first, id)[1] == "repeated"
    found = samples(collector)
    assert (sum(found["total"]), sum(found["correct_total"])) == (1, first)
    assert (found["accuracy"], found["ece"]) == (([0], [0.75]) if first else ([1], [0.25]))


def test_a_label_that_is_taken_back_leaves_the_gauges_and_is_never_counted_again():
    collector = tally.FeedbackCounts(set)
    id, _ = record(collector, 0.75, False)
    collector.take_back(id)
    assert "accuracy" not in samples(collector)
    assert record(collector, 0.75, True, id)[1] == "corrected"
    assert (sum(samples(collector)["total"]), samples(collector)["accuracy"]) == (1, [1])


def test_ids_labels_and_versions_are_remembered_within_bounds(monkeypatch):
    monkeypatch.setattr(tally, "REMEMBERED_IDS", 1500)
    collector = tally.FeedbackCounts(lambda: {("toy", "00000000")})
    ids = [record(collector, 0.5, number > 500)[0] for number in range(1501)]
    assert samples(collector)["accuracy"] == [1]
    assert [record(collector, 0.5, False, ids[at])[1] for at in (1, 0)] == ["repeated", "counted"]
    for number in range(1, 30):
        record(collector, 0.5, True, version=f"{number:08x}")
    assert sum(samples(collector)["total"]) == 1502 + 8


def test_what_is_wrong_is_named_and_not_counted(server, images):
    result, before = predict(server, images[0]), server.metric(COUNT)
    id = result["id"]
    mistyped = id[:9] + ("1" if id[9] == "0" else "0") + id[10:]
    elsewhere = make_id("toy", "0badc0de", 0, 0.5)
    for feedback, status, code, words in [
        ({"id": mistyped, "label": "down"}, 422, "invalid_id", "mistyped"),
        ({"id": "cat.jpg", "label": "down"}, 422, "invalid_id", "'cat.jpg'"),
        ({"id": elsewhere, "label": "down"}, 404, "model_not_found", "0badc0de"),
        ({"id": id, "label": "up"}, 422, "unknown_label", "'across', 'down'"),
        ({"id": id, "label": "1"}, 422, "unknown_label", "class_index"),
        ({"id": id, "class_index": 3}, 422, "unknown_label", "0 to 2"),
        ({"id": id, "label": "down", "class_index": 0}, 422, "unknown_label", "is class 1"),
        ({"id": id, "class_index": -1}, 422, "invalid_request", "class_index"),
        ({"id": id, "class_index": True}, 422, "invalid_request", "class_index"),
        ({"id": id, "label": 1}, 422, "invalid_request", "class_index"),
        ({"id": id, "label": None}, 422, "invalid_request", "names no class"),
        ({"id": id, "none_of_these": False}, 422, "invalid_request", "names no class"),
        ({"id": id, "class_index": 0, "none_of_these": True}, 422, "invalid_request", "also"),
        ({"id": id}, 422, "invalid_request", "names no class"),
        (result, 422, "invalid_request", "unknown field"),
        ([{"id": id, "label": "down"}, 7], 422, "invalid_request", "Entry 2"),
        ([{"id": id, "label": "down"}] * 1001, 422, "invalid_request", "at most 1000"),
        ({"id": "x" * 2**20}, 413, "body_too_large", "several requests"),
    ]:
        reply = send(server, feedback)
        assert refusal(reply) == (status, code), feedback
        assert words in reply.json()["error"]["message"]
    assert refusal(server.client.post("/v1/feedback", content=b"id=1")) == (400, "malformed_body")
    assert server.metric(COUNT) == before


def test_a_list_of_a_jobs_results_has_an_error_in_place_of_a_bad_entry(server, images):
    path = jobs.submit(server, jobs.numbered(images[:3]))
    jobs.ended(server, path)
    ids = [result["id"] for result in jobs.results(server, path)]
    given = [
        {"id": id, "label": label} for id, label in zip(ids, ["down", "up", "down"], strict=True)
    ]
    results = send(server, [*given, given[0]]).json()["results"]
    assert [each["id"] for each in results] == [*ids, ids[0]]
    outcomes = [each.get("status") or each["error"]["code"] for each in results]
    assert outcomes == ["counted", "unknown_label", "counted", "repeated"]


def test_feedback_reaches_its_own_version_after_a_swap_and_a_restart(tiny_bundle, tmp_path, images):
    old = write_version(tiny_bundle, tmp_path / "a/1", 1)
    write_version(tiny_bundle, tmp_path / "b/1", 1)
    write_version(tiny_bundle, tmp_path / ".next", 2)
    bundle = read_bundle(tmp_path / ".next")
    reordered = bundle.manifest.model_copy(update={"classes": CLASSES[::-1]})

    def landing(server, result):
        reply = send(server, {"id": result["id"], "label": "across"}).json()
        return reply["model"], reply["version"], reply["class_index"]

    with running_server(tmp_path, "--poll-interval", 0.05) as server:
        early = [predict(server, images[0], f"/v1/models/{name}/predict") for name in "ab"]
        new = write_bundle(replace(bundle, manifest=reordered), tmp_path / "b/2").version
        shutil.move(tmp_path / "b/1", tmp_path / ".away")
        wait_until(lambda: server.client.get("/v1/models/b").json()["versions"] == [new])
        late = predict(server, images[0], "/v1/models/b/predict")
        expected = [("a", old, 0), ("b", old, 0), ("b", new, 2)]
        assert [landing(server, result) for result in (*early, late)] == expected
    shutil.move(tmp_path / ".away", tmp_path / "b/1")
    with running_server(tmp_path, "--max-pinned-versions", 0) as server:
        assert [landing(server, result) for result in (*early, late)] == expected
        assert server.metric(COUNT, model="b", version=old) == 1


def test_a_name_that_two_classes_share_needs_an_index_or_an_id(predictor):
    update = {"classes": ("crane", "Crane", "crane"), "class_ids": ("n1", "n2", "n3")}
    version = Version("toy", predictor.manifest.model_copy(update=update))
    with pytest.raises(UnknownLabelError, match="classes 0 and 2"):
        version.true_class("crane", None)
    given = [("crane", 2), ("Crane", None), ("n3", None)]
    assert [version.true_class(*each) for each in given] == [2, 1, 2]
