"""Saving a network's weights, and loading them into one: all of them, or none."""

from collections.abc import Sequence

import safetensors.torch
import torch
from torch import nn

from ..base.errors import ModelError
from .builtin import PlainNetwork

Weights = dict[str, torch.Tensor]
_FACTORY_REMEDY = "build the network in a function of your own and pass --model file.py:factory"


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
            f"the activations between them. To load it, {_FACTORY_REMEDY}."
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
            f"Name the architecture that was trained, or {_FACTORY_REMEDY}."
        )


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:3]) + (", …" if len(keys) > 3 else "")
