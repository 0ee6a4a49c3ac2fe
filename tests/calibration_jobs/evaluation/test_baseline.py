"""Verdicts against a baseline, and the gate on them."""

from dataclasses import replace

import numpy as np
import pytest

from laplace_serve.calibration_jobs import evaluate, recalibrate, update
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.models.bundle.bundle import read_bundle, write_bundle
from support.toy import CLASSES, fit_toy, png, toy_images, toy_logits

IMAGES, LABELS = toy_images(600, seed=5)
ODD = np.random.default_rng(0).normal(128, 26, (200, 16, 16, 3)).clip(0, 255).astype(np.uint8)


@pytest.fixture
def compared(tmp_path):
    def run(new, old, **labels):
        np.savez(tmp_path / "test.npz", images=IMAGES, **labels)
        np.savez(tmp_path / "odd.npz", images=ODD[:100])
        options = {"ood": {"odd": tmp_path / "odd.npz"}, "out": tmp_path / "out"}
        return evaluate(new, tmp_path / "test.npz", baseline=old, no_worse=True, **options)

    return run


def refit(folder, images, labels, **options):
    np.savez(folder / "fresh.npz", images=images, labels=labels, classes=CLASSES)
    return fit_toy(folder, val=folder / "fresh.npz", **options)


def verdicts(metrics):
    return {(row["figure"], row["set"]): row for row in metrics["baseline"]["verdicts"]}


def test_lost_accuracy_and_detection_lead_and_fail(tiny_bundle, compared, tmp_path):
    # Outliers among the validation images, and a normalisation that the network never had.
    images = np.concatenate([toy_images(200, seed=8)[0][:120], ODD[120:]])
    labels = toy_logits(127.5 + (images - 127.5) * 0.25 / 0.6).argmax(axis=1)  # or `fit` stops
    bad = refit(tmp_path, images, labels, std=0.6)
    metrics = compared(bad, tiny_bundle, labels=LABELS)
    old, new = (Predictor.load(each) for each in (tiny_bundle, bad))
    right = [
        np.mean([r["class_index"] for r in each.predict_batch(IMAGES)] == LABELS)
        for each in (old, new)
    ]
    caught = [np.mean([r["ood"] for r in each.predict_batch(ODD[:100])]) for each in (old, new)]
    assert metrics["summary"][0].startswith(f"Worse than toy {old.version} in ")
    assert metrics["summary"][0].split(": ")[1].split("; ")[:2] == [
        "accuracy fell from {:.1%} to {:.1%}".format(*right),
        "detection of odd fell from {:.1%} to {:.1%}".format(*caught),
    ]
    assert not metrics["passed"]
    report = (tmp_path / "out/report.html").read_text("utf-8")
    assert report.index("accuracy fell from") < report.index("0 of 1 gate passed")

    forth, back = verdicts(metrics), verdicts(compared(tiny_bundle, bad, labels=LABELS))
    worse = {key for key, row in forth.items() if row["verdict"] == "worse"}
    assert worse == {key for key, row in back.items() if row["verdict"] == "better"}
    assert metrics["gates"][0]["value"] == len(worse)


def test_a_refit_on_fresh_validation_images_passes(tiny_bundle, compared, tmp_path):
    metrics = compared(refit(tmp_path, *toy_images(200, seed=8)), tiny_bundle, labels=LABELS)
    assert metrics["passed"]
    assert metrics["summary"][0].startswith("Nothing is clearly worse")
    assert sum(row["old"] != row["new"] for row in verdicts(metrics).values()) > 10


def test_a_changed_setting_is_no_luck_of_the_validation_set(tiny_bundle, compared, tmp_path):
    metrics = compared(fit_toy(tmp_path, false_flag_rate=0.1, max_error=0.25), tiny_bundle)
    row = verdicts(metrics)["false_flag_rate", None]
    assert row["verdict"] == "worse"
    assert row["noise"] < 0.05
    assert not metrics["passed"]
    summary = " ".join(metrics["summary"])
    assert "Accuracy, calibration and set coverage are not compared" in summary
    assert "Decisions are not compared: only the new bundle" in summary


def test_the_gate_needs_a_baseline(tmp_path):
    with pytest.raises(LaplaceServeError, match=r"--no-worse .* Add --baseline"):
        evaluate("no bundle is read yet", "nor any data", out=tmp_path, no_worse=True)


def test_a_bundle_that_lost_a_class_or_its_decisions_fails(tmp_path):
    old, new = fit_toy(tmp_path / "old", max_error=0.25), fit_toy(tmp_path, logit_count=2)
    data = IMAGES[LABELS < 2][:60], LABELS[LABELS < 2][:60]
    metrics = evaluate(new, data, baseline=old, no_worse=True, out=tmp_path / "out")
    assert not metrics["passed"]
    lead = "the class 'slanted' is gone; the decision to accept or review is gone"
    assert lead in metrics["summary"][0]


def test_two_classes_with_one_name_stay_apart(tiny_bundle, tmp_path):
    bundle = read_bundle(tiny_bundle)
    for name, third in (("old", "jay"), ("new", "wren")):
        manifest = bundle.manifest.model_copy(update={"classes": ("crane", "crane", third)})
        write_bundle(replace(bundle, manifest=manifest), tmp_path / name)
    data = IMAGES[LABELS < 2][:60], LABELS[LABELS < 2][:60]
    found = evaluate(tmp_path / "new", data, baseline=tmp_path / "old", out=tmp_path / "out")
    old, new = (found["baseline"][side] for side in ("old", "new"))
    assert (old["accuracy"], old["nll"]) == (new["accuracy"], new["nll"])


