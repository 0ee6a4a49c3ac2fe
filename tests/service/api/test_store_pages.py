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
MANY = [*CLASSES, "1", "0", "dog", "frog", *(f"kind {n}" for n in range(990))]
MANY += ["Crème brûlée", MARKUP, MARKUP + "long" * 30]
PICTURES = toy_images(23)[0]
PHONE = {"viewport": {"width": 360, "height": 640}}
# The review page's pause on each new picture lasts no time, or for as long as a test holds it.
GLANCE = """{
  const later = setTimeout;
  window.setTimeout = (action, ms) =>
    ms !== 250 ? later(action, ms) : window.held ? held.push(action) : later(action);
}"""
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
    def open_page(site, path, on_dialog=lambda dialog: dialog.accept(), **options):
        with visit(site, path, **options) as page:
            page.context.add_init_script(GLANCE)
            page.on("dialog", on_dialog)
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


def on_screen(page, site, other_than=None):
    """The stored image that the review page shows, once it takes keys."""
    if other_than:
        expect(page.locator("#caption")).not_to_contain_text(starts_with(other_than))
    expect(page.locator("#selected[aria-busy=false] #caption")).to_be_visible()
    name = page.locator("#caption").text_content().split(" · ")[0]
    [entry] = [each for each in stored(site) if each["result"]["input"] == name]
    return entry


def starts_with(entry):
    return re.compile("^" + re.escape(entry["result"]["input"]))


def now(site, entry):
    return site.client.get(f"/v1/flagged/{entry['id']}").json()


def labels(site):
    return [each["true_label"] for each in stored(site) if each["labelled_at"]]


def give(site, entry, label):
    feedback = {"id": entry["id"], "label": label, "labeller": "Bo"}
    site.client.post("/v1/feedback", json=feedback).raise_for_status()


def held_up(page, routes):
    wait_until(lambda: page.title() and routes)  # Playwright hands routes over only during a call.
    return routes.pop()


