"""One server for each release, on the repository, the job store and the images that it left."""

import io
import zipfile
from contextlib import ExitStack

import pytest

from support import release as pinned
from support import surface
from support.release import FIRST, IMAGES, LATEST, RELEASES, assert_holds, cases, recorded, reply
from support.server import wait_until

ANSWERS = {release: recorded("answers", release) for release in RELEASES}
SURFACE = recorded("surface", LATEST)
KINDS = [
    (r, kind) for r in RELEASES for kind in ("flagged", "sample", "review") if kind in ANSWERS[r]
]
SAMPLED = [release for release, kind in KINDS if kind == "sample"]


@pytest.fixture(scope="module")
def servers(stored):
    with ExitStack() as stack:
        servers = {name: stack.enter_context(pinned.serve(stored[name])) for name in RELEASES}
        for server in servers.values():
            server.client.headers["X-API-Key"] = pinned.KEY
        yield servers
        assert not any("Traceback" in server.output() for server in servers.values())


def give_feedback(server, id, label):
    body = {"label": label} if label else {"none_of_these": True}
    return reply(server, "/v1/feedback", json={"id": id} | body).json()


@pytest.mark.parametrize("release", RELEASES)
def test_the_activated_bundle_serves_and_a_newer_one_can_be_pinned(servers, release):
    server, bundles = servers[release], ANSWERS[release]["bundles"]
    active, newer = (bundles[name][0] for name in ("kron-shared", "diag-shared"))
    assert_holds(reply(server, "/v1/predict", content=IMAGES[0]).json(), active)
    path = f"/v1/models/toy/predict?version={newer['version']}"
    assert_holds(reply(server, path, content=IMAGES[0]).json(), newer)


@pytest.mark.parametrize(("release", "model"), cases("candidates"))
def test_a_shadow_or_canary_is_still_on_trial(servers, release, model):
    server, trial = servers[release], ANSWERS[release]["candidates"][model]
    assert pinned.candidate_answers(server, model) == trial
    by_version = {each[0]["version"]: each[0] for each in ANSWERS[release]["bundles"].values()}
    path = f"/v1/models/{model}/predict?version={trial['candidate']}"
    answer = reply(server, path, content=IMAGES[0]).json()
    assert_holds(answer, by_version[trial["candidate"]] | {"model": model})


@pytest.mark.parametrize(("release", "name"), cases("jobs"))
def test_a_stored_job_has_its_results(servers, release, name):
    server, job = servers[release], ANSWERS[release]["jobs"][name]
    assert_holds(found := pinned.job_answers(server, job["job"]["id"]), job)
    for result in (each for each in found["results"] if "error" not in each):
        assert bool(result["review_reason"]) == (result["decision"] == "review")
    listed = {each["id"]: each for each in reply(server, "/v1/jobs").json()["jobs"]}
    assert_holds(listed, {job["job"]["id"]: job["job"]})


@pytest.mark.parametrize(("release", "kind"), KINDS)
def test_kept_images_keep_their_kinds_results_and_labels(servers, release, kind):
    server, kept = servers[release], ANSWERS[release][kind]
    until = max(entry["time"] for entry in kept["list"].values())  # Other tests add images.
    given = pinned.kept_images(server, kept_for=kind, until=until)
    assert list(given["list"]) == list(kept["list"])
    given["get"] = {id: reply(server, f"/v1/flagged/{id}").json() for id in kept["list"]}
    assert_holds(given, {"get": kept["list"]} | kept)


@pytest.mark.parametrize("release", RELEASES)
def test_kept_images_keep_their_files(servers, release, tmp_path):
    # From a fresh copy, as a store may move its files, and deletes those that it cannot read.
    store = pinned.unpack(tmp_path, release) / "flagged"
    files = {file.parent.name: file.read_bytes() for file in store.rglob("image.*")}
    kinds = [kind for each, kind in KINDS if each == release]
    assert files.keys() == {id for kind in kinds for id in ANSWERS[release][kind]["list"]}
    for id, content in files.items():
        assert reply(servers[release], f"/v1/flagged/{id}/image").content == content


@pytest.mark.parametrize("release", SAMPLED)
def test_the_sample_is_exported_with_the_same_images(servers, stored, release):
    def images(content):
        with zipfile.ZipFile(io.BytesIO(content)) as export:
            return {name: export.read(name) for name in export.namelist() if name.endswith(".png")}

    then = images((stored[release] / "exports/sample.zip").read_bytes())
    assert len(then) == len(ANSWERS[release]["sample"]["labels.csv"])
    assert images(reply(servers[release], "/v1/flagged.zip?kept_for=sample").content) == then


@pytest.mark.parametrize("release", SAMPLED)
def test_the_sample_has_the_accuracy_of_its_labels(servers, release):
    summary = ANSWERS[release]["sample"]["summary"]
    accuracy = wait_until(lambda: servers[release].metric("laplace_serve_sample_accuracy"))
    assert accuracy == pytest.approx(summary["correct"] / summary["labelled"])


@pytest.mark.parametrize("release", RELEASES)
def test_the_id_of_a_stored_job_takes_feedback(servers, release):
    result = ANSWERS[release]["jobs"]["finished"]["results"][0]
    receipt = give_feedback(servers[release], result["id"], result["label"])
    assert_holds(receipt, {"correct": True, "version": result["version"], "stored": False})


@pytest.mark.parametrize(("release", "kind"), KINDS)
def test_a_stored_label_is_not_counted_again(servers, release, kind):
    server, entries = servers[release], ANSWERS[release][kind]["list"]
    labelled = [
        each for each in entries.values() if each["true_label"] or each.get("none_of_these")
    ]
    assert labelled
    for entry in labelled:
        receipt = give_feedback(server, entry["id"], entry["true_label"])
        assert_holds(receipt, {"status": "repeated", "stored": True})
        assert_holds(reply(server, f"/v1/flagged/{entry['id']}").json(), entry)


@pytest.mark.parametrize("release", SAMPLED)
def test_a_label_that_was_taken_back_is_not_counted_again(servers, release):
    entries = ANSWERS[release]["flagged"]["list"].values()
    (id,) = (each["id"] for each in entries if each["result"]["input"] == "taken-back.png")
    receipt = give_feedback(servers[release], id, "across")
    servers[release].client.delete(f"/v1/feedback/{id}").raise_for_status()
    assert_holds(receipt, {"status": "corrected", "stored": True})


@pytest.mark.parametrize("release", RELEASES)
def test_oip_inputs_and_outputs(servers, release):
    given, answers = pinned.oip_answers(servers[release]), ANSWERS[release]["oip"]
    if release == FIRST:
        # Its `platform` and its two required inputs broke the protocol. Both inputs remain.
        metadata, answers = given["metadata"], pinned.without(answers, "platform")
        metadata["inputs"] |= {each["name"]: each for each in metadata["alternative_inputs"]}
    assert_holds(given, answers)


def test_routes_parameters_and_described_fields(servers):
    surface.assert_kept(surface.route_facts(servers[LATEST]), SURFACE["routes"])


def test_reply_fields_and_metrics(servers):
    surface.assert_kept(surface.traffic_facts(servers[LATEST]), SURFACE["traffic"])
