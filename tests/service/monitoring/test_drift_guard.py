"""What /drift and /metrics show of the guard, the class mix and the labels."""

from datetime import UTC, datetime

import numpy as np
import pytest

from laplace_serve.client import Client
from support.server import running_server
from support.toy import CLASSES, fit_toy, png, toy_images

PICTURES, LABELS = toy_images(400, seed=1)
DARK = PICTURES[:40] // 8


def send(server, pictures, source=""):
    with Client(server.url, source=source) as client:
        return client.predict_batch(map(png, pictures))


def label(server, results, labels):
    pairs = zip(results, labels, strict=True)
    feedback = [{"id": each["id"], "class_index": int(index)} for each, index in pairs]
    server.client.post("/v1/feedback", json=feedback).raise_for_status()


def drift(server):
    return server.client.get("/v1/models/toy/drift").json()


def guards(report):
    return {name: (each["guard"], each["verdict"]) for name, each in report["sources"].items()}


def test_a_doubt_is_drift_with_no_budget_past_the_cap_and_after_a_restart(tiny_bundle, tmp_path):
    options, changed = ("--state-dir", tmp_path, "--sources", "dock"), ("source_changed", "drift")
    with running_server(tiny_bundle, *options) as server:
        send(server, PICTURES[:30], "dock")
        assert (drift(server)["guard"], drift(server)["guard_since"]) == ("trusted", None)
        start = datetime.now(UTC)
        send(server, DARK, "gate")
        send(server, DARK)
        before = drift(server)
        assert guards(before) == {
            "dock": ("trusted", "no_drift"),
            "gate": changed,
            "other": changed,
        }
        assert start < datetime.fromisoformat(before["guard_since"]) < datetime.now(UTC)
    with running_server(tiny_bundle, *options) as server:
        after = drift(server)
        assert (after["guard"], after["verdict"], after["images"]) == (*changed, 0)
        assert (after["guard_since"], after["sources_in_doubt"]) == (before["guard_since"], 2)
        assert guards(after) == {"gate": changed, "other": changed}
        for source in ("", "other"):
            assert server.metric("laplace_serve_guard_state", source=source) == 1
        send(server, PICTURES, "gate")
        assert (drift(server)["guard"], "gate" in drift(server)["sources"]) == (changed[0], False)
        send(server, PICTURES)
        assert drift(server)["guard"] == "trusted"
        assert server.metric("laplace_serve_guard_state") == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    bundle = fit_toy(folder, max_error=0.25)
    with running_server(bundle, "--flagged-dir", folder / "store", "--sample-rate", 1) as server:
        yield server
        assert "Traceback" not in server.output()


def test_a_changed_class_mix_is_named_and_stops_nothing(server):
    kept = np.flatnonzero((LABELS == 1) | (np.arange(len(LABELS)) % 5 == 0))
    results = send(server, PICTURES[kept], "lopsided")
    send(server, PICTURES[:100], "even")
    sources = drift(server)["sources"]
    assert (sources["lopsided"]["guard"], sources["lopsided"]["verdict"]) == ("trusted", "no_drift")
    first = sources["lopsided"]["class_mix"]["moved"][0]
    assert first["label"] == CLASSES[1]
    assert first["share"] == np.mean([each["class_index"] == 1 for each in results])
    assert first["usual_share"] == pytest.approx(1 / 3, abs=0.1)
    for source, has_changed in {"lopsided": True, "even": False}.items():
        assert sources[source]["class_mix"]["changed"] is has_changed
        assert server.metric("laplace_serve_class_mix_changed", source=source) == has_changed


def test_labels_correct_the_estimate_and_show_errors_over_budget(server):
    results = send(server, PICTURES[:120], "relabelled")
    before = drift(server)
    # Two labels in three now mean something else, which no image shows.
    label(server, results, [(r["class_index"] + at) % 3 for at, r in enumerate(results)])
    after = drift(server)
    alone, found = (each["sources"]["relabelled"] for each in (before, after))
    assert (alone["labels_used"], found["labels_used"], after["labels_used"]) == (0, 120, 120)
    assert alone["estimated_accuracy"]["value"] > 0.8
    assert alone["estimated_accuracy"]["low"] > 2 / 3
    assert found["estimated_accuracy"]["value"] == pytest.approx(1 / 3, abs=0.02)
    fall = alone["estimated_accuracy"]["value"] - found["estimated_accuracy"]["value"]
    assert after["estimated_accuracy"]["value"] == pytest.approx(
        before["estimated_accuracy"]["value"] - fall * 120 / after["images"]
    )
    assert (found["guard"], after["guard"]) == ("errors_over_budget",) * 2
    assert (found["verdict"], after["verdict"]) == ("drift",) * 2
    assert server.metric("laplace_serve_guard_state", source="relabelled") == 2
    send(server, PICTURES[:3], "relabelled")
    labels = {"source": "relabelled", "reason": "errors_over_budget"}
    assert server.metric("laplace_serve_reviews_total", **labels) == 3


def test_feedback_on_wrong_answers_alone_leaves_the_estimate(server):
    results = send(server, PICTURES, "picked")
    before = drift(server)["sources"]["picked"]["estimated_accuracy"]
    wrong = [at for at, each in enumerate(results) if each["class_index"] != LABELS[at]]
    assert len(wrong) > 20
    label(server, [results[at] for at in wrong], LABELS[wrong])
    after = drift(server)["sources"]["picked"]
    assert (after["labels_used"], after["estimated_accuracy"]) == (0, before)


def test_labels_count_only_until_the_source_changes(server):
    label(server, send(server, PICTURES[:50], "lamp"), LABELS[:50])
    assert drift(server)["sources"]["lamp"]["labels_used"] == 50
    send(server, DARK, "lamp")
    assert drift(server)["sources"]["lamp"]["labels_used"] == 0
    label(server, send(server, DARK, "lamp"), LABELS[:40])
    assert drift(server)["sources"]["lamp"]["labels_used"] == 40
    send(server, PICTURES, "lamp")
    lamp = drift(server)["sources"]["lamp"]
    assert (lamp["guard"], lamp["labels_used"]) == ("trusted", 0)
