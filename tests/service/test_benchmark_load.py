"""The serving benchmark's figures count only if its load notices wrong replies."""

import os
import shutil
from pathlib import Path

import pytest

from laplace_serve.models import Predictor
from support.server import running_server
from support.toy import png, toy_images


def test_the_load_holds_each_reply_against_its_own_image(tiny_bundle, tmp_path, monkeypatch):
    if not shutil.which("wrk"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs wrk")
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.serving.load import BenchmarkError, apply_load

    predictor, labels = Predictor.load(tiny_bundle), {}
    for index, image in enumerate(toy_images(12)[0]):
        file = tmp_path / f"image {index}.png"
        file.write_bytes(png(image))
        labels[file] = predictor.predict(file)["class_index"]
    assert len(set(labels.values())) > 1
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
