import json

import numpy as np
import pytest
import safetensors.numpy

from laplace_serve.calibration_jobs import recalibrate
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.models.bundle.bundle import read_bundle, read_manifest
from support.archives import zip_of
from support.release import recorded, unpack
from support.toy import CLASSES, fit_toy, png, toy_images, toy_logits

FROM_THE_FIT = ("layer", "posterior", "signals", "features", "stages", "background", "probes")


def arrays(bundle):
    return safetensors.numpy.load_file(bundle / "head.safetensors")


def assert_keeps_the_fit(old, new):
    before, after = read_manifest(old), read_manifest(new)
    for field in ("name", "classes", "preprocessing", "torch_recipe"):
        assert getattr(after, field) == getattr(before, field)
    offsets = {"class_offsets": after.settings.class_offsets or before.settings.class_offsets}
    assert after.settings == before.settings.model_copy(update=offsets)
    for name in before.files.keys() - {"head.safetensors"}:
        assert (new / name).read_bytes() == (old / name).read_bytes()
    kept = arrays(new)
    for name, array in arrays(old).items():
        if name.partition(".")[0] in FROM_THE_FIT:
            np.testing.assert_array_equal(kept[name], array, name, strict=True)
    assert after.created > before.created
    assert after.provenance["recalibrated_from"] == before.version != after.version


def write_npz(path, count):
    images, labels = toy_images(count, seed=7)
    np.savez(path, images=images, labels=labels)
    return path


def darken(images):
    return np.uint8(0.85 * images)


def mean_of(field, bundle, images):
    return np.mean([result[field] for result in Predictor.load(bundle).predict_batch(images)])


def warned(result, words):
    return any(words in warning for warning in result.manifest.validation.warnings)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def dark(tiny_bundle, tmp_path_factory):
    """The path and the result of a recalibration on the export of a dark random sample."""
    folder, (images, labels) = tmp_path_factory.mktemp("dark"), toy_images(400, seed=1)
    files = [(f"{at}.png", png(darken(image))) for at, image in enumerate(images)]
    rows = "".join(f"{at}.png,{CLASSES[label]}\n" for at, label in enumerate(labels[:380]))
    note = json.dumps({"model": "toy", "sampled": 400, "labelled": 380})
    files += [("labels.csv", f"path,label\n{rows}".encode()), ("sample.json", note.encode())]
    (folder / "sample.zip").write_bytes(zip_of(files))
    return folder / "new", recalibrate(tiny_bundle, folder / "sample.zip", out=folder / "new")


def test_new_dark_images_are_flagged_at_the_chosen_rate(tiny_bundle, dark):
    (bundle, result), images = dark, darken(toy_images(800, seed=2)[0])
    old_flags, flags = (mean_of("ood", each, images) for each in (tiny_bundle, bundle))
    assert 0.02 < flags < 0.09 < 0.5 < old_flags
    assert result.before.flagged == pytest.approx(old_flags, abs=0.05)
    assert result.after.flagged == pytest.approx(flags, abs=0.04)
    assert warned(result, "of those for usual")
    # The dark makes the toy favour one class, which no temperature undoes.
    assert result.manifest.settings.class_offsets
    assert result.after.nll < 0.8 * result.before.nll
    assert not warned(result, "poorly calibrated")
    assert_keeps_the_fit(tiny_bundle, bundle)


def test_the_confidence_follows_a_fall_in_accuracy(tiny_bundle, tmp_path):
    images, labels = toy_images(2400, seed=4)
    labels[::3] = np.random.default_rng(0).integers(3, size=800)
    np.savez(tmp_path / "val.npz", images=images[:1200], labels=labels[:1200])
    result = recalibrate(tiny_bundle, tmp_path / "val.npz", out=tmp_path / "new")
    accuracy = np.mean(toy_logits(images[1200:]).argmax(axis=1) == labels[1200:])
    old, new = (mean_of("confidence", b, images[1200:]) for b in (tiny_bundle, tmp_path / "new"))
    # Tuning is by NLL, which random labels push to the low side of the accuracy.
    assert accuracy - 0.1 < new < accuracy + 0.02
    assert old > accuracy + 0.1
    assert result.after.nll < result.before.nll


