"""A network and a head of real sizes with random weights, made without the fitting code."""

import io
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from laplace_serve.models.base.backbone import (
    FEATURES,
    INPUT,
    STAGES,
    Activations,
    Backbone,
    LastLayer,
    Normalisation,
)
from laplace_serve.models.bundle.load_check import ReferenceInputs, expand, new_patterns
from laplace_serve.models.head.flag import Flag, Fusion, Gaussians, Reference, Signals, Tails
from laplace_serve.models.head.head import Head
from laplace_serve.models.head.laplace import KronPosterior, Predictive
from laplace_serve.models.networks.recipe import Architecture, HookPoint, Recipe
from laplace_serve.models.networks.weights import serialise_weights

SIGNALS = ("snr", "boundary", "mahalanobis", "stages", "peak")
# Unlike for each channel, so that a wrong order shows.
NORMALISATION = Normalisation(mean=(0.6, 0.45, 0.3), std=(0.2, 0.25, 0.3))


class Plain(nn.Module):
    """A ResNet's activations, written out with none of the engines' code."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            network.conv1, network.bn1, nn.ReLU(), getattr(network, "maxpool", nn.Identity())
        )
        self.layers = nn.ModuleDict(
            {name: each for name, each in network.named_children() if name.startswith("layer")}
        )

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        maps, means = self.stem(pixels), []
        for layer in self.layers.values():
            maps = layer(maps)
            means.append(maps.mean((2, 3)))
        peak = maps.amax((2, 3)).mean(1, keepdim=True)
        return means[-1], torch.cat([*means[:-1], peak], dim=1)


@dataclass(frozen=True)
class Subject:
    backbone: Backbone
    pixels: np.ndarray  # a few images
    expected: Activations  # theirs, from plain torch on the CPU
    reference_inputs: ReferenceInputs
    levels: np.ndarray  # as many other images, as uint8 in NHWC
    expected_of_levels: Activations  # after NORMALISATION

    def batch(self, count: int, first: int = 0) -> tuple[np.ndarray, Activations]:
        return _rows(self.pixels, self.expected, count, first)

    def batch_of_levels(self, count: int, first: int = 0) -> tuple[np.ndarray, Activations]:
        return _rows(self.levels, self.expected_of_levels, count, first)


def _rows(
    images: np.ndarray, expected: Activations, count: int, first: int
) -> tuple[np.ndarray, Activations]:
    rows = (first + np.arange(count)) % len(images)
    return images[rows], Activations(*(part[rows] for part in expected))


def normalise(pixels: np.ndarray) -> np.ndarray:
    return (pixels - 0.5) * 4


def random_network(name: str) -> tuple[Architecture, nn.Module]:
    torch.manual_seed(0)
    architecture = Architecture("builtin" if name == "resnet8" else "torchvision", name)
    network = architecture.build().eval()
    for layer in Plain(network).layers.values():
        for block in layer:
            # Small residual branches, as training leaves them. Else the maps overflow float16.
            nn.init.constant_(getattr(block, "bn3", block.bn2).weight, 0.2)
    return architecture, network


def make_subject(name: str, size: int) -> Subject:
    architecture, network = random_network(name)
    plain = Plain(network).eval()
    recipe = Recipe(
        architecture,
        HookPoint("linear" if architecture.library == "builtin" else "fc", "input"),
        tuple(HookPoint(layer, "output") for layer in plain.layers),
    )
    backbone = Backbone(_export(plain, size), recipe.to_json(), serialise_weights(network))

    def run(pixels: np.ndarray) -> Activations:
        with torch.no_grad():
            return Activations(*(part.numpy() for part in plain(torch.tensor(pixels))))

    # Seven, so that no batch size is a multiple; of unlike contrast, so that a swap shows.
    pixels = torch.randn(7, 3, size, size) * torch.linspace(0.3, 1.5, 7).reshape(7, 1, 1, 1)
    patterns = new_patterns(3)
    reference_inputs = ReferenceInputs(patterns, *run(normalise(expand(patterns, size, size))))
    levels = (128 + 50 * pixels).clip(0, 255).to(torch.uint8).permute(0, 2, 3, 1).numpy().copy()
    normalised = (levels / 255 - NORMALISATION.mean) / NORMALISATION.std
    of_levels = run(normalised.transpose(0, 3, 1, 2).astype(np.float32))
    floats = pixels.numpy()
    return Subject(backbone, floats, run(floats), reference_inputs, levels, of_levels)


def _export(plain: Plain, size: int) -> bytes:
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            plain,
            (torch.zeros(2, 3, size, size),),
            content,
            input_names=[INPUT],
            output_names=[FEATURES, STAGES],
            dynamic_axes={name: {0: "batch"} for name in (INPUT, FEATURES, STAGES)},
            opset_version=18,
            dynamo=False,
        )
    return content.getvalue()


def make_head(like: Activations, classes: int = 1000) -> Head:
    """It costs what a fitted `kron` head does, and its answers mean nothing."""
    rng, width = np.random.default_rng(0), like.features.shape[1]

    def random(*shape: int) -> np.ndarray:
        return rng.random(shape, np.float32) / shape[-1]

    def gaussians(groups: int, length: int) -> Gaussians:
        return Gaussians(random(groups, length), random(length), random(length, min(length, 128)))

    layer = LastLayer(random(classes, width), random(classes))
    posterior = KronPosterior(
        has_bias=True,
        class_values=random(classes),
        class_vectors=random(classes, classes),
        feature_values=random(width),
        feature_vectors=random(width, width),
    )
    flag = Flag(
        SIGNALS,
        Signals(
            layer, random(width), gaussians(classes, width), gaussians(1, like.stages.shape[1] - 1)
        ),
        Tails.of(random(500, len(SIGNALS))),
        Fusion(random(len(SIGNALS)), random(len(SIGNALS))),
        Reference.of(random(500), np.zeros(500, int), np.zeros(classes, int)),
    )
    return Head(layer, None, Predictive(posterior), flag, np.full(classes, 0.1))
