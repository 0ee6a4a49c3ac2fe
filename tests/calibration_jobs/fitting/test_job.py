import numpy as np
import pytest

from laplace_serve.calibration_jobs import fit
from laplace_serve.calibration_jobs.base.rows import Rows
from laplace_serve.calibration_jobs.fitting.features import hold_out
from laplace_serve.calibration_jobs.fitting.report import _share_of_copies
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.models.base.backbone import Activations
from laplace_serve.models.engines.onnx_runtime import OnnxRuntimeEngine
from support.toy import CLASSES, png, toy_images, toy_logits, write_toy


@pytest.fixture
def arguments(tmp_path):
    return write_toy(tmp_path) | {"out": tmp_path / "bundle", "cache": tmp_path / "cache"}


@pytest.fixture
def images_run(monkeypatch):
    """The size of each batch that reaches the real engine."""
    sizes, run = [], OnnxRuntimeEngine.run

    def counting(engine, pixels):
        sizes.append(len(pixels))
        return run(engine, pixels)

    monkeypatch.setattr(OnnxRuntimeEngine, "run", counting)
    return sizes


def write_folders(folder, count, seed):
    for index, (image, label) in enumerate(zip(*toy_images(count, seed), strict=True)):
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        (folder / CLASSES[label] / f"{index}.png").write_bytes(png(image))
    return folder


def test_a_sound_fit_calibrates_and_warns_of_nothing(arguments):
    validation = fit(**arguments).validation
    assert validation.after.accuracy == validation.before.accuracy > 0.8
    assert validation.after.nll < 0.9 * validation.before.nll
    assert validation.warnings == ()


def test_the_served_bundle_gives_the_figures_that_the_fit_reported(arguments):
    reported = fit(**arguments).validation.after
    results = Predictor.load(arguments["out"]).predict_batch(np.load(arguments["val"])["images"])
    assert np.mean([r["confidence"] for r in results]) == pytest.approx(reported.mean_confidence)


def test_other_settings_reuse_the_features_and_other_preprocessing_does_not(arguments, images_run):
    fit(**arguments)
    images_run.clear()
    fit(**arguments, structure="kron")
    again = sum(images_run)
    fit(**arguments | {"mean": 0.49})
    assert again < 20
    assert sum(images_run) >= 500


@pytest.mark.parametrize("stop", [400, 700], ids=["in the fit set", "in the spoiled copies"])
def test_an_interrupted_fit_resumes_to_the_same_bundle(stop, arguments, images_run, tmp_path):
    whole = fit(**arguments | {"cache": tmp_path / "other", "out": tmp_path / "whole"})
    total = sum(images_run)
    images_run.clear()
    counting = OnnxRuntimeEngine.run

    def interrupted(engine, pixels):
        if sum(images_run) > stop:
            raise KeyboardInterrupt
        return counting(engine, pixels)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(OnnxRuntimeEngine, "run", interrupted)
        fit(**arguments)
    assert not arguments["out"].exists()
    images_run.clear()
    assert fit(**arguments).version == whole.version
    assert 0 < sum(images_run) < total - stop


def test_a_damaged_cache_file_is_computed_again(arguments):
    first = fit(**arguments)
    for file in arguments["cache"].glob("*/*128.safetensors"):
        file.write_bytes(file.read_bytes()[:-100])
    assert fit(**arguments).version == first.version


def test_unreadable_files_are_skipped_and_listed_without_shifting_labels(
    arguments, tmp_path, caplog
):
    val = write_folders(tmp_path / "val", 100, 5)
    clean = fit(**arguments | {"val": val}).validation
    (val / "across" / "00 cut.png").write_bytes(png(toy_images(1)[0][0])[:200])
    assert fit(**arguments | {"val": val}).validation == clean
    assert "Skipped 1 unreadable" in caplog.text
    assert "across/00 cut.png" in caplog.text


def test_a_handful_of_right_answers_is_not_near_chance(tmp_path, caplog):
    images = toy_images(8, seed=3, class_count=2)[0]
    val = images, (toy_logits(images, 1)[:, 0] > 0).astype(int)
    options = {"val": val, "out": tmp_path / "bundle", "false_flag_rate": 0.25, "coverage": 0.7}
    val[1][0] ^= 1
    assert fit(**write_toy(tmp_path, 1) | options).validation.before.accuracy == 7 / 8
    assert "near chance" not in caplog.text


def test_a_wrong_class_order_stops_the_fit(arguments):
    with pytest.raises(LaplaceServeError, match=r"near chance.*renumbered: 'down' is output 1"):
        fit(**arguments, classes=CLASSES[1:] + CLASSES[:1])


def test_images_of_a_tight_class_are_not_called_copies():
    def rows(seed, count):
        features = np.random.default_rng(seed).normal(size=(count, 16))
        features[::10] *= 0.05
        return Rows.of(Activations(features, features[:, :0]))

    assert _share_of_copies(rows(0, 3000), rows(1, 200)) == 0
    assert _share_of_copies(rows(0, 3000), rows(0, 200)) == 1


def test_near_copies_of_fit_images_are_called_training_images(arguments, tmp_path):
    train = dict(np.load(arguments["data"]))
    train["images"] = train["images"] // 2 * 2
    np.savez(tmp_path / "copies.npz", **train)
    warnings = fit(**arguments | {"val": tmp_path / "copies.npz"}).validation.warnings
    assert any("look like training images" in warning for warning in warnings)


