"""The serving benchmarks' figures count only if their loads notice wrong replies."""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from laplace_serve.models import Predictor
from laplace_serve.models.engines.batcher import PaddedEngine
from support.server import running_server
from support.toy import png, toy_images


@pytest.fixture
def labels(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    predictor, labels = Predictor.load(tiny_bundle), {}
    for index, image in enumerate(toy_images(12)[0]):
        file = tmp_path / f"image {index}.png"
        file.write_bytes(png(image))
        labels[file] = predictor.predict(file)["class_index"]
    assert len(set(labels.values())) > 1
    return labels


def test_the_simulated_gpu_passes_the_load_check_and_tells_images_apart(tiny_bundle, labels):
    from benchmarks.simulated_gpu import Recording, SimulatedRunner, h200_seconds

    predictor = Predictor.load(tiny_bundle, device="cpu")
    runner = SimulatedRunner(Recording.of(predictor, labels), h200_seconds)
    predictor.engine = PaddedEngine(lambda: runner)
    predictor.warm_up()
    files = list(labels)[::-1]
    answers = [each["class_index"] for each in predictor.predict_batch(files)]
    assert answers == [labels[file] for file in files]


def test_the_light_client_keeps_its_pace_and_notices_a_wrong_class(tiny_bundle, labels):
    from benchmarks.light_client import Plan, WrongReplyError, send_load

    images = [(file.read_bytes(), label) for file, label in labels.items()]
    with running_server(tiny_bundle) as server:
        plan = Plan(urlsplit(server.url).port, images, connections=4, seconds=0.3, rate=100)
        send_load(plan)
        assert 0 < server.metric("laplace_serve_predictions_total") <= 60  # with the warm-up
        with pytest.raises(WrongReplyError, match="expected class 7, and got 200"):
            send_load(plan._replace(images=[(images[0][0], 7), *images], rate=None))


def test_the_load_holds_each_reply_against_its_own_image(tiny_bundle, labels):
    if not shutil.which("wrk"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs wrk")
    from benchmarks.serving.load import BenchmarkError, apply_load

    first = next(iter(labels))
    with running_server(tiny_bundle) as server:
        url = f"{server.url}/v1/predict"
        load = apply_load(url, labels, 4, 0.5)
        assert load.rate > 0
        assert 0 < len(load.latencies) <= server.metric("laplace_serve_predictions_total")
        with pytest.raises(BenchmarkError, match="expected class 7, and got 200"):
            apply_load(url, labels | {first: 7}, 4, 0.5)
        with pytest.raises(BenchmarkError, match="got 404"):
            apply_load(f"{server.url}/nowhere", labels, 4, 0.5)
