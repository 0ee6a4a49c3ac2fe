"""One server, on the repository, the job store and the flagged store that the release left."""

import pytest

from support import release, surface
from support.release import assert_holds, recorded, reply

ANSWERS, SURFACE = recorded("answers"), recorded("surface")


@pytest.fixture(scope="module")
def server(stored):
    with release.serve(stored) as server:
        server.client.headers["X-API-Key"] = release.KEY
        yield server
        assert "Traceback" not in server.output()


def test_the_activated_bundle_serves_and_a_newer_one_can_be_pinned(server):
    image = release.IMAGES[0]
    active, newer = (ANSWERS["bundles"][name][0] for name in ("kron-shared", "diag-shared"))
    assert_holds(reply(server, "/v1/predict", content=image).json(), active)
    pinned = reply(server, f"/v1/models/toy/predict?version={newer['version']}", content=image)
    assert_holds(pinned.json(), newer)


@pytest.mark.parametrize("name", ANSWERS["jobs"])
def test_a_stored_job_has_its_results(server, name):
    job = ANSWERS["jobs"][name]
    assert_holds(release.job_answers(server, job["job"]["id"]), job)
    listed = {each["id"]: each for each in reply(server, "/v1/jobs").json()["jobs"]}
    assert_holds(listed, {job["job"]["id"]: job["job"]})


def test_flagged_images_keep_their_results_and_labels(server):
    assert_holds(release.flagged_answers(server), ANSWERS["flagged"])


def test_flagged_images_keep_their_files(server, tmp_path):
    # From a fresh copy, as a store deletes the entries that it cannot read.
    files = list(release.unpack(tmp_path).glob("flagged/*/image.*"))
    assert len(files) == 3
    for file in files:
        assert reply(server, f"/v1/flagged/{file.parent.name}/image").content == file.read_bytes()


def test_stored_ids_take_feedback(server):
    result = ANSWERS["jobs"]["finished"]["results"][0]
    answer = reply(server, "/v1/feedback", json={"id": result["id"], "label": result["label"]})
    assert_holds(answer.json(), {"correct": True, "version": result["version"], "stored": False})

    # With the label that it has, so that the store stays as the other tests expect it.
    entry = next(entry for entry in ANSWERS["flagged"]["get"].values() if entry["true_label"])
    answer = reply(server, "/v1/feedback", json={"id": entry["id"], "label": entry["true_label"]})
    assert answer.json()["stored"]
    assert_holds(reply(server, f"/v1/flagged/{entry['id']}").json(), entry)


def test_oip_inputs_and_outputs(server):
    given = release.oip_answers(server)
    # The release's `platform` and its two required inputs broke the protocol. Both inputs remain.
    metadata = given["metadata"]
    metadata["inputs"] |= {each["name"]: each for each in metadata["alternative_inputs"]}
    assert_holds(given, release.without(ANSWERS["oip"], "platform"))


def test_routes_parameters_and_described_fields(server):
    surface.assert_kept(surface.route_facts(server), SURFACE["routes"])


def test_reply_fields_and_metrics(server):
    surface.assert_kept(surface.traffic_facts(server), SURFACE["traffic"])
