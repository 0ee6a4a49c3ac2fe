"""The decision, the estimated accuracy and the reasons, against the answers that are served."""

import re
from collections import Counter

import numpy as np
import pytest
from scipy.stats import binomtest

from laplace_serve.calibration_jobs import evaluate
from laplace_serve.calibration_jobs.evaluation import job
from laplace_serve.calibration_jobs.evaluation.report import render_report
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.models.head.head import NEVER
from support.toy import fit_toy, toy_images

IMAGES, LABELS = toy_images(240, seed=5)
DARK = IMAGES[:40] // 10
MIXED = np.concatenate([DARK[:10], IMAGES[:30]])


@pytest.fixture(scope="module")
def deciding_bundle(tmp_path_factory):
    # With 200 validation images, one test image decides whether the sets keep their promise.
    return fit_toy(tmp_path_factory.mktemp("deciding"), val_count=500, max_error=0.25)


@pytest.fixture
def evaluated(tmp_path):
    def run(bundle, arrays, **options):
        np.savez(tmp_path / "test.npz", **arrays)
        return evaluate(bundle, tmp_path / "test.npz", out=tmp_path / "out", **options)

    return run


def column(results, field):
    return np.array([result[field] for result in results])


def test_figures_are_those_of_the_served_answers(deciding_bundle, evaluated, tmp_path):
    np.savez(tmp_path / "mixed.npz", images=MIXED)
    old = fit_toy(tmp_path / "old", max_error=0.4, false_flag_rate=0.2, shift_aware=False)
    metrics = evaluated(
        deciding_bundle,
        {"images": IMAGES, "labels": LABELS},
        ood={"mixed": tmp_path / "mixed.npz"},
        baseline=old,
        max_error=0.25,
    )
    predictor = Predictor.load(deciding_bundle)
    usual, unusual = predictor.predict_batch(IMAGES), predictor.predict_batch(MIXED)

    accepted = column(usual, "decision") == "accept"
    wrong = (column(usual, "class_index") != LABELS)[accepted]
    decision = metrics["decision"]
    assert decision["promised"] == 0.25
    assert decision["threshold"] <= column(usual, "confidence")[accepted].min()
    assert 0 < decision["accepted"]["count"] == decision["labelled"] == accepted.sum() < 240
    assert decision["errors"]["value"] == metrics["gates"][0]["value"] == wrong.mean() > 0
    exact = binomtest(int(wrong.sum()), len(wrong)).proportion_ci()
    assert decision["errors"]["interval"] == pytest.approx(exact)
    assert metrics["passed"]
    assert not metrics["warnings"]
    # Outliers are judged one by one, as they come among usual images.
    is_sure = column(unusual, "confidence") >= decision["threshold"]
    slipped = np.sum(is_sure & ~column(unusual, "ood"))
    assert metrics["ood"]["mixed"]["accepted"]["count"] == slipped > 0

    squares = np.sum(column(usual, "confidence") ** 2)
    expected = predictor.manifest.accuracy_estimator.estimate(
        240, squares, Counter(column(usual, "class_index"))
    )
    assert metrics["estimated_accuracy"] == pytest.approx(expected)

    for section, results in ((metrics["flag"], usual), (metrics["ood"]["mixed"], unusual)):
        served = Counter(reason for result in results for reason in result["ood_reasons"])
        assert +Counter(section["reasons"]) == served
    assert metrics["ood"]["mixed"]["reasons"]["darker"] >= 10

    before = column(Predictor.load(old).predict_batch(IMAGES), "decision") == "accept"
    changes = metrics["baseline"]
    assert changes["decisions"]["now_accepted"] == np.sum(accepted & ~before) > 0
    assert changes["decisions"]["now_reviewed"] == np.sum(before & ~accepted)
    assert changes["old"]["accepted"] == before.mean()
    judged = {(row["figure"], row["set"]): row for row in changes["verdicts"]}
    for (figure, name), row in judged.items():
        is_listed = figure not in ("unusual_accepted", "confidence_brier") and not row["class"]
        for side in ("old", "new") if is_listed else ():
            figures = changes[side]["built_in" if row["built_in"] else "ood"].get(name)
            assert row[side] == pytest.approx((figures or changes[side])[figure])
    assert judged["accepted_errors", None]["new"] == wrong.mean()
    assert judged["unusual_accepted", "mixed"]["new"] == slipped / len(MIXED)

    report = (tmp_path / "out/report.html").read_text("utf-8")
    flagged = sorted((r for r in usual if r["ood"]), key=lambda r: -r["ood_score"])[:16]
    captions = [", ".join(r["ood_reasons"]).replace("_", " ") for r in flagged]
    assert re.findall("⚑ ([^<]*)", report)[: len(captions)] == captions != []
    assert (
        f"{expected['value']:.1%}" in report.partition('id="estimate"')[2].partition("</table")[0]
    )


