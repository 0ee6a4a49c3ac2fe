"""From a torch network to a verified backbone and last layer."""

import hashlib
from typing import Any

import numpy as np

from ...models.base.backbone import Backbone
from ...models.base.errors import ModelError
from ...models.engines import open_engine
from ...models.images.preprocessing import Preprocessing
from ...models.networks.recipe import Recipe
from ...models.networks.weights import input_channels, serialise_weights
from .export import ScoresOnly, export_onnx, run_module
from .graph.head import FINAL_OPS
from .graph.split import split_model
from .network import Network, model_name, resolve_preprocessing, usable_classes, versions
from .outputs import with_one_output
from .torch_source import TorchSource, agree, find_taps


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
    title = (
        source.title if source.preprocessing or not source.checkpoint else source.checkpoint.name
    )
    preprocessing, notes = resolve_preprocessing(
        title, declared=source.preprocessing, given=given, channels=channels
    )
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
        if taps := find_taps(source.module, samples, activations, split.stage_shapes):
            backbone = Backbone(split.onnx, Recipe(source.architecture, *taps).to_json(), weights)
        else:
            notes.append("The torch engine cannot run this network; ONNX Runtime can.")
    classes, class_note = usable_classes(title, source.classes, split.last_layer)
    return Network(
        backbone=backbone,
        last_layer=split.last_layer,
        preprocessing=preprocessing,
        classes=classes,
        name=model_name(source.name),
        provenance=_provenance(source, weights),
        notes=(*source.notes, *notes, *split.notes, class_note),
        output_is_guessed=source.output_is_guessed,
    )


def sample_images(preprocessing: Preprocessing) -> np.ndarray:
    """Noise of three contrasts: not as many images as were traced, nor the same ones."""
    noise = np.random.default_rng(0).random((3, *preprocessing.shape), dtype=np.float32)
    contrast = np.array([1.0, 0.4, 0.1], np.float32).reshape(3, 1, 1, 1)
    return preprocessing.normalise(0.5 + contrast * (noise - 0.5))


def _provenance(source: TorchSource, weights: bytes) -> dict[str, str]:
    provenance = {"source": source.title}
    if source.checkpoint is None:
        digest = hashlib.sha256(weights)
    else:
        provenance["weights"] = source.checkpoint.name
        with source.checkpoint.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    return (
        provenance | {"weights_sha256": digest.hexdigest()} | versions("torch", *source.libraries)
    )
