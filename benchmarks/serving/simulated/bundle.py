"""A bundle with ResNet-50's head and stages, fitted on a network that costs almost nothing."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from laplace_serve.models import Predictor
from laplace_serve.models.base.backbone import LastLayer
from laplace_serve.models.base.errors import DataError

from ...simulated_gpu import Recording
from ..self_labelled import clear_labels, fit_self_labelled, photo_preprocessing, random_last_layer

RECORDING = "recording.npz"
_WIDTHS = (64, 256, 512, 1024, 2048)
_GROUPS = 8
_CLASSES = 1000
_FIT_IMAGES = 300


def write(name: str, data: Path, folder: Path) -> None:
    """What `networks.prepare` asks for."""
    train, val = (sorted(data.glob(f"photos/{part}/*/*.jpg")) for part in ("train", "val"))
    if len(train) < _FIT_IMAGES or not val:
        raise DataError(f"{data} lacks the JPEG files of photos/train or photos/val.")
    files, preprocessing = train[:_FIT_IMAGES] + val, photo_preprocessing()
    session = onnxruntime.InferenceSession(_network(None).SerializeToString())
    pixels = (preprocessing.prepare(file.read_bytes())[None] for file in files)
    features = np.concatenate([session.run(None, {"input": each})[0] for each in pixels])
    layer = random_last_layer(features, _CLASSES)
    logits = layer.logits(features)

    (folder / "images").mkdir(parents=True, exist_ok=True)
    onnx.save(_network(layer), model := folder / f"{name}.onnx")
    fit_self_labelled(model, files, logits, _FIT_IMAGES, preprocessing, folder, device="cpu")
    labels = clear_labels(val, logits[_FIT_IMAGES:])
    for file in labels:
        shutil.copyfile(file, folder / "images" / file.name)
    recording = Recording.of(Predictor.load(folder / "bundle", device="cpu"), labels)
    np.savez(folder / RECORDING, **recording._asdict())
    (folder / "labels.json").write_text(json.dumps({f.name: c for f, c in labels.items()}))


def _network(layer: LastLayer | None) -> onnx.ModelProto:
    """One convolution for each stage, on a small copy of the image. With no layer, the features."""
    rng, weights, channels = np.random.default_rng(0), {}, 3
    steps = [("AveragePool", [], {"kernel_shape": [3, 3], "strides": [3, 3]})]
    for width in _WIDTHS:
        groups = 1 if channels == 3 else _GROUPS
        shape = (width, channels // groups, 2, 2)
        weights[f"to_{width}"] = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        steps += [("Conv", [f"to_{width}"], {"strides": [2, 2], "group": groups}), ("Relu", [], {})]
        channels = width
    steps += [("GlobalAveragePool", [], {}), ("Flatten", [], {})]
    if layer is not None:
        weights |= {"weight": layer.weight, "bias": layer.bias}
        steps.append(("Gemm", ["weight", "bias"], {"transB": 1}))
        channels = layer.class_count
    names = ["input", *(f"step_{number}" for number in range(len(steps)))]
    graph = helper.make_graph(
        [
            helper.make_node(operator, [names[number], *inputs], [names[number + 1]], **attributes)
            for number, (operator, inputs, attributes) in enumerate(steps)
        ],
        "simulated",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["n", 3, 224, 224])],
        [helper.make_tensor_value_info(names[-1], TensorProto.FLOAT, ["n", channels])],
        [numpy_helper.from_array(each.astype(np.float32), key) for key, each in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