def test_labels_that_changed_meaning_break_the_promise_and_the_estimate(deciding_bundle, evaluated):
    arrays = {"images": IMAGES, "labels": (LABELS + 1) % 3}
    metrics = evaluated(deciding_bundle, arrays, max_error=0.25)
    assert not metrics["passed"]
    promise, estimate, *_ = metrics["warnings"]
    assert "wrong clearly more often than promised" in promise
    assert "without labels is clearly too high" in estimate


def test_unlabelled_data_gets_the_estimate_and_the_share_accepted(deciding_bundle, evaluated):
    metrics = evaluated(deciding_bundle, {"images": MIXED})
    estimate = metrics["estimated_accuracy"]
    assert estimate["low"] < estimate["value"] < estimate["high"]
    assert f"estimated at about {estimate['value']:.0%}" in metrics["summary"][1]
    assert metrics["decision"]["accepted"]["count"] > 0
    assert (metrics["decision"]["labelled"], metrics["decision"]["errors"]) == (0, None)
    assert "is not checked" in metrics["summary"][2]


def test_a_few_dark_images_get_no_estimate_and_none_is_accepted(deciding_bundle, evaluated):
    arrays = {"images": DARK[:29], "labels": LABELS[:29]}
    with pytest.raises(LaplaceServeError, match="accepts none of the 29 labelled images"):
        evaluated(deciding_bundle, arrays, max_error=1)
    metrics = evaluated(deciding_bundle, arrays)
    assert metrics["estimated_accuracy"] is metrics["decision"]["errors"] is None
    assert "takes 30 images" in metrics["summary"][1]
    assert "because the images changed (source_changed, mostly: darker)" in metrics["warnings"][0]
    assert "No image is accepted" in metrics["warnings"][1]
    assert "<small>threshold 0" in render_report(metrics, [])
    metrics["decision"]["threshold"] = NEVER
    assert "<small>no threshold is proven" in render_report(metrics, [])


def test_the_gate_is_refused_before_scoring(deciding_bundle, tiny_bundle, evaluated, monkeypatch):
    monkeypatch.setattr(job.Run, "of", pytest.fail)
    with pytest.raises(LaplaceServeError, match="needs labels"):
        evaluated(deciding_bundle, {"images": IMAGES}, max_error=0.1)
    with pytest.raises(LaplaceServeError, match=r"makes no decision.*fit --max-error"):
        evaluated(tiny_bundle, {"images": IMAGES, "labels": LABELS}, max_error=0.1)


def test_a_plain_bundle_has_no_estimate_and_no_decision(deciding_bundle, evaluated, tmp_path):
    plain = fit_toy(tmp_path, shift_aware=False)
    metrics = evaluated(plain, {"images": MIXED}, baseline=deciding_bundle)
    assert metrics["estimated_accuracy"] is metrics["decision"] is None
    assert metrics["built_in"]["noise"]["accepted"] is metrics["baseline"]["decisions"] is None
    lead, *rest = metrics["summary"]
    assert "the decision to accept or review is gone" in lead
    assert not re.search("estimat|accept", " ".join(rest), re.IGNORECASE)
