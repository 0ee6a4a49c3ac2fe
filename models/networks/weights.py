"""Putting weights into a network: all of them, or none.

The folder that holds a trained network: its weights, and a description in JSON.
"""

from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError
from torch import nn

from ..base.errors import ModelError
from ..io.files import write_file
from . import DESCRIPTION_FILE
from .builtin import PlainNetwork
from .recipe import Architecture

Weights = dict[str, torch.Tensor]

FACTORY_REMEDY = "build the network in a function of your own and pass --model file.py:factory"


def serialise_weights(network: nn.Module) -> bytes:
    """The content of a safetensors file; equal weights give equal bytes."""
    return serialise_tensors(network.state_dict())


def serialise_tensors(tensors: Weights, metadata: dict[str, str] | None = None) -> bytes:
    # Copies, because safetensors refuses tied and strided tensors.
    copies = {
        key: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for key, tensor in tensors.items()
    }
    return safetensors.torch.save(copies, metadata)


def input_channels(network: nn.Module) -> int | None:
    """How many channels the first convolution takes, if the network has one."""
    stems = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    return next((stem.weight.shape[1] * stem.groups for stem in stems), None)


def load_weights(network: nn.Module, weights: Weights) -> list[str]:
    """Reshape the network's head and stem to suit `weights`, and load them.

    Returns a sentence for each assumption that this took.
    """
    weights = dict(weights)
    if isinstance(network, PlainNetwork):
        network.take_sizes(weights)
    layers = [
        (name, layer)
        for name, layer in network.named_modules()
        if name and isinstance(layer, nn.Linear | nn.Conv2d)
    ]
    notes: list[str] = []
    if layers:
        notes += _reshape_stem(network, *layers[0], weights)
        notes += _unwrap_head(layers[-1][0], weights)
        notes += _reshape_head(*layers[-1], weights)
    _check_match(network.state_dict(), weights)
    # The check above is the strict one. It excuses only the step counters of batch norm.
    network.load_state_dict(weights, strict=False)
    return notes


def _reshape_stem(network: nn.Module, name: str, stem: nn.Module, weights: Weights) -> list[str]:
    weight = weights.get(f"{name}.weight")
    if not isinstance(stem, nn.Conv2d) or weight is None or weight.ndim != 4:
        return []
    outputs, channels, *kernel = weight.shape
    if outputs != stem.out_channels or stem.groups != 1:
        return []
    notes = []
    is_imagenet_stem = stem.kernel_size == (7, 7) and isinstance(
        getattr(network, "maxpool", None), nn.MaxPool2d
    )
    if is_imagenet_stem and kernel == [3, 3]:
        stem.kernel_size, stem.stride, stem.padding = (3, 3), (1, 1), (1, 1)
        network.maxpool = nn.Identity()
        notes.append(
            "The checkpoint's first convolution is 3×3, not 7×7. Weights do not record strides, so "
            "the usual change for small images is assumed: stride 1, padding 1 and no max-pool. "
            "`fit --expect` checks it. If yours differs, build the network in a function of your "
            "own, and name that as file.py:factory."
        )
    stem.in_channels = channels
    stem.weight = nn.Parameter(torch.empty(outputs, channels, *stem.kernel_size))
    if stem.bias is None and f"{name}.bias" in weights:
        stem.bias = nn.Parameter(torch.empty(outputs))
    return notes


def _unwrap_head(name: str, weights: Weights) -> list[str]:
    """Rename the keys of a head that was replaced by Sequential(Dropout, Linear)."""
    keys = [key for key in weights if key.startswith(f"{name}.")]
    positions = {key.removeprefix(f"{name}.").partition(".")[0] for key in keys}
    if not positions or not all(position.isdigit() for position in positions):
        return []
    if len(positions) > 1:
        raise ModelError(
            f"The checkpoint's head has several layers ({_some(keys)}), and weights do not record "
            f"the activations between them. To load it, {FACTORY_REMEDY}."
        )
    (position,) = positions
    for key in keys:
        weights[name + key.removeprefix(f"{name}.{position}")] = weights.pop(key)
    if position == "0":
        return []
    return [f"The layers in {name} before {name}.{position} have no weights: dropout is assumed."]


def _reshape_head(name: str, head: nn.Linear | nn.Conv2d, weights: Weights) -> list[str]:
    weight = weights.get(f"{name}.weight")
    if weight is None or weight.shape[1:] != head.weight.shape[1:]:
        return []
    had_bias, has_bias = head.bias is not None, f"{name}.bias" in weights
    head.weight = nn.Parameter(torch.empty(weight.shape))
    head.register_parameter("bias", nn.Parameter(torch.empty(len(weight))) if has_bias else None)
    if had_bias and not has_bias:
        return [f"The checkpoint has no {name}.bias, so the last layer has no bias."]
    return []


def _check_match(expected: Weights, weights: Weights) -> None:
    # Old checkpoints lack these counters, and inference does not read them.
    needed = [key for key in expected if not key.endswith("num_batches_tracked")]
    faults = {
        "missing": [key for key in needed if key not in weights],
        "unexpected": [key for key in weights if key not in expected],
        "of another shape": [
            f"{key} is {tuple(weights[key].shape)}, not {tuple(expected[key].shape)}"
            for key in needed
            if key in weights and weights[key].shape != expected[key].shape
        ],
    }
    found = [f"{len(keys)} {fault} ({_some(keys)})" for fault, keys in faults.items() if keys]
    if found:
        raise ModelError(
            f"The weights do not fit the network. Tensors: {'; '.join(found)}. "
            f"Name the architecture that was trained, or {FACTORY_REMEDY}."
        )


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:3]) + (", …" if len(keys) > 3 else "")


WEIGHTS_FILE = "weights.safetensors"
GRAPH_FILE = "model.onnx"


class Description(BaseModel):
    format_version: Literal[1] = 1
    # None where only the user's code or another library can build it. The graph then stands in.
    architecture: Architecture | None
    preprocessing: dict[str, Any]
    classes: tuple[str, ...]
    class_ids: tuple[str, ...] | None = None
    class_aliases: tuple[tuple[str, ...], ...] | None = None


def save_trained(
    folder: Path, network: nn.Module, description: Description, graph: bytes | None = None
) -> None:
    """Write the files that `fit --model FOLDER` reads."""
    folder.mkdir(parents=True, exist_ok=True)
    # The description goes last, so that a save that is cut short leaves no folder that loads.
    (folder / DESCRIPTION_FILE).unlink(missing_ok=True)
    write_file(folder / WEIGHTS_FILE, serialise_weights(network))
    if graph is not None:
        write_file(folder / GRAPH_FILE, graph)
    write_file(folder / DESCRIPTION_FILE, description.model_dump_json(indent=2).encode())


def read_description(folder: Path) -> Description:
    path = folder / DESCRIPTION_FILE
    try:
        return Description.model_validate_json(path.read_bytes().removeprefix(BOM_UTF8))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
    except ValidationError as error:
        fault = error.errors()[0]
        cause = ": ".join([*map(str, fault["loc"]), fault["msg"]])
        raise ModelError(
            f"{path} is damaged or from a newer release ({cause}). "
            "Copy the folder again, or upgrade laplace-serve."
        ) from error
