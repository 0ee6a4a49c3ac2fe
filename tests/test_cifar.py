"""The whole job on a real network: the CIFAR-10 ResNet-20, from its checkpoint and from ONNX."""

import json
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from typer.testing import CliRunner

from laplace_serve.calibration_jobs import fit, recalibrate
from laplace_serve.cli.main import app
from laplace_serve.models import Predictor
from laplace_serve.models.networks import build_network
from support.server import running_server, wait_until
from support.toy import png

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


def cartoon(seed):
    """Flat shapes with black outlines, on white."""
    rng, picture = np.random.default_rng(seed), Image.new("RGB", (256, 256), "white")
    for _ in range(rng.integers(2, 7)):
        corner, colour = rng.integers(20, 150, 2), tuple(rng.integers(60, 256, 3).tolist())
        box = [*corner, *corner + rng.integers(30, 100, 2)]
        ImageDraw.Draw(picture).ellipse(box, colour, "black", width=6)
    return picture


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

    def first_reasons(pictures):
        return [each["ood_reasons"][0] for each in predictor.predict_batch(pictures) if each["ood"]]

    drawn = first_reasons([cartoon(seed) for seed in range(100)])
    lit = first_reasons((images[:300] + 110.0).clip(0, 255).astype(np.uint8))
    assert drawn.count("unfamiliar_content") > 0.7 * len(drawn) > 40
    assert lit.count("brighter") > 0.7 * len(lit) > 40

    # A kind that `fit` does not make: each block of 2 × 2 pixels takes the colour of its first.
    blocky = predictor.predict_batch(images[:, ::2, ::2].repeat(2, axis=1).repeat(2, axis=2))
    accuracy = np.mean([result["class_index"] for result in blocky] == truth)
    overconfidence = [mean(field, blocky) - accuracy for field in ("confidence", "map_confidence")]
    assert abs(overconfidence[0]) < overconfidence[1] / 2
    squares = sum(result["confidence"] ** 2 for result in blocky)
    classes = Counter(result["class_index"] for result in blocky)
    estimate = manifest.accuracy_estimator.estimate(len(blocky), squares, classes)
    assert abs(estimate["value"] - accuracy) < (manifest.validation.after.accuracy - accuracy) / 2
    assert accuracy < estimate["high"] < 0.85


def test_the_loop_from_dark_traffic_to_a_promoted_version(checkpoint, real_data, tmp_path):
    small, model = real_data / "small", tmp_path / "models/cifar"
    options = {"weights": checkpoint, "size": 32, "mean": MEAN.tolist(), "std": STD.tolist()}
    data = small / "cifar10-train.npz", small / "cifar10-val.npz"
    fit("resnet20", *data, out=model / "first", **options)
    test = dict(np.load(small / "cifar10-test.npz"))
    clean, truth = test["images"], test["labels"]
    dark = np.rint(clean * 0.25).astype(np.uint8)
    serving = model.parent, "--flagged-dir", tmp_path / "store", "--poll-interval", 0.05

    def send(images):
        results = []
        for start in range(0, len(images), 250):
            files = [("files", png(image)) for image in images[start : start + 250]]
            results += server.client.post("/v1/predict/batch", files=files).json()["results"]
        return results

    def export(name, **selection):
        reply = server.client.get("/v1/flagged.zip", params=selection).raise_for_status()
        (tmp_path / name).write_bytes(reply.content)
        return tmp_path / name

    def on_trial(val, traffic):
        """The candidate's version, and the server's report on it."""
        new = recalibrate(model / "first", val, out=tmp_path / val.stem).manifest.version
        assert command("release", tmp_path / val.stem, model, "--shadow").exit_code == 0
        wait_until(lambda: f"{new} is a shadow" in server.output())
        assert new not in {each["version"] for each in send(traffic)}
        route = "/v1/models/cifar/candidate"
        return new, wait_until(
            lambda: (r := server.client.get(route).json())["images"] >= 1000 and r
        )

    with running_server(*serving, "--sample-rate", 1) as server:
        results = send(dark[:1000])
        assert server.client.get("/v1/models/cifar/drift").json()["verdict"] == "drift"
        for start in range(0, 1000, 250):
            pairs = zip(results[start : start + 250], truth[start:].tolist(), strict=False)
            labels = [{"id": each["id"], "class_index": label} for each, label in pairs]
            receipts = server.client.post("/v1/feedback", json=labels).json()["results"]
            assert all(receipt["stored"] for receipt in receipts)
        server.process.kill()

    with running_server(*serving) as server:
        flagged, sample = export("flagged.zip"), export("sample.zip", kept_for="sample")
        with zipfile.ZipFile(sample) as archive:
            assert json.loads(archive.read("sample.json"))["labelled"] == 1000

        np.savez(tmp_path / "clean.npz", images=clean[:400], labels=truth[:400])
        assert on_trial(tmp_path / "clean.npz", clean[1000:2000])[1]["verdict"] == "pass"
        command("withdraw", model)

        _, report = on_trial(flagged, dark[1000:2000])
        assert (report["verdict"], "takes for usual" in report["reasons"][0]) == ("fail", True)
        assert command("promote", model, "--server", server.url).exit_code == 3
        command("withdraw", model)

        version, _ = on_trial(sample, dark[1000:2000])
        assert command("promote", model, "--server", server.url).exit_code == 0
        wait_until(lambda: send(dark[:1])[0]["version"] == version)
        results = send(dark[1000:])

    correct = np.array([each["class_index"] for each in results]) == truth[1000:]
    confidence = np.array([each["confidence"] for each in results])
    gaps = np.bincount(np.minimum(confidence * 15, 14).astype(int), confidence - correct)
    assert np.abs(gaps).sum() / len(results) <= 0.05
    assert 0.03 < np.mean([each["ood"] for each in results]) < 0.07


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
