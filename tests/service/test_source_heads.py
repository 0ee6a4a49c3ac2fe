"""One server with two front ends, from gate's alert to its promoted repair, and then a restart.

Gate's camera has been turned, and sees a class that the network lacks. Dock's is broken.
"""

import base64
import json
import os
import time
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from typer.testing import CliRunner

from laplace_serve.calibration_jobs import update
from laplace_serve.cli.main import app
from laplace_serve.client import Client
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.service.api.grpc_routes import decode, encode
from laplace_serve.service.inference.shadows import shares_network
from laplace_serve.service.monitoring.drift import rate_bound
from support.jobs import FAULTY_COMMAND, ended, numbered, results, submit, wait_for_progress
from support.release import without
from support.server import PATIENCE, running_server, wait_until
from support.tensors import LENGTH, files_message, json_message, outputs_of
from support.toy import CLASSES, fit_toy, png, toy_images

NEW_CLASS = "plain"
GRPC = "/inference.GRPCInferenceService"
USUAL, USUAL_LABELS = toy_images(120, seed=1)
DARK = USUAL[:40] // 8


def at_gate(count, seed):
    """The first image is of the new class."""
    images, labels = toy_images(count, seed)
    images[::4] = (
        np.random.default_rng(seed).normal((60, 128, 200), 20, images[::4].shape).clip(0, 255)
    )
    labels[::4] = len(CLASSES)
    return images.swapaxes(1, 2) // 4 * 3, [(*CLASSES, NEW_CLASS)[each] for each in labels]


GATE, GATE_LABELS = at_gate(120, seed=2)
FILES = [png(image) for image in GATE[:8]]


def send(server, pictures, source, **options):
    with Client(server.url, source=source, **options) as client:
        return client.predict_batch(map(png, pictures))


def label(server, answers, labels):
    pairs = zip(answers, labels, strict=True)
    feedback = [{"id": each["id"], "label": name} for each, name in pairs]
    server.client.post("/v1/feedback", json=feedback).raise_for_status()


def drift(server, **query):
    return server.client.get("/v1/models/toy/drift", params=query).json()


def one_by_one(server, source):
    """In batches of the same size each time, since the engine's rounding depends on it."""
    answers = [send(server, [image], source)[0] for image in USUAL[:5]]
    return without(answers, "id", "version")


def command(*words):
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    model = folder / "repository" / "toy"
    old = fit_toy(folder, max_error=0.25, out=model / "old")
    update(old, at_gate(240, 3), out=folder / "new", source="gate", new_classes=[NEW_CLASS])
    options = ["--state-dir", folder / "state", "--poll-interval", 0.05, "--batch-size", 4]
    options += ["--flagged-dir", folder / "store", "--sample-rate", 1, "--max-sources", 3]
    with ExitStack() as stack:

        def start(*more):
            stack.close()
            env = {"GATE": str(folder / "hold")}
            return stack.enter_context(
                running_server(model.parent, *options, *more, env=env, command=FAULTY_COMMAND)
            )

        server = start("--processes", 2, "--grpc-port", 0)
        site = SimpleNamespace(folder=folder, server=server, start=start)
        site.old, site.new = Predictor.load(old), Predictor.load(folder / "new")
        site.belt_before = one_by_one(server, "belt")
        label(server, send(server, USUAL, "belt"), [CLASSES[each] for each in USUAL_LABELS])
        audited = send(server, USUAL, "relabelled")
        label(server, audited, [CLASSES[each["class_index"] - 1] for each in audited])
        send(server, DARK, "dock")
        send(server, GATE, "gate")  # It is past --max-sources.
        site.gate_before = drift(server)["sources"]["gate"]

        command("release", folder / "new", model, "--shadow")
        wait_until(
            lambda: server.client.get(f"/v1/models/toy?version={site.new.version}").is_success
        )
        wait_until(lambda: server.client.get("/v1/models/toy/candidate").is_success)
        site.shadowed = [send(server, [image], "lamp")[0] for image in DARK[:20]]
        wait_until(lambda: server.client.get("/v1/models/toy/candidate").json()["images"])
        site.before = drift(server)
        command("promote", model, "--force")
        wait_until(lambda: drift(server)["version"] == site.new.version)
        site.after = drift(server)
        yield site
        assert "Traceback" not in site.server.output()


