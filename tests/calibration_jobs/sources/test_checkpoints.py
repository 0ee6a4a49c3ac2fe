import argparse
import hashlib

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from laplace_serve.calibration_jobs.sources.checkpoint import read_checkpoint
from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.calibration_jobs.sources.torch_source import TorchSource
from laplace_serve.models.base.errors import ModelError, SettingsError
from laplace_serve.models.engines import open_engine
from laplace_serve.models.images.preprocessing import build_preprocessing
from laplace_serve.models.networks import build_network
from laplace_serve.models.networks.recipe import Description, save_trained


@pytest.fixture
def trained():
    return build_network("resnet8", class_count=4)


def load(path, network=None):
    source = TorchSource(network or build_network("resnet8", class_count=10), "net", "net")
    return source.module, read_checkpoint(path).loaded_into(source).notes


def prefixed(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


WAYS_TO_SAVE = {
    "bare": lambda weights: weights,
    "data parallel": lambda weights: {"state_dict": prefixed("module.", weights), "epoch": 3},
    "compiled": lambda weights: {"model": prefixed("_orig_mod.module.", weights)},
    "lightning": lambda weights: {"state_dict": prefixed("model._orig_mod.", weights)},
    "own key": lambda weights: {"best": {"params": weights}},
    "with arguments and NumPy": lambda weights: {
        "model_state_dict": weights,
        "args": argparse.Namespace(lr=0.1),
        "accuracy": np.float64(0.9),
        "optimizer": {"state": {"conv1": {"momentum": torch.zeros(3)}}},
    },
    "no step counters": lambda weights: {k: v for k, v in weights.items() if "batches" not in k},
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_checkpoints_load_as_training_scripts_save_them(trained, saved, way):
    network, notes = load(saved(WAYS_TO_SAVE[way](trained.state_dict())))
    torch.testing.assert_close(network.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert notes == ()


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_half_precision_safetensors_load_as_float32(trained, tmp_path, precision):
    safetensors.torch.save_file(trained.to(precision).state_dict(), tmp_path / "half.bin")
    network, _ = load(tmp_path / "half.bin")
    torch.testing.assert_close(network.state_dict(), trained.float().state_dict(), rtol=0, atol=0)


def test_a_second_set_of_weights_is_mentioned_or_refused(trained, saved):
    weights = trained.state_dict()
    _, notes = load(saved({"state_dict_ema": weights, "state_dict": weights}))
    assert "under 'state_dict' in weights.pt, not state_dict_ema" in notes[0]
    with pytest.raises(ModelError, match=r"several sets of weights \(student, teacher\)"):
        load(saved({"student": weights, "teacher": weights}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bn1.running_var": None}, r"1 missing \(bn1.running_var\)"),
        ({"linear.weight": None}, r"missing \(linear.weight\)"),
        ({"extra.weight": torch.ones(1)}, r"1 unexpected \(extra.weight\)"),
        ({"module.bn1.bias": torch.ones(16)}, r"1 unexpected \(module.bn1.bias\)"),
        ({"bn1.bias": torch.ones(3)}, r"bn1.bias is \(3,\), not \(16,\)"),
        ({"conv1.weight": torch.ones(16, 3, 5, 5)}, r"conv1.weight is \(16, 3, 5, 5\).*factory"),
        ({"bn1.bias": torch.full((16,), torch.nan)}, "NaN in bn1.bias"),
    ],
)
def test_weights_never_load_in_part(trained, saved, change, message):
    weights = {k: v for k, v in (trained.state_dict() | change).items() if v is not None}
    with pytest.raises(ModelError, match=message):
        load(saved(weights))


def test_a_head_of_several_layers_needs_a_factory(trained, saved):
    trained.linear = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 2))
    with pytest.raises(ModelError, match=r"several layers.*file.py:factory"):
        load(saved(trained.state_dict()))


def test_a_pickled_module_is_not_unpickled(trained, saved):
    with pytest.raises(ModelError, match=r"CifarResNet.*could run code.*state_dict"):
        load(saved(trained))


def test_files_that_are_not_checkpoints_say_so(trained, saved):
    path = saved(trained.state_dict())
    for content, message in [
        (path.read_bytes()[:5000], "not a whole"),
        (b"", "not a whole"),
        (b"<html>Sign in</html>", "not a whole"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (saved([1, 2]).read_bytes(), "no state dict"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ModelError, match=message):
            load(path)


def test_an_old_torch_reads_only_safetensors(trained, saved, tmp_path, monkeypatch):
    path = saved(trained.state_dict())
    safetensors.torch.save_file(trained.state_dict(), tmp_path / "weights.safetensors")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ModelError, match=r"torch>=2.10"):
        load(path)
    load(tmp_path / "weights.safetensors")


def test_a_single_logit_without_bias_on_grey_images(saved, plain, assert_reproduces):
    trained = build_network("resnet8", class_count=1, channels=1)
    trained.linear = nn.Linear(64, 1, bias=False)
    network = load_network("resnet8", weights=saved(trained.state_dict()), preprocessing=plain)
    assert network.last_layer.weight.shape == (1, 64)
    assert network.last_layer.bias is None
    assert network.preprocessing.channels == "gray"
    assert any("no linear.bias" in note for note in network.notes)
    assert_reproduces(network, trained)


def test_loading_is_repeatable_quiet_and_records_no_folder(trained, saved, plain, capfd):
    path = saved(trained.state_dict())
    first, second = (load_network("resnet8", weights=path, preprocessing=plain) for _ in range(2))
    assert first.backbone == second.backbone
    assert capfd.readouterr() == ("", "")
    assert first.provenance["weights_sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert str(path.parent) not in str(first.provenance)


def test_a_builtin_network_needs_weights(plain):
    with pytest.raises(SettingsError, match="--weights"):
        load_network("resnet20", preprocessing=plain)


def test_a_checkpoint_of_an_unknown_network_says_how_to_name_it(saved, plain):
    with pytest.raises(ModelError, match=r"--model torchvision:resnet50 --weights .*weights.pt"):
        load_network(str(saved(nn.Linear(3, 2).state_dict())), preprocessing=plain)


def test_a_trained_folder_brings_its_preprocessing_and_classes(tmp_path, assert_reproduces):
    trained = build_network("resnet8", class_count=2, channels=1)
    settings = {"size": (28, 20), "mean": 0.1, "std": 0.3, "channels": "gray", "resize": "crop"}
    preprocessing = build_preprocessing(settings)
    folder = tmp_path / "my digits"
    description = Description(
        architecture=("builtin", "resnet8"),
        preprocessing=preprocessing.model_dump(),
        classes=["a", "b"],
    )
    save_trained(folder, trained, description)
    network = load_network(str(folder))
    assert (network.name, network.classes.names) == ("my-digits", ("a", "b"))
    assert network.preprocessing == preprocessing
    assert_reproduces(network, trained)


def test_the_published_resnet20_is_recognised_and_accurate(real_data):
    settings = {"size": 32, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    path = real_data / "checkpoints" / "resnet20-12fca82f.th"
    network = load_network(str(path), preprocessing=settings)
    with np.load(real_data / "small" / "cifar10-test.npz") as test:
        images, labels = test["images"][:300], test["labels"][:300]
    pixels = np.stack([network.preprocessing.prepare(image) for image in images])
    features = open_engine(network.backbone, device="cpu", threads=1).run(pixels).features
    assert network.name == "resnet20"
    assert np.mean(network.last_layer.logits(features).argmax(axis=1) == labels) > 0.87


@pytest.mark.parametrize(
    ("extras", "names"),
    [
        ({"class_to_idx": {"ant": 1, "bee": 0}}, ("bee", "ant")),
        ({"class_to_idx": {"1": 1, "10": 0}}, ("10", "1")),
        ({"classes": ["ant", "bee"], "idx_to_class": {1: "ant", 0: "bee"}}, ("bee", "ant")),
        ({"classes": 2, "class_names": ("bee", "ant")}, ("bee", "ant")),
        ({"meta": {"CLASSES": ["bee", "ant"]}}, ("bee", "ant")),
        ({"meta": {"dataset_meta": {"classes": ["bee", "ant"]}}}, ("bee", "ant")),
        ({"config": {"label2id": {"ant": "1", "bee": "0"}}}, ("bee", "ant")),
        ({"classes": [0, 1]}, None),
        ({"class_to_idx": {"ant": 2, "bee": 1}}, ("bee", "ant")),
        ({"label2id": {"1": "0", "0": "1"}}, ("1", "0")),
        ({"idx_to_class": {0: 7, 1: 5}}, ("7", "5")),
        ({"config": {"id2label": {0: "LABEL_0", 1: "LABEL_1"}}}, None),
        ({"names": {0: "class0", 1: "class1"}, "classes": ["bee", "ant"]}, ("bee", "ant")),
        ({"labels": [2, 0, 2]}, None),
        ({"classes": ["", "ant"]}, None),
        ({"class_to_idx": {"ant": 0, "bee": 0}}, None),
    ],
)
def test_class_names_are_read_beside_the_weights(saved, extras, names):
    classes = read_checkpoint(saved({"model": nn.Linear(3, 2).state_dict()} | extras)).classes
    assert (classes and classes.names) == names


def test_class_names_are_read_from_safetensors_metadata(tmp_path):
    path = tmp_path / "weights.safetensors"
    metadata = {"id2label": '{"1": "ant", "0": "bee"}'}
    safetensors.torch.save_file(nn.Linear(3, 2).state_dict(), path, metadata)
    assert read_checkpoint(path).classes.names == ("bee", "ant")


@pytest.mark.parametrize(
    ("place", "content"),
    [
        ("model_ema", lambda raw, ema: {"model_ema": ema, "model": raw}),
        ("ema", lambda raw, ema: {"model": raw, "ema": {"decay": 0.9, "shadow": [*ema.values()]}}),
        ("ema", lambda raw, ema: {"state_dict": prefixed("ema.", ema) | prefixed("net.", raw)}),
    ],
)
def test_raw_weights_are_used_beside_their_average_and_that_is_said(saved, place, content):
    raw, average, network = (nn.Linear(3, 2) for _ in range(3))
    _, notes = load(saved(content(raw.state_dict(), average.state_dict())), network)
    assert torch.equal(network.weight, raw.weight)
    assert f"raw weights are used, not their moving average (EMA) in {place}." in notes[-1]


def test_a_layer_or_a_figure_named_ema_is_no_average(saved):
    network = nn.ModuleDict({"ema": nn.Linear(3, 3), "head": nn.Linear(3, 2)})
    path = saved({"model": network.state_dict(), "ema_loss": [0.3]})
    assert load(path, network)[1] == ()


def test_an_average_that_is_saved_alone_is_not_called_the_raw_weights(saved):
    average = torch.optim.swa_utils.AveragedModel(nn.Linear(3, 2))
    network, notes = load(saved(average.state_dict()), nn.Linear(3, 2))
    assert torch.equal(network.weight, average.module.weight)
    assert notes == ()
