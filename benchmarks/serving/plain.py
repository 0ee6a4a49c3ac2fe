"""A classifier as its team would write it: Pillow, the whole network, and a softmax.

Libraries are imported where they are used, so that no peer pays for those of another.
"""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Forward = Callable[[np.ndarray], np.ndarray]  # from NCHW pixels to logits


class Plain:
    """Reads a folder that `networks.prepare` wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = json.loads((folder / "bundle" / "manifest.json").read_text())
        self._rule = self._manifest["preprocessing"]
        mean, std = (np.float32(self._rule[key]).reshape(-1, 1, 1) for key in ("mean", "std"))
        self._scale, self._shift = 1 / (255 * std), mean / std

    def decode(self, data: bytes) -> np.ndarray:
        image = Image.open(io.BytesIO(data))
        image = image if image.mode == "RGB" else image.convert("RGB")
        side = self._rule["size"][0]
        resample = Image.Resampling[self._rule["filter"].upper()]
        if shorter := self._rule["resize_to"]:
            size = tuple(shorter * length // min(image.size) for length in image.size)
            left, top = (round((length - side) / 2) for length in size)
            image = image.resize(size, resample).crop((left, top, left + side, top + side))
        elif image.size != (side, side):
            image = image.resize((side, side), resample)
        pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels *= self._scale
        pixels -= self._shift
        return pixels

    def answer(self, logits: np.ndarray) -> dict[str, Any]:
        index = int(logits.argmax())
        confidence = float(1 / np.exp(logits - logits[index]).sum())
        label = self._manifest["classes"][index]
        return {"label": label, "class_index": index, "confidence": confidence}

    def onnx(self, threads: int, spinning: bool = True, graph: str = "whole.onnx") -> Forward:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spinning)))
        session = onnxruntime.InferenceSession(
            self.folder / graph, options, ["CPUExecutionProvider"]
        )
        name = session.get_inputs()[0].name
        return lambda pixels: session.run(None, {name: pixels})[0]

    def torch(self, threads: int, channels_last: bool) -> Forward:
        import torch

        torch.set_num_threads(threads)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        module = self.module().to(memory_format=layout)

        @torch.inference_mode()
        def forward(pixels: np.ndarray) -> np.ndarray:
            return module(torch.from_numpy(pixels).contiguous(memory_format=layout)).numpy()

        return forward

    def module(self) -> Any:
        import safetensors.torch

        from laplace_serve.models.networks.recipe import Recipe
        from laplace_serve.models.networks.weights import load_weights

        module = Recipe.from_json(self._manifest["torch_recipe"]).architecture.build()
        weights = safetensors.torch.load_file(self.folder / "bundle" / "torch.safetensors")
        load_weights(module, weights)
        return module.eval()
