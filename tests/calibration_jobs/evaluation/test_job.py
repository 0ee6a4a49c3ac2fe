import errno
import itertools
import json
import os
import re

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, roc_auc_score

from laplace_serve.calibration_jobs import evaluate
from laplace_serve.calibration_jobs.evaluation.report import render_report
from laplace_serve.models import LaplaceServeError, Predictor
from support.browser import browser_page
from support.toy import CLASSES, fit_toy, png, toy_images, toy_logits

IMAGES, LABELS = toy_images(240, seed=5)
ODD = np.random.default_rng(0).normal(128, 22, (40, 16, 16, 3)).clip(0, 255).astype(np.uint8)
MARKUP = "<i id=x>{{ 7*7 }}&amp;\"'"
# The contrast with the page, as WCAG defines it, of the faintest text and the faintest curve.
CONTRASTS = """() => {
  const luminance = colour => colour.match(/[\\d.]+/g).slice(0, 3)
    .map(value => ((value / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, at) => sum + value * [0.2126, 0.7152, 0.0722][at], 0.05);
  const page = luminance(getComputedStyle(document.body).backgroundColor);
  const faintest = (selector, property) => Math.min(...[...document.querySelectorAll(selector)]
    .map(each => luminance(getComputedStyle(each)[property]))
    .map(own => Math.max(own / page, page / own)));
  const text = Math.min(faintest("body *", "color"), faintest("svg text", "fill"));
  return [page, text, faintest("polyline", "stroke")];
}"""


def saved(path, **arrays):
    np.savez(path, **arrays)
    return path


@pytest.fixture
def data(tmp_path):
    return saved(tmp_path / "test.npz", images=IMAGES, labels=LABELS)


@pytest.fixture
def odd(tmp_path):
    return saved(tmp_path / "odd.npz", images=ODD)