def test_promoting_gates_repair_leaves_the_others_as_they_were(site):
    before, after = site.before["sources"], site.after["sources"]
    assert {name: each["guard"] for name, each in before.items()} == {
        "belt": "trusted",
        "relabelled": "errors_over_budget",
        **dict.fromkeys(["dock", "gate", "lamp", "other"], "source_changed"),
    }
    assert (before["belt"]["images"], before["belt"]["labels_used"]) == (125, 120)
    for source in ("belt", "dock", "relabelled", "lamp"):
        assert after[source] == before[source]
    assert one_by_one(site.server, "belt") == site.belt_before
    for source, state in {"dock": 1, "relabelled": 2, "gate": 0}.items():
        labels = {"source": source, "version": site.new.version}
        assert site.server.metric("laplace_serve_guard_state", **labels) == state
    assert send(site.server, USUAL[:1], "dock")[0]["review_reason"] == "source_changed"


def test_a_shadow_that_shares_a_head_does_not_count_its_images_twice(site):
    assert shares_network(site.old, site.new)
    # Each call is the next image of one stream, as in the server.
    alone = [site.old.predict(image, source="lamp")["review_reason"] for image in DARK[:20]]
    assert alone.index("source_changed") > 8
    assert [each["review_reason"] for each in site.shadowed] == alone


def test_gates_head_starts_afresh_and_is_judged_by_its_own_baseline(site):
    server, head = site.server, site.new.for_source("gate")
    assert site.gate_before["guard"] == "source_changed"
    assert "gate" not in site.after["sources"]
    answers = send(server, GATE, "gate")
    assert answers[0]["label"] == NEW_CLASS
    report = drift(server)
    gate, belt = report["sources"]["gate"], report["sources"]["belt"]
    assert (gate["verdict"], gate["guard"], gate["images"]) == ("no_drift", "trusted", 120)
    assert gate["class_mix"]["changed"] is False

    bound = rate_bound(head.head.flag.reference.group_sizes, 0.05)
    assert gate["false_flag_rate_bound"] == bound != belt["false_flag_rate_bound"]
    share = 120 / report["images"]
    assert report["false_flag_rate_bound"] == pytest.approx(
        share * bound + (1 - share) * belt["false_flag_rate_bound"]
    )
    estimator = head.manifest.accuracy_estimator
    squares = sum(each["confidence"] ** 2 for each in answers)
    classes = dict(enumerate(np.bincount([each["class_index"] for each in answers])))
    assert gate["estimated_accuracy"] == pytest.approx(estimator.estimate(120, squares, classes))
    for name, value in {
        "false_flag_rate_bound": bound,
        "accuracy_estimator_accuracy": estimator.accuracy,
        "squared_confidence_total": squares,
        "accuracy_estimator_predictions_total": 120,
    }.items():
        assert server.metric(f"laplace_serve_{name}", head="gate") == pytest.approx(value)

    label(server, answers, GATE_LABELS)
    assert drift(server)["sources"]["gate"]["labels_used"] == 120
    send(server, np.tile(GATE[::4], (4, 1, 1, 1)), "gate")
    assert drift(server)["sources"]["gate"]["class_mix"]["moved"][0]["label"] == NEW_CLASS


def test_images_pinned_to_the_old_version_stay_out_of_the_shared_window(site):
    before = drift(site.server)["sources"]["belt"]
    send(site.server, USUAL[:3], "belt", version=site.old.version)
    assert drift(site.server)["sources"]["belt"] == before
    assert drift(site.server, version=site.old.version)["sources"]["belt"]["images"] == 3


def call(server, method, request, reply, **fields):
    with grpc.insecure_channel(server.grpc_address) as channel:
        body = channel.unary_unary(f"{GRPC}/{method}")(encode(request, **fields), PATIENCE)
    return decode(reply, body)


