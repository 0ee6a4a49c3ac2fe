"""From a torch module to an ONNX model in memory."""

import io
from collections.abc import Mapping
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from torch import nn

from ...models.base.errors import ModelError
from .torch_source import located, summary, suppress_warnings

OPSET = 18


class ScoresOnly(nn.Module):
    """A network in evaluation mode whose output is one tensor, whatever it was wrapped in."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.cpu().float().eval()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return scores_in(self.network(pixels))


def scores_in(output: Any, width: int | None = None) -> torch.Tensor:
    """Of several tensors, the first with rows of `width`, or else the first."""
    tensors = tensors_in(output)
    return next((each for each in tensors if width and each.shape[1:] == (width,)), tensors[0])


def tensors_in(output: Any) -> list[torch.Tensor]:
    """Those that may be the logits: one where the output names them, and never none."""
    if tensors := _tensors(output):
        return tensors
    keys = f" with the keys {', '.join(map(str, output))}" if isinstance(output, Mapping) else ""
    raise ModelError(
        f"The network returns a {type(output).__name__}{keys}, in which no logits can be found. "
        'Return them as a tensor, in a tuple, or under the name "logits".'
    )


def _tensors(output: Any) -> list[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        return [output]
    if isinstance(output, Mapping):
        named = [key for key in ("logits", "logit", "out", "output") if key in output]
        return _tensors(output[(named or list(output))[0]]) if named or len(output) == 1 else []
    if hasattr(output, "logits"):
        return _tensors(output.logits)
    if isinstance(output, tuple | list):
        return [tensor for item in output for tensor in _tensors(item)]
    return []


def call_module(network: nn.Module, pixels: np.ndarray) -> Any:
    try:
        with suppress_warnings(), torch.no_grad():
            return network(torch.tensor(pixels))
    except ModelError:
        raise
    except Exception as error:  # the user's code may raise anything
        size = "×".join(map(str, pixels.shape[1:]))
        raise ModelError(
            f"The network failed on {size} images with {located(error)}. "
            "Check that --size is the size it was trained on."
        ) from error


def run_module(network: ScoresOnly, pixels: np.ndarray) -> np.ndarray:
    """The network's outputs, a row for each image."""
    scores = call_module(network, pixels)
    if scores.ndim == 0 or len(scores) != len(pixels):
        raise ModelError(
            f"For {len(pixels)} images the network gives a tensor of shape {tuple(scores.shape)}. "
            "It must give a row of logits for each."
        )
    if not scores.isfinite().all():
        raise ModelError("The network gives NaN or infinity. Check its weights, --mean and --std.")
    return scores.reshape(len(pixels), -1).numpy()


def export_onnx(network: ScoresOnly, shape: tuple[int, int, int]) -> onnx.ModelProto:
    # A TorchScript program cannot be traced from inside a wrapper, but exports by itself.
    is_script = isinstance(network.network, torch.jit.ScriptModule)
    return export_outputs(network.network if is_script else network, shape, ["scores"])


def export_outputs(network: nn.Module, shape: tuple[int, ...], names: list[str]) -> onnx.ModelProto:
    content: Any = io.BytesIO()
    # On a failure the exporter prints the whole graph from C++, whatever `verbose` says.
    no_graph_dump = mock.patch("torch._C._jit_onnx_log", create=True)
    try:
        with suppress_warnings(), no_graph_dump:
            torch.onnx.export(
                network,
                (torch.zeros(2, *shape),),  # traced with one image, the batch axis may stay 1
                content,
                input_names=["images"],
                output_names=names,
                dynamic_axes={name: {0: "batch"} for name in ("images", *names)},
                opset_version=OPSET,
                dynamo=False,  # many times quicker, and needs no further package
            )
    except Exception as error:  # tracing runs the user's code
        raise ModelError(
            f"The network cannot be exported to ONNX ({summary(error)}). "
            "Export it yourself, with dynamo=True for instance, and fit the .onnx file."
        ) from error
    return onnx.load_from_string(content.getvalue())
