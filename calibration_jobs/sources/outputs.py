"""Telling the logits from whatever else a torch network returns beside them."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from ...models.errors import ModelError
from .export import ScoresOnly, call_module, export_outputs, tensors_in
from .graph import classifier_outputs
from .quiet import quiet
from .torch_source import TorchSource


def with_one_output(
    source: TorchSource, pixels: np.ndarray, class_count: int | None
) -> TorchSource:
    """The source with a module that returns only its logits, for which `class_count` is a hint."""
    tensors = call_module(_Outputs(source.module), pixels)
    if len(tensors) == 1:
        return source
    widths = {
        position: tensor[0].numel()
        for position, tensor in enumerate(tensors)
        if tensor.is_floating_point() and tensor.shape[:1] == (len(pixels),)
    }
    position, evidence = _choose(source, pixels, widths, class_count)
    if isinstance(source.module, torch.jit.ScriptModule):  # which takes no hooks
        module = _traced(_Outputs(source.module, [position]), pixels)
    else:
        # A hook, since a wrapper would rename the weights that `train` saves.
        module = source.module
        module.register_forward_hook(lambda *call: _pick(call[-1], position, len(tensors)))
    note = (
        f"{source.title} returns {len(tensors)} tensors. Number {position + 1} is taken as its "
        f"logits: {evidence}."
    )
    return replace(source, module=module, notes=(*source.notes, note))


def _choose(
    source: TorchSource, pixels: np.ndarray, widths: dict[int, int], class_count: int | None
) -> tuple[int, str]:
    if len(widths) == 1:
        return next(iter(widths)), "no other has a row of floats for each image"
    linear, last = _from_linear_layers(source.module, pixels, list(widths))
    sized = [each for each in widths if max(widths[each], 2) == class_count]
    if sized:
        fitting = [each for each in sized if each in linear] or sized
        left, evidence = [each for each in fitting if each in last] or fitting, "fits the classes"
    else:
        left, evidence = last, "comes from a last linear layer"
    if len(left) == 1:
        return left[0], f"no other {evidence}"
    if len({widths[each] for each in left}) == 1:  # auxiliary logits, or the probabilities too
        return left[0], f"it is the first that {evidence}"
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
    module: nn.Module = _Outputs(network, positions)
    try:
        if isinstance(network, torch.jit.ScriptModule):
            module = _traced(module, pixels)
        linear, last = classifier_outputs(export_outputs(module, pixels.shape[1:], list(names)))
    except ModelError:  # The fault may lie in an output that is not needed.
        return [], []
    return [names[name] for name in linear], [names[name] for name in last]


class _Outputs(ScoresOnly):
    def __init__(self, network: nn.Module, positions: list[int] | None = None) -> None:
        super().__init__(network)
        self._positions = positions

    def forward(self, pixels: torch.Tensor) -> Any:
        tensors = tensors_in(self.network(pixels))
        return tuple(tensors[at] for at in self._positions or range(len(tensors)))


def _traced(module: nn.Module, pixels: np.ndarray) -> Any:
    with quiet():
        return torch.jit.trace(module, torch.tensor(pixels), check_trace=False)


def _pick(output: Any, position: int, count: int) -> Any:
    tensors = tensors_in(output)
    return tensors[position] if len(tensors) == count else output  # It may differ in training.
