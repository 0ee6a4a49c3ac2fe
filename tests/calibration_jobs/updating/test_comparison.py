import numpy as np

from laplace_serve.calibration_jobs import recalibrate
from laplace_serve.calibration_jobs.updating import comparison, job
from laplace_serve.models.base.backbone import Activations
from support.toy import toy_images


def test_no_image_is_judged_by_a_calibration_on_it_or_its_copies(
    tiny_bundle, tmp_path, monkeypatch
):
    images, labels = toy_images(60, seed=5)
    np.savez(tmp_path / "val.npz", images=images, labels=labels)
    tuned, judged = [], []
    calibrate, answers_of = job.calibrate, comparison.answers_of

    def calibrating(statistics, rows, labels, settings, pixels, spoiled, folds):
        # A copy of a held-out image would have no original here, or one with another label.
        assert labels[spoiled.plan.originals].tolist() == spoiled.examples.labels.tolist()
        tuned.append({row.tobytes() for row in rows.load().features})
        return calibrate(statistics, rows, labels, settings, pixels, spoiled, folds)

    def judging(head, examples, rate):
        judged.append({row.tobytes() for row in examples.rows.load().features})
        return answers_of(head, examples, rate)

    monkeypatch.setattr(job, "calibrate", calibrating)
    monkeypatch.setattr(comparison, "answers_of", judging)
    result = recalibrate(tiny_bundle, tmp_path / "val.npz", out=tmp_path / "new")
    assert [tuned[0] - each for each in tuned[1:]] == judged
    assert len(judged) == 5
    assert len(set().union(*judged)) == result.manifest.validation.images == 60


def test_groups_and_near_copies_stay_in_one_fold():
    rng, labels = np.random.default_rng(0), np.arange(40) % 2
    # Classes far apart, as a network leaves them, are no copies.
    points = rng.normal(size=(40, 30)) + 100 * labels[:, None]
    frames, twice = np.vstack([points, rng.normal(points, 0.15)]), np.tile(labels, 2)
    folds = comparison.draw_folds(
        comparison.find_copies(Activations(frames, frames[:, :0]), twice), twice
    )
    assert folds[:40].tolist() == folds[40:].tolist()
    assert np.bincount(folds * 2 + twice).tolist() == [8] * 10
    lots = [f"lot {at % 10}" for at in range(40)]
    folds = comparison.draw_folds(
        comparison.find_copies(Activations(points, points[:, :0]), labels, None, lots), labels
    )
    assert folds.tolist() == folds[:10].tolist() * 4
    assert np.bincount(folds).tolist() == [8] * 5
