import csv
import io
import json
import os
import threading
import zipfile

import numpy as np
import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.models.results import make_id
from laplace_serve.service import create_app
from laplace_serve.service.monitoring.flagged.images import MAX_TASKS
from support import jobs
from support.browser import browser_page
from support.command import flags, run
from support.jobs import refusal
from support.repository import write_version
from support.server import running_server, wait_until
from support.toy import CLASSES, SIZE, png, write_toy

KEY = "a-key-for-the-flagged-store"
DROPPED = "laplace_serve_flagged_store_dropped_total"


@pytest.fixture(scope="module")
def odd_images(predictor):
    noise = np.random.default_rng(0).integers(256, size=(60, SIZE, SIZE, 3), dtype=np.uint8)
    files = list(map(png, noise))
    assert all(result["ood"] for result in predictor.predict_batch(files))
    return files


@pytest.fixture(scope="module")
def usual_image(predictor, images):
    return next(image for image in images if 0.2 < predictor.predict(image)["ood_p_value"] < 0.8)


@pytest.fixture(scope="module")
def replicas(tiny_bundle, tmp_path_factory):
    root = tmp_path_factory.mktemp("flagged")
    for name in ("toy", "other"):
        write_version(tiny_bundle, root / "models" / name / "1", 0)
    options = (root / "models", "--default-model", "toy", "--flagged-dir", root / "store")
    env = {"LAPLACE_SERVE_API_KEYS": KEY}
    with running_server(*options, env=env) as first, running_server(*options, env=env) as second:
        for server in (first, second):
            server.client.headers["X-API-Key"] = KEY
        yield first, second, root / "store"
        assert "Traceback" not in first.output() + second.output()


@pytest.fixture
def keeper(replicas):
    assert replicas[0].client.delete("/v1/flagged").status_code == 200
    return replicas[0]


def predict(server, image, model="toy", **query):
    reply = server.client.post(f"/v1/models/{model}/predict", content=image, params=query)
    assert reply.status_code == 200, reply.text
    return reply.json()


def listed(server, **query):
    return [each["id"] for each in server.client.get("/v1/flagged", params=query).json()["images"]]


def test_nothing_is_kept_by_default(server):
    reply = server.client.get("/v1/flagged")
    assert refusal(reply) == (404, "flagged_store_off")
    assert "--flagged-dir" in reply.text


def test_only_live_images_flagged_at_the_bundles_rate_are_kept(keeper, odd_images, usual_image):
    assert predict(keeper, usual_image, false_flag_rate=0.9)["ood"]
    assert jobs.ended(keeper, jobs.submit(keeper, jobs.numbered(odd_images[:2])))["summary"]["ood"]
    result = predict(keeper, odd_images[0], input="a.png", source="gate")
    (entry,) = keeper.client.get("/v1/flagged").json()["images"]
    assert (entry["result"], entry["source"], entry["true_label"]) == (result, "gate", None)
    assert keeper.client.get(f"/v1/flagged/{result['id']}").json() == entry
    assert keeper.metric("laplace_serve_flagged_store_images") == 1
    assert keeper.metric("laplace_serve_flagged_store_bytes") > len(odd_images[0])


def test_an_image_comes_back_as_a_picture_whatever_its_name(keeper, replicas, odd_images):
    image = odd_images[0] + b"<html><p>a page</p></html>"
    id = predict(keeper, image, input="../page.html")["id"]
    reply = keeper.client.get(f"/v1/flagged/{id}/image")
    assert (reply.content, reply.headers["content-type"]) == (image, "image/png")
    assert reply.headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in reply.headers["content-security-policy"]
    assert keeper.client.get(reply.url, headers={"X-API-Key": ""}).status_code == 401
    modes = {path.name: path.stat().st_mode & 0o777 for path in replicas[2].glob("images/**/*")}
    assert modes == {id: 0o700, "image.png": 0o600, "record.json": 0o600}


