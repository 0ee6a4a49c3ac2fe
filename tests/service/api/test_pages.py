"""The try-it page and /docs, in Chromium."""

import numpy as np
import pytest
from playwright.sync_api import expect

from laplace_serve.calibration_jobs import fit
from support.server import running_server
from support.toy import SIZE, png, write_toy

KEY = "a-key-for-the-browser"
MARKUP = "<img src=x onerror=alert(1)>"
ODD_CLASSES = [f"{MARKUP} {'long' * 30} {number}" for number in range(3)]
NOISE = png(np.random.default_rng(0).integers(2, size=(SIZE, SIZE, 3), dtype=np.uint8) * 255)

HAND_OVER = """([kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], kind + ".png"));
  const options = { bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data };
  document.body.dispatchEvent(new (kind == "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""


@pytest.fixture(scope="module")
def locked(tiny_bundle, tmp_path_factory):
    """Needs a key, and serves the toy model and one whose class names look like HTML."""
    folder = tmp_path_factory.mktemp("two-models")
    arguments = write_toy(folder)
    fit(**arguments, name="first", out=folder / "models/first/1")
    for file in (arguments["data"], arguments["val"]):
        with np.load(file) as arrays:
            renamed = dict(arrays) | {"classes": ODD_CLASSES}
        np.savez(file, **renamed)
    fit(**arguments, name="odd", out=folder / "models/odd/1")
    with running_server(folder / "models", env={"LAPLACE_SERVE_API_KEYS": KEY}) as server:
        yield server


def upload(name, content):
    return {"name": name, "mimeType": "image/png", "buffer": content}


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def traffic(server, kind):
    return server.metric("laplace_serve_predictions_total", traffic=kind)


def shown_share(card, bar):
    return float(card.locator(f"{bar} .share").inner_text().strip("<>%")) / 100


def test_images_picked_by_keyboard_show_the_servers_answers(visit, server, images, predictor):
    files = {"stripes.png": images[0], "noise.png": NOISE}
    expected = {name: predictor.predict(content) for name, content in files.items()}
    assert [result["ood"] for result in expected.values()] == [False, True]
    with visit(server) as page:
        expect(page.locator("#about")).to_contain_text(predictor.version)
        expect(page.get_by_label("Model")).to_be_hidden()
        with page.expect_file_chooser() as chooser:
            for key in (*["Tab"] * 6, "Enter"):
                page.keyboard.press(key)
        chooser.value.set_files([upload(*file) for file in files.items()])
        for name, result in expected.items():
            card = page.get_by_role("article", name=name)
            expect(card.locator(".label")).to_have_text(result["label"])
            for bar, field in [(".moderated", "confidence"), (".plain", "map_confidence")]:
                assert shown_share(card, bar) == pytest.approx(result[field], abs=0.0011)
            expect(card.locator(".top .name")).to_have_text([t["label"] for t in result["top"]])
            expect(card.locator(".set li")).to_have_text(result["prediction_set"])
            verdict = "do not trust the label" if result["ood"] else "Nothing unusual"
            expect(card.locator(".flag")).to_contain_text(verdict)
            expect(card.locator(".decision")).to_be_hidden()
            expect(card.locator("img")).to_have_js_property("naturalWidth", SIZE)
        page.get_by_role("button", name="Clear").click()
        expect(page.get_by_role("article")).to_have_count(0)


def test_images_can_be_dropped_and_pasted(visit, server, images, predictor):
    with visit(server, viewport={"width": 360, "height": 500}) as page:
        for kind, image in zip(("drop", "paste"), images, strict=False):
            page.evaluate("scrollTo(0, 10000)")
            page.evaluate(HAND_OVER, [kind, list(image)])
            label = page.get_by_role("article", name=f"{kind}.png").locator(".label")
            expect(label).to_have_text(predictor.predict(image)["label"])
            expect(page.get_by_role("article", name=f"{kind}.png")).to_be_in_viewport()


def test_errors_are_in_words_and_spare_the_other_images(visit, server, images):
    with visit(server) as page:
        files = {"notes": b"Not a picture", "huge": bytes(2**21), "good": images[0]}
        page.set_input_files("#files", [upload(*file) for file in files.items()])
        expect(page.get_by_role("article", name="good").locator(".label")).to_be_visible()
        reply = server.client.post("/v1/predict", files={"file": files["huge"]})
        text = "This is text, not an image. Pick image files."
        for name, words in (("notes", text), ("huge", reply.json()["error"]["message"])):
            card = page.get_by_role("article", name=name)
            expect(card).to_contain_text(words)
            expect(card).to_contain_text("No preview")
            expect(card).not_to_contain_text("curl")

        page.context.set_offline(True)
        page.set_input_files("#files", upload("late", images[0]))
        card = page.get_by_role("article", name="late")
        expect(card).to_contain_text("cannot be reached")
        page.context.set_offline(False)
        card.get_by_role("button", name="Try again").click()
        expect(card.locator(".label")).to_be_visible()


def test_a_request_that_hangs_holds_no_other_image_up(visit, server, images):
    with visit(server) as page:
        hung = []
        page.route("**/predict", lambda route: hung.append(route), times=1)
        with page.expect_request("**/predict"):
            page.set_input_files("#files", upload("stuck", images[0]))
        page.set_input_files("#files", upload("next", images[1]))
        expect(page.get_by_role("article", name="next").locator(".label")).to_be_visible()
        expect(page.get_by_role("article", name="stuck")).to_contain_text("Waiting")
        with page.expect_event("requestfailed"):
            page.get_by_role("button", name="Clear").click()
        hung[0].abort()


def test_on_a_dark_phone_a_key_holder_picks_a_model_and_names_stay_text(visit, locked, images):
    phone = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "color_scheme": "dark"}
    with visit(locked, **phone) as page:
        enter_key(page, "wrong")
        expect(page.get_by_role("alert")).to_contain_text("does not accept")
        enter_key(page, f" {KEY} ")
        expect(page.get_by_label("Model")).to_be_visible()
        page.set_input_files("#files", upload(f"{MARKUP}.png", images[0]))
        expect(page.locator("pre")).to_contain_text('"model": "first"')
        page.get_by_label("Model").select_option("odd")
        expect(page.locator(".label")).to_contain_text(MARKUP)
        expect(page.locator("figcaption")).to_have_text(f"{MARKUP}.png")
        expect(page.locator("img")).to_have_count(1)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        expect(page.locator("body")).to_have_css("background-color", "rgb(18, 21, 26)")

        # Another tab has the cookie but not the key, as has every tab under --open-docs.
        tab = page.context.new_page()
        tab.goto(locked.url)
        enter_key(tab, KEY)
        expect(tab.get_by_label("Model")).to_be_visible()
    assert KEY not in locked.output()


@pytest.mark.parametrize(
    ("needs_key", "route"), [(False, "v2_infer"), (True, "predict_with_model")]
)
def test_the_docs_score_an_image_as_a_trial(visit, server, locked, images, needs_key, route):
    live, trial = traffic(server, "live"), traffic(server, "trial")
    with visit(locked if needs_key else server, "/docs") as page:
        if needs_key:
            enter_key(page, KEY)
        operation = page.locator(f".opblock[id$=-{route}]")
        operation.locator(".opblock-summary-control").click()
        operation.get_by_role("button", name="Try it out").click()
        name = "first" if needs_key else server.client.get("/v1/models").json()["models"][0]["name"]
        operation.get_by_placeholder("name", exact=True).fill(name)
        if route != "v2_infer":
            operation.locator("input[type=file]").set_input_files(upload("a.png", images[0]))
        with page.expect_request(lambda request: request.method == "POST") as sent:
            operation.get_by_role("button", name="Execute").click()
        assert "x-laplace-serve-trial" in sent.value.headers
        expect(operation.locator(".live-responses-table .response")).to_contain_text("ood_p_value")
        expect(operation.locator(".curl")).not_to_contain_text("Trial")
    if not needs_key:
        assert (traffic(server, "live"), traffic(server, "trial")) == (live, trial + 1)


def test_each_example_of_scoring_works_as_it_stands(server, predictor):
    statuses = []
    for path, methods in server.client.get("/openapi.json").json()["paths"].items():
        if "predict" in path or "infer" in path:
            body = methods["post"]["requestBody"]["content"]["application/json"]["schema"]
            address = path.format(name=predictor.name, version=predictor.version)
            statuses.append(server.client.post(address, json=body["examples"][0]).status_code)
    assert statuses == [200] * 6
