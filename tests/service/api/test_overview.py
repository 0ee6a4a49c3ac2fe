"""The overview and the client, through a source's whole story: stop, labels, update, promotion."""

import asyncio
import re
import shlex
import shutil
import subprocess
import threading
import zipfile
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from starlette.testclient import TestClient

from laplace_serve.client import Client, Receipt, ServerError, StoredImage
from laplace_serve.client import client as client_module
from laplace_serve.models.base.errors import SettingsError
from laplace_serve.models.bundle import repository
from laplace_serve.models.bundle.bundle import read_bundle
from laplace_serve.service import create_app
from laplace_serve.service.monitoring.flagged.store import Store
from laplace_serve.service.monitoring.overview import OverviewBuilder
from support.proxied import PROXIED, under_prefixes
from support.server import COMMAND, running_server, wait_until
from support.toy import CLASSES, fit_toy, png, toy_images

KEY = "key-of-the-overview-0123"
GATE = "<b>gate</b> 'a' & $(b)"
NEW_CLASS = "<i>it's dotted</i>"


@pytest.fixture(scope="module")
def served(deciding_bundle, tiny_bundle, tmp_path_factory):
    root = tmp_path_factory.mktemp("over view")
    shutil.copytree(deciding_bundle, root / "models/toy/1")
    shutil.copytree(tiny_bundle, root / "models/idle/1")
    options = ("--flagged-dir", root / "store", "--sample-rate", 1, "--max-sources", 0)
    options += ("--poll-interval", 0.05, "--default-model", "toy")
    with running_server(root / "models", *options, env={"LAPLACE_SERVE_API_KEYS": KEY}) as server:
        server.client.headers["X-API-Key"] = KEY
        server.folder = root / "models/toy"
        yield server
        assert "Traceback" not in server.output()


def send(server, source, count, seed, light=1):
    """Gives the true class by id."""
    pictures, labels = toy_images(count, seed)
    with Client(server.url, KEY, source=source) as client:
        results = client.predict_batch((light * pictures).astype("uint8"))
    return {each["id"]: CLASSES[label] for each, label in zip(results, labels, strict=True)}


