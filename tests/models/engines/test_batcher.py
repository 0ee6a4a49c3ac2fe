"""The batcher, and the engine of a GPU with the CPU as its device."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import numpy as np
import pytest

from laplace_serve.models.base.backbone import Activations, Normalisation
from laplace_serve.models.base.errors import DeviceError
from laplace_serve.models.bundle.bundle import read_bundle
from laplace_serve.models.bundle.load_check import run_load_check
from laplace_serve.models.engines import open_engine
from laplace_serve.models.engines.batcher import Batcher, PaddedEngine
from laplace_serve.models.engines.onnx_cuda import BoundOnnxRunner
from laplace_serve.models.images.preprocessing import Preprocessing
from laplace_serve.models.predictor import Predictor
from support.server import PATIENCE, wait_until

LEVELS = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
RGB = Normalisation((0.4, 0.5, 0.6), (0.2, 0.25, 0.3))


class HeldRunner(BoundOnnxRunner):
    def __init__(self, backbone):
        super().__init__(backbone, device="cpu", threads=1)
        self.uploads, self.may_run = [], threading.Event()

    def upload(self, pixels, normalisation):
        self.uploads.append((len(pixels), pixels.dtype.name))
        return super().upload(pixels, normalisation)

    def run(self, pixels):
        assert self.may_run.wait(PATIENCE)
        return super().run(pixels)


@pytest.fixture
def runner(tiny_bundle):
    return HeldRunner(read_bundle(tiny_bundle).backbone)


def test_a_batch_is_the_oldest_item_and_those_of_its_kind_that_fit():
    waiting = Batcher()
    for name, images in [("a1", 2), ("b1", 1), ("a2", 3), ("a3", 2), ("a4", 1), ("b2", 9)]:
        waiting.add(name, kind=name[0], images=images)
    batches = [waiting.take(4) for _ in range(4)]
    assert batches == [["a1", "a3"], ["b1"], ["a2", "a4"], ["b2"]]
    assert waiting.images == 0


def test_a_batch_is_due_by_its_images_its_bytes_or_its_age():
    waiting = Batcher()
    waiting.add("taken", size=99)
    waiting.take(1)
    assert not waiting.is_due(1, max_seconds=-1)
    waiting.add("waits", size=10)
    assert not waiting.is_due(2, max_bytes=10, max_seconds=3600)
    assert waiting.is_due(1)
    assert waiting.is_due(2, max_bytes=9)
    assert waiting.is_due(2, max_seconds=-1)


def test_calls_that_wait_share_a_batch_and_each_gets_its_own_rows(runner, tiny_bundle):
    engine = PaddedEngine(lambda: runner)
    with ThreadPoolExecutor(20) as callers:
        answers = []
        for number in range(20):
            pixels = LEVELS[2 * number :][:2]
            call = (RGB.apply(pixels),) if number == 7 else (pixels, RGB)
            answers.append(callers.submit(engine.run, *call))
            # The first finds the device idle, and the second is copied while that one runs.
            wait_until(lambda n=number: len(runner.uploads) == min(n + 1, 2))
        wait_until(lambda: engine._waiting.images == 36)
        assert runner.uploads == [(8, "uint8")] * 2
        runner.may_run.set()
    assert sorted(runner.uploads[2:]) == [(8, "float32"), (64, "uint8")]
    expected = open_engine(read_bundle(tiny_bundle).backbone, device="cpu").run(RGB.apply(LEVELS))
    features = np.concatenate([answer.result().features for answer in answers])
    np.testing.assert_allclose(features, expected.features, atol=1e-5)


@pytest.mark.parametrize(
    "normalisation", [RGB, RGB._replace(is_bgr=True), Normalisation((0.5,), (1,))]
)
def test_both_engines_normalise_as_the_host_does(runner, normalisation):
    from laplace_serve.models.engines.pytorch import TorchEngine

    torch_runner = object.__new__(TorchEngine)  # Uploading needs no network.
    torch_runner.device, torch_runner._copy_stream = "cpu", None
    for batch in (
        runner._fill(LEVELS, normalisation).pixels,
        torch_runner.upload(LEVELS, normalisation),
    ):
        np.testing.assert_allclose(batch.numpy(), normalisation.apply(LEVELS), atol=1e-6)


def test_a_device_that_normalises_wrongly_fails_the_load_check(runner, tiny_bundle):
    runner.may_run.set()
    predictor = Predictor(read_bundle(tiny_bundle), PaddedEngine(lambda: runner), tiny_bundle)
    predictor.warm_up()
    upload = runner.upload
    runner.upload = lambda pixels, rule: upload(pixels, rule and rule._replace(is_bgr=True))
    with pytest.raises(DeviceError, match="differ"):
        predictor.warm_up()


@pytest.mark.parametrize("settings", [{}, {"channels": "bgr"}, {"resize": "letterbox"}])
def test_pixel_statistics_are_the_same_from_uint8(settings):
    preprocessing = Preprocessing(size=(16, 16), mean=RGB.mean, std=RGB.std, **settings)
    from_floats = preprocessing.pixel_statistics(preprocessing.network_input(LEVELS))
    np.testing.assert_array_equal(preprocessing.pixel_statistics(LEVELS), from_floats)


def test_torchs_graphs_are_recorded_on_one_stream_and_the_largest_first(monkeypatch):
    """Only then can each use the memory that an earlier one has freed."""
    import torch

    from laplace_serve.models.engines.pytorch import CudaGraphs

    cuda = MagicMock(Stream=lambda *_: object(), graph_pool_handle=object)
    monkeypatch.setattr(torch, "cuda", cuda)
    graphs, sizes = CudaGraphs("cpu"), []

    def run(pixels):
        sizes.append(len(pixels))
        outputs = graphs.run(lambda batch: (batch, batch), torch.from_numpy(pixels))
        return Activations(*outputs)

    runner = MagicMock(precision="float32", fixed_batch=None, host_buffer=np.empty, run=run)
    runner.upload = lambda pixels, _: pixels
    run_load_check(PaddedEngine(lambda: runner), None, (3, 4, 4), lambda pixels: pixels)
    assert sizes == [64, 32, 16, 8, 1]
    pools_and_streams = [call.args[1:] for call in cuda.graph.call_args_list]
    assert pools_and_streams == pools_and_streams[:1] * 5
