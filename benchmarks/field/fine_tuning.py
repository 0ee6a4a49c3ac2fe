"""The peer of `update` that needs torch: `train` on the same labels, from the deployed weights."""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import timm
import torch
from onnx.numpy_helper import to_array

from laplace_serve.calibration_jobs import train
from laplace_serve.calibration_jobs.data.dataset import Dataset
from laplace_serve.models.base.errors import ImageError
from laplace_serve.models.images.preprocessing import Preprocessing

from .networks import MEAN, SIZE, STD, Task

_NETWORK = "FIELD_NETWORK"  # A factory takes no arguments.
_VALIDATION_IMAGES = 20  # They only fill `train`'s history: it keeps the last epoch.


def deployed() -> torch.nn.Module:
    """The task's ONNX file as a module. Its export has folded each norm into a convolution."""
    path = Path(os.environ[_NETWORK])
    graph = onnx.load(path).graph
    arrays = {each.name: torch.tensor(to_array(each)) for each in graph.initializer}
    nodes = [node for node in graph.node if node.op_type in ("Conv", "Gemm")]
    model = timm.create_model(
        path.stem.split("-")[1], norm_layer=torch.nn.Identity, zero_init_last=False
    )
    layers = [x for x in model.modules() if isinstance(x, torch.nn.Conv2d | torch.nn.Linear)]
    for layer, node in zip(layers, nodes, strict=True):
        layer.weight, layer.bias = (torch.nn.Parameter(arrays[name]) for name in node.input[1:])
    model.num_classes = model.fc.out_features = len(model.fc.weight)
    return model


def fine_tuned_accuracy(task: Task, taught: Dataset, rest: Dataset, epochs: int) -> float:
    os.environ[_NETWORK] = str(task.network())
    (images, labels), (others, truth) = (_arrays(each, task.classes) for each in (taught, rest))
    with tempfile.TemporaryDirectory() as folder:
        data, val, weights = (Path(folder, name) for name in ("data.npz", "val.npz", "start.pt"))
        np.savez(data, images=images, labels=labels, classes=task.classes)
        few = slice(_VALIDATION_IMAGES)
        np.savez(val, images=others[few], labels=truth[few], classes=task.classes)
        torch.save(deployed().state_dict(), weights)
        out, arch = Path(folder, "network"), "benchmarks.field.fine_tuning:deployed"
        train(
            arch, data, val, out=out, epochs=epochs, weights=weights, size=SIZE, mean=MEAN, std=STD
        )
        session = onnxruntime.InferenceSession(out / "model.onnx")
    inputs = ((others / 255 - MEAN) / STD).astype(np.float32).transpose(0, 3, 1, 2)
    name = session.get_inputs()[0].name
    predicted = [np.argmax(np.asarray(session.run(None, {name: x[None]})[0])) for x in inputs]
    return float(np.mean(predicted == truth))


def _arrays(dataset: Dataset, classes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    plain = Preprocessing(size=(SIZE, SIZE), mean=MEAN, std=STD)
    images = [plain.unpadded(x) for x in dataset.items() if not isinstance(x, ImageError)]
    labels = [classes.index(str(label)) for label in dataset.labels or ()]
    return np.rint(255 * np.array(images)).astype(np.uint8).transpose(0, 2, 3, 1), np.array(labels)
