import shutil

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers

from laplace_serve.calibration_jobs import train
from laplace_serve.models import LaplaceServeError
from support.toy import CLASSES, PREPROCESSING, toy_images

FACTORY = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, outputs, closing):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 6, 5), nn.Tanh(), nn.MaxPool2d(6))
        self.head, self.closing = nn.Linear(24, outputs), closing

    def forward(self, pixels):
        return {"logits": self.closing(self.head(self.body(pixels).view(-1, 24)))}

def softmax():
    return Net(7, nn.Softmax(1))

def sigmoid():
    return Net(1, nn.Sigmoid())

def times_ten():
    return Net(3, lambda logits: 10 * logits)

def tempered_softmax():
    return Net(3, lambda logits: (10 * logits).softmax(1))

def frozen():
    return Net(3, nn.Identity()).requires_grad_(False)

def several_sigmoids():
    return Net(7, nn.Sigmoid())
"""


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "net.py").write_text(FACTORY)
    return tmp_path / "code" / "net.py"


@pytest.mark.parametrize(
    ("arch", "make"),
    [
        ("timm:test_resnet", lambda: timm.create_model("test_resnet")),
        ("torchvision:shufflenet_v2_x0_5", torchvision.models.shufflenet_v2_x0_5),
    ],
)
def test_a_checkpoint_gets_a_new_head_and_keeps_its_body(arch, make, stripes, fitted, tmp_path):
    start = make().state_dict()
    torch.save(start, tmp_path / "start.pt")
    options = stripes | {"weights": tmp_path / "start.pt", "out": tmp_path / "run", "epochs": 1}
    with pytest.raises(LaplaceServeError, match="--mean and --std"):
        train(arch, **options, size=16)
    history = train(arch, **options, **PREPROCESSING, cooling="last-layer", schedule="none")
    assert history[0]["learning_rate"] == pytest.approx(1e-4)
    tuned = safetensors.torch.load_file(tmp_path / "run" / "weights.safetensors")
    stem = next(iter(start))
    assert 0 < (tuned[stem] - start[stem]).abs().max() < 0.003
    assert fitted(tmp_path / "run", history).classes == CLASSES


def test_a_hugging_face_model_brings_its_preprocessing(stripes, fitted, tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "hf")
    transformers.ViTImageProcessor(size={"height": 24, "width": 20}).save_pretrained(
        tmp_path / "hf"
    )
    history = train(f"hf:{tmp_path / 'hf'}", **stripes, out=tmp_path / "run", epochs=1)
    shutil.rmtree(tmp_path / "hf")
    assert fitted(tmp_path / "run", history).preprocessing.size == (24, 20)


def test_a_factorys_folder_needs_none_of_its_code(factory, stripes, fitted, tmp_path):
    options = stripes | {"epochs": 8, "learning_rate": 0.01, "cooling": "distributed"}
    history = train(f"{factory}:softmax", **options, out=tmp_path / "run")
    assert history[-1]["val_accuracy"] > 0.7
    with pytest.raises(LaplaceServeError, match=r"--weights .*weights\.safetensors"):
        train(tmp_path / "run", **options, out=tmp_path / "more")
    options |= {"weights": tmp_path / "run" / "weights.safetensors", "learning_rate": 1e-9}
    more = train(f"{factory}:softmax", **options | {"epochs": 1}, out=tmp_path / "more")
    assert more[0]["val_nll"] == pytest.approx(history[-1]["val_nll"], rel=1e-3)
    shutil.rmtree(factory.parent)
    manifest = fitted(tmp_path / "run", history)
    assert (manifest.name, manifest.classes) == ("run", CLASSES)


def test_a_binary_network_keeps_its_single_logit(factory, fitted, tmp_path):
    data = {name: tmp_path / f"{name}.npz" for name in ("data", "val")}
    for seed, path in enumerate(data.values()):
        images, labels = toy_images(200, seed, class_count=2)
        np.savez(path, images=images, labels=labels)
    options = {"epochs": 8, "learning_rate": 0.01, "cooling": "last-layer"}
    history = train(f"{factory}:sigmoid", **data, **options, out=tmp_path / "run")
    assert history[-1]["val_accuracy"] > 0.8
    fitted(tmp_path / "run", history, **data)


def test_what_follows_the_last_layer_is_trained_as_it_is_served(factory, stripes, fitted, tmp_path):
    options = {"epochs": 1, "cooling": "last-layer", "out": tmp_path / "run"}
    fitted(tmp_path / "run", train(f"{factory}:times_ten", **stripes, **options))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("several_sigmoids", "multi-label"),
        ("tempered_softmax", "no softmax"),
        ("frozen", "has weights to train"),
    ],
)
def test_a_network_that_cannot_work_is_refused_at_once(name, reason, factory, stripes, tmp_path):
    with pytest.raises(LaplaceServeError, match=reason):
        train(f"{factory}:{name}", **stripes, epochs=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_trained_folder_keeps_its_outputs_only_for_classes_that_it_knows(stripes, tmp_path):
    options = stripes | {"batch_size": 16}
    first = train(
        "lenet", **options, width=4, epochs=6, learning_rate=0.005, out=tmp_path / "first"
    )
    options |= {"epochs": 1, "learning_rate": 1e-9}
    same = train(tmp_path / "first", **options, classes=CLASSES[::-1], out=tmp_path / "same")
    other = train(tmp_path / "first", **options, classes=["new", *CLASSES], out=tmp_path / "other")
    assert same[0]["val_nll"] == pytest.approx(first[-1]["val_nll"], rel=1e-4)
    assert first[-1]["val_nll"] < 0.9
    # At this rate the steps do nothing, so the new last layer must have started well.
    assert other[0]["val_accuracy"] > first[-1]["val_accuracy"] - 0.05
    assert other[0]["val_nll"] != pytest.approx(first[-1]["val_nll"], rel=1e-3)


def test_the_logits_are_trained_and_not_an_embedding_before_them(stripes, fitted, tmp_path):
    (tmp_path / "net.py").write_text("""
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 5), nn.Tanh(), nn.MaxPool2d(6), nn.Flatten())
        self.project, self.head = nn.Linear(16, 8), nn.Linear(8, 3)

    def forward(self, pixels):
        embedding = self.project(self.body(pixels))
        return embedding, self.head(embedding)
""")
    history = train(f"{tmp_path / 'net.py'}:Net", **stripes, out=tmp_path / "run", epochs=1)
    assert fitted(tmp_path / "run", history).classes == CLASSES
