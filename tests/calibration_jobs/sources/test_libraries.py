"""timm, torchvision and Hugging Face, with seeded weights and no download."""

import re
from urllib.error import URLError

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn

from laplace_serve.calibration_jobs.sources.class_names import classes_from_labels, imagenet_classes
from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.models.base.errors import ModelError, SettingsError

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (333, 250, 3), dtype=np.uint8))


def test_densenet121_loads_from_its_old_key_names(saved, plain, assert_reproduces):
    trained = torchvision.models.densenet121(num_classes=3)
    weights = {
        re.sub(r"(denselayer\d+\.(?:norm|conv))([12])", r"\1.\2", key): tensor
        for key, tensor in trained.state_dict().items()
    }
    assert "features.denseblock1.denselayer1.norm.1.weight" in weights
    network = load_network("torchvision:densenet121", weights=saved(weights), preprocessing=plain)
    assert network.last_layer.weight.shape == (3, 1024)
    assert network.backbone.torch_recipe["stages"]
    assert_reproduces(network, trained)


def test_a_resnet_changed_for_small_images_says_what_it_assumes(saved, plain, assert_reproduces):
    trained = torchvision.models.resnet18()
    trained.conv1, trained.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    trained.fc = nn.Sequential(nn.Dropout(), nn.Linear(512, 6))
    weights = saved(trained.state_dict())
    network = load_network("torchvision:resnet18", weights=weights, preprocessing=plain)
    assert re.search(r"stride 1.*no max-pool.*dropout", " ".join(network.notes))
    assert network.backbone.torch_recipe
    assert_reproduces(network, trained)


def test_a_fine_tuned_timm_network_assumes_nothing_of_imagenet(saved, plain, assert_reproduces):
    trained = timm.create_model("resnet10t", num_classes=1000, in_chans=1)
    weights = saved(trained.state_dict())
    with pytest.raises(SettingsError, match="--size and --mean and --std"):
        load_network("timm:resnet10t", weights=weights)
    network = load_network("timm:resnet10t", weights=weights, preprocessing=plain)
    assert (network.classes, network.preprocessing.shape) == (None, (1, 32, 32))
    assert network.backbone.torch_recipe
    assert_reproduces(network, trained)


def test_published_torchvision_weights_bring_their_pipeline(monkeypatch):
    published = torchvision.models.ResNet18_Weights
    stand_in = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(published, "get_state_dict", lambda *_, **__: stand_in)
    network = load_network("torchvision:resnet18")
    expected = published.DEFAULT.transforms()(PHOTO)
    np.testing.assert_allclose(network.preprocessing.prepare(PHOTO), expected, atol=1e-5)
    assert network.classes == imagenet_classes()
    assert "default: torchvision:resnet18.IMAGENET1K_V1" in network.notes[0]


def test_a_failed_download_says_where_to_put_the_file(monkeypatch):
    def offline(*_, **__):
        raise URLError("no route")

    monkeypatch.setattr(torchvision.models.ResNet18_Weights, "get_state_dict", offline)
    with pytest.raises(ModelError, match=r"no route.*resnet18-f37072fd.pth.*hub/checkpoints"):
        load_network("torchvision:resnet18.imagenet1k_v1")


@pytest.mark.parametrize(
    ("source", "suggestion"),
    [
        ("timm:resnet18.a1_ink1", "resnet18.a1_in1k"),
        ("timm:resnt50", "timm:resnet50"),
        ("torchvision:densenet-121", "torchvision:densenet121"),
        ("torchvision:resnet50.V3", "IMAGENET1K_V2"),
        ("resnet50", "timm:resnet50 or torchvision:resnet50"),
        ("resnet18.a1_in1k", "timm:resnet18.a1_in1k"),
        ("torchvison:resnet50", "torchvision:resnet50"),
        ("TIMM:resnet50", "timm:resnet50"),
        ("microsoft/resnet-50", "hf:microsoft/resnet-50"),
        ("huggingface:microsoft/resnet-50", "hf:microsoft/resnet-50"),
        ("ResNet-20", "or resnet20"),
    ],
)
def test_a_misspelt_source_gets_a_suggestion(source, suggestion):
    with pytest.raises(ModelError, match=rf"(Did you mean|Choose one of) [^?]*{suggestion}"):
        load_network(source)


@pytest.mark.parametrize("source", ["gone.onnx", "runs/best.pt", "gone.networks:build"])
def test_a_missing_file_or_module_is_not_taken_for_a_name_in_a_library(source):
    with pytest.raises(ModelError) as raised:
        load_network(source)
    assert "Did you mean" not in str(raised.value)


@pytest.mark.parametrize("source", ["torchvison:resnet50", "microsoft/resnet-50", "resnet21"])
def test_an_unknown_source_gets_the_forms_that_there_are(source):
    with pytest.raises(ModelError, match=r"torchvision:NAME, hf:REPOSITORY.*resnet20"):
        load_network(source)