def test_only_a_random_sample_is_recorded_as_one(dark, tmp_path):
    bundle, first = dark
    assert first.manifest.provenance["validation"] == "random sample"
    assert first.manifest.validation.images == 380
    assert not warned(first, "random sample")
    assert not warned(first, "too few to calibrate on well")

    # To the dark version, images as bright as before are all unusual.
    second = recalibrate(bundle, write_npz(tmp_path / "val.npz", 20), out=tmp_path / "new")
    assert "validation" not in second.manifest.provenance
    assert second.manifest.provenance["recalibrated_from"] == first.manifest.version
    assert warned(second, "looks like a set of flagged images")
    assert warned(second, "too few to calibrate on well")
    assert second.after is None


def test_it_gives_what_a_fit_on_the_same_images_would(tmp_path):
    settings = {"max_error": 0.2, "per_class": True, "class_offsets": True}
    old = fit_toy(tmp_path, **settings)
    val = write_npz(tmp_path / "val.npz", 200)
    fitted = fit_toy(tmp_path / "again", val=val, **settings)
    result = recalibrate(old, val, out=tmp_path / "new")

    new, expected = arrays(tmp_path / "new"), arrays(fitted)
    assert {name for name in new if not name.startswith("trial.")} == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(new[name], array, 0.01, 0.01, err_msg=name)
    for part in ("fitted", "accuracy_estimator"):
        given, wanted = (getattr(each, part) for each in (result.manifest, read_manifest(fitted)))
        numbers = wanted.model_dump(exclude={"signals", "structure", "class_shares"})
        assert given.model_dump(include=set(numbers)) == pytest.approx(numbers, rel=0.01)
    assert given.class_shares == wanted.class_shares
    assert result.after.accepted > 0.5
    assert warned(result, "Nothing shows that these are a random sample")
    assert not warned(result, "of those for usual")


@pytest.mark.parametrize("name", recorded("answers")["bundles"])
def test_a_released_bundle_of_any_structure_and_link_keeps_its_fit(stored, name, tmp_path):
    old, new = stored / "bundles" / name, tmp_path / "new"
    is_binary = len(read_manifest(old).classes) == 2
    images, labels = toy_images(30, seed=3, class_count=2 if is_binary else 3)
    np.savez(tmp_path / "val.npz", images=images, labels=labels)
    result = recalibrate(old, tmp_path / "val.npz", out=new)
    assert_keeps_the_fit(old, new)
    assert len(read_bundle(new).head.flag.reference.scores) == 30
    assert result.after.accuracy == result.before.accuracy


def test_the_bundle_itself_is_never_replaced(tiny_bundle, tmp_path):
    (tmp_path / "link").symlink_to(tiny_bundle)
    val = write_npz(tmp_path / "val.npz", 30)
    for out in (tiny_bundle, tmp_path / "link", tiny_bundle / "missing/.."):
        with pytest.raises(LaplaceServeError, match="is the bundle itself"):
            recalibrate(tiny_bundle, val, out=out)


def test_too_few_labels_are_refused(tiny_bundle, tmp_path):
    np.savez(tmp_path / "bare.npz", images=toy_images(30)[0])
    with pytest.raises(LaplaceServeError, match="has no labelled image"):
        recalibrate(tiny_bundle, tmp_path / "bare.npz", out=tmp_path / "new")
    with pytest.raises(LaplaceServeError, match=r"needs at least 19 labelled images.* has 18"):
        recalibrate(tiny_bundle, write_npz(tmp_path / "few.npz", 18), out=tmp_path / "new")
    assert not (tmp_path / "new").exists()
