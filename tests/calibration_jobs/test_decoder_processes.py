"""The jobs, as they run on a machine with a GPU and many cores."""

import json

import pytest

from laplace_serve.calibration_jobs import evaluate, fit, score
from laplace_serve.calibration_jobs.data import files
from laplace_serve.models.base.processes import ARE_SUPPORTED
from laplace_serve.models.engines.batcher import PaddedEngine
from laplace_serve.models.engines.onnx_cuda import BoundOnnxRunner
from laplace_serve.models.engines.pipeline import Batching
from laplace_serve.models.images.batches import CRASHED
from support import readers
from support.toy import png, toy_images, write_toy

pytestmark = pytest.mark.skipif(not ARE_SUPPORTED, reason="needs Linux")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for index, image in enumerate(toy_images(40)[0]):
        (tmp_path / "images" / f"{index}.png").write_bytes(png(image))
    return tmp_path / "images"


def use_a_process(monkeypatch):
    monkeypatch.setattr(Batching, "with_processes", lambda self, *_: self._replace(processes=1))


def test_a_gpu_gets_uint8_and_the_results_are_those_of_threads(
    tiny_bundle, folder, tmp_path, monkeypatch
):
    uploads = []

    class Runner(BoundOnnxRunner):
        def upload(self, pixels, normalisation):
            uploads.append((len(pixels), pixels.dtype.name))
            return super().upload(pixels, normalisation)

    def open_engine(backbone, **_):
        engine = PaddedEngine(lambda: Runner(backbone, device="cpu", threads=1))
        engine.device = "cuda:0"
        return engine

    def rows():
        score(tiny_bundle, folder, out=tmp_path / "rows.jsonl")
        lines = (tmp_path / "rows.jsonl").read_text().splitlines()
        return [json.loads(line) | {"id": None} for line in lines]

    monkeypatch.setattr("laplace_serve.models.predictor.open_engine", open_engine)
    monkeypatch.setattr("laplace_serve.models.predictor.check_engine", lambda *_: None)
    on_threads = rows()
    use_a_process(monkeypatch)
    assert rows() == on_threads
    assert evaluate(tiny_bundle, folder, out=tmp_path / "report")["passed"]
    assert uploads.count((64, "uint8")) == 3


def test_an_image_that_crashes_its_decoder_is_skipped_and_not_tried_again(
    folder, tmp_path, monkeypatch, caplog
):
    def refuse(file):
        raise AssertionError(f"{file} was read again")

    (folder / "39.png").rename(folder / "poison.png")
    arguments = write_toy(tmp_path / "inputs") | {"data": folder, "out": tmp_path / "bundle"}
    arguments["cache"] = tmp_path / "cache"
    use_a_process(monkeypatch)
    # Only a decoder process may call the first reader.
    monkeypatch.setattr(files.FileDataset, "item", lambda _, index: refuse(index))
    monkeypatch.setattr(files, "_read", readers.die_on_poison)
    assert fit(**arguments).validation.fit_images == 39
    assert CRASHED in caplog.text
    monkeypatch.setattr(files, "_read", refuse)
    assert fit(**arguments).validation.fit_images == 39
