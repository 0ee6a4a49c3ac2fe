"""`update` from Python. The camera has been turned on its side, so two classes have swapped."""

import csv
import io
import json
import pickle

import numpy as np
import pytest

from laplace_serve.calibration_jobs import evaluate, recalibrate, score, update
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.models.bundle.bundle import read_bundle, read_manifest
from support.archives import zip_of
from support.release import recorded, unpack, without
from support.toy import CLASSES, fit_toy, png, toy_images


def turned(count, seed):
    images, labels = toy_images(count, seed)
    return np.ascontiguousarray(images.swapaxes(1, 2) // 4 * 3), labels


def answers(bundle, images, **options):
    return without(Predictor.load(bundle).predict_batch(images, **options), "id", "version")


def accuracy(bundle, data, **options):
    return np.mean([r["class_index"] for r in answers(bundle, data[0], **options)] == data[1])


def warned(result, words):
    return any(words in warning for warning in result.manifest.validation.warnings)


def export(path, images, labels, **columns):
    """As a server writes it. Each column of details.csv is one value, or one an image."""
    files = [(f"{at}.png", png(image)) for at, image in enumerate(images)]
    names = [name for name, _ in files]
    details = {"path": names} | {k: np.broadcast_to(v, len(names)) for k, v in columns.items()}
    tables = {"path": names, "label": [(*CLASSES, "")[label] for label in labels]}, details
    for name, table in zip(("labels.csv", "details.csv"), tables, strict=True):
        csv.writer(text := io.StringIO()).writerows([table, *zip(*table.values(), strict=True)])
        files.append((name, text.getvalue().encode()))
    path.write_bytes(zip_of(files))
    return path


TEST, USUAL = turned(600, 11), toy_images(600, 12)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return fit_toy(tmp_path_factory.mktemp("old"), max_error=0.25)


@pytest.fixture(scope="module")
def gate(old):
    return old.with_name("gate"), update(
        old, turned(200, 1), out=old.with_name("gate"), source="gate"
    )


def test_labels_repair_one_source_and_the_figures_hold_on_new_images(old, gate):
    bundle, result = gate
    results = answers(bundle, TEST[0], source="gate")
    right = np.array([each["class_index"] for each in results]) == TEST[1]
    assert accuracy(old, TEST) < 0.45 < 0.8 < right.mean()
    assert result.learnt
    assert result.after.accuracy == pytest.approx(right.mean(), abs=0.07)
    # Tuning is by NLL, which the toy's random labels push to the low side.
    assert -0.12 < np.mean([each["confidence"] for each in results]) - right.mean() < 0.03
    assert 0.02 < np.mean([each["ood"] for each in results]) < 0.1
    accepted = np.array([each["decision"] == "accept" for each in results])
    assert accepted.mean() > 0.5
    assert right[accepted].mean() > 0.75
    assert result.manifest.provenance["validation"] == "random sample"


def test_every_other_source_keeps_its_answers_and_its_head_version(old, gate, tmp_path):
    assert answers(gate[0], USUAL[0][:50], source="dock") == answers(old, USUAL[0][:50])
    recalibrate(gate[0], toy_images(40, 3), out=tmp_path / "both", source="dock")
    first, both = (
        Predictor.load(gate[0]),
        pickle.loads(pickle.dumps(Predictor.load(tmp_path / "both"))),
    )
    assert answers(tmp_path / "both", TEST[0][:50], source="gate") == answers(
        gate[0], TEST[0][:50], source="gate"
    )
    assert both.head_version("belt") == read_manifest(old).version
    assert both.head_version("gate") == first.head_version("gate") != both.head_version("dock")

    pixels, sources = (
        both.preprocessing.gather([both.preprocessing.decode(i) for i in TEST[0][:6]]),
        ["gate", "", "dock"] * 2,
    )
    for at, (scores, row) in enumerate(both.score_sources(pixels, sources)):
        alone = both.for_source(sources[at]).score(pixels)
        np.testing.assert_allclose(scores.probabilities[row], alone.probabilities[at], atol=1e-4)
        np.testing.assert_allclose(scores.ood_surprises[row], alone.ood_surprises[at], atol=1e-3)


def test_score_and_evaluate_use_the_head_of_their_source(gate, tmp_path, caplog):
    expected = accuracy(gate[0], TEST, source="gate")
    metrics = evaluate(gate[0], TEST, out=tmp_path / "report", source="gate")
    assert metrics["methods"]["bundle"]["accuracy"]["value"] == pytest.approx(expected)
    score(gate[0], TEST[0], out=tmp_path / "a.jsonl", source="gate")
    rows = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    assert np.mean([row["class_index"] for row in rows] == TEST[1]) == pytest.approx(expected)
    score(gate[0], TEST[0][:3], out=tmp_path / "a.jsonl", source="gaet")
    assert "'gaet' has none. Those with a head are 'gate'" in caplog.text


def test_the_guard_sees_the_camera_go_back(gate):
    results = answers(gate[0], np.concatenate([TEST[0], USUAL[0][:100]]), source="gate")
    assert "source_changed" not in [each["review_reason"] for each in results[:600]]
    assert results[-1]["review_reason"] == "source_changed"


def test_confidence_stays_bounded_far_from_the_data(gate):
    predictor = Predictor.load(gate[0]).for_source("gate")
    noise = np.random.default_rng(0).normal(size=(50, 3, 16, 16)).astype(np.float32)
    assert predictor.score(2000 * noise).probabilities.max(axis=1).mean() < 0.7


def test_an_update_of_an_update_counts_no_label_twice_and_forgets_none(old, gate, tmp_path):
    def confidences(bundle):
        return [each["confidence"] for each in answers(bundle, TEST[0][:100], source="gate")]

    again = update(gate[0], turned(200, 1), out=tmp_path / "again", source="gate")
    assert confidences(tmp_path / "again") == confidences(gate[0])
    assert (again.manifest.updated.labels, warned(again, "flatters")) == (200, True)

    # None of these is of the class that the first update taught most.
    images, labels = turned(60, 2)
    more = update(
        gate[0], (images[labels > 0], labels[labels > 0]), out=tmp_path / "more", source="gate"
    )
    assert more.manifest.updated.labels == 200 + (labels > 0).sum()
    assert (
        accuracy(tmp_path / "more", TEST, source="gate")
        > accuracy(gate[0], TEST, source="gate") - 0.03
    )
    with pytest.raises(LaplaceServeError, match="has 0 that have not taught this head"):
        recalibrate(gate[0], turned(200, 1), out=tmp_path / "never", source="gate")


def test_labels_that_show_no_gain_leave_the_layer_alone(old, tmp_path):
    result = update(old, toy_images(100, 4), out=tmp_path / "new")
    assert not result.learnt
    assert accuracy(tmp_path / "new", USUAL) == accuracy(old, USUAL)


def test_repeated_frames_flatter_neither_the_accuracy_nor_the_budget(old, tmp_path):
    rng, (images, _) = np.random.default_rng(0), turned(60, 5)
    frames = np.repeat(images, 3, axis=0) + rng.integers(2, size=(180, 16, 16, 3), dtype=np.uint8)
    result = update(old, (frames, np.repeat(rng.integers(3, size=60), 3)), out=tmp_path / "new")
    assert result.after.accuracy < 0.55
    assert result.after.accepted == 0


def test_a_new_class_is_taught_on_purpose_and_to_one_source(old, tmp_path):
    def blanks(count, seed):
        return (
            np.random.default_rng(seed)
            .normal(128, 45, (count, 16, 16, 3))
            .clip(0, 255)
            .astype(np.uint8)
        )

    images, labels = toy_images(90, 6)
    data = tmp_path / "labels.npz"
    names = [*CLASSES, "plain"]
    np.savez(
        data,
        images=np.concatenate([images, blanks(30, 0)]),
        labels=[*labels, *[3] * 30],
        classes=names,
    )
    with pytest.raises(LaplaceServeError, match=r"'plain'.*--new-class"):
        update(old, data, out=tmp_path / "new")
    with pytest.raises(LaplaceServeError, match=r"No image .* is labelled 'wood'"):
        update(old, data, out=tmp_path / "new", new_classes=["plain", "wood"])
    update(old, data, out=tmp_path / "new", source="belt", new_classes=["plain"])
    results = answers(tmp_path / "new", blanks(40, 1), source="belt")
    assert np.mean([(r["label"], r["class_index"]) == ("plain", 3) for r in results]) > 0.85
    assert accuracy(tmp_path / "new", USUAL, source="belt") > accuracy(old, USUAL) - 0.03
    assert answers(tmp_path / "new", blanks(5, 1)) == answers(old, blanks(5, 1))
    assert read_manifest(tmp_path / "new").with_all_classes().classes == tuple(names)


def test_a_fit_like_a_bundle_with_a_new_class_keeps_the_networks_own_names(old, tmp_path):
    images, labels = toy_images(60, 6)
    names = np.array([*CLASSES, "plain"])[np.where(np.arange(60) < 15, 3, labels)]
    update(old, (images, names), out=tmp_path / "new", new_classes=["plain"])
    unnamed = {"data": toy_images(60, 7), "val": toy_images(60, 8), "shift_aware": False}
    assert read_manifest(fit_toy(tmp_path, like=tmp_path / "new", **unnamed)).classes == CLASSES


def test_an_export_names_its_source_and_only_its_sample_certifies(old, tmp_path):
    (images, labels), drawn = turned(150, 7), np.arange(150) < 100
    marks = np.where(drawn, "true", "false")
    data = export(tmp_path / "a.zip", images, labels, source="'=gate", random_sample=marks)
    result = update(old, data, out=tmp_path / "a")
    assert (result.source, result.manifest.updated.labels, result.manifest.validation.images) == (
        "=gate",
        150,
        100,
    )
    assert result.after.accepted > 0.1
    with pytest.raises(LaplaceServeError, match="no labelled image of the source 'dock'"):
        update(old, data, out=tmp_path / "b", source="dock")

    picked = update(
        old, export(tmp_path / "b.zip", images, labels, source="gate"), out=tmp_path / "b"
    )
    assert (picked.learnt, picked.after.accepted, warned(picked, "prove nothing")) == (
        True,
        0,
        True,
    )
    assert "validation" not in picked.manifest.provenance


def test_sampled_images_of_no_class_count_against_the_budget(old, tmp_path):
    images, labels = turned(200, 7)
    labels[::2] = -1
    marks = np.where(labels < 0, "true", "false")
    columns = {"source": "", "random_sample": "true", "none_of_these": marks}
    result = update(old, export(tmp_path / "a.zip", images, labels, **columns), out=tmp_path / "a")
    assert (result.source, result.after.accepted) == (None, 0)
    assert result.after.coverage > 0.8  # No set can hold the class of an image that has none.

    # To flag such an image is no false flag.
    images, labels = toy_images(200, seed=7)
    images[::2], labels[::2] = images[::2] // 10, -1
    result = update(old, export(tmp_path / "b.zip", images, labels, **columns), out=tmp_path / "b")
    assert max(result.before.flagged, result.after.flagged) < 0.15
    assert "The old version flags" not in " ".join(result.manifest.validation.warnings)


@pytest.mark.parametrize(("new", "compared"), [(0, (200, 24)), (100, (100, 8))])
def test_images_of_no_class_keep_their_share_of_the_comparison(gate, new, compared, tmp_path):
    images, labels = map(np.concatenate, zip(turned(200, 1), turned(new + 24, 2), strict=True))
    labels[-24:] = -1
    columns = {"source": "gate", "random_sample": "true", "none_of_these": labels < 0}
    data = export(tmp_path / "a.zip", images, labels, **columns)
    found = update(gate[0], data, out=tmp_path / "a").trial.labels
    assert (np.sum(found >= 0), np.sum(found < 0)) == compared


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("name", recorded("answers")["bundles"])
def test_a_released_bundle_of_any_structure_learns(stored, name, tmp_path):
    old = stored / "bundles" / name
    settings, classes = read_manifest(old).settings, len(read_manifest(old).classes)
    images, labels = toy_images(260, seed=3, class_count=classes)
    images = np.ascontiguousarray(images.swapaxes(1, 2))
    result = update(old, (images[:60], labels[:60]), out=tmp_path / "new")
    assert result.learnt
    test = images[60:], labels[60:]
    assert accuracy(tmp_path / "new", test) > accuracy(old, test) + 0.15
    if cap := settings.max_far_confidence:
        noise = np.random.default_rng(0).normal(size=(200, 3, 16, 16)).astype(np.float32)
        assert Predictor.load(tmp_path / "new").score(1e4 * noise).probabilities.max() <= cap
    assert read_bundle(tmp_path / "new").backbone == read_bundle(old).backbone