def test_a_validation_set_with_no_errors_is_called_training_images(arguments):
    for file in (arguments["data"], arguments["val"]):
        arrays = dict(np.load(file))
        np.savez(file, **arrays | {"labels": toy_logits(arrays["images"]).argmax(axis=1)})
    warnings = " ".join(fit(**arguments).validation.warnings)
    assert "look like training images" in warnings
    assert "only 0 error(s)" in warnings


def test_without_val_the_data_are_split_and_the_risk_is_named(arguments):
    validation = fit(**arguments | {"val": None}).validation
    assert (validation.fit_images, validation.images) == (210, 90)
    assert "If the network was trained on them" in validation.warnings[0]


def test_without_val_a_budget_is_refused_before_the_network_is_loaded(arguments):
    with pytest.raises(LaplaceServeError, match="--max-error needs --val"):
        fit(**arguments | {"val": None, "model": "missing.onnx"}, max_error=0.2)


def test_data_that_the_network_knows_by_heart_are_split_only_when_given_as_val(arguments):
    arrays = dict(np.load(data := arguments["data"]))
    np.savez(data, **arrays | {"labels": toy_logits(arrays["images"]).argmax(axis=1)})
    with pytest.raises(LaplaceServeError, match=r"no --val.*100\.0% .*as if it was trained"):
        fit(**arguments | {"val": None})
    assert not arguments["out"].exists()

    same = data.parent / ".." / data.parent.name / data.name
    validation = fit(**arguments | {"val": same}, max_error=0.2).validation
    assert (validation.fit_images, validation.images) == (210, 90)


def test_an_export_that_is_given_as_data_and_as_val_is_split(arguments, tmp_path):
    images, labels = toy_images(100, seed=3)
    (export := tmp_path / "export").mkdir()
    for at, image in enumerate(images):
        (export / f"{at}.png").write_bytes(png(image))
    # Its table has another order than its folder.
    rows = "".join(f"{at}.png,{label}\n" for at, label in enumerate(labels))
    (export / "labels.csv").write_text(f"path,label\n{rows}")
    validation = fit(**arguments | {"data": export, "val": f"{export}/"}).validation
    assert (validation.fit_images, validation.images) == (70, 30)


def test_a_group_is_never_split():
    groups = [f"patient {index % 17}" for index in range(300)]
    held = hold_out(np.ones(300, bool), groups, least=19)
    assert 90 <= held.sum() < 120
    assert not set(np.array(groups)[held]) & set(np.array(groups)[~held])
    with pytest.raises(LaplaceServeError, match="1 group"):
        hold_out(np.ones(300, bool), ["one"] * 300, least=19)


def test_a_single_logit_model_keeps_its_labels(tmp_path):
    fit(**write_toy(tmp_path, logit_count=1), out=tmp_path / "bundle")
    images, _ = toy_images(100, class_count=2)
    results = Predictor.load(tmp_path / "bundle").predict_batch(images)
    assert [r["class_index"] for r in results] == (toy_logits(images, 1)[:, 0] > 0).tolist()


def write_expected(folder, with_logits, spoil=False):
    images, _ = toy_images(8)
    lines = ["path,logit_0,logit_1,logit_2" if with_logits else "path,label"]
    for index, (image, logits) in enumerate(zip(images, toy_logits(images), strict=True)):
        (folder / f"{index}.png").write_bytes(png(image))
        logits = np.roll(logits, 1) if spoil and index == 5 else logits
        cells = [f"{value:.3f}" for value in logits] if with_logits else [CLASSES[logits.argmax()]]
        lines.append(",".join([f"{index}.png", *cells]))
    (folder / "expect.csv").write_text("\n".join(lines))
    return folder / "expect.csv"


@pytest.mark.parametrize("with_logits", [False, True])
def test_expect_stops_the_fit_unless_production_is_reproduced(arguments, tmp_path, with_logits):
    with pytest.raises(LaplaceServeError, match=r"1 of 8 .*5\.png"):
        fit(**arguments, expect=write_expected(tmp_path, with_logits, spoil=True))
    assert not arguments["out"].exists()
    fit(**arguments, expect=write_expected(tmp_path, with_logits))
    assert arguments["out"].exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"false_flag_rate": 5}, "--false-flag-rate is 5, and must be less than 1"),
        ({"false_flag_rate": 0.001}, "at least 999 labelled validation images, and there are 200"),
        ({"prior": "best"}, "--prior is 'best', and must be 'nll', 'marglik' or 'mmc', or a"),
        ({"structure": "kronecker"}, "--structure is 'kronecker', and must be 'auto', 'full'"),
        ({"name": "a/b"}, "cannot stand in a URL"),
        ({"classes": ["a", "b"]}, "has 2 classes, and the model has 3"),
        ({"decision_threshold": 0.3}, "is for binary models"),
        ({"mean": None}, "--mean"),
    ],
)
def test_a_bad_option_is_refused_before_the_network_runs(arguments, change, message):
    with pytest.raises(LaplaceServeError, match=message):
        fit(**arguments | change)
    assert not arguments["cache"].exists()