def test_imagenet_names_are_short_and_distinct():
    classes = imagenet_classes()
    assert (classes.names[0], classes.ids[0]) == ("tench", "n01440764")
    assert "Tinca tinca" in classes.aliases[0]
    assert len(set(classes.names)) == 1000


def test_wordnet_ids_go_only_with_imagenets_labels_in_its_order():
    labels = list(torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"])
    assert classes_from_labels(labels).ids
    assert classes_from_labels(sorted(labels)).ids is None
    assert classes_from_labels([labels[1], labels[0], *labels[2:]]).ids is None


def save_hf(folder, processor=None, kind=transformers.ResNetForImageClassification, **config):
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    module = kind(transformers.ResNetConfig(**sizes, **config))
    module.save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)
    return module


PROCESSORS = {
    "crop_pct": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 64}),
    "no crop from 384": lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 384}),
    "stretch": lambda: transformers.ViTImageProcessor(size={"height": 40, "width": 56}),
    "0-255": lambda: transformers.ViTImageProcessor(do_rescale=False, do_normalize=False),
    "crop": transformers.BitImageProcessor,
    "bgr": transformers.MobileViTImageProcessor,
}


@pytest.mark.parametrize("rule", PROCESSORS)
def test_a_hugging_face_folder_brings_its_processor_and_labels(tmp_path, rule):
    processor = PROCESSORS[rule]()
    save_hf(tmp_path, processor, id2label={0: "cat, small", 1: "dog"})
    network = load_network(f"hf:{tmp_path}")
    expected = np.asarray(processor(PHOTO)["pixel_values"][0])
    difference = np.abs(network.preprocessing.prepare(PHOTO) - expected)
    assert difference.mean() * 255 * max(network.preprocessing.std) < 0.5  # grey levels
    assert network.classes.names == ("cat, small", "dog")
    assert str(tmp_path) not in str(network.provenance)


def test_a_processor_that_cannot_be_reproduced_is_not_approximated(tmp_path, plain):
    save_hf(tmp_path, transformers.LevitImageProcessor())  # enlarges by 256/224 in its code
    with pytest.raises(SettingsError, match="--size"):
        load_network(f"hf:{tmp_path}")
    assert load_network(f"hf:{tmp_path}", preprocessing=plain).classes is None  # LABEL_0, LABEL_1


def test_a_hugging_face_architecture_takes_fine_tuned_weights(tmp_path, saved, plain):
    save_hf(tmp_path / "base", transformers.ViTImageProcessor(), id2label={0: "a", 1: "b"})
    trained = save_hf(tmp_path / "tuned", num_labels=5)
    weights = saved(trained.state_dict())
    network = load_network(f"hf:{tmp_path / 'base'}", weights=weights, preprocessing=plain)
    assert torch.equal(torch.tensor(network.last_layer.weight), trained.classifier[1].weight)
    assert network.classes is None


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"kind": transformers.ResNetModel}, "no weights for classifier"),
        ({"problem_type": "multi_label_classification"}, "multi-label"),
    ],
)
def test_a_hugging_face_model_that_picks_no_class_is_refused(tmp_path, plain, how, message):
    save_hf(tmp_path, **how)
    with pytest.raises(ModelError, match=message):
        load_network(f"hf:{tmp_path}", preprocessing=plain)


def test_id2label_with_text_for_indices_keeps_its_order(tmp_path, plain):
    module, names = save_hf(tmp_path, num_labels=12), tuple("abcdefghijkl")
    module.config.id2label = {str(index): name for index, name in enumerate(names)}
    assert load_network(module, preprocessing=plain).classes.names == names


def test_a_factory_does_not_hide_a_models_configuration(tmp_path, plain):
    (file := tmp_path / "net.py").write_text(
        "from transformers import ResNetForImageClassification as Net\n"
        f"def build(): return Net.from_pretrained({str(tmp_path)!r})"
    )
    save_hf(tmp_path, id2label={0: "dog", 1: "cat"})
    assert load_network(f"{file}:build", preprocessing=plain).classes.names == ("dog", "cat")
    save_hf(tmp_path, problem_type="multi_label_classification")
    with pytest.raises(ModelError, match="multi-label"):
        load_network(f"{file}:build", preprocessing=plain)


def test_a_missing_hugging_face_folder_is_not_taken_for_a_repository(tmp_path):
    with pytest.raises(ModelError, match="no folder"):
        load_network(f"hf:{tmp_path / 'absent'}")


def test_code_in_a_hugging_face_folder_is_not_run(tmp_path, plain):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    )
    with pytest.raises(ModelError, match=r"file.py:factory"):
        load_network(f"hf:{tmp_path}", preprocessing=plain)
    assert not (tmp_path / "ran").exists()
