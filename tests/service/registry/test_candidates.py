"""release, promote and withdraw, against running servers."""

import itertools
import os
import shutil
from collections import Counter

import onnx
import pytest
from typer.testing import CliRunner

from laplace_serve.cli.main import app
from laplace_serve.models.base.errors import LaplaceServeError
from laplace_serve.models.bundle import repository
from laplace_serve.models.bundle.bundle import read_bundle
from laplace_serve.models.bundle.repository import (
    clear_active,
    read_candidate,
    read_model_folder,
    write_active,
)
from laplace_serve.models.predictor import Predictor
from laplace_serve.service.base.settings import load_settings
from laplace_serve.service.registry.loader import opener
from laplace_serve.service.registry.watcher import Watcher
from support.repository import damage, write_version
from support.server import running_server, wait_until
from support.toy import fit_toy

KEY = "a-key-that-is-long-enough"
CANDIDATE = "/v1/models/toy/candidate"


def command(*words):
    env = {"LAPLACE_SERVE_API_KEYS": KEY}
    return CliRunner().invoke(app, list(map(str, words)), env=env, catch_exceptions=False)


@pytest.fixture(scope="module", params=[1, 2], ids="{} process(es)".format)
def served(request, tiny_bundle, tmp_path_factory):
    model = tmp_path_factory.mktemp("repository") / "toy"
    write_version(tiny_bundle, model / "first", 0)
    options = "--poll-interval", 0.05, "--processes", request.param
    with running_server(model.parent, *options, env={"LAPLACE_SERVE_API_KEYS": KEY}) as server:
        server.client.headers["X-API-Key"] = KEY
        yield server, model
        assert "Traceback" not in server.output()


def bring_in(served, bundle, *mode):
    server, model = served
    assert command("release", bundle, model, *mode).exit_code == 0
    version = read_bundle(bundle).manifest.version
    share = read_candidate(model).share
    wait_until(lambda: server.client.get(CANDIDATE).json().get("share") == share)
    wait_until(lambda: server.client.get(f"/v1/models/toy?version={version}").is_success)
    return version


def take_out(served):
    server, model = served
    assert command("withdraw", model).exit_code == 0
    wait_until(lambda: server.client.get(CANDIDATE).status_code == 404)
    assert not [file.name for file in model.iterdir() if "candidate" in file.name]


def send(server, images, **query):
    files = [("files", image) for image in images]
    return server.client.post("/v1/predict/batch", files=files, params=query).json()["results"]


def report(server, images):
    wait_until(lambda: server.client.get(CANDIDATE).json()["images"] >= images)
    return server.client.get(CANDIDATE).json()


def test_a_shadow_with_another_network_changes_no_reply_and_is_no_live_traffic(
    served, tiny_bundle, tmp_path, images
):
    server, _ = served
    graph = onnx.load_from_string(read_bundle(tiny_bundle).backbone.onnx)
    graph.doc_string = "another file"
    write_version(tiny_bundle, tmp_path / "new", 4, backbone=graph.SerializeToString())
    before = send(server, images)
    version = bring_in(served, tmp_path / "new", "--shadow")
    assert server.metric("laplace_serve_model_info", version=version, role="candidate") == 1
    guard = f'guard_state{{model="toy",source="",version="{version}"}}'
    assert guard not in server.client.get("/metrics").text

    during = send(server, images)
    assert [each["version"] for each in during] == [each["version"] for each in before]
    assert [each["confidence"] for each in during] == pytest.approx(
        [each["confidence"] for each in before]
    )
    pinned = send(server, images, version=version)
    server.client.post("/v1/predict", content=images[0], headers={"X-Laplace-Serve-Trial": "1"})
    found = report(server, len(images))
    assert (found["verdict"], found["images"]) == ("not_enough_traffic", len(images))
    for role, results in (("serving", during), ("candidate", pinned)):
        mean = sum(each["confidence"] for each in results) / len(results)
        assert found[role]["mean_confidence"] == pytest.approx(mean, abs=1e-5)
    assert server.metric("laplace_serve_predictions_total", version=version, traffic="live") == 0
    assert server.metric("laplace_serve_predictions_total", traffic="pinned") == len(images)
    assert server.metric("laplace_serve_predictions_total", traffic="trial") == 1
    take_out(served)


