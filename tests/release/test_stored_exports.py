"""What a release's server exported is still read: each image, each label, and sample.json."""

import zipfile

import pytest

from laplace_serve.calibration_jobs import fit, recalibrate
from support.release import RELEASES, recorded

SAMPLED = [release for release in RELEASES if "sample" in recorded("answers", release)]


def assert_validated_on_the_sample(manifest, release):
    """A label is the network's own, so the accuracy shows that each image met its true label."""
    sample = recorded("answers", release)["sample"]
    images, correct = len(sample["labels.csv"]), sample["summary"]["correct"]
    assert manifest.validation.images == images
    assert manifest.validation.before.accuracy == pytest.approx(correct / images)


@pytest.mark.parametrize("release", SAMPLED)
def test_recalibrate_takes_the_export_for_a_random_sample(stored, release, tmp_path):
    bundle, export = stored[release] / "bundles/kron-shared", stored[release] / "exports/sample.zip"
    manifest = recalibrate(bundle, export, out=tmp_path / "new", device="cpu").manifest
    assert_validated_on_the_sample(manifest, release)
    assert manifest.provenance["validation"] == "random sample"


@pytest.mark.parametrize("release", SAMPLED)
def test_fit_reads_the_exports_unzipped(stored, release, tmp_path):
    for name in ("flagged", "sample"):
        with zipfile.ZipFile(stored[release] / f"exports/{name}.zip") as export:
            export.extractall(tmp_path / name)
    manifest = fit(
        *(stored[release] / "toy.onnx", tmp_path / "flagged", tmp_path / "sample"),
        like=stored[release] / "bundles/kron-shared",
        out=tmp_path / "new",
        device="cpu",
    )
    assert_validated_on_the_sample(manifest, release)
    assert manifest.validation.fit_images == len(recorded("answers", release)["flagged"]["list"])
