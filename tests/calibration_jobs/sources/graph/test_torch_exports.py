"""What torch's two exporters really write."""

import warnings

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torchvision.models import DenseNet, ResNet, VisionTransformer
from torchvision.models.resnet import BasicBlock

from laplace_serve.calibration_jobs.sources.graph.split import split_model
from laplace_serve.calibration_jobs.sources.onnx_file import read_onnx

SHAPE = (3, 64, 64)


class PaddedShortcut(nn.Module):
    """The parameter-free shortcut of CIFAR ResNets, whose export defeats shape inference."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.down = nn.Conv2d(4, 8, 3, stride=2, padding=1)
        self.linear = nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x).relu()
        x = self.down(x) + nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 2, 2))
        x = nn.functional.avg_pool2d(x.relu(), 32)
        return self.linear(x.view(x.size(0), -1))


def vision_transformer():
    network = VisionTransformer(64, 32, 1, 2, 8, 8, num_classes=5)
    nn.init.normal_(network.heads.head.weight)  # torchvision starts it at zero
    return network


def export(network, path, *, dynamo, batch):
    free = {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    example = torch.zeros(batch or 2, *SHAPE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (example,),
            path,
            input_names=["x"],
            dynamo=dynamo,
            verbose=False,
            **({} if batch else free),
        )
    return read_onnx(path)


@pytest.fixture
def split_and_compare(tmp_path, run_split):
    def split_and_compare(make, *, dynamo, batch):
        torch.manual_seed(0)
        network, images = make().eval(), torch.randn(5, *SHAPE)
        model = export(network, tmp_path / "model.onnx", dynamo=dynamo, batch=batch)
        split = split_model(model, SHAPE)
        logits, _ = run_split(split, images.numpy())
        assert_allclose(logits, network(images).detach().numpy(), atol=1e-4)
        return split

    return split_and_compare


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("batch", [1, 3, None])
def test_either_exporter_gives_a_free_batch(dynamo, batch, split_and_compare, fixed_batch):
    split = split_and_compare(PaddedShortcut, dynamo=dynamo, batch=batch)
    assert fixed_batch(split) is None
    assert split.stage_shapes == [(4, 64, 64), (8, 32, 32)]


def test_a_resnet_is_tapped_at_its_stem_and_each_layer(split_and_compare):
    split = split_and_compare(lambda: ResNet(BasicBlock, [1, 1, 1, 1], 5), dynamo=False, batch=1)
    assert split.stage_shapes == [(64, 32, 32), (64, 16, 16), (128, 8, 8), (256, 4, 4), (512, 2, 2)]


def test_a_densenet_is_tapped_at_its_stem_and_transitions(split_and_compare):
    split = split_and_compare(lambda: DenseNet(4, (2, 2, 2), 8, 2, 0, 5), dynamo=False, batch=1)
    assert split.stage_shapes == [(8, 32, 32), (8, 16, 16), (8, 8, 8), (16, 4, 4)]


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_a_vision_transformer_has_no_stages(dynamo, split_and_compare):
    assert split_and_compare(vision_transformer, dynamo=dynamo, batch=1).stage_shapes == []