@pytest.fixture(scope="module")
def int8_bundle(tmp_path_factory):
    return fit_toy(tmp_path_factory.mktemp("int8"), int8=True)


def test_int8_and_float_shadow_each_other_with_their_own_networks(
    served, tiny_bundle, int8_bundle, tmp_path, images
):
    server, model = served
    twins = {"float": tiny_bundle, "int8": int8_bundle}
    confidences = {}
    for name, bundle in twins.items():
        answers = Predictor.load(bundle, device="cpu").predict_batch(images)
        confidences[name] = sum(each["confidence"] for each in answers) / len(images)
    assert confidences["int8"] != pytest.approx(confidences["float"], abs=1e-5)

    def serve(folder):
        write_active(model, folder.name)
        version = read_bundle(folder).manifest.version
        wait_until(lambda: server.client.get("/v1/models/toy").json()["version"] == version)

    for serving, shadow in itertools.permutations(twins):
        serve(shutil.copytree(twins[serving], tmp_path / serving).rename(model / serving))
        bring_in(served, twins[shadow], "--shadow")
        send(server, images)
        found = report(server, len(images))
        for role, name in (("serving", serving), ("candidate", shadow)):
            assert found[role]["mean_confidence"] == pytest.approx(confidences[name], abs=1e-6)
        take_out(served)
        serve(model / "first")
        shutil.rmtree(model / serving)
    clear_active(model)


def test_a_canary_answers_its_share_and_feedback_judges_both(served, tiny_bundle, tmp_path, images):
    server, _ = served
    write_version(tiny_bundle, tmp_path / "new", 3)
    version = bring_in(served, tmp_path / "new", "--canary", 0.3)
    guard = f'guard_state{{model="toy",source="",version="{version}"}}'
    assert guard in server.client.get("/metrics").text
    results = [send(server, images[:1])[0] for _ in range(100)]
    answered = Counter(each["version"] for each in results)
    assert 10 < answered[version] < 55
    [serving] = answered.keys() - {version}
    assert {send(server, images[:1], version=serving)[0]["version"] for _ in range(20)} == {serving}

    report(server, 120)
    server.client.post("/v1/feedback", json=[{"id": r["id"], "label": r["label"]} for r in results])
    found = server.client.get(CANDIDATE).json()
    confidences = {each["version"]: each["confidence"] for each in results}
    for side in (found["serving"], found["candidate"]):
        assert side["accuracy"] == 1
        assert side["ece"] == pytest.approx(1 - confidences[side["version"]], abs=1e-5)
    assert server.metric("laplace_serve_candidate_labelled_images") == 100
    take_out(served)


def test_a_canary_is_spared_a_request_that_it_would_refuse(served, tmp_path, images):
    server, _ = served
    version = bring_in(served, fit_toy(tmp_path, val_count=40, shift_aware=False), "--canary", 0.99)
    assert version not in {
        send(server, images[:1], false_flag_rate=0.01)[0]["version"] for _ in range(3)
    }
    assert version in {
        send(server, images[:1], false_flag_rate=0.1)[0]["version"] for _ in range(9)
    }
    take_out(served)


def test_a_candidate_that_does_not_load_fails(served, tiny_bundle, tmp_path):
    server, model = served
    write_version(tiny_bundle, tmp_path / "new", 2, backbone=b"no network")
    command("release", tmp_path / "new", model, "--canary", 0.9)
    wait_until(lambda: server.client.get(CANDIDATE).json().get("verdict") == "fail")
    refused = command("promote", model, "--server", server.url)
    assert (refused.exit_code, "does not load" in refused.output) == (3, True)
    assert server.client.get("/v2/health/ready").is_success
    take_out(served)


def test_promote_waits_for_a_pass(served, tiny_bundle, tmp_path, images):
    server, model = served
    write_version(tiny_bundle, tmp_path / "new", 0.1)
    version = bring_in(served, tmp_path / "new", "--shadow")
    assert command("promote", model, "--server", server.url).exit_code == 3
    for _ in range(5):
        assert version not in {each["version"] for each in send(server, images * 17)}
    assert report(server, 1020)["verdict"] == "pass"
    assert server.metric("laplace_serve_candidate_verdict", verdict="pass") == 1
    assert command("promote", model, "--server", server.url).exit_code == 0
    wait_until(lambda: send(server, images[:1])[0]["version"] == version)
    assert sorted(file.name for file in model.iterdir()) == sorted(["first", version])