def test_the_list_is_filtered_and_paged_and_so_is_deletion(keeper, replicas, odd_images):
    places = [("toy", "gate"), ("toy", "dock"), ("other", "gate"), ("toy", ""), ("toy", "gate")]
    ids = [predict(keeper, odd_images[0], model, source=source)["id"] for model, source in places]
    assert listed(keeper, limit=2) + listed(keeper, offset=2) == ids[::-1]
    assert listed(keeper, model="toy", source="gate") == [ids[4], ids[0]]
    assert listed(keeper, source="") == [ids[3]]
    assert keeper.client.get("/v1/flagged?limit=1&model=toy").json()["total"] == 4
    assert refusal(keeper.client.get("/v1/flagged.zip")) == (409, "mixed_export")

    assert refusal(keeper.client.delete("/v1/flagged?sorce=gate")) == (422, "invalid_request")
    assert refusal(keeper.client.delete("/v1/flagged?since=29990301")) == (422, "invalid_request")
    keeper.client.post("/v1/feedback", json={"id": ids[0], "label": "down"})
    for path in ("", f"/{ids[0]}"):
        reply = keeper.client.delete(f"/v1/flagged{path}?max_labels=0")
        assert refusal(reply) == (409, "label_conflict")
    assert keeper.client.delete(f"/v1/flagged/{ids[0]}?max_labels=1").status_code == 204
    for method, path in [("DELETE", ids[0]), ("GET", f"{ids[0]}/image"), ("DELETE", "%2e%2e")]:
        reply = keeper.client.request(method, f"/v1/flagged/{path}")
        assert refusal(reply) == (404, "flagged_not_found")
    assert keeper.client.delete("/v1/flagged?source=gate").json() == {"deleted": 2}
    assert keeper.client.delete("/v1/flagged").json() == {"deleted": 2}
    assert list(replicas[2].glob("images/*")) == []
    assert refusal(keeper.client.get("/v1/flagged.zip")) == (404, "flagged_not_found")


def test_replicas_share_images_labels_and_deletions(keeper, replicas, odd_images):
    id, other = predict(keeper, odd_images[0])["id"], replicas[1]
    wait_until(lambda: listed(other) == [id])
    for server, label in ((keeper, "down"), (other, "across"), (keeper, "down")):
        assert server.client.post("/v1/feedback", json={"id": id, "label": label}).json()["stored"]
        assert other.client.get(f"/v1/flagged/{id}").json()["true_label"] == label
    other.client.delete(f"/v1/flagged/{id}")
    assert listed(keeper) == []


