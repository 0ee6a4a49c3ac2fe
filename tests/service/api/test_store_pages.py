"""The review page and the gallery in Chromium, and all pages under a path prefix."""

import io
import json
import re
import zipfile
from contextlib import contextmanager

import httpx
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image
from playwright.sync_api import expect

from laplace_serve.calibration_jobs import fit
from laplace_serve.service import create_app
from support.proxied import MOUNTED, PROXIED, Prefixed, under_prefixes
from support.repository import write_version
from support.server import wait_until
from support.toy import CLASSES, SIZE, png, toy_images, write_toy

KEY = "a-key-for-the-reviewer"
MARKUP = "<img src=x onerror=alert(1)>"
MANY = [*CLASSES, *(f"kind {n}" for n in range(994)), "Crème brûlée", MARKUP, MARKUP + "long" * 30]
PICTURES = toy_images(23)[0]
CONFIRM_ALL = """() => {
  const press = new KeyboardEvent("keydown", { key: "Enter", bubbles: true });
  setInterval(() => document.body.dispatchEvent(press), 5);
}"""


def fit_many_classes(folder, out):
    arguments = write_toy(folder)
    model = onnx.load(arguments["model"])
    for tensor in model.graph.initializer:
        if tensor.name in ("weight", "bias"):  # Each new class is an old one, but never wins.
            old = numpy_helper.to_array(tensor)
            new = np.resize(old, (len(MANY), *old.shape[1:]))
            new[len(old) :] -= 9 * (tensor.name == "bias")
            tensor.CopyFrom(numpy_helper.from_array(new, tensor.name))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = len(MANY)
    onnx.save(model, arguments["model"])
    for file in (arguments["data"], arguments["val"]):
        with np.load(file) as arrays:
            renamed = dict(arrays) | {"classes": MANY}
        np.savez(file, **renamed)
    fit(**arguments, shift_aware=False, out=out)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store-pages")


@pytest.fixture(scope="module")
def origin(tiny_bundle, folder):
    fit_many_classes(folder / "inputs", folder / "models/many/1")
    write_version(tiny_bundle, folder / "models/toy/1", 0)
    options = {"flagged_dir": folder / "store", "sample_rate": 1, "state_dir": folder / "state"}
    options |= {"device": "cpu", "api_keys": KEY, "default_model": "toy", "poll_interval": 0.1}
    with under_prefixes(create_app(folder / "models", access_log=False, **options)) as origin:
        yield origin


@pytest.fixture
def site(origin):
    with httpx.Client(
        base_url=origin + PROXIED, headers={"X-API-Key": KEY}, trust_env=False
    ) as api:
        api.delete("/v1/flagged?kept_for=any").raise_for_status()
        yield Prefixed(origin + PROXIED, api)


@pytest.fixture
def sign_in(visit):
    @contextmanager
    def open_page(site, path, **options):
        with visit(site, path, **options) as page:
            page.on("dialog", lambda dialog: dialog.accept())
            page.get_by_label("API key").fill(KEY)
            with page.expect_navigation():
                page.keyboard.press("Enter")
            yield page

    return open_page


def predict(site, files, model="toy", **query):
    """The last first, so that the pages show them in this order, named by number."""
    for number, file in reversed(list(enumerate(files))):
        named = query | {"input": f"{number}.{MARKUP}"}
        site.client.post(
            f"/v1/models/{model}/predict", content=file, params=named
        ).raise_for_status()


def stored(site):
    return site.client.get("/v1/flagged?kept_for=any").json()["images"]


def press(page, key, then_shows):
    page.keyboard.press(key)
    expect_image(page, then_shows)


def expect_image(page, number):
    expect(page.locator("#caption")).to_contain_text(re.compile(rf"^{number}\.<img"))
    expect(page.locator("#sitting")).to_have_attribute("aria-busy", "false")


