"""LitServe: python -m benchmarks.serving.litserve_peer FOLDER PORT SETTINGS"""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import litserve
import numpy as np
from fastapi import Body

from .plain import Plain


class Classifier(litserve.LitAPI):
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        batch = settings["batch"]
        super().__init__(batch, batch_timeout=settings["batch_wait"] if batch > 1 else 0)
        self.plain, self.settings = Plain(folder), settings

    def setup(self, device: str) -> None:
        threads = self.settings["threads"]
        if self.settings["engine"] == "torch":
            self.forward = self.plain.torch(threads, self.settings["channels_last"])
        else:
            graph = "whole-int8.onnx" if self.settings["engine"] == "int8" else "whole.onnx"
            self.forward = self.plain.onnx(threads, spinning=False, graph=graph)

    def decode_request(self, request: Annotated[bytes, Body()]) -> np.ndarray:
        return self.plain.decode(request)

    def batch(self, inputs: list[np.ndarray]) -> np.ndarray:
        return np.stack(inputs)

    def predict(self, pixels: np.ndarray) -> np.ndarray:
        return self.forward(pixels) if pixels.ndim == 4 else self.forward(pixels[None])[0]

    def unbatch(self, output: np.ndarray) -> list[np.ndarray]:
        return list(output)

    def encode_response(self, output: np.ndarray) -> dict[str, Any]:
        return self.plain.answer(output)


if __name__ == "__main__":
    chosen = json.loads(sys.argv[3])
    server = litserve.LitServer(
        Classifier(Path(sys.argv[1]), chosen),
        accelerator="cpu",
        workers_per_device=chosen["workers"],
        fast_queue=chosen["fast_queue"],
        timeout=False,
    )
    server.run(
        host="127.0.0.1",
        port=int(sys.argv[2]),
        num_api_servers=chosen["api_servers"],
        log_level="warning",
        generate_client_file=False,
    )