def over_every_protocol(server, source):
    """The confidences of `FILES`, by protocol."""
    post, query, infer = server.client.post, {"source": source}, "/v2/models/toy/infer"
    texts = [base64.b64encode(file).decode() for file in FILES]
    files = [("files", file) for file in FILES]
    ended(server, job := submit(server, numbered(FILES), source=source))
    answers = {
        "bytes": [post("/v1/predict", content=file, params=query).json() for file in FILES],
        "JSON": [post("/v1/predict", json={"image": text} | query).json() for text in texts],
        "form": post("/v1/predict/batch", files=files, data=query).json()["results"],
        "client": send(server, GATE[:8], source),
        "job": results(server, job),
    }
    found = {name: [each["confidence"] for each in rows] for name, rows in answers.items()}
    text, binary = files_message(FILES, parameters=query)
    replies = {
        "/v2": post(infer, json=json_message("image", [8], texts, parameters=query)),
        "binary": post(infer, content=text + binary, headers={LENGTH: str(len(text))}),
    }
    found |= {name: outputs_of(reply)["confidence"] for name, reply in replies.items()}
    tensor = {"name": "image", "datatype": "BYTES", "shape": [8]}
    reply = call(
        *(server, "ModelInfer", "ModelInferRequest", "ModelInferResponse"),
        model_name="toy",
        inputs=[tensor | {"contents": {"bytes_contents": FILES}}],
        outputs=[{"name": "confidence"}],
        parameters=[{"key": "source", "value": {"string_param": source}}],
    )
    return found | {"gRPC": np.frombuffer(reply.raw_output_contents[0], "<f8").tolist()}


def test_the_source_picks_the_head_over_every_protocol(site):
    expected = {
        source: [each["confidence"] for each in predictor.predict_batch(FILES, source=source)]
        for source, predictor in {"gate": site.new, "yard": site.old}.items()
    }
    assert expected["gate"] != pytest.approx(expected["yard"], abs=0.05)
    for source, confidences in expected.items():
        for protocol, found in over_every_protocol(site.server, source).items():
            assert found == pytest.approx(confidences, abs=1e-4), protocol


def test_the_model_shows_its_heads_and_all_classes(site):
    classes, version = [*CLASSES, NEW_CLASS], site.new.head_version("gate")
    (model,) = site.server.client.get("/v1/models").json()["models"]
    assert (model["classes"], list(model["heads"])) == (classes, ["gate"])
    gate = model["heads"]["gate"]
    assert (gate["head_version"], gate["added_classes"]) == (version, [NEW_CLASS])
    reply = call(site.server, "ModelMetadata", "ModelRequest", "ModelMetadataResponse", name="toy")
    for properties in (
        site.server.client.get("/v2/models/toy").json()["properties"],
        {each.key: each.value for each in reply.properties},
    ):
        assert json.loads(properties["classes"]) == classes
        assert json.loads(properties["heads"]) == {"gate": version}


def test_the_label_of_the_sources_past_the_cap_cannot_have_a_head(site):
    with pytest.raises(LaplaceServeError, match="another name"):
        update(site.folder / "new", at_gate(40, 4), out=site.folder / "no", source="other")


def test_after_a_day_off_a_job_keeps_its_head_and_silent_sources_alert_nobody(site):
    (hold := site.folder / "hold").touch()
    sent = FILES * 20 + [FILES[0] + b"WAIT"] + FILES * 2
    wait_for_progress(site.server, job := submit(site.server, numbered(sent), source="gate"))
    assert "Traceback" not in site.server.output()
    site.server.process.kill()
    site.server.process.wait()
    hold.unlink()
    stored = [
        *site.folder.glob("state/**/guard/*.json"),
        *site.folder.glob("state/**/audit/*.json"),
    ]
    for file in stored:
        os.utime(file, (time.time() - 25 * 3600,) * 2)
    site.server = server = site.start()

    ended(server, job)
    expected = [each["confidence"] for each in site.new.predict_batch(sent, source="gate")]
    assert [each["confidence"] for each in results(server, job)] == pytest.approx(
        expected, abs=1e-4
    )

    report = drift(server)
    assert (report["verdict"], report["guard"]) == ("not_enough_traffic", "trusted")
    for source, guard in {"dock": "source_changed", "relabelled": "errors_over_budget"}.items():
        found = report["sources"][source]
        assert (found["verdict"], found["guard"]) == ("not_enough_traffic", guard)
    assert server.metric("laplace_serve_guard_silent", source="dock") == 1
    assert send(server, USUAL[:1], "dock")[0]["review_reason"] == "source_changed"
    assert (drift(server)["verdict"], drift(server)["guard"]) == ("drift", "source_changed")
    assert server.metric("laplace_serve_guard_silent", source="dock") == 0
    assert sum(time.time() - file.stat().st_mtime < 3600 for file in stored) == 1
