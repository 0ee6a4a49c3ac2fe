"""Shift-aware bundles and the decision, from `fit` to a result."""

import csv
import json

import numpy as np
import pyarrow.parquet
import pytest

from laplace_serve.calibration_jobs import fit, score
from laplace_serve.calibration_jobs.fitting.settings import fit_settings
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.models.bundle.bundle import read_bundle, read_manifest
from support.command import run
from support.toy import fit_toy, toy_images, write_toy

CLEAN, LABELS = toy_images(600, seed=7)
DARK = CLEAN // 12
NOISE = np.random.default_rng(0).integers(0, 256, CLEAN.shape, np.uint8)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return fit_toy(tmp_path_factory.mktemp("aware"), val_count=600, max_error=0.15)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return fit_toy(tmp_path_factory.mktemp("plain"), val_count=600, shift_aware=False)


def column(results, field):
    return np.array([result[field] for result in results])


def test_unusual_images_lose_confidence_and_gain_classes_but_keep_their_ranking(bundle, plain):
    aware, before = (Predictor.load(each).predict_batch(NOISE) for each in (bundle, plain))
    assert column(aware, "confidence").mean() < column(before, "confidence").mean() - 0.1
    for new, old in zip(aware, before, strict=True):
        assert [each["label"] for each in new["top"]] == [each["label"] for each in old["top"]]
        assert new["confidence"] <= old["confidence"]
        assert set(new["prediction_set"]) >= set(old["prediction_set"])
    sizes = [sum(len(result["prediction_set"]) for result in each) for each in (aware, before)]
    assert sizes[0] > sizes[1]


def test_most_ordinary_images_keep_their_confidence(bundle, plain):
    aware, before = (Predictor.load(each).predict_batch(CLEAN) for each in (bundle, plain))
    assert np.median(column(before, "confidence") - column(aware, "confidence")) < 0.005


@pytest.mark.parametrize("rate", [None, 0.01, 0.3])
def test_an_image_is_accepted_if_confident_and_flagged_by_neither_bundle_nor_caller(bundle, rate):
    predictor = Predictor.load(bundle)
    results = predictor.predict_batch([*CLEAN, *DARK[:50]], false_flag_rate=rate)
    confident = column(results, "confidence") >= predictor.manifest.fitted.accept_threshold
    expected = confident & (column(results, "ood_p_value") > max(rate or 0, 0.05))
    assert column(results, "decision").tolist() == np.where(expected, "accept", "review").tolist()
    assert expected.mean() > 0.4
    assert [bool(result["ood_reasons"]) for result in results] == column(results, "ood").tolist()


def test_without_the_two_options_a_bundle_still_gives_reasons(plain):
    result = Predictor.load(plain).predict(DARK[0])
    assert (result["decision"], result["ood_reasons"][0]) == (None, "darker")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"structure": "diag"}, True),
        ({"link": "mc"}, False),
        ({"prior": "mmc"}, False),
        ({"prior": "2.5"}, False),
        ({"link": "probit", "shift_aware": True}, True),
    ],
)
def test_the_papers_settings_stay_the_papers_unless_asked(options, expected):
    assert fit_settings(options, None).shift_aware is expected


def test_like_inherits_both_options(bundle, plain):
    aware, before = read_manifest(bundle), read_manifest(plain)
    assert fit_settings({}, aware) == aware.settings
    assert not fit_settings({}, before).shift_aware
    assert not fit_settings({"link": "mc"}, aware).shift_aware
    assert fit_settings({"shift_aware": True}, before).shift_aware


@pytest.mark.parametrize("options", [{"link": "mc"}, {"ood_score": "peak"}, {"per_class": True}])
def test_other_settings_can_be_shift_aware(options, tmp_path):
    predictor = Predictor.load(fit_toy(tmp_path, shift_aware=True, **options))
    assert predictor.head.moderation.weights.any()
    assert 1 / 3 <= predictor.predict(NOISE[0])["confidence"] < 1


def test_the_pixels_signal_works_alone_at_the_promised_rate(tmp_path):
    predictor = Predictor.load(fit_toy(tmp_path, val_count=1000, ood_score="pixels"))
    assert 0.03 < column(predictor.predict_batch(CLEAN), "ood").mean() < 0.07
    assert column(predictor.predict_batch(DARK), "ood").all()


def test_too_small_a_validation_set_is_refused_before_the_model_is_read(tmp_path):
    arguments = write_toy(tmp_path) | {"model": "missing.onnx", "out": tmp_path / "bundle"}
    with pytest.raises(LaplaceServeError, match=r"--max-error 0\.01 needs at least 243 .* 200"):
        fit(**arguments, max_error=0.01)


def test_a_promise_that_cannot_be_proven_is_not_made(tmp_path):
    predictor = Predictor.load(fit_toy(tmp_path, max_error=0.02))
    assert "Every image will go to review" in predictor.manifest.validation.warnings[0]
    assert set(column(predictor.predict_batch(CLEAN), "decision")) == {"review"}


def test_a_promise_on_repeated_images_comes_with_a_warning(bundle, tmp_path):
    assert read_manifest(bundle).validation.warnings == ()
    arguments, rows = write_toy(tmp_path), np.arange(200) % 40
    np.savez(arguments["val"], images=CLEAN[rows], labels=LABELS[rows])
    warnings = fit(**arguments, out=tmp_path / "b", max_error=0.3).validation.warnings
    assert "are only 40 different pictures or groups" in warnings[-1]


@pytest.mark.parametrize("options", [{}, {"max_far_confidence": 0.9}])
def test_sets_do_not_depend_on_batch_mates(options, tmp_path):
    predictor = Predictor.load(fit_toy(tmp_path, logit_count=2, val_count=100, **options))
    together = [result["prediction_set"] for result in predictor.predict_batch(CLEAN[:300])]
    assert [predictor.predict(image)["prediction_set"] for image in CLEAN[:300]] == together


def test_inspect_prints_the_share_that_the_validation_images_get(bundle):
    images = np.load(bundle.parent / "inputs" / "val.npz")["images"]
    share = np.mean(column(Predictor.load(bundle).predict_batch(images), "decision") == "accept")
    budgets, shown = read_bundle(bundle).head.budgets, run("inspect", bundle).stdout
    assert budgets.shares[-1] == pytest.approx(share, abs=0.002)
    assert f"accepts {budgets.shares[-1]:.1%}" in shown
    assert ["0.01", "none", "can", "be", "proven", "0.0%"] in map(str.split, shown.splitlines())


def test_score_writes_decisions_and_reasons_and_ends_with_the_estimate(bundle, tmp_path):
    np.savez(tmp_path / "clean.npz", images=CLEAN)
    np.savez(tmp_path / "dark.npz", images=DARK)
    clean = score(bundle, tmp_path / "clean.npz", out=tmp_path / "clean.parquet")
    rows = pyarrow.parquet.read_table(tmp_path / "clean.parquet").to_pylist()
    assert clean.accepted == np.sum(column(rows, "decision") == "accept") > 0
    accuracy = np.mean(column(rows, "class_index") == LABELS)
    assert clean.estimated_accuracy["low"] < accuracy < clean.estimated_accuracy["high"]

    shown = run("score", bundle, tmp_path / "dark.npz", "--out", tmp_path / "dark.csv").stdout
    with (tmp_path / "dark.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {(row["decision"], json.loads(row["ood_reasons"])[0]) for row in rows} == {
        ("review", "darker")
    }
    estimate = int(shown.splitlines()[-1].removeprefix("Estimated accuracy: about ").split("%")[0])
    assert estimate < 100 * accuracy - 20
