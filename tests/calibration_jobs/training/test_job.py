import json
import logging
import shutil

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image

from laplace_serve.calibration_jobs import fit, train
from laplace_serve.calibration_jobs.training.loop import Trainer
from laplace_serve.models import LaplaceServeError, Predictor
from support.toy import CLASSES, toy_images

SMALL = {"arch": "lenet", "width": 4, "epochs": 2, "device": "cpu"}
CUDA = pytest.param(
    "cuda",
    marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")],
)


def weights(folder):
    return (folder / "weights.safetensors").read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"arch": "mlp", "width": 32, "cooling": "periodic", "cooling_period": 2},
        {"arch": "lenet", "width": 8, "cooling": "last-layer", "objective": "ceda"},
        {"arch": "vgg", "width": 8, "optimizer": "sgd", "warmup": 0.5, "augment": "crop"},
        {"arch": "vgg-crelu", "width": 4, "cooling": "distributed"},
        {"arch": "preact-resnet20", "cooling": "distributed"},
    ],
    ids=lambda options: options["arch"],
)
def test_a_network_learns_and_its_folder_is_fitted_as_it_is(options, stripes, fitted, tmp_path):
    rate = 0.02 if options.get("optimizer") == "sgd" else 0.003
    out = tmp_path / "run"
    history = train(**stripes, **options, out=out, epochs=5, batch_size=16, learning_rate=rate)
    assert history[-1]["val_accuracy"] > 0.6
    assert (history[-1]["tau"] != 1) == ("cooling" in options)
    assert fitted(out, history).classes == CLASSES

    images = toy_images(3)[0]
    engines = [Predictor.load(tmp_path / "bundle", engine=e) for e in ("torch", "onnxruntime")]
    in_torch, in_onnx = ([r["confidence"] for r in each.predict_batch(images)] for each in engines)
    assert in_torch == pytest.approx(in_onnx, abs=1e-4)


def test_cooling_leaves_nothing_for_temperature_scaling_to_do(stripes, fitted, tmp_path):
    overfit = {"arch": "mlp", "width": 64, "epochs": 12, "batch_size": 16, "schedule": "none"}
    hot, cool = (
        train(**stripes, **overfit, cooling=mode, out=tmp_path / mode)
        for mode in ("none", "last-layer")
    )
    assert cool[-1]["val_nll"] < 0.8 * hot[-1]["val_nll"]
    temperature = fitted(tmp_path / "last-layer", cool).fitted.baseline_temperature
    assert temperature == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("objective", ["ceda", "acet"])
