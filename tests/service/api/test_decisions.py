"""`decision` and `ood_reasons` wherever results go, also in what was stored without them."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from typing import get_args

import pytest
from playwright.sync_api import expect

from laplace_serve.models import Predictor
from laplace_serve.models.base.choices import Reason, ReviewReason
from support import jobs, release
from support.browser import browser_page
from support.server import PATIENCE, running_server
from support.tensors import LENGTH, files_message, outputs_of
from support.toy import png, toy_images


@pytest.fixture(scope="module")
def bundle(deciding_bundle):
    return deciding_bundle


@pytest.fixture(scope="module")
def server(bundle):
    options = ("--flagged-dir", bundle.parent / "flagged", "--state-dir", bundle.parent / "state")
    with running_server(bundle, *options) as server:
        yield server
        assert "Traceback" not in server.output()


@pytest.fixture(scope="module")
def files(bundle):
    """An image that is accepted, one that is ordinary but doubtful, and a dark one."""
    pictures = toy_images(200)[0]
    results = Predictor.load(bundle, device="cpu").predict_batch(pictures)
    usual = [
        (r["confidence"], png(p)) for r, p in zip(results, pictures, strict=True) if not r["ood"]
    ]
    return {"sure": max(usual)[1], "doubtful": min(usual)[1], "dark": png(pictures[0] // 8)}


@pytest.fixture(scope="module")
def answers(server, files):
    form = [("files", file) for file in files.items()]
    results = server.client.post("/v1/predict/batch?source=gate", files=form).json()["results"]
    return verdicts(results)


def verdicts(results):
    return [(each["decision"], each["ood_reasons"]) for each in results]


def csv_verdicts(content):
    rows = csv.DictReader(io.StringIO(content.decode("utf-8-sig")))
    return [(row["decision"], json.loads(row["ood_reasons"] or "null")) for row in rows]


def test_v1_accepts_only_the_sure_image_and_counts_what_it_said(server, answers):
    assert answers[:2] == [("accept", []), ("review", [])]
    assert (answers[2][0], "darker" in answers[2][1]) == ("review", True)
    for decision, count in Counter(decision for decision, _ in answers).items():
        labels = {"source": "gate", "decision": decision}
        assert server.metric("laplace_serve_decisions_total", **labels) == count
    assert server.client.get("/v1/models/toy").json()["max_error"] == 0.1


@pytest.mark.parametrize("binary", [False, True])
def test_v2_says_the_same_and_never_accepts_a_failed_image(server, files, answers, binary):
    head, tensor = files_message([*files.values(), b""], parameters={"binary_data_output": binary})
    headers = {LENGTH: str(len(head))}
    reply = server.client.post("/v2/models/toy/infer", content=head + tensor, headers=headers)
    outputs = outputs_of(reply)
    given = zip(outputs["decision"], map(json.loads, outputs["ood_reasons"]), strict=True)
    assert list(given) == [*answers, ("review", [])]


def test_a_job_says_the_same_in_both_formats(server, files, answers):
    path = jobs.submit(server, jobs.numbered([b"broken", *files.values()]))
    jobs.ended(server, path)
    assert verdicts(jobs.results(server, path)[1:]) == answers
    assert "content-length" in server.client.get(f"{path}/results").headers
    table = server.client.get(f"{path}/results?format=csv").content
    assert csv_verdicts(table) == [("", None), *answers]


def test_the_flagged_store_and_its_export_say_the_same(server, answers):
    entries = server.client.get("/v1/flagged?source=gate").json()["images"]
    assert verdicts(entry["result"] for entry in entries) == answers[2:]
    export = zipfile.ZipFile(io.BytesIO(server.client.get("/v1/flagged.zip?source=gate").content))
    assert csv_verdicts(export.read("details.csv")) == answers[2:]


def test_the_pages_say_it_in_words(server, files, answers):
    expect.set_options(timeout=PATIENCE * 1000)
    uploads = [{"name": k, "mimeType": "image/png", "buffer": file} for k, file in files.items()]
    with browser_page() as page:
        page.goto(server.url)
        page.set_input_files("#files", uploads)
        expect(page.locator(".decision")).to_contain_text(
            ["Accepted. Confident enough", "Needs review. Not confident", "Needs review. A flagged"]
        )
        expect(page.locator(".decision").first).to_contain_text("10.0%")
        expect(page.locator(".reasons")).to_have_text(["", "", re.compile("Darker than usual")])
        page.goto(f"{server.url}/flagged")
        expect(page.locator("figure").first).to_contain_text(re.compile("Darker.*\nNeeds review"))
        in_words = "async (result) => (await import('./static/words.js')).reasonsInWords(result)"
        words = page.evaluate(in_words, {"ood_reasons": list(get_args(Reason))})
        assert words.count(".") == len(get_args(Reason))
        in_words = in_words.replace("reasonsInWords", "reviewInWords")
        words = {page.evaluate(in_words, {"review_reason": r}) for r in get_args(ReviewReason)}
        assert len(words - {""}) == len(get_args(ReviewReason))


def test_what_the_release_stored_is_served_with_both_fields(tmp_path):
    with release.serve(release.unpack(tmp_path)) as server:
        server.client.headers["X-API-Key"] = release.KEY
        results = [each["result"] for each in server.client.get("/v1/flagged").json()["images"]]
        assert len(results) == 3
        for job in server.client.get("/v1/jobs").json()["jobs"]:  # One of them is half done.
            answers = release.job_answers(server, job["id"])
            assert len(answers["results"]) == answers["job"]["progress"]["done"]
            scored = [each for each in answers["results"] if "error" not in each]
            assert [answers["csv"][each["input"]]["ood_reasons"] for each in scored] == [
                each["ood_reasons"] for each in scored
            ]
            results += scored
        assert verdicts(results) == [(None, ["unfamiliar_content"] * r["ood"]) for r in results]

        form = [("files", image) for image in release.IMAGES * 10]
        server.client.post("/v1/predict/batch", files=form).raise_for_status()
        drift = server.client.get("/v1/models/toy/drift").json()
        assert (drift["images"], drift["estimated_accuracy"]) == (30, None)
        assert drift["ood_reasons"] == {"unfamiliar_content": drift["flags"]}
        for name in ("decisions_total", "squared_confidence_total", "accuracy_estimator_slope"):
            assert server.metric(f"laplace_serve_{name}") is None