def write_export(folder, images, labels, sources):
    folder.mkdir()
    for at, image in enumerate(images):
        (folder / f"{at}.png").write_bytes(png(image))
    for table, column, cells in (("labels", "label", labels), ("details", "source", sources)):
        rows = "".join(f"{at}.png,{cell}\n" for at, cell in enumerate(cells))
        (folder / f"{table}.csv").write_text(f"path,{column}\n{rows}")
    return folder


def test_a_source_s_head_is_wrong_on_a_class_that_only_the_bundle_s_own_has(tiny_bundle, tmp_path):
    recalibrate(tiny_bundle, (IMAGES[:60], LABELS[:60]), out=tmp_path / "old", source="dock")
    images = np.concatenate([IMAGES[:90], ODD[:30]])
    names = [CLASSES[label] for label in LABELS[:90]] + ["noise"] * 30
    update(tmp_path / "old", (images, names), out=tmp_path / "new", new_classes=["noise"])
    export = write_export(tmp_path / "export", ODD[30:60], ["noise"] * 30, ["dock"] * 30)
    metrics = evaluate(tmp_path / "new", export, baseline=tmp_path / "old", out=tmp_path / "out")
    accuracy = verdicts(metrics)["accuracy", None]
    assert (accuracy["images"], accuracy["old"], accuracy["new"]) == (30, 0, 0)


def test_a_class_that_only_a_source_s_head_has_costs_no_labels(tiny_bundle, tmp_path):
    images = np.concatenate([IMAGES[:30], ODD[:30]])
    names = [CLASSES[label] for label in LABELS[:30]] + ["noise"] * 30
    export = write_export(tmp_path / "export", images, names, ["dock"] * 60)
    update(tiny_bundle, (images, names), out=tmp_path / "new", source="dock", new_classes=["noise"])
    metrics = evaluate(tmp_path / "new", export, baseline=tiny_bundle, out=tmp_path / "out")
    accuracy = verdicts(metrics)["accuracy", None]
    assert (accuracy["images"], accuracy["verdict"]) == (60, "better")
    assert metrics["data"]["labelled"] == 30  # for the figures of the bundle's own head


def test_none_of_these_is_an_error_if_accepted_and_never_a_false_flag(tmp_path):
    bundle, images = fit_toy(tmp_path, max_error=0.25), np.concatenate([IMAGES[:80], ODD[:5]])
    names = [CLASSES[label] for label in LABELS[:60]] + [""] * 25
    export = write_export(tmp_path / "export", images, names, [""] * 85)
    rows = "".join(f"{at}.png,,{not name}\n" for at, name in enumerate(names))
    (export / "details.csv").write_text(f"path,source,none_of_these\n{rows}")
    metrics = evaluate(bundle, export, baseline=bundle, out=tmp_path / "out")

    results = [Predictor.load(bundle).predict(image) for image in images]
    wrong = [
        x["label"] != y for x, y in zip(results, names, strict=True) if x["decision"] == "accept"
    ]
    assert len(wrong) > 60
    assert metrics["decision"]["errors"]["count"] == sum(wrong)
    assert verdicts(metrics)["accepted_errors", None]["new"] == pytest.approx(np.mean(wrong))
    false_flags = pytest.approx(np.mean([each["ood"] for each in results[:60]]))
    assert metrics["flag"]["rate"]["value"] == false_flags
    assert metrics["baseline"]["old"]["false_flag_rate"] == false_flags
    assert verdicts(metrics)["false_flag_rate", None]["new"] == false_flags
    assert (metrics["data"]["labelled"], metrics["baseline"]["labelled"]) == (60, 85)
    assert "“none of these” counts as wrong" in (tmp_path / "out/report.html").read_text()


def test_larger_sets_are_not_worse_where_the_old_ones_missed_their_coverage(tiny_bundle, tmp_path):
    labels = np.where(np.arange(len(LABELS)) % 3, LABELS, (LABELS + 1) % len(CLASSES))
    recalibrate(tiny_bundle, (IMAGES[:150], labels[:150]), out=tmp_path / "new")
    data = IMAGES[150:], labels[150:]
    metrics = evaluate(tmp_path / "new", data, baseline=tiny_bundle, out=tmp_path / "out")
    old, new = (metrics["baseline"][side] for side in ("old", "new"))
    assert old["coverage"] < 0.8 < new["coverage"]
    assert new["mean_set_size"] > old["mean_set_size"] + 0.5
    assert ("mean_set_size", None) not in verdicts(metrics)


def test_each_source_of_an_export_is_answered_by_its_head_and_judged(tiny_bundle, tmp_path):
    recalibrate(tiny_bundle, (IMAGES[:60] // 3, LABELS[:60]), out=tmp_path / "new", source="dock")
    names, sources = [CLASSES[label] for label in LABELS[100:300]], ["dock", *["gate"] * 3, "belt"]
    export = write_export(tmp_path / "export", IMAGES[100:300], names, sources * 40)
    options = {"baseline": tiny_bundle, "no_worse": True, "out": tmp_path / "out"}
    metrics = evaluate(tmp_path / "new", export, **options)
    assert verdicts(metrics)["false_flag_rate", "source dock"]["verdict"] == "worse"
    assert {row["source"] for row in metrics["baseline"]["verdicts"]} == {None, "dock"}
    assert not metrics["passed"]
    summary = evaluate(tmp_path / "new", (IMAGES[:30], LABELS[:30]), **options)["summary"]
    assert "The answers to 'dock' have changed and are not compared" in " ".join(summary)