def test_figures_are_those_of_the_served_answers(tiny_bundle, data, odd, tmp_path):
    metrics = evaluate(tiny_bundle, data, ood={"odd": odd}, out=tmp_path / "out")
    text = (tmp_path / "out/metrics.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail) == metrics
    predictor = Predictor.load(tiny_bundle)
    usual, unusual = predictor.predict_batch(IMAGES), predictor.predict_batch(ODD)
    served = [sorted(r["top"], key=lambda entry: entry["class_index"]) for r in usual]
    logits = toy_logits(IMAGES).astype(float)
    probabilities = {
        "map": softmax(logits, axis=1),
        "temperature": softmax(logits / predictor.manifest.fitted.baseline_temperature, axis=1),
        "bundle": [[entry["probability"] for entry in top] for top in served],
    }
    for method, each in probabilities.items():
        nll = metrics["methods"][method]["nll"]["value"]
        assert nll == pytest.approx(log_loss(LABELS, each), rel=1e-4)
        wrong = (np.argmax(each, axis=1) != LABELS)[np.argsort(-np.max(each, axis=1))]
        aurc = metrics["methods"][method]["aurc"]["value"]
        assert aurc == pytest.approx(np.mean([wrong[:n].mean() for n in range(1, 241)]), rel=1e-2)
        assert f"<td>{aurc:.4f} <small>" in (tmp_path / "out/report.html").read_text()

    flagged = np.array([r["ood"] for r in usual])
    covered = [CLASSES[c] in r["prediction_set"] for c, r in zip(LABELS, usual, strict=True)]
    assert metrics["flag"]["rate"]["count"] == flagged.sum()
    assert metrics["sets"]["coverage"]["count"] == sum(covered)
    by_class = {row["class_index"]: row["flagged"]["count"] for row in metrics["classes"]}
    assert by_class == {c: flagged[c == LABELS].sum() for c in range(3)}
    truth, found = np.arange(280) >= 240, metrics["ood"]["odd"]["methods"]
    for method, field, sign in (("bundle", "ood_score", 1), ("map", "map_confidence", -1)):
        expected = roc_auc_score(truth, [sign * r[field] for r in usual + unusual])
        assert found[method]["auroc"] == pytest.approx(expected)
    farthest = metrics["scale"][-1]
    assert farthest["bundle"] < 0.99 < min(farthest["map"], farthest["temperature"])
    again = evaluate(tiny_bundle, data, out=tmp_path / "out")
    assert (again["built_in"], again["methods"]) == (metrics["built_in"], metrics["methods"])


def test_a_single_logit_model_is_judged_at_its_decision_threshold(tmp_path):
    bundle = fit_toy(tmp_path, logit_count=1, decision_threshold=0.97)
    images, labels = toy_images(200, seed=6, class_count=2)
    data = saved(tmp_path / "test.npz", images=images, labels=labels)
    plain = evaluate(bundle, data, out=tmp_path / "out")["methods"]["map"]
    positive = expit(toy_logits(images, 1)[:, 0].astype(float))
    assert np.any((positive > 0.97) != (positive > 0.5))
    assert plain["accuracy"]["count"] == np.sum((positive > 0.97) == labels)
    assert plain["nll"]["value"] == pytest.approx(log_loss(labels, positive), rel=1e-4)


def test_unlabelled_data_gives_the_rest(tiny_bundle, odd, tmp_path):
    metrics = evaluate(tiny_bundle, odd, baseline=tiny_bundle, out=tmp_path / "out")
    assert metrics["methods"] is metrics["sets"]["coverage"] is None
    assert sum(row["images"] for row in metrics["classes"]) == 40
    assert metrics["baseline"]["labels"]["changed"] == 0
    assert metrics["baseline"]["old"] == metrics["baseline"]["new"]
    assert {row["verdict"] for row in metrics["baseline"]["verdicts"]} == {"within_noise"}


@pytest.mark.parametrize(
    ("gate", "cause"),
    [
        ({"max_ece": 0.1}, "needs labels"),
        ({"min_auroc": 0.9}, "none was given"),
        ({"max_false_flag_rate": 5}, "from 0 to 1"),
        ({"max_nll": float("nan")}, "0 or more"),
        ({"max_ece": "low"}, "Give a number or None"),
    ],
)
def test_a_gate_that_cannot_be_judged_is_an_error(tiny_bundle, odd, tmp_path, gate, cause):
    with pytest.raises(LaplaceServeError, match=cause):
        evaluate(tiny_bundle, odd, out=tmp_path / "out", **gate)
    assert not (tmp_path / "out").exists()


def test_other_files_are_never_lost(tiny_bundle, data, tmp_path):
    (tmp_path / "metrics.json").write_text('{"loss": 1}')
    with pytest.raises(LaplaceServeError, match="would be lost"):
        evaluate("no bundle is read yet", data, out=tmp_path)
    with pytest.raises(LaplaceServeError, match=r"test\.npz is a file"):
        evaluate("no bundle is read yet", data, out=data / "out")
    (tmp_path / "metrics.json").rename(tmp_path / "mine.json")
    evaluate(tiny_bundle, data, out=tmp_path)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"mine.json", "test.npz", "metrics.json", "report.html"}


def test_a_full_disk_leaves_the_earlier_pair_of_files(
    tiny_bundle, data, odd, tmp_path, monkeypatch
):
    def files():
        return {path.name: path.read_bytes() for path in out.iterdir()}

    def fill_up(_):
        if next(writes):
            raise OSError(errno.ENOSPC, "No space left on device")

    evaluate(tiny_bundle, data, out=(out := tmp_path / "out"))
    earlier, writes = files(), itertools.count()
    monkeypatch.setattr(os, "fsync", fill_up)
    with pytest.raises(LaplaceServeError, match="No space left"):
        evaluate(tiny_bundle, odd, out=out)
    assert files() == earlier