def test_a_shadow_is_dropped_first_under_load(start_gated, tiny_bundle, tmp_path, images):
    write_version(tiny_bundle, tmp_path / "models/toy/first", 0)
    write_version(tiny_bundle, tmp_path / "new", 1)
    command("release", tmp_path / "new", tmp_path / "models/toy", "--shadow")
    with start_gated("--max-queue-images", 4, bundle=tmp_path / "models") as gated:
        with gated.stalled(images[0]) as first:
            waiting = [gated.send(image) for image in images[:3]]
            gated.wait_for_queue(4)
        assert [gated.reply(each)[0] for each in (first, *waiting)] == [200] * 4
        assert report(gated.server, 2)["dropped"] == 2
        assert sum(gated.batch_sizes()) == 4, "The network that both versions share ran twice."


@pytest.mark.parametrize("is_activated", [False, True])
def test_a_whole_version_serves_after_a_kill_at_every_step(
    tiny_bundle, tmp_path, monkeypatch, is_activated
):
    old = write_version(tiny_bundle, tmp_path / "start/toy/first", 1)
    new = write_version(tiny_bundle, tmp_path / "new", 2)
    if is_activated:
        write_active(tmp_path / "start/toy", "first")

    def serving(root):
        settings = load_settings(bundle=root, device="cpu", engine_threads=1)
        return Watcher(settings, opener(settings)).rollouts["toy"].serving.version

    def snapshots(work):
        """The repository before each change that `work` makes to it, as a kill would leave it."""
        taken = []

        def watched(change):
            def snapshot_first(*arguments, **keywords):
                taken.append(shutil.copytree(root, tmp_path / f"kill-{next(numbers)}"))
                return change(*arguments, **keywords)

            return snapshot_first

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
                patch.setattr(os, name, watched(getattr(os, name)))
            work(root / "toy")
        assert len(taken) >= 2
        return taken

    root, numbers = tmp_path / "start", itertools.count()
    for step in (
        lambda model: repository.release(tmp_path / "new", model, 0.1),
        repository.withdraw,
    ):
        for state in snapshots(step):
            assert serving(state) == old
            assert command("release", tmp_path / "new", state / "toy", "--shadow").exit_code == 0
    candidate = repository.release(tmp_path / "new", root / "toy", 0)
    for state in snapshots(lambda model: repository.promote(model, candidate, lambda _: None)):
        assert serving(state) in (old, new)
        if read_candidate(state / "toy"):
            assert command("promote", state / "toy", "--force").exit_code == 0
        assert serving(state) == new


def test_mistakes_are_explained_and_change_nothing(tiny_bundle, tmp_path):
    model = tmp_path / "models/toy"
    write_version(tiny_bundle, model / "first", 0)
    for name, number in (("new", 1), ("other", 2), ("broken", 3)):
        write_version(tiny_bundle, tmp_path / name, number)
    damage(tmp_path / "broken")

    def refuses(message, *words):
        with pytest.raises(LaplaceServeError, match=message):
            command(*words)

    refuses("no candidate", "promote", model, "--force")
    refuses("one of --shadow", "release", tmp_path / "new", model)
    refuses("such as 0.1", "release", tmp_path / "new", model, "--canary", 10)
    refuses("already serves", "release", model / "first", model, "--shadow")
    refuses("damaged", "release", tmp_path / "broken", model, "--shadow")
    refuses("one version of a model", "release", tmp_path / "new", model / "first", "--shadow")
    refuses("holds no bundle", "release", tmp_path / "new", model.parent, "--shadow")
    assert [file.name for file in model.iterdir()] == ["first"]
    command("release", tmp_path / "new", model, "--shadow")
    refuses("already has the candidate", "release", tmp_path / "other", model, "--shadow")
    refuses("--server", "promote", model)
    (model / "candidate.json").write_text("{")
    assert "withdraw" in read_model_folder(model).candidate_fault
    assert command("withdraw", model).exit_code == 0

    command("release", tmp_path / "new", model, "--canary", 0.1)
    read_candidate(model).folder(model).rename(model / "second")  # as a killed `promote` leaves it
    refuses("already serves", "withdraw", model)