def test_the_gallery_asks_for_the_key_and_shows_names_as_text(keeper, odd_images):
    for image in odd_images[:21]:
        predict(keeper, image)
    predict(keeper, odd_images[0], input="<b>bold</b>.png", source="gate")
    expect.set_options(timeout=60_000)
    with browser_page() as page:
        page.goto(f"{keeper.url}/flagged")
        page.fill("#key", KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#status")).to_have_text("1 to 20 of 22")
        page.click("#older")
        expect(page.locator("figure")).to_have_count(2)
        page.select_option("#source", "gate")
        page.get_by_role("button", name="Show").click()
        expect(page.locator("figure strong")).to_have_text(["<b>bold</b>.png"])
        expect(page.locator("figure img")).to_have_js_property("naturalWidth", SIZE)


def test_the_export_is_data_for_fit_and_evaluate(keeper, odd_images, tiny_bundle, tmp_path):
    names = ["=1+1", "../up.png", 'a;b,"c"\n.png', "chat é.png"]
    results = [predict(keeper, each, input=names[at % 4]) for at, each in enumerate(odd_images)]
    # Never the network's guess, so that a guess in the export would show.
    truth = {result["id"]: CLASSES[result["class_index"] - 1] for result in results[:50]}
    keeper.client.post("/v1/feedback", json=[{"id": id, "label": k} for id, k in truth.items()])
    folder = tmp_path / "flagged"
    zipfile.ZipFile(io.BytesIO(keeper.client.get("/v1/flagged.zip").content)).extractall(folder)

    assert [(folder / f"{result['id']}.png").read_bytes() for result in results] == odd_images
    table = open_dataset(folder / "labels.csv")
    assert list(table.labels) == [truth.get(result["id"]) for result in results]
    assert open_dataset(folder).labels is open_dataset(folder / "details.csv").labels is None
    with (folder / "details.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["sent_as"] for row in csv.DictReader(file)][:4] == ["'=1+1", *names[1:]]

    toy = write_toy(tmp_path / "toy")
    run("fit", *flags(toy | {"data": folder, "out": tmp_path / "refitted"}))
    manifest = json.loads((tmp_path / "refitted/manifest.json").read_text())
    assert manifest["validation"]["fit_images"] == 60
    run("fit", *flags(toy | {"data": folder / "labels.csv", "out": tmp_path / "labelled"}))
    options = {
        "data": folder / "labels.csv",
        "ood": f"flagged={folder}",
        "out": tmp_path / "report",
    }
    run("evaluate", tiny_bundle, *flags(options))
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())
    assert (metrics["data"]["labelled"], metrics["ood"]["flagged"]["images"]) == (50, 60)


def test_predictions_and_feedback_outlast_a_broken_store(tiny_bundle, tmp_path, odd_images):
    folder = tmp_path / "store"
    with running_server(tiny_bundle, "--flagged-dir", folder) as server:
        assert listed(server) == []
        tmp_path.rename(tmp_path.with_suffix(".away"))  # as when a volume is lost
        id, *_ = [predict(server, image)["id"] for image in odd_images[:3]]
        reply = server.client.post("/v1/feedback", json={"id": id, "label": "down"})
        assert refusal(reply) == (503, "flagged_store_unavailable")
        assert server.metric("laplace_serve_feedback_total") == 0
        assert server.metric("laplace_serve_flagged_store_failing") == 1
        assert server.client.get("/v1/flagged/state").json()["write_error"]
        assert refusal(server.client.get("/v1/flagged")) == (503, "flagged_store_unavailable")
        assert server.metric(DROPPED, cause="write_failed") == 3
        assert server.output().count("The flagged store cannot be written") == 1
        tmp_path.with_suffix(".away").rename(tmp_path)
        id = predict(server, odd_images[0])["id"]
        assert listed(server) == [id]
        assert server.metric("laplace_serve_flagged_store_failing") == 0


def test_a_disk_that_hangs_delays_no_answer_and_no_shutdown(tiny_bundle, tmp_path, odd_images):
    stuck = tmp_path / make_id("toy", "00000000", 0, 0.5)
    stuck.mkdir()
    os.mkfifo(stuck / "record.json")  # Reading it never ends.
    with running_server(tiny_bundle, "--flagged-dir", tmp_path) as server:
        files = [("files", image) for image in odd_images * 4]
        for _ in range(5):
            results = server.client.post("/v1/predict/batch", files=files).json()["results"]
            assert all(result["ood"] for result in results)
        assert server.metric(DROPPED, cause="slow_disk") == 1200 - MAX_TASKS
    assert server.process.returncode == 0


def test_an_application_that_has_stopped_leaves_the_store_alone(tiny_bundle, tmp_path, odd_images):
    others = set(threading.enumerate())
    app = create_app(tiny_bundle, device="cpu", flagged_dir=tmp_path, max_jobs=0)
    with TestClient(app) as client:
        id = client.post("/v1/predict", content=odd_images[0]).json()["id"]
        [writer] = (e for e in set(threading.enumerate()) - others if e.name == "flagged-writer")
    assert [path.name for path in tmp_path.glob("images/*")] == [id]
    wait_until(lambda: not writer.is_alive())


def test_a_folder_that_cannot_be_written_stops_the_start(tiny_bundle, tmp_path):
    (tmp_path / "file").touch()
    options = {"port": 0, "flagged_dir": tmp_path / "file/store"}
    assert "--flagged-dir" in run("serve", tiny_bundle, *flags(options), succeeds=False).stderr
