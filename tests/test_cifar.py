"""The whole job on a real network: the CIFAR-10 ResNet-20, from its checkpoint and from ONNX."""

import numpy as np
import pytest
import torch

from laplace_serve.calibration_jobs import fit
from laplace_serve.models import Predictor
from laplace_serve.models.networks import build_network

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@pytest.fixture(scope="module")
def checkpoint(real_data):
    return real_data / "checkpoints" / "resnet20-12fca82f.th"


@pytest.fixture(scope="module")
def network(checkpoint):
    saved = torch.load(checkpoint, map_location="cpu", weights_only=True)["state_dict"]
    network = build_network("resnet20", class_count=10)
    network.load_state_dict({key.removeprefix("module."): value for key, value in saved.items()})
    return network.eval()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("form", ["checkpoint", "onnx"])
def test_same_labels_better_confidence_and_a_working_flag(
    form, checkpoint, network, real_data, tmp_path
):
    small = real_data / "small"
    source = {"model": "resnet20", "weights": checkpoint, "size": 32}
    if form == "onnx":
        source = {"model": tmp_path / "deployed.onnx"}
        deployed = torch.nn.Sequential(network, torch.nn.Softmax(1)).eval()
        torch.onnx.export(deployed, (torch.zeros(1, 3, 32, 32),), source["model"], dynamo=False)
    np.savez(tmp_path / "fit.npz", images=np.load(small / "cifar10-train.npz")["images"][:2000])
    data = {"data": tmp_path / "fit.npz", "val": small / "cifar10-val.npz"}
    manifest = fit(**source, **data, mean=MEAN.tolist(), std=STD.tolist(), out=tmp_path / "bundle")
    assert manifest.validation.warnings == ()

    predictor, test = Predictor.load(tmp_path / "bundle"), np.load(small / "cifar10-test.npz")
    images, truth = test["images"][:1000], test["labels"][:1000]
    results = predictor.predict_batch(images)
    pixels = ((images / np.float32(255) - MEAN) / STD).transpose(0, 3, 1, 2)
    with torch.inference_mode():
        own = network(torch.from_numpy(pixels)).argmax(1).numpy()
    assert [result["class_index"] for result in results] == own.tolist()

    def mean(field, rows=results):
        return np.mean([row[field] for row in rows])

    accuracy = np.mean(own == truth)
    assert abs(mean("confidence") - accuracy) < 0.02 < mean("map_confidence") - accuracy
    assert 0.03 < mean("ood") < 0.08
    textures = np.load(small / "textures.npz")["images"][::4]
    assert mean("ood", predictor.predict_batch(textures)) > 0.6

    # A kind that `fit` does not make: each block of 2 × 2 pixels takes the colour of its first.
    blocky = predictor.predict_batch(images[:, ::2, ::2].repeat(2, axis=1).repeat(2, axis=2))
    accuracy = np.mean([result["class_index"] for result in blocky] == truth)
    overconfidence = [mean(field, blocky) - accuracy for field in ("confidence", "map_confidence")]
    assert abs(overconfidence[0]) < overconfidence[1] / 2
    squares = sum(result["confidence"] ** 2 for result in blocky)
    estimate = manifest.accuracy_estimator.estimate(len(blocky), squares)
    assert abs(estimate["value"] - accuracy) < (manifest.validation.after.accuracy - accuracy) / 2
    assert accuracy < estimate["high"] < 0.85
