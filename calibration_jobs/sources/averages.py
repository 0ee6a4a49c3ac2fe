"""Checkpoints that hold a moving average (EMA) of the weights beside the raw ones."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ...models.networks.weights import Weights

_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|averaged)(?![a-z])", re.IGNORECASE)


def is_average(name: str) -> bool:
    return bool(_AVERAGE.search(name))


def averages_in(content: Any) -> list[str]:
    """Its keys for averaged weights in any form: some libraries keep them as a bare list."""
    if not isinstance(content, Mapping):
        return []
    return [str(key) for key in content if is_average(str(key)) and _holds_weights(content[key])]


def _holds_weights(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_weights, value))
    return torch.is_tensor(value) and value.ndim > 1


def without_averages(weights: Weights, expected: Collection[str]) -> tuple[Weights, list[str]]:
    """A harness may keep both networks in one state dict. Also gives the prefixes left out."""
    own = {part for key in expected for part in key.split(".")}
    prefixes = {key: key.partition(".")[0] for key in weights}
    averages = {prefix for prefix in prefixes.values() if is_average(prefix)} - own
    raw = {key: tensor for key, tensor in weights.items() if prefixes[key] not in averages}
    return (raw, sorted(averages)) if raw else (weights, [])


def raw_weights_note(places: Collection[str]) -> str:
    return (
        f"The raw weights are used, not their moving average (EMA) in {', '.join(places)}. "
        "If you deploy the average, save it in a file of its own."
    )
