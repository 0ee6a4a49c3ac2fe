"""The random sample, from live traffic through labels to its export."""

import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from laplace_serve.calibration_jobs import evaluate
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.models.bundle.bundle import read_bundle, write_bundle
from support.jobs import refusal
from support.repository import write_version
from support.server import running_server, wait_until
from support.toy import CLASSES, png, toy_images

PICTURES = toy_images(100)[0]
FILES = [png(each) for each in (*PICTURES, *PICTURES[:20] // 8)]  # The last ones are flagged.
COUNT = "laplace_serve_feedback_total"


@pytest.fixture(scope="module")
def sampler(deciding_bundle, tmp_path_factory):
    store = tmp_path_factory.mktemp("sample")
    # With such bursts the guard never trips, and so never raises the rate.
    options = "--flagged-dir", store, "--sample-rate", 0.5, "--drift-burst", 10**6
    with running_server(deciding_bundle, *options) as server:
        yield server
        assert "Traceback" not in server.output()


@pytest.fixture
def results(sampler):
    sampler.client.delete("/v1/flagged?kept_for=any").raise_for_status()
    return predict(sampler, FILES)


def predict(server, files):
    form = [("files", file) for file in files]
    return server.client.post("/v1/predict/batch", files=form).json()["results"]


def listed(server, **query):
    return server.client.get("/v1/flagged", params=query | {"limit": 1000}).json()["images"]


def ids(entries):
    return {entry["id"] for entry in entries}


def send(server, entry, **label):
    return server.client.post("/v1/feedback", json={"id": entry["id"], **label}).json()


def download(server, **query):
    reply = server.client.get("/v1/flagged.zip", params=query).raise_for_status()
    return zipfile.ZipFile(io.BytesIO(reply.content))


def test_each_image_is_marked_with_why_it_was_kept(sampler, results):
    flagged = ids(each for each in results if each["ood"])
    doubtful = ids(each for each in results if each["decision"] == "review") - flagged
    sample = ids(listed(sampler, kept_for="sample"))
    assert 30 < len(sample) < 90
    assert all((doubtful, sample & flagged, sample - flagged - doubtful, flagged - sample))
    assert ids(listed(sampler)) == flagged
    assert ids(listed(sampler, kept_for="review")) == doubtful
    groups = {"flagged": flagged, "review": doubtful, "sample": sample}
    assert sorted((each["id"], each["kept_for"]) for each in listed(sampler, kept_for="any")) == [
        (id, [name for name, group in groups.items() if id in group])
        for id in sorted(flagged | doubtful | sample)
    ]
    assert len(download(sampler).namelist()) == len(flagged) + 2


def test_deleted_flagged_images_leave_the_sample_too(sampler, results):
    flagged, sample = ids(listed(sampler)), ids(listed(sampler, kept_for="sample"))
    one = min(flagged & sample)
    sampler.client.delete(f"/v1/flagged/{one}")
    assert sampler.client.delete("/v1/flagged").json() == {"deleted": len(flagged) - 1}
    reply = sampler.client.delete("/v1/flagged?kept_for=any&feedback=missing")
    assert refusal(reply) == (422, "invalid_request")
    assert (listed(sampler), ids(listed(sampler, kept_for="sample"))) == ([], sample - flagged)


def test_the_sample_exports_as_data_and_none_of_these_as_outliers(
    sampler, results, deciding_bundle, tmp_path
):
    reply = sampler.client.get("/v1/flagged.zip?kept_for=sample")
    assert (reply.status_code, "/review" in reply.text) == (404, True)
    sample = listed(sampler, kept_for="sample")
    truth = {each["id"]: CLASSES[each["result"]["class_index"] - 1] for each in sample[:5]}
    truth |= {each["id"]: each["result"]["label"] for each in sample[5:20]}
    for id, label in truth.items():
        send(sampler, {"id": id}, label=label)
    outliers = [*sample[20:25], next(e for e in listed(sampler) if e["kept_for"] == ["flagged"])]
    for entry in outliers:
        receipt = send(sampler, entry, none_of_these=True)
        assert (receipt["label"], receipt["correct"], receipt["stored"]) == (None, False, True)

    summary = sampler.client.get("/v1/flagged/summary?kept_for=sample").json()
    assert summary.pop("sample")["accuracy"]["value"] == pytest.approx(15 / 25)
    assert summary == {"total": len(sample), "labelled": 25, "correct": 15}
    assert sampler.metric("laplace_serve_sample_accuracy") == pytest.approx(15 / 25)
    assert sampler.metric("laplace_serve_feedback_accuracy") == 15 / 26
    assert ids(listed(sampler, kept_for="sample", feedback="missing")) == ids(sample[25:])

    download(sampler, kept_for="sample").extractall(tmp_path / "sample")
    data = open_dataset(tmp_path / "sample/labels.csv")
    assert dict(zip(data.names, data.labels, strict=True)) == {
        f"{id}.png": label for id, label in truth.items()
    }
    note = json.loads((tmp_path / "sample/sample.json").read_text())
    assert note == {"model": "toy", "sampled": len(sample), "labelled": 25, "none_of_these": 5}
    times = {"since": sample[26]["time"], "until": sample[17]["time"]}
    note = json.loads(download(sampler, kept_for="sample", **times).read("sample.json"))
    assert (note["sampled"], note["labelled"]) == (10, 8)
    for query in ({"kept_for": "any"}, {"kept_for": "sample", "feedback": "given"}):
        assert "sample.json" not in download(sampler, **query).namelist()

    odd = download(sampler, kept_for="any", feedback="none_of_these")
    assert set(odd.namelist()[:-2]) == {f"{id}.png" for id in ids(outliers)}
    (tmp_path / "outliers.zip").write_bytes(odd.fp.getvalue())
    ood = {"odd": tmp_path / "outliers.zip"}
    evaluate(deciding_bundle, tmp_path / "sample/labels.csv", ood=ood, out=tmp_path / "report")
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())
    assert (metrics["data"]["labelled"], metrics["ood"]["odd"]["images"]) == (20, 6)


def test_labels_outlast_a_kill_and_count_once(deciding_bundle, tmp_path):
    options = (deciding_bundle, "--flagged-dir", tmp_path, "--sample-rate", 1)
    with running_server(*options) as server:
        kept, changed, undone, new = predict(server, FILES[-4:])
        for each in (kept, changed, undone):
            assert send(server, each, label=each["label"])["status"] == "counted"
        assert server.client.delete(f"/v1/feedback/{undone['id']}").status_code == 204
        assert refusal(server.client.delete("/v1/feedback/cat")) == (422, "invalid_id")
        server.process.kill()
    with running_server(*options) as server:
        for folder in ("flagged", "sample"):
            assert ids(listed(server, kept_for=folder, feedback="given")) == ids([kept, changed])
        wait_until(lambda: server.metric("laplace_serve_sample_labelled_images") == 2)
        assert send(server, kept, label=kept["label"])["status"] == "repeated"
        statuses = [send(server, e, none_of_these=True)["status"] for e in (changed, undone, new)]
        assert statuses == ["corrected", "corrected", "counted"]
        assert server.metric(COUNT) == 1
        assert server.metric("laplace_serve_sample_accuracy") == 1 / 4


def test_a_stored_image_takes_a_label_after_its_version_is_gone(deciding_bundle, tmp_path):
    store = ("--flagged-dir", tmp_path / "store", "--sample-rate", 1)
    with running_server(deciding_bundle, *store) as server:
        right, odd, deleted = predict(server, FILES[:3])
        server.client.delete(f"/v1/flagged/{deleted['id']}").raise_for_status()
    write_version(deciding_bundle, tmp_path / "refit", 1)
    with running_server(tmp_path / "refit", *store) as server:
        receipt = send(server, right, label=right["label"], class_index=right["class_index"])
        assert (receipt["version"], receipt["correct"]) == (right["version"], True)
        assert send(server, odd, none_of_these=True)["stored"]
        assert send(server, odd, label="no such class")["error"]["code"] == "unknown_label"
        for entry, label in ((right, {"class_index": 0}), (deleted, {"label": CLASSES[0]})):
            assert send(server, entry, **label)["error"]["code"] == "model_not_found"
        assert server.metric("laplace_serve_sample_accuracy", version=right["version"]) == 1 / 2

    bundle = read_bundle(deciding_bundle)
    turned = bundle.manifest.model_copy(update={"classes": (*CLASSES[1:], CLASSES[0])})
    write_bundle(replace(bundle, manifest=turned), tmp_path / "turned")
    with running_server(tmp_path / "turned", *store) as server:
        assert send(server, right, label=right["label"])["error"]["code"] == "model_not_found"


@pytest.mark.parametrize(
    ("kind", "pixels", "size", "brightest"),
    [
        ("TIFF", np.full((20, 30), 4095, np.uint16), (30, 20), 255),
        ("JPEG", np.full((1400, 2800, 3), 7, np.uint8), (1280, 640), 7),
    ],
)
def test_a_preview_is_small_and_visible(sampler, kind, pixels, size, brightest):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    [result] = predict(sampler, [file.getvalue()])
    reply = sampler.client.get(f"/v1/flagged/{result['id']}/preview")
    shown = Image.open(io.BytesIO(reply.content), formats=["PNG", "JPEG"])
    assert (shown.size, np.asarray(shown).max()) == (size, brightest)
    assert reply.headers["content-type"] == Image.MIME[shown.format]


def test_two_labellers_work_off_the_reviews_and_the_answers_come_back(sampler, results):
    post, get = sampler.client.post, sampler.client.get
    query = {"kept_for": "any", "decision": "review", "count": 2}
    anns, bobs = (post("/v1/flagged/next", params=query | {"labeller": n}).json() for n in "ab")
    assert len(ids(anns["images"]) | ids(bobs["images"])) == 4
    assert anns["remaining"] == sum(each["decision"] == "review" for each in results)
    first, second = anns["images"]
    earlier = send(sampler, second, label="down")
    receipt = send(sampler, first, label="down", labeller="a", replaces=None)
    assert send(sampler, first, label="across", replaces=None)["error"]["code"] == "label_conflict"
    undo = sampler.client.delete(
        f"/v1/feedback/{first['id']}", params={"replaces": earlier["labelled_at"]}
    )
    assert refusal(undo) == (409, "label_conflict")
    [back] = listed(sampler, kept_for="any", labelled_since=receipt["labelled_at"])
    assert (back["labelled_by"], back["labelled_at"]) == ("a", receipt["labelled_at"])
    corrected = send(sampler, first, label="across", replaces=back["labelled_at"])
    assert corrected["replaced"] == {
        "label": "down",
        "labeller": "a",
        "labelled_at": back["labelled_at"],
    }

    assert post(skip := f"/v1/flagged/{bobs['images'][0]['id']}/skip").status_code == 204
    assert [each["skipped"] for each in listed(sampler, kept_for="any", feedback="skipped")] == [1]
    assert sampler.client.delete(skip).status_code == 204
    assert listed(sampler, kept_for="any", feedback="skipped") == []

    named = post("/v1/predict?input=order 7&source=gate", content=FILES[-1]).json()
    assert ids(listed(sampler, input="order 7")) == {named["id"]}
    state = get("/v1/flagged/state").json()
    assert (state["models"], state["labelled"], state["label_retention"]) == (
        {"toy": ["", "gate"]},
        2,
        None,
    )
    for reply in (
        sampler.client.delete("/v1/flagged?source=gate&source="),
        post("/v1/predict?source=gate&source=dock", content=FILES[0]),
    ):
        assert refusal(reply) == (422, "invalid_request")


def test_a_source_in_doubt_is_sampled_whole_for_a_while(deciding_bundle, tmp_path):
    with running_server(
        deciding_bundle, "--flagged-dir", tmp_path, "--sample-rate", 1e-9
    ) as server:
        assert predict(server, FILES[-20:] * 2)[-1]["review_reason"] == "source_changed"
        for _ in range(2):
            predict(server, FILES[-20:] * 8)
        wait_until(lambda: server.metric("laplace_serve_flagged_store_images") == 360)
        assert len(listed(server, kept_for="sample")) == 300