def label(client, truth, count):
    for _ in range(count // 20):
        for image in client.next_images("ana", 20, kept_for="sample"):
            client.feedback(image["id"], truth[image["id"]], labeller="ana")


def rows(client, **query):
    models = client.get("/v1/overview", params=query).json()["models"]
    return {row["source"]: row for model in models for row in model["sources"]}


def run(command, monkeypatch):
    monkeypatch.setenv("LAPLACE_SERVE_API_KEYS", KEY)
    monkeypatch.setenv("no_proxy", "*")
    program = command.replace("laplace-serve", shlex.quote(COMMAND[0]), 1)
    done = subprocess.run(["sh", "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_step_leads_to_the_next(served, visit, monkeypatch):
    client = Client(served.url, KEY, model="toy", source=GATE)
    assert rows(served.client) == {}
    send(served, "dock", 60, seed=1)
    send(served, GATE, 40, seed=2, light=0.4)
    wait_until(lambda: rows(served.client).get(GATE, {}).get("guard") == "source_changed")
    truth = send(served, GATE, 260, seed=3, light=0.4)
    client.delete_images(until=client.stored_images()[260]["time"])
    label(client, truth, 60)

    with visit(served, "/overview", extra_http_headers={"X-API-Key": KEY}) as page:
        expect(page.locator("#headline")).to_have_text("1 of 2 sources needs attention.")
        expect(page.locator("h2 .name")).to_have_text(["toy", "idle"])
        expect(page.locator("h3")).to_have_text([GATE, "dock"])
        gate, dock = page.locator("article").all()
        expect(gate).to_contain_text("Stopped since")
        expect(gate).to_contain_text("Darker than usual.")
        expect(gate).to_contain_text("by 60 labels")
        expect(gate.locator("img[src]")).to_have_count(8)
        expect(dock).to_contain_text("of 60 images")
        budgets = read_bundle(served.folder / "1").head.budgets
        [usual] = budgets.shares[budgets.errors == rows(served.client)["dock"]["max_error"]]
        expect(dock.locator(".share-accepted")).to_contain_text(
            f"Baseline: {int(100 * usual + 0.5)}%"
        )
        expect(dock.locator(".step")).to_have_text("Nothing is needed.")
        assert sum(int(cell or 0) for cell in gate.locator("td").all_text_contents()) == 60

        gate.get_by_role("link", name="Label 140 more").click()
        assert page.evaluate("new URLSearchParams(location.search).get('source')") == GATE
        for image in client.next_images("ana", 20, kept_for="sample"):
            client.skip_image(image["id"], labeller="ana")
        label(client, truth, 120)
        page.goto(f"{served.url}/overview")
        expect(gate).to_contain_text("by 180 labels")
        shown = re.search(r"Accuracy(.*?%)(.*%), by", gate.locator(".accuracy").text_content())
        accuracy = f"{shown[1]} ({shown[2]})"
        gate.get_by_role("link", name="Label 10 of the skipped").click()
        expect(page.locator("#selected[aria-busy=false] #caption")).to_be_visible()
        expect(page.locator("#sample-accuracy")).to_have_text(accuracy)
        for image in client.stored_images(kept_for="sample", feedback="skipped", limit=20):
            client.feedback(image["id"], truth[image["id"]])
        page.goto(f"{served.url}/overview")
        page.set_viewport_size({"width": 360, "height": 700})
        update = gate.locator("code").text_content()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        words = ["update", str(served.folder), "--server", served.url, "--source", GATE]
        assert shlex.split(update)[1:] == words

        # One label of a class that the model lacks, which is then taken back.
        odd = client.stored_images(feedback="missing", limit=1)[0]["id"]
        client.feedback(odd, NEW_CLASS, new_class=True)
        page.reload()
        assert shlex.split(gate.locator("code").text_content())[-2:] == ["--new-class", NEW_CLASS]
        expect(gate.locator(".why")).to_contain_text(NEW_CLASS)
        served.client.delete(f"/v1/feedback/{odd}")

        run(update, monkeypatch)
        assert client.candidate()["verdict"] == "pass"
        page.reload()
        expect(gate.locator(".step")).to_contain_text("passes")
        expect(dock.locator(".step")).to_have_text("Nothing is needed.")
        run(gate.locator("code").text_content(), monkeypatch)
        wait_until(lambda: rows(served.client)[GATE]["guard"] == "trusted")
        send(served, GATE, 40, seed=4, light=0.4)
        wait_until(lambda: rows(served.client)[GATE]["images"] == 40)
        page.reload()
        expect(page.locator("#headline")).to_have_text("No source needs attention.")
        client.feedback(odd, NEW_CLASS, new_class=True)
        assert rows(served.client)[GATE]["next_step"]["kind"] == "label", "The 200 are used."
        figures = served.client.get("/v1/flagged/summary", params={"source": GATE}).json()
        assert figures["sample"]["accuracy"] is None, "Those labels judged another head."
        served.client.delete(f"/v1/feedback/{odd}")

        repository.write_active(served.folder, "1")
        wait_until(lambda: rows(served.client)[GATE]["guard"] == "source_changed")
        step = rows(served.client)[GATE]["next_step"]
        assert (step["text"], step["command"]) == ("Check its labels", None)
        client.feedback(odd, truth[odd])
        assert rows(served.client)[GATE]["next_step"]["command"] == update

        page.route("**/v1/overview?*", lambda route: route.abort())
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        expect(page.locator("#headline")).to_have_text("The present state is not known.")


def test_with_no_store_and_no_budget_behind_a_proxy(tiny_bundle, tmp_path, visit):
    app = create_app(tiny_bundle, device="cpu", state_dir=tmp_path, max_jobs=0)
    with under_prefixes(app) as origin:
        proxied = SimpleNamespace(url=origin + PROXIED)
        for number in range(25):
            send(proxied, f"camera {number}", 1, seed=number)
        send(proxied, "last", 60, seed=0, light=0.2)
        with visit(proxied, "/overview") as page:
            expect(page.locator("article")).to_have_count(26)
            first = page.locator("article").first
            expect(first.locator("h3")).to_have_text("last")
            expect(first).to_contain_text("Not trusted since")
            expect(first.locator(".step")).to_contain_text("--flagged-dir FOLDER --sample-rate")
            expect(page.locator(".notes")).to_contain_text("--max-error")


def test_a_stranger_is_not_told_the_folder(deciding_bundle, tiny_bundle, tmp_path):
    shutil.copytree(deciding_bundle, tmp_path / "models/toy/1")
    repository.release(tiny_bundle, tmp_path / "models/toy", 0)
    app = create_app(tmp_path / "models", device="cpu", max_jobs=0)
    for address, folder in (("127.0.0.1", tmp_path / "models/toy"), ("10.0.0.7", "MODEL_FOLDER")):
        reply = TestClient(app, client=(address, 1)).get("/v1/overview").json()
        step = reply["models"][0]["candidate"]
        assert shlex.split(step["command"])[1:] == ["withdraw", str(folder)]


def test_after_a_restart_it_waits_for_the_store_to_be_read(tiny_bundle, tmp_path, monkeypatch):
    options = {"device": "cpu", "max_jobs": 0, "flagged_dir": tmp_path, "sample_rate": 1}
    app = partial(create_app, tiny_bundle, open_store=True, **options)
    with TestClient(app()) as client:
        id = client.post("/v1/predict", content=png(toy_images(1)[0][0])).json()["id"]
    disk, refresh, build = threading.Event(), Store.refresh, OverviewBuilder.build

    async def build_first(*arguments, **keywords):
        asyncio.get_running_loop().call_later(0.1, disk.set)
        return await build(*arguments, **keywords)

    monkeypatch.setattr(Store, "refresh", lambda store: disk.wait(30) and refresh(store))
    monkeypatch.setattr(OverviewBuilder, "build", build_first)
    with TestClient(app()) as client:
        assert rows(client)[""]["recent_ids"] == [id]


def test_a_trusted_source_that_accepts_nothing_is_a_concern(tmp_path):
    bundle = fit_toy(tmp_path, max_error=0.015)  # which its noisy labels cannot meet
    with TestClient(create_app(bundle, device="cpu", max_jobs=0)) as client:
        files = [("files", png(image)) for image in toy_images(100)[0]]
        client.post("/v1/predict/batch", files=files)
        row = rows(client)[""]
    assert (row["guard"], row["concern"], row["accepted"]) == ("trusted", "accepts_nothing", 0)
    assert row["next_step"]["kind"] == "turn_on"


def test_the_client_works_off_a_queue(served, tmp_path, monkeypatch):
    client, start = Client(served.url, KEY, source="queue"), datetime.now(UTC)
    ids, file = [*send(served, "queue", 11, seed=5)], tmp_path / "mine.png"
    send(served, "not the client's", 1, seed=6)
    file.write_bytes(png(toy_images(1)[0][0]))
    ids.append(client.predict(file)["id"])
    wait_until(lambda: len(client.stored_images()) == 12)

    monkeypatch.setattr(client_module, "_IMAGES_A_PAGE", 3)
    assert sorted(image["id"] for image in client.stored_images()) == sorted(ids)
    assert client.stored_images(limit=5) == client.stored_images()[:5]
    [mine] = client.stored_images(input=str(file))
    assert client.image_file(mine["id"]) == file.read_bytes()

    [anas], [bens] = client.next_images("ana"), client.next_images("ben")
    receipt = client.feedback(anas["id"], "down", labeller="ana", overwrite=False)
    with pytest.raises(ServerError, match="ana"):
        client.feedback(anas["id"], "across", labeller="ben", overwrite=False)
    client.skip_image(bens["id"], labeller="ben")
    assert client.next_images("ben")[0]["id"] not in (anas["id"], bens["id"])
    [answer] = client.stored_images(labelled_since=start)
    assert (answer["id"], answer["true_label"], answer["labelled_by"]) == (
        anas["id"],
        "down",
        "ana",
    )

    with zipfile.ZipFile(client.export_images(tmp_path / "a.zip", feedback="given")) as export:
        assert sum(name.endswith(".png") for name in export.namelist()) == 1
    with pytest.raises(ServerError):
        client.export_images(tmp_path / "b.zip", source="nobody")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.zip", "mine.png"]

    drift = client.drift("7d")
    assert (drift["window_seconds"], "other" in drift["sources"]) == (7 * 24 * 3600, True)
    for kind, reply in ((StoredImage, mine), (Receipt, receipt)):
        assert reply.keys() == kind.__annotations__.keys()

    for filters in ({}, {"input": None}):
        with pytest.raises(SettingsError):
            client.delete_images(**filters)
    client.delete_image(bens["id"], max_labels=1)
    for unseen in (
        partial(client.delete_image, anas["id"]),
        partial(client.delete_images, kept_for="any"),
    ):
        with pytest.raises(ServerError) as refusal:
            unseen()
        assert refusal.value.code == "label_conflict"
    assert client.delete_images(kept_for="any", max_labels=1) == 11
    assert len(client.stored_images(source="not the client's")) == 1