def test_a_baseline_may_have_other_classes_and_preprocessing(tiny_bundle, data, tmp_path):
    old = fit_toy(tmp_path / "old", logit_count=2, std=0.3)
    changes = evaluate(tiny_bundle, data, baseline=old, out=tmp_path / "out")["baseline"]
    before, after = (Predictor.load(each).predict_batch(IMAGES) for each in (old, tiny_bundle))
    pairs = list(zip(before, after, strict=True))
    assert changes["labels"]["changed"] == sum(a["label"] != b["label"] for a, b in pairs) > 0
    assert changes["flags"]["cleared"] == sum(a["ood"] and not b["ood"] for a, b in pairs) > 0
    assert changes["classes"] == {"added": ["slanted"], "removed": []}
    right = np.array([r["class_index"] for r in before]) == LABELS
    assert changes["old"]["accuracy"] == pytest.approx(right.mean())
    [new_class] = [row for row in changes["verdicts"] if row["class"] == "slanted"]
    assert (new_class["old"], new_class["verdict"]) == (0, "better")
    assert "preprocessing" in [row["name"] for row in changes["settings"]]


def test_a_thousand_classes_are_folded(tiny_bundle, data, tmp_path):
    metrics = evaluate(tiny_bundle, data, out=tmp_path / "out")
    metrics["classes"] = metrics["classes"][:1] * 1000
    assert "<summary>985 more classes" in render_report(metrics, [])


def test_the_report_stands_alone_and_shows_names_as_text(tiny_bundle, odd, tmp_path):
    folders = [tmp_path / MARKUP / name for name in (MARKUP, *CLASSES[1:])]
    for number, (image, label) in enumerate(zip(IMAGES[:30], LABELS, strict=False)):
        folders[label].mkdir(parents=True, exist_ok=True)
        (folders[label] / f"{MARKUP}{number}.png").write_bytes(png(image))
    (folders[0] / f"{MARKUP}.png").write_bytes(b"broken")
    data = tmp_path / MARKUP
    bundle = fit_toy(tmp_path, data=data, val=data, classes=[MARKUP, *CLASSES[1:]])
    ood = {MARKUP + "long" * 30: odd}
    metrics = evaluate(bundle, data, ood=ood, baseline=tiny_bundle, max_ece=0, out=tmp_path / "out")
    assert (metrics["data"]["images"], len(metrics["data"]["skipped"])) == (30, 1)
    right = toy_logits(IMAGES[:30]).argmax(axis=1) == LABELS[:30]
    assert metrics["methods"]["bundle"]["accuracy"]["count"] == right.sum()

    sets = metrics["sets"] | {"promised": 0.9}
    for value, interval, answer, verdict in [
        (0.92, [0.85, 0.95], "Yes.", "Kept"),
        (0.88, [0.85, 0.95], "Yes, within noise.", "Missed, within noise"),
        (0.8, [0.7, 0.89], "No.", "Broken"),
        (None, None, "Not known.", "Not checked"),
    ]:
        sets["coverage"] = value and {"value": value, "interval": interval}
        report = render_report(metrics | {"sets": sets}, [])
        assert f">{answer}</b>" in report.partition("Are the promises kept?")[2]
        assert re.search(f"Prediction set holds.*<td>{verdict}</td>", report)

    address, requests, complaints = (tmp_path / "out/report.html").as_uri(), [], []
    with browser_page() as page:
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(address)
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert not complaints
        assert page.locator("script, i").count() == 0
        for part in (".classes", "#detection", ".verdicts", "#baseline", "#warnings", ".skipped"):
            assert MARKUP in page.locator(part).first.text_content()
        assert page.locator("svg").count() == 3 + 7
        assert page.evaluate("[...document.images].map(each => each.naturalWidth)") == [16] * 32
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        for width in (1280, 390, 320):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            # Wide tables scroll by themselves, but a verdict must show without that.
            verdicts = page.locator(".judged td:last-child")
            edges = verdicts.evaluate_all("all => all.map(td => td.getBoundingClientRect().right)")
            assert 0 < min(edges) <= max(edges) <= width
            missed_gate = page.locator(".missed .bad").first.bounding_box()
            assert missed_gate["y"] < 400
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            background, text, curves = page.evaluate(CONTRASTS)
            assert (background < 0.2) == (scheme == "dark")
            assert text >= 4.5
            assert curves >= 3
