"""A tiny convolutional classifier of stripes, built without torch."""

import io
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from sklearn.linear_model import LogisticRegression

from laplace_serve.calibration_jobs import fit

CLASSES = ("across", "down", "slanted")
SIZE = 16
PREPROCESSING = {"size": SIZE, "mean": 0.5, "std": 0.25}


def toy_images(count, seed=0, class_count=3):
    """Noisy stripes in a class's direction. One label in eight is drawn again, as in real data."""
    rng = np.random.default_rng(seed)
    kinds = rng.integers(class_count, size=count)
    rows, columns = np.mgrid[:SIZE, :SIZE]
    ramps = np.stack([rows, columns, 0.7 * (rows + columns)])[kinds]
    waves = np.sin(1.3 * ramps + rng.uniform(0, 6, (count, 1, 1))) * rng.uniform(
        15, 70, (count, 1, 1)
    )
    images = waves[..., None] + rng.normal(128, 20, (count, SIZE, SIZE, 3))
    labels = np.where(rng.random(count) < 1 / 8, rng.integers(class_count, size=count), kinds)
    return images.clip(0, 255).astype(np.uint8), labels


def png(array):
    buffer = io.BytesIO()
    Image.fromarray(array).save(buffer, "PNG")
    return buffer.getvalue()


def toy_logits(images, logit_count=3):
    """What the deployed model itself answers, with none of this project's code."""
    return _run(toy_model(logit_count), images)


@cache
def toy_model(logit_count=3):
    rng = np.random.default_rng(0)
    weights = {
        "first": rng.normal(0, 0.2, (8, 3, 3, 3)),
        "second": rng.normal(0, 0.2, (24, 8, 3, 3)),
    }
    nodes = [
        helper.make_node("Conv", ["input", "first"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "second"], ["c"], pads=[1] * 4, strides=[2, 2]),
        helper.make_node("Relu", ["c"], ["d"]),
        helper.make_node("GlobalAveragePool", ["d"], ["e"]),
        helper.make_node("Flatten", ["e"], ["features"]),
    ]
    images, labels = toy_images(600, seed=99, class_count=max(logit_count, 2))
    # To the optimum, and in float64, or each kind of CPU would get a model of its own.
    features = _run(_model(nodes, weights, 24), images).astype(np.float64)
    head = LogisticRegression(C=30, solver="newton-cg", tol=1e-9).fit(features, labels)
    weight, bias = head.coef_, head.intercept_
    if logit_count == 2:
        weight, bias = np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
    nodes.append(helper.make_node("Gemm", ["features", "weight", "bias"], ["logits"], transB=1))
    # Doubled, to be overconfident as deployed networks are.
    return _model(nodes, weights | {"weight": 2 * weight, "bias": 2 * bias}, logit_count)


def write_toy(folder, logit_count=3, val_count=200):
    """Write model.onnx, train.npz and val.npz, and return the arguments of `fit` for them."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(toy_model(logit_count), folder / "toy.onnx")
    class_count = max(logit_count, 2)
    for seed, (name, count) in enumerate([("train", 300), ("val", val_count)], 1000):
        images, labels = toy_images(count, seed, class_count)
        np.savez(
            folder / f"{name}.npz", images=images, labels=labels, classes=CLASSES[:class_count]
        )
    files = {"model": folder / "toy.onnx", "data": folder / "train.npz", "val": folder / "val.npz"}
    return files | PREPROCESSING


def fit_toy(folder, logit_count=3, val_count=200, **options):
    """The path of a bundle, fitted inside `folder`."""
    arguments = write_toy(folder / "inputs", logit_count, val_count) | {"out": folder / "bundle"}
    arguments |= options
    fit(**arguments)
    return arguments["out"]


def _model(nodes, weights, width):
    graph = helper.make_graph(
        nodes,
        "toy",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["n", 3, SIZE, SIZE])],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["n", width])],
        [
            numpy_helper.from_array(value.astype(np.float32), name)
            for name, value in weights.items()
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def _run(model, images):
    pixels = (images.transpose(0, 3, 1, 2) / 255 - PREPROCESSING["mean"]) / PREPROCESSING["std"]
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"input": pixels.astype(np.float32)})[0]