def downloaded(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return zipfile.ZipFile(download.value.path())


def test_a_reviewer_labels_by_keyboard_among_a_thousand_classes(sign_in, site):
    predict(site, map(png, PICTURES[:7]), "many")
    results = [entry["result"] for entry in stored(site)]
    with sign_in(site, "/review?model=many", viewport={"width": 390, "height": 800}) as page:
        expect_image(page, 0)
        expect(page.locator("#picture")).to_have_js_property("naturalWidth", SIZE)
        predict(site, [png(PICTURES[7])], "many")  # Later traffic is no part of this sitting.
        press(page, "Enter", 1)
        press(page, "2", 2)
        page.keyboard.type("kind 99")
        expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(8)
        page.keyboard.press("ArrowDown")
        press(page, "Enter", 3)
        page.keyboard.type("brulee")
        press(page, "Enter", 4)
        press(page, "ArrowLeft", 3)
        assert stored(site)[4]["true_label"] is None
        page.keyboard.type("longlong")
        press(page, "Enter", 4)
        expect(page.locator("#status")).to_contain_text(MARKUP)
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        page.get_by_role("button", name="None of these").first.click()
        expect_image(page, 5)
        press(page, "ArrowRight", 6)
        page.keyboard.press("Delete")
        expect(page.locator("#end")).to_contain_text("You skipped 1")
        expect(page.locator("#progress-text")).to_have_text("5 of 6 labelled")
        expect(page.locator("#sample-accuracy")).to_have_text("20% (1 of 5)")
        expect(page.locator("img")).to_have_count(1)

        entries = stored(site)[1:]
        expected = [results[0]["label"], results[1]["top"][2]["label"], "kind 990", MANY[-1]]
        assert [entry["true_label"] for entry in entries] == [*expected, None, None]
        assert [entry["none_of_these"] for entry in entries[4:]] == [True, False]
        note = json.loads(downloaded(page, "Export the labelled sample").read("sample.json"))
        assert note == {"model": "many", "sampled": 6, "labelled": 5, "none_of_these": 1}
        assert downloaded(page, "Export “none").namelist()[:-2] == [f"{entries[4]['id']}.png"]

        # Undo brings an earlier label back.
        page.get_by_text("Filters:").click()
        page.select_option("[name=feedback]", "none_of_these")
        page.get_by_role("button", name="Show").click()
        page.wait_for_url("**feedback=none_of_these**")
        expect_image(page, 4)
        page.keyboard.press("Enter")
        expect(page.locator("#sample-accuracy")).to_have_text("40% (2 of 5)")
        press(page, "ArrowLeft", 4)
        expect(page.locator("#sample-accuracy")).to_have_text("20% (1 of 5)")
        assert stored(site)[1:] == entries


def test_a_new_class_takes_a_button_and_is_then_offered(sign_in, site):
    predict(site, map(png, PICTURES[:3]))
    with sign_in(site, "/review") as page:
        add = page.get_by_role("button", name="as a new class")
        expect_image(page, 0)
        page.keyboard.type("do_wn")
        add.click()
        expect(page.get_by_role("alert")).to_contain_text("another way to write 'down'")
        page.locator("#search").fill(MARKUP)
        press(page, "Enter", 0)
        assert stored(site)[0]["true_label"] is None
        add.click()
        expect_image(page, 1)
        for shown in (1, 2):
            page.keyboard.type("onerror")
            expect(page.get_by_role("listbox")).to_have_text(f"{MARKUP} (new)")
            page.keyboard.press("Enter")
            expect(page.locator("#sample-accuracy")).to_have_text(f"0% (0 of {shown + 1})")
            if shown == 1:
                page.reload()
                expect_image(page, 2)
    assert {(each["true_label"], each["none_of_these"]) for each in stored(site)} == {
        (MARKUP, False)
    }


def test_a_long_sitting_misses_no_image_and_passes_none_whose_label_is_lost(sign_in, site):
    predict(site, map(png, PICTURES))
    with sign_in(site, "/review") as page:
        expect_image(page, 0)
        page.route("**/v1/feedback", lambda route: route.fulfill(json={"stored": False}), times=1)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not stored")
        expect_image(page, 0)
        page.evaluate(CONFIRM_ALL)
        expect(page.locator("#progress-text")).to_have_text("23 of 23 labelled")
    summary = site.client.get("/v1/flagged/summary?kept_for=sample").json()
    assert summary == {"total": 23, "labelled": 23, "correct": 23}


def test_the_gallery_keeps_its_filters_shows_a_tiff_and_skips_nothing(sign_in, site):
    Image.fromarray(PICTURES[0] // 8).save(tiff := io.BytesIO(), "TIFF")
    predict(site, [tiff.getvalue()] * 23, source="gate")
    predict(site, [tiff.getvalue()], source="dock")
    with sign_in(site, "/flagged") as page:
        page.get_by_label("Source").fill("gate")
        page.keyboard.press("Enter")
        page.wait_for_url("**source=gate**")
        page.reload()
        expect(page.locator("#status")).to_have_text("1 to 20 of 23")
        expect(page.locator("figure img").first).to_have_js_property("naturalWidth", SIZE)
        site.client.delete(f"/v1/flagged/{stored(site)[1]['id']}")
        page.get_by_role("button", name="Older").click()
        expect(page.locator("figure strong")).to_have_text([f"{n}.{MARKUP}" for n in (20, 21, 22)])
        page.locator("figure button").first.click()
        expect(page.locator("#status")).to_have_text("20 to 21 of 21")
        assert len(downloaded(page, "Export").namelist()) == 21 + 2
        page.get_by_role("button", name="Delete all").click()
        expect(page.locator("#status")).to_have_text("No stored image matches.")
    assert [each["source"] for each in site.client.get("/v1/flagged").json()["images"]] == ["dock"]


def test_trying_an_image_follows_the_repository_and_is_no_traffic(
    sign_in, site, folder, tiny_bundle
):
    def live_images():
        return site.client.get("/v1/models/toy/drift").json()["images"]

    before = live_images()
    with sign_in(site, "/") as page:
        page.clock.install()
        page.reload()
        expect(page.get_by_label("Model")).to_have_value("toy")
        dark = {"name": "dark.png", "mimeType": "image/png", "buffer": png(PICTURES[0] // 8)}
        page.set_input_files("#files", dark)
        expect(page.locator(".flag")).to_contain_text("do not trust")
        assert (live_images(), stored(site)) == (before, [])
        version = write_version(tiny_bundle, folder / "models/toy/2", 1)
        wait_until(lambda: site.client.get("/v1/models/toy").json()["version"] == version)
        page.clock.fast_forward(5000)
        expect(page.locator("#about")).to_contain_text(version)
        expect(page.locator(".answered-by")).to_have_text(f"toy, version {version}")

        listed = site.client.get("/v1/models").json()
        for model in listed["models"]:
            model["default"] = not model["default"]
        page.route("**/v1/models", lambda route: route.fulfill(json=listed))
        page.clock.fast_forward(5000)
        expect(page.get_by_label("Model")).to_have_value("many")
        expect(page.locator(".answered-by")).to_contain_text("many")


def test_the_docs_call_the_api_under_a_prefix(sign_in, site):
    with sign_in(site, "/docs") as page:
        operation = page.locator("#operations-models-list_models")
        operation.locator(".opblock-summary-control").click()
        operation.get_by_role("button", name="Try it out").click()
        operation.get_by_role("button", name="Execute").click()
        expect(operation.locator(".live-responses-table .response")).to_contain_text("load_errors")
        page.get_by_role("navigation").get_by_role("link", name="Review").click()
        expect(page.locator("main")).to_contain_text("0 of 0")


def test_the_pages_of_a_mounted_application_link_to_each_other(sign_in, site, origin):
    with sign_in(site._replace(url=origin + MOUNTED), "/flagged") as page:
        for link, words in [
            ("Review", "0 of 0"),
            ("Gallery", "No stored"),
            ("Try it", "3 classes"),
        ]:
            page.get_by_role("navigation").get_by_role("link", name=link).click()
            expect(page.locator("main")).to_contain_text(words)
            expect(page.locator("nav [aria-current]")).to_have_text(link)


def test_a_prefix_needs_no_slash_at_its_end(visit, site, origin):
    with visit(site._replace(url=origin), PROXIED) as page:
        page.wait_for_url(f"{site.url}/")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#about")).to_contain_text("toy")
        page.goto(site.url, wait_until="commit")
        expect(page.locator("#about")).to_contain_text("toy")
