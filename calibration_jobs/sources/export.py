"""From a torch module to an ONNX model in memory."""

import io
from collections.abc import Mapping
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
from torch import nn

from ...models.errors import ModelError
from .quiet import quiet
from .torch_source import located, summary

OPSET = 18


class ScoresOnly(nn.Module):
    """A network in evaluation mode whose output is one tensor, whatever it was wrapped in."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.cpu().float().eval()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return scores_in(self.network(pixels))


def scores_in(output: Any) -> torch.Tensor:
    if isinstance(output, torch.Tensor):
        return output
    if isinstance(output, Mapping):
        named = [key for key in ("logits", "logit", "out", "output") if key in output]
        if named or len(output) == 1:
            return scores_in(output[(named or list(output))[0]])
    elif hasattr(output, "logits"):
        return scores_in(output.logits)
    elif isinstance(output, tuple | list) and output:
        return scores_in(output[0])
    keys = f" with the keys {', '.join(map(str, output))}" if isinstance(output, Mapping) else ""
    raise ModelError(
        f"The network returns a {type(output).__name__}{keys}, in which no logits can be found. "
        'Return them as a tensor, first in a tuple, or under the name "logits".'
    )


def run_module(network: ScoresOnly, pixels: np.ndarray) -> np.ndarray:
    """The network's outputs, a row for each image."""
    try:
        with quiet(), torch.no_grad():
            scores = network(torch.tensor(pixels))
    except ModelError:
        raise
    except Exception as error:  # the user's code may raise anything
        size = "×".join(map(str, pixels.shape[1:]))
        raise ModelError(
            f"The network failed on {size} images with {located(error)}. "
            "Check that --size is the size it was trained on."
        ) from error
    if scores.ndim == 0 or len(scores) != len(pixels):
        raise ModelError(
            f"For {len(pixels)} images the network gives a tensor of shape {tuple(scores.shape)}. "
            "It must give a row of logits for each."
        )
    if not scores.isfinite().all():
        raise ModelError("The network gives NaN or infinity. Check its weights, --mean and --std.")
    return scores.reshape(len(pixels), -1).numpy()


def export_onnx(network: ScoresOnly, shape: tuple[int, int, int]) -> onnx.ModelProto:
    content: Any = io.BytesIO()
    # A TorchScript program cannot be traced from inside a wrapper, but exports by itself.
    is_script = isinstance(network.network, torch.jit.ScriptModule)
    # On a failure the exporter prints the whole graph from C++, whatever `verbose` says.
    no_graph_dump = mock.patch("torch._C._jit_onnx_log", create=True)
    try:
        with quiet(), no_graph_dump:
            torch.onnx.export(
                network.network if is_script else network,
                (torch.zeros(2, *shape),),  # traced with one image, the batch axis may stay 1
                content,
                input_names=["images"],
                output_names=["scores"],
                dynamic_axes={"images": {0: "batch"}, "scores": {0: "batch"}},
                opset_version=OPSET,
                dynamo=False,  # many times quicker, and needs no further package
            )
    except Exception as error:  # tracing runs the user's code
        raise ModelError(
            f"The network cannot be exported to ONNX ({summary(error)}). "
            "Export it yourself, with dynamo=True for instance, and fit the .onnx file."
        ) from error
    return onnx.load_from_string(content.getvalue())