def downloaded(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    return zipfile.ZipFile(download.value.path())


def test_a_reviewer_labels_by_keyboard_among_a_thousand_classes(sign_in, site):
    predict(site, map(png, PICTURES[:8]), "many")
    with sign_in(site, "/review", **PHONE) as page:
        entry = on_screen(page, site)
        page.get_by_label("Your name").fill(MARKUP)
        page.keyboard.press("Enter")
        for typed, label in [
            ("", entry["result"]["label"]),
            ("1", "1"),
            ("0", "0"),
            ("brulee", "Crème brûlée"),
            ("longlong", MANY[-1]),
        ]:
            page.keyboard.type(f"{typed}\n")
            last, entry = entry, on_screen(page, site, other_than=entry)
            assert (now(site, last)["true_label"], now(site, last)["labelled_by"]) == (
                label,
                MARKUP,
            )
        expect(page.locator("#status")).to_contain_text(MARKUP)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.keyboard.press("ArrowLeft")
        assert on_screen(page, site, other_than=entry) == last
        page.keyboard.type("kind 98")
        expect(page.get_by_role("listbox").get_by_role("option")).to_have_count(8)
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        entry = on_screen(page, site, other_than=last)
        assert now(site, last)["true_label"] == "kind 980"

        page.keyboard.press("?")
        outlier, entry = entry, on_screen(page, site, other_than=entry)
        page.evaluate("scrollTo(0, 10000)")
        page.get_by_role("button", name="Skip").first.click()
        on_screen(page, site, other_than=entry)
        expect(page.locator("#picture")).to_be_in_viewport(ratio=0.99)
        expect(page.locator("#picture")).to_have_js_property("naturalWidth", SIZE)
        assert now(site, entry)["skipped"]
        page.keyboard.press("Delete")
        expect(page.locator("#end")).to_contain_text("1 skipped image")
        expect(page.locator("#progress-text")).to_have_text("6 of 7 labelled")
        sample = site.client.get("/v1/flagged/summary?kept_for=sample").json()["sample"]
        low, high = (100 * sample["accuracy"][end] for end in ("low", "high"))
        figure = f"17% ({round(low, 1):g}% to {high:.0f}%)"
        expect(page.locator("#sample-accuracy")).to_have_text(figure)
        expect(page.locator("img")).to_have_count(1)
        note = json.loads(downloaded(page, "Export the labelled sample").read("sample.json"))
        assert (note["model"], note["labelled"], note["none_of_these"]) == ("many", 6, 1)
        assert downloaded(page, "Export all “none").namelist()[:-2] == [f"{outlier['id']}.png"]
        with page.expect_navigation():
            page.get_by_role("link", name="skipped image").click()
        assert on_screen(page, site)["id"] == entry["id"]

        # Undo brings an earlier label back.
        page.get_by_text("Filters:").click()
        page.select_option("[name=feedback]", "none_of_these")
        with page.expect_navigation():
            page.get_by_role("button", name="Show").click()
        assert on_screen(page, site)["id"] == outlier["id"]
        page.keyboard.press("Enter")
        expect(page.locator("#sample-accuracy")).to_contain_text("33%")
        page.keyboard.press("ArrowLeft")
        expect(page.locator("#sample-accuracy")).to_contain_text("17%")
        assert now(site, outlier)["none_of_these"]


def test_hurried_keys_and_clicks_label_only_what_was_seen(sign_in, site):
    predict(site, map(png, PICTURES[:6]), "many")
    with sign_in(site, "/review?model=many") as page:
        first, slow = on_screen(page, site), []
        page.route("**/v1/feedback", lambda route: slow.append(route), times=1)
        page.keyboard.type("dog\n\nfr")
        held_up(page, slow).continue_()
        second = on_screen(page, site, other_than=first)
        page.keyboard.type("og\n")
        entry = on_screen(page, site, other_than=second)
        assert [now(site, each)["true_label"] for each in (first, second)] == ["dog", "frog"]

        # The second click comes after the next picture, and a key in the moment that it appears.
        page.locator("#none").click()
        entry = on_screen(page, site, other_than=entry)
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        page.evaluate("window.held = []")
        page.locator("#none").press("Enter")
        page.wait_for_function("() => held.length")
        page.keyboard.press("Enter")
        page.evaluate("held.pop()(); window.held = null")
        entry = on_screen(page, site, other_than=entry)
        assert len(labels(site)) == 4

        # Enter is the guess's again, and an undo waits for its save.
        page.route("**/v1/feedback", lambda route: slow.append(route), times=1)
        with page.expect_request("**/v1/feedback") as sent:
            page.keyboard.press("Enter")
        assert sent.value.post_data_json["label"] == entry["result"]["label"]
        page.keyboard.press("ArrowLeft")
        with page.expect_response(lambda reply: reply.request.method == "DELETE"):
            held_up(page, slow).continue_()
        assert on_screen(page, site) == entry


def test_two_labellers_get_different_images_and_see_each_conflict(sign_in, site):
    predict(site, map(png, PICTURES[:7]))
    with sign_in(site, "/review") as page:
        entry = on_screen(page, site)
        theirs = site.client.post("/v1/flagged/next?kept_for=sample&labeller=Bo&count=2").json()
        assert entry["id"] not in [each["id"] for each in theirs["images"]]
        for button, has_mine in [("Keep", False), ("instead", True)]:
            guess, other = (each["label"] for each in entry["result"]["top"][:2])
            give(site, entry, other)
            page.keyboard.press("Enter")
            expect(page.locator("[aria-busy=false] #conflict")).to_contain_text(f"“{other}” by Bo")
            page.keyboard.press("Enter")
            page.get_by_role("button", name=button).click()
            last, entry = entry, on_screen(page, site, other_than=entry)
            assert now(site, last)["true_label"] == (guess if has_mine else other)

        page.keyboard.press("1")
        last, entry = entry, on_screen(page, site, other_than=entry)
        assert now(site, last)["true_label"] == last["result"]["top"][1]["label"]
        give(site, last, last["result"]["label"])
        page.keyboard.press("ArrowLeft")
        expect(page.locator("#remark")).to_contain_text("Not undone, since Bo labelled it")
        assert now(site, last)["labelled_by"] == "Bo"


def test_a_new_class_takes_a_button_and_is_then_offered(sign_in, site):
    predict(site, map(png, PICTURES[:3]))
    with sign_in(site, "/review") as page:
        add = page.get_by_role("button", name="as a new class")
        entry = on_screen(page, site)
        page.keyboard.type("do_wn")
        add.click()
        expect(page.get_by_role("alert")).to_contain_text("another way to write 'down'")
        page.locator("#search").fill(MARKUP)
        page.keyboard.press("Enter")
        assert on_screen(page, site) == entry
        add.click()
        for labelled in (2, 3):
            entry = on_screen(page, site, other_than=entry)
            page.keyboard.type("onerror")
            expect(page.get_by_role("listbox")).to_have_text(f"{MARKUP} (new)")
            page.keyboard.press("Enter")
            expect(page.locator("#progress-text")).to_have_text(f"{labelled} of 3 labelled")
            if labelled == 2:
                page.reload()
    assert labels(site) == [MARKUP] * 3


def test_a_sitting_with_failures_misses_no_image_and_loses_no_label(sign_in, site):
    def lose_the_reply(route):
        route.fetch()
        route.abort()

    predict(site, map(png, PICTURES[:8]))
    with sign_in(site, "/review") as page:
        entry = on_screen(page, site)
        page.keyboard.type(entry["result"]["label"])
        for fail, words in [
            (lambda route: route.fulfill(json={"stored": False}), "not saved. The server's disk"),
            (lambda route: route.fulfill(status=502, body="<html>"), "no usable answer"),
            (lose_the_reply, "cannot be reached"),
        ]:
            page.route("**/v1/feedback", fail, times=1)
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text(words)
            expect(page.locator("#search")).to_have_value(entry["result"]["label"])
        page.route("**/next?*", lambda route: route.fulfill(status=503), times=1)
        page.keyboard.press("Enter")
        expect(page.locator("#end")).to_contain_text("did not arrive")

        page.route("**/preview", lambda route: route.abort())
        page.get_by_role("button", name="Look again").click()
        entry = on_screen(page, site, other_than=entry)  # Its picture was fetched ahead.
        page.keyboard.press("Enter")
        on_screen(page, site, other_than=entry)
        expect(page.locator("#no-picture")).to_be_visible()
        page.keyboard.press("Enter")
        on_screen(page, site)
        assert len(labels(site)) == 2
        page.unroute("**/preview")
        page.get_by_role("button", name="Try again").click()
        page.evaluate(CONFIRM_ALL)
        expect(page.locator("#progress-text")).to_have_text("8 of 8 labelled")
    assert all(each["counts_as_sample"] for each in stored(site))


def test_no_filter_is_dropped_and_the_store_announces_its_limits(sign_in, site):
    with sign_in(site, "/review?kept_for=sampel") as page:
        expect(page.get_by_role("alert")).to_contain_text("“sampel”")
        for query, words in [("sorce=gate", "unknown filter"), ("source=a&source=b", "twice")]:
            page.goto(f"{site.url}/flagged?{query}")
            expect(page.get_by_role("alert")).to_contain_text(words)
            expect(page.get_by_role("button", name="Delete all")).to_be_disabled()

        state = site.client.get("/v1/flagged/state").json()
        state |= {"is_full": True, "label_retention": 86400.0}
        page.route("**/state", lambda route: route.fulfill(json=state))
        page.clock.install()
        for path in ("flagged", "review?source=gate"):
            page.goto(f"{site.url}/{path}")
            expect(page.locator("#store p")).to_contain_text(["is full", "after 1 day, with"])
        expect(page.locator("#selection")).to_have_text("Random sample · Model: toy · Source: gate")
        expect(page.locator("[aria-busy=false] #end")).to_be_visible()
        predict(site, [png(PICTURES[0])], source="gate")
        page.clock.fast_forward(10_000)
        expect(page.locator("#progress-text")).to_have_text("0 of 1 labelled")
        expect(page.locator("#picture")).to_be_visible()


def test_the_gallery_exports_and_deletes_what_it_shows(sign_in, site):
    def answer(dialog):
        questions.append(dialog.message)
        if len(questions) == 2:
            give(site, gate[5], "down")
        dialog.accept()

    def label_on_the_way(route):
        give(site, gate[6], "down")
        route.continue_()

    Image.fromarray(PICTURES[0] // 8).save(tiff := io.BytesIO(), "TIFF")
    predict(site, [tiff.getvalue()] * 23, source="gate")
    gate, questions = stored(site), []
    predict(site, [tiff.getvalue()], "many")
    with sign_in(site, "/flagged", on_dialog=answer) as page:
        expect(page.locator("#label-these a")).to_contain_text(["of many", "of toy"])
        for source, status in [("gate", "1 to 20 of 23"), ("No source", "1 to 1 of 1")]:
            page.locator("#source").select_option(label=source)
            expect(page.locator("#selected")).to_have_js_property("inert", True)
            page.get_by_role("button", name="Show").click()
            expect(page.locator("#status")).to_have_text(status)
        link = "review?kept_for=flagged&feedback=missing&source=&model=many"
        expect(page.get_by_role("link", name="Label these")).to_have_attribute("href", link)
        page.go_back()
        expect(page.locator("#status")).to_have_text("1 to 20 of 23")
        expect(page.locator("#source")).to_have_value("gate")
        expect(page.locator("figure img").first).to_have_js_property("naturalWidth", SIZE)

        predict(site, [tiff.getvalue()], source="gate")  # Unseen, so it stays out of all below.
        site.client.delete(f"/v1/flagged/{gate[0]['id']}")
        page.get_by_role("button", name="Older").click()
        expect(page.locator("figure strong")).to_have_text([f"{n}.{MARKUP}" for n in (20, 21, 22)])
        page.locator("figure button").first.click()
        expect(page.locator("#status")).to_have_text("20 to 21 of 21")
        assert len(downloaded(page, "Export 21 images").namelist()) == 21 + 2
        page.get_by_role("button", name="Delete all").click()
        expect(page.get_by_role("alert")).to_contain_text("Nothing was deleted")
        page.route(re.compile("max_labels=1"), label_on_the_way)
        page.get_by_role("button", name="Delete all").click()
        expect(page.get_by_role("alert")).to_contain_text("somebody has just given a label")
        page.get_by_role("button", name="Delete all").click()
        expect(page.locator("#status")).to_have_text("No stored image matches.")
    assert questions[2].startswith("Delete all 21 images for good? This removes 1 labelled image.")
    assert [each["source"] for each in stored(site)] == ["gate", None]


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
