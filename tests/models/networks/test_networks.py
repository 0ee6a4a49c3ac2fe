import json

import numpy as np
import pytest
import safetensors.torch
import torch

from laplace_serve.models.base.errors import ModelError
from laplace_serve.models.networks import build_network
from laplace_serve.models.networks.builtin import CReLU
from laplace_serve.models.networks.recipe import Description, read_description, save_trained
from laplace_serve.models.networks.weights import load_weights, serialise_weights


@pytest.mark.parametrize("depth", [8, 20, 32, 44, 56, 110])
def test_a_resnet_has_as_many_layers_as_its_name_says(depth):
    network = build_network(f"resnet{depth}", class_count=10)
    kinds = torch.nn.Conv2d | torch.nn.Linear
    assert sum(isinstance(layer, kinds) for layer in network.modules()) == depth


def test_resnet20_has_the_published_number_of_parameters():
    network = build_network("resnet20", class_count=10)
    assert sum(parameter.numel() for parameter in network.parameters()) == 269_722


@pytest.mark.parametrize("size", [(28, 28), (31, 45)])
def test_a_network_takes_grey_images_of_any_size(size):
    network = build_network("resnet8", class_count=7, channels=1)
    assert network(torch.zeros(2, 1, *size)).shape == (2, 7)


def test_an_unknown_architecture_lists_the_known_ones():
    with pytest.raises(ModelError, match=r"resnet21.*resnet20, resnet32"):
        build_network("resnet21", class_count=10)


def test_serialised_weights_do_not_depend_on_memory_layout():
    network = build_network("resnet8", class_count=3)
    before = serialise_weights(network)
    assert serialise_weights(network.to(memory_format=torch.channels_last)) == before


def test_weights_decide_the_head_and_the_stem():
    trained = build_network("resnet8", class_count=1, channels=1).eval()
    network = build_network("resnet8", class_count=10).eval()
    assert load_weights(network, safetensors.torch.load(serialise_weights(trained))) == []
    images = torch.rand(2, 1, 12, 12)
    with torch.no_grad():
        np.testing.assert_array_equal(network(images), trained(images))


@pytest.mark.parametrize("name", ["mlp", "lenet", "vgg", "vgg-crelu"])
def test_weights_decide_every_size_of_a_plain_network(name):
    trained = build_network(name, class_count=3, channels=1, size=(19, 27), width=5)
    network = build_network(name, class_count=10)
    assert load_weights(network, safetensors.torch.load(serialise_weights(trained))) == []
    images = torch.rand(2, 1, 19, 27)
    with torch.no_grad():
        np.testing.assert_array_equal(network(images), trained(images))


def test_crelu_keeps_both_signs():
    assert CReLU()(torch.tensor([[2.0, -3.0]])).tolist() == [[2, 0, 0, 3]]


def test_a_pre_activation_block_with_no_residual_passes_negative_values_on():
    block = build_network("preact-resnet20", class_count=10).layer1[0]
    torch.nn.init.zeros_(block.conv2.weight)
    maps = torch.randn(2, 16, 4, 4)
    assert torch.equal(block(maps), maps)


@pytest.fixture
def folder(tmp_path):
    description = Description(
        architecture=("builtin", "resnet8"),
        preprocessing={"size": 16, "mean": 0, "std": 1},
        classes=["größe", "猫"],
    )
    save_trained(tmp_path, build_network("resnet8", class_count=2), description)
    return tmp_path


def test_a_trained_folder_holds_only_json_and_safetensors(folder):
    assert {file.name for file in folder.iterdir()} == {"network.json", "weights.safetensors"}
    assert read_description(folder).classes == ("größe", "猫")


@pytest.mark.parametrize("change", [{"format_version": 2}, {"classes": 3}, {"architecture": 3}])
def test_a_description_that_cannot_be_used_names_the_field(folder, change):
    path = folder / "network.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(ModelError, match=next(iter(change))):
        read_description(folder)
