import numpy as np

from laplace_serve.calibration_jobs import recalibrate
from laplace_serve.calibration_jobs.recalibration import comparison
from support.toy import toy_images


def test_no_image_is_judged_by_a_calibration_on_it_or_its_copies(
    tiny_bundle, tmp_path, monkeypatch
):
    images, labels = toy_images(60, seed=5)
    np.savez(tmp_path / "val.npz", images=images, labels=labels)
    tuned, judged = [], []
    calibrate, answers_of = comparison.calibrate, comparison.answers_of

    def calibrating(statistics, rows, labels, settings, pixels, spoiled):
        # A copy of a held-out image would have no original here, or one with another label.
        assert labels[spoiled.plan.originals].tolist() == spoiled.examples.labels.tolist()
        tuned.append({row.tobytes() for row in rows.load().features})
        return calibrate(statistics, rows, labels, settings, pixels, spoiled)

    def judging(head, examples, rate):
        judged.append({row.tobytes() for row in examples.rows.load().features})
        return answers_of(head, examples, rate)

    monkeypatch.setattr(comparison, "calibrate", calibrating)
    monkeypatch.setattr(comparison, "answers_of", judging)
    result = recalibrate(tiny_bundle, tmp_path / "val.npz", out=tmp_path / "new")
    assert [(len(a), len(a & b)) for a, b in zip(tuned, judged, strict=True)] == [(48, 0)] * 5
    assert len(set().union(*judged)) == result.manifest.validation.images == 60


def test_groups_and_repeated_pictures_stay_in_one_fold():
    pixels = np.random.default_rng(0).random((40, 3))
    folds = comparison.draw_folds(np.vstack([pixels, pixels]), None)
    assert folds[:40].tolist() == folds[40:].tolist()
    assert np.bincount(folds).tolist() == [16] * 5
    folds = comparison.draw_folds(pixels, [f"lot {at % 10}" for at in range(40)])
    assert folds.tolist() == folds[:10].tolist() * 4
    assert np.bincount(folds).tolist() == [8] * 5
