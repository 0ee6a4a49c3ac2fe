"""From a torch network to a verified backbone and last layer.

The logits are picked from its outputs, it is exported and split like any ONNX model, and the
modules that compute the backbone's outputs are then found by comparing values.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch
from torch import nn

from ...models.base.backbone import Activations, Backbone
from ...models.base.errors import ModelError
from ...models.engines import open_engine
from ...models.images.preprocessing import Preprocessing
from ...models.networks.recipe import HookPoint, Recipe, as_peak, as_stage
from ...models.networks.weights import input_channels, serialise_weights
from .graph.head import FINAL_OPS, output_heads
from .graph.inputs import source_graph
from .graph.split import split_model
from .network import Network, model_name, resolve_preprocessing, versions
from .torch_source import (
    ScoresOnly,
    TorchSource,
    call_module,
    export_onnx,
    run_module,
    suppress_warnings,
    tensors_in,
)

# As a share of the largest value. Float32 sums in another order differ by about 1e-6.
_TOLERANCE = 1e-3


def convert(
    source: TorchSource,
    given: dict[str, Any],
    class_count: int | None = None,
    at_least: int | None = None,
) -> Network:
    """`class_count` and its lower bound `at_least` tell the logits from other outputs."""
    channels = input_channels(source.module)
    if source.architecture is None and channels not in (1, 3):
        channels = None  # in unknown code, the first convolution listed need not see the image
    file = source.checkpoint
    title = file.name if file and not source.preprocessing else source.title
    preprocessing, notes = resolve_preprocessing(title, source.preprocessing, given, channels)
    samples = sample_images(preprocessing)
    hint = len(source.classes.names) if source.classes else class_count
    source = with_one_output(source, samples, hint, at_least)
    network = ScoresOnly(source.module)
    outputs = run_module(network, samples)
    split = split_model(export_onnx(network, preprocessing.shape), shape=preprocessing.shape)
    backbone = Backbone(split.onnx)
    activations = open_engine(backbone, engine="onnxruntime", device="cpu", threads=1).run(samples)
    logits = split.last_layer.logits(activations.features)
    if not agree(FINAL_OPS[split.final_op](logits), outputs):
        raise ModelError(
            f"The ONNX export of {source.title} does not give the network's own outputs. Its "
            "forward() may branch on the image's values or the batch size, or be random in "
            "evaluation mode. Make it compute one fixed function of each image, with torch.where "
            "for an `if` on a tensor."
        )

    weights = serialise_weights(source.module)
    # Only the graph is tied to one image a call.
    if source.architecture is not None and not split.one_image_a_call:
        if taps := _find_taps(source.module, samples, activations, split.stage_shapes):
            backbone = Backbone(split.onnx, Recipe(source.architecture, *taps).to_json(), weights)
        else:
            notes.append("The torch engine cannot run this network; ONNX Runtime can.")
    return Network(
        backbone=backbone,
        last_layer=split.last_layer,
        preprocessing=preprocessing,
        name=model_name(source.name),
        provenance=_provenance(source, weights),
        notes=(*source.notes, *notes, *split.notes),
        output_is_guessed=source.output_is_guessed,
    ).with_classes(source.classes, title)


def sample_images(preprocessing: Preprocessing) -> np.ndarray:
    """Noise of three contrasts: not as many images as were traced, nor the same ones."""
    noise = np.random.default_rng(0).random((3, *preprocessing.shape), dtype=np.float32)
    contrast = np.array([1.0, 0.4, 0.1], np.float32).reshape(3, 1, 1, 1)
    return preprocessing.normalise(0.5 + contrast * (noise - 0.5))


def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and bool(
        np.abs(ours - theirs).max() <= _TOLERANCE * np.abs(theirs).max()
    )


def _provenance(source: TorchSource, weights: bytes) -> dict[str, str]:
    provenance = {"source": source.title}
    if source.checkpoint is None:
        digest = hashlib.sha256(weights)
    else:
        provenance["weights"] = source.checkpoint.name
        with source.checkpoint.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    provenance["weights_sha256"] = digest.hexdigest()
    return provenance | versions("torch", *source.libraries)


def with_one_output(
    source: TorchSource, pixels: np.ndarray, class_count: int | None, at_least: int | None = None
) -> TorchSource:
    """The source with a module that returns only its logits, of `class_count` or `at_least`."""
    tensors = call_module(_Outputs(source.module), pixels)
    if len(tensors) == 1:
        return source
    widths = {
        position: tensor[0].numel()
        for position, tensor in enumerate(tensors)
        if tensor.is_floating_point() and tensor.shape[:1] == (len(pixels),)
    }
    (position, *others), evidence = _candidates(source, pixels, widths, class_count, at_least)
    if isinstance(source.module, torch.jit.ScriptModule):  # which takes no hooks
        module = _Outputs(source.module, [position])
    else:
        # A hook, since a wrapper would rename the weights that `train` saves.
        module = source.module
        module.register_forward_hook(lambda *call: _pick(call[-1], position, len(tensors)))
    note = (
        f"{source.title} returns {len(tensors)} tensors. Number {position + 1} is taken as its "
        f"logits: {'it is the first that' if others else 'no other'} {evidence}."
    )
    return replace(
        source, module=module, notes=(*source.notes, note), output_is_guessed=bool(others)
    )


def _candidates(
    source: TorchSource,
    pixels: np.ndarray,
    widths: dict[int, int],
    class_count: int | None,
    at_least: int | None,
) -> tuple[list[int], str]:
    """The outputs that may be the logits, the one to take first, and what speaks for it."""
    if len(widths) == 1:
        return list(widths), "has a row of floats for each image"
    linear, last = _from_linear_layers(source.module, pixels, list(widths))
    # What feeds another layer is an embedding, whatever its width.
    counts = {at: max(width, 2) for at, width in widths.items() if at in last or at not in linear}
    if sized := [at for at in counts if counts[at] == class_count]:
        return [at for at in sized if at in last] or sized, "fits the classes"
    if class_count is None and (wide := [at for at in counts if counts[at] >= (at_least or inf)]):
        if heads := [at for at in wide if at in last]:
            others = [at for at in wide if at not in last and counts[at] == at_least]
            return heads + others, "comes from a last linear layer wide enough for the labels"
        return wide, "is wide enough for the labels"
    if len({widths[at] for at in last}) == 1:  # with auxiliary logits, or the probabilities too
        return last, "comes from a last linear layer"
    found = ", ".join(f"number {at + 1} has {width}" for at, width in widths.items()) or "none has"
    raise ModelError(
        f"{source.title} returns several tensors ({found} values an image), and nothing shows "
        'which holds the logits. Return only those, or a dict with them under "logits"; or name '
        "the classes with --classes."
    )


def _from_linear_layers(
    network: nn.Module, pixels: np.ndarray, positions: list[int]
) -> tuple[list[int], list[int]]:
    """The outputs that a linear layer makes, and those of them that feed no further layer."""
    names = {f"output_{position}": position for position in positions}
    try:
        graph = export_onnx(_Outputs(network, positions), pixels.shape[1:], list(names))
        heads, _ = output_heads(source_graph(graph))
    except ModelError:  # The fault may lie in an output that is not needed.
        return [], []
    return [names[head.output] for head in heads], [names[x.output] for x in heads if x.is_last]


class _Outputs(ScoresOnly):
    def __init__(self, network: nn.Module, positions: list[int] | None = None) -> None:
        super().__init__(network)
        self._positions = positions

    def forward(self, pixels: torch.Tensor) -> Any:
        tensors = tensors_in(self.outputs(pixels))
        return tuple(tensors[at] for at in self._positions or range(len(tensors)))


def _pick(output: Any, position: int, count: int) -> Any:
    tensors = tensors_in(output)
    return tensors[position] if len(tensors) == count else output  # It may differ in training.


def _find_taps(
    network: nn.Module,
    samples: np.ndarray,
    activations: Activations,
    shapes: Sequence[tuple[int, int, int]],
) -> tuple[HookPoint, tuple[HookPoint, ...]] | None:
    """Where torch computes the features and each stage, or None if one of them is nowhere."""
    ends = np.cumsum([channels for channels, _, _ in shapes[:-1]], dtype=int)
    stages = np.split(activations.stages, ends, axis=1)
    calls = Counter[HookPoint]()
    matches: list[list[HookPoint]] = [[] for _ in range(1 + len(shapes))]  # the features' first

    def read(point: HookPoint, tensor: torch.Tensor) -> None:
        calls[point] += 1
        if tensor.ndim > 1 and agree(tensor.flatten(1).numpy(), activations.features):
            matches[0].append(point)
        for at, shape in enumerate(shapes):
            pool = as_peak if shape == shapes[-1] else as_stage
            if tensor.shape[1:] == shape and agree(pool(tensor).numpy(), stages[at]):
                matches[1 + at].append(point)

    with ExitStack() as hooks, suppress_warnings(), torch.no_grad():
        for name, _ in network.named_modules():
            for point in (HookPoint(name, "input"), HookPoint(name, "output")):
                hooks.enter_context(point.attach(network, partial(read, point)))
        network(torch.tensor(samples))
    # A module that runs twice names no one tensor.
    matches = [[point for point in points if calls[point] == 1] for points in matches]
    if not all(matches):
        return None
    # The last match: a ReLU before it may just have had nothing to clip on these samples.
    return matches[0][-1], tuple(points[-1] for points in matches[1:])
