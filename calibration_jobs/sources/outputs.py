"""Pick the logits from a torch network that returns several tensors."""

from dataclasses import replace
from math import inf
from typing import Any

import numpy as np
import torch
from torch import nn

from ...models.base.errors import ModelError
from .export import ScoresOnly, call_module, export_onnx, tensors_in
from .graph.split import classifier_outputs
from .torch_source import TorchSource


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
        linear, last = classifier_outputs(graph)
    except ModelError:  # The fault may lie in an output that is not needed.
        return [], []
    return [names[name] for name in linear], [names[name] for name in last]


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