def test_training_on_noise_lowers_the_confidence_on_it(objective, stripes, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (100, 16, 16, 3), np.uint8)

    def confidence(objective):
        options = SMALL | {"width": 12, "epochs": 8, "batch_size": 16, "learning_rate": 0.002}
        train(**stripes, **options, objective=objective, out=tmp_path / objective)
        fit(tmp_path / objective, **stripes, out=tmp_path / "bundle")
        results = Predictor.load(tmp_path / "bundle").predict_batch(noise)
        return np.mean([result["map_confidence"] for result in results])

    assert confidence(objective) < confidence("plain") - 0.1


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(
    "options",
    [
        {"cooling": "periodic", "cooling_period": 2, "augment": "crop-flip", "objective": "ceda"},
        {"arch": "resnet8", "width": None, "cooling": "distributed", "optimizer": "sgd"},
    ],
)
def test_a_run_that_was_cut_short_ends_as_a_whole_one(
    options, device, stripes, tmp_path, monkeypatch
):
    options = stripes | SMALL | options | {"epochs": 3, "device": device}
    whole = train(**options, out=tmp_path / "whole")
    run_epoch = Trainer.run_epoch

    def stopping(self, epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        return run_epoch(self, epoch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_epoch", stopping)
        with pytest.raises(KeyboardInterrupt):
            train(**options, out=tmp_path / "cut")
    with pytest.raises(LaplaceServeError, match="has not finished"):
        fit(tmp_path / "cut", **stripes, out=tmp_path / "bundle")
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer, "run_epoch", lambda self, epoch: epoch > 1 and run_epoch(self, epoch)
        )
        assert train(**options, out=tmp_path / "cut", restart=True) == whole
    assert weights(tmp_path / "cut") == weights(tmp_path / "whole")


def test_the_seed_decides_the_run_and_the_callers_random_numbers_go_on(stripes, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        torch.rand(1)
        state = torch.get_rng_state()
        train(**stripes, **SMALL, seed=seed, out=tmp_path / name)
        assert torch.equal(torch.get_rng_state(), state)
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != weights(tmp_path / "c")


def test_a_finished_run_is_kept_extended_or_replaced_only_as_asked(stripes, tmp_path):
    options = stripes | SMALL | {"out": tmp_path}
    first, saved = train(**options), weights(tmp_path)
    refused = [
        ({"seed": 3}, r"--seed \(0, not 3\)"),
        ({"epochs": 1}, "more than --epochs"),
        ({"val": stripes["data"]}, "differs in the images of --val"),
        ({"size": 20}, "differs in the preprocessing"),
        ({"arch": tmp_path, "width": None, "restart": True}, "which this run starts from"),
        ({"weights": tmp_path / "weights.safetensors", "restart": True}, "starts from"),
        ({"restart": True, "learning_rate": 1e6}, "diverged in epoch 1"),
    ]
    for change, reason in refused:
        with pytest.raises(LaplaceServeError, match=reason):
            train(**options | change)
        assert weights(tmp_path) == saved
    assert (train(**options), weights(tmp_path)) == (first, saved)
    longer = train(**options | {"epochs": 3})
    assert (longer[:2], len(longer)) == (first, 3)
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == longer

    (tmp_path / "checkpoint.safetensors").write_bytes(b"cut short")
    with pytest.raises(LaplaceServeError, match="damaged"):
        train(**options)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(LaplaceServeError, match="no checkpoint to go on from"):
        train(**options)
    assert len(train(**options | {"epochs": 1, "restart": True})) == 1


@pytest.mark.parametrize("name", ["model.onnx", "manifest.json"])
def test_other_peoples_files_are_never_replaced(name, stripes, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(LaplaceServeError, match="is not a training run"):
        train(**stripes, **SMALL, out=tmp_path, restart=True)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "mine"}


def test_a_file_is_no_folder_to_train_into(stripes, tmp_path):
    (tmp_path / "file").touch()
    for out in (tmp_path / "file", tmp_path / "file/run"):
        with pytest.raises(LaplaceServeError, match="file is a file"):
            train(**stripes, **SMALL, out=out)


def test_two_runs_cannot_share_a_folder(stripes, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(LaplaceServeError, match="Another run"):
        train(**stripes, **SMALL, out=tmp_path)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"epochs": 0}, "--epochs is 0"),
        ({"learning_rate": float("nan")}, "--learning-rate is nan"),
        ({"cooling": "some"}, "--cooling is 'some', and must be"),
        ({"warmup": 500}, "--warmup counts epochs"),
        ({"cooling_period": 3}, "is for --cooling periodic"),
        ({"arch": "mlp", "width": 10**12}, "out of memory"),
        ({"size": 8}, "needs 16 pixels"),
        ({"arch": "resnet8"}, "--width is for"),
        ({"arch": "lenett", "width": None}, "lenet"),
        ({"classes": ["across", "down"]}, "'slanted'"),
        ({"learning_rate": 1e3}, "diverged in epoch 1: the loss.*lower --learning-rate"),
        ({"optimizer": "sgd", "learning_rate": 1e12}, "diverged in epoch 1"),
        ({"arch": "mlp", "width": 1}, "every image the same logits"),
    ],
)
def test_what_cannot_work_is_explained_and_leaves_no_folder(options, reason, stripes, tmp_path):
    with pytest.raises(LaplaceServeError, match=reason):
        train(**stripes | SMALL | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("labels", "reason"), [(None, "no labels"), (1, "one class")])
def test_training_needs_two_labelled_classes(labels, reason, tmp_path):
    arrays = {} if labels is None else {"labels": np.full(9, labels)}
    np.savez(tmp_path / "set.npz", images=toy_images(9)[0], **arrays)
    with pytest.raises(LaplaceServeError, match=reason):
        train(data=tmp_path / "set.npz", val=tmp_path / "set.npz", **SMALL, out=tmp_path / "run")


def test_labels_that_count_from_one_keep_their_meaning_in_the_fit(fitted, tmp_path):
    data = {}
    for seed, name in enumerate(("data", "val")):
        images, labels = toy_images(200, seed)
        data[name] = tmp_path / f"{name}.npz"
        np.savez(data[name], images=images, labels=labels + 1)
    history = train(**data, **SMALL, out=tmp_path / "run")
    assert fitted(tmp_path / "run", history, **data).classes == ("1", "2", "3")


def test_class_folders_of_grey_files_need_no_settings(fitted, tmp_path, caplog):
    names = ["<b>größe", "=1+1", "猫"]
    for seed, part in enumerate(("data", "val")):
        for at, (image, label) in enumerate(zip(*toy_images(60, seed), strict=True)):
            (tmp_path / part / names[label]).mkdir(parents=True, exist_ok=True)
            picture = Image.fromarray(image).convert("L").resize((256, 128))
            picture.save(tmp_path / part / names[label] / f"{at}.png")
    (tmp_path / "data" / names[0] / "0-cut.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    data = {part: tmp_path / part for part in ("data", "val")}
    logger = logging.getLogger("laplace_serve")
    logger.addHandler(caplog.handler)
    try:
        history = train(**data, **SMALL, out=tmp_path / "run")
    finally:
        logger.removeHandler(caplog.handler)
    assert "0-cut.png" in caplog.text
    copied = shutil.copytree(data["data"], tmp_path / "copy", copy_function=shutil.copy)
    assert train(**data | {"data": copied}, **SMALL, out=tmp_path / "run") == history
    manifest = fitted(tmp_path / "run", history, **data)
    assert manifest.classes == tuple(names)
    assert manifest.preprocessing.shape == (1, 32, 64)
    assert manifest.preprocessing.mean == pytest.approx([0.5], abs=0.02)
