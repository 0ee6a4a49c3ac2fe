"""What a slow device is given, and what goes on while it works. No clock is read."""

import asyncio
import threading

import numpy as np
import pytest

from laplace_serve.models import Predictor
from laplace_serve.models.bundle.bundle import read_bundle
from laplace_serve.models.engines import warmed_sizes
from laplace_serve.models.engines.batcher import PaddedEngine
from laplace_serve.models.engines.onnx_cuda import BoundOnnxRunner
from laplace_serve.models.head.head import Head
from laplace_serve.models.images.memory import DEFAULT_BUDGET
from laplace_serve.models.images.preprocessing import Preprocessing
from laplace_serve.service.base.settings import load_settings
from laplace_serve.service.inference import scheduler as scheduler_module
from laplace_serve.service.inference.guards import Guards
from laplace_serve.service.inference.items import Item
from laplace_serve.service.inference.scheduler import Scheduler
from laplace_serve.service.registry.health import Health
from support.server import wait_until
from support.toy import png, toy_images

PATIENCE = 30
IMAGE = png(toy_images(1)[0][0])


class Device(BoundOnnxRunner):
    """Calls `during` in the middle of each batch."""

    def __init__(self, backbone):
        super().__init__(backbone, device="cpu", threads=1)
        self.sizes, self.threads, self.during = [], set(), lambda: None

    def run(self, pixels):
        self.sizes.append(len(pixels[0]))
        self.threads.add(threading.get_ident())
        self.during()
        return super().run(pixels)


@pytest.fixture
def device(tiny_bundle):
    return Device(read_bundle(tiny_bundle).backbone)


@pytest.fixture
def on_device(device, tiny_bundle):
    return Predictor(read_bundle(tiny_bundle), PaddedEngine(lambda: device), tiny_bundle)


def overlap(device, monkeypatch, owner, method, *, after=0):
    """Holds the device until `method` is called, and holds that call until the device works.

    The first `after` calls pass. Gives a list that holds True if the two met.
    """
    original, calls = getattr(owner, method), iter(range(10**6))
    working, called, met = threading.Event(), threading.Event(), []

    def held(*arguments, **keywords):
        if next(calls) >= after and working.wait(PATIENCE):
            called.set()
        return original(*arguments, **keywords)

    def during():
        working.set()
        if not met:
            met.append(called.wait(PATIENCE))

    monkeypatch.setattr(owner, method, held)
    device.during = during
    return met


def serve(predictor, count, monkeypatch):
    monkeypatch.setattr(scheduler_module, "available_cpus", lambda: 2)
    plan = scheduler_module.Capacity.plan(load_settings(bundle="b"), on_gpu=True)

    async def main():
        scheduler = Scheduler(plan, 10**6, [], DEFAULT_BUDGET, Health(), Guards(None))
        items = [Item(predictor, IMAGE) for _ in range(count)]
        scheduler.submit(items)
        scheduler.start()
        try:
            return [(await item.outcome)["label"] for item in items]
        finally:
            await scheduler.stop()

    return asyncio.run(main())


def test_the_server_decodes_while_every_engine_worker_waits_for_the_device(
    on_device, device, monkeypatch
):
    # Each of the two engine workers holds at most 64 images.
    met = overlap(device, monkeypatch, Preprocessing, "decode", after=2 * 64 + 10)
    assert len(serve(on_device, 400, monkeypatch)) == 400
    assert met == [True]


def test_the_server_feeds_the_device_while_a_head_is_computed(on_device, device, monkeypatch):
    score, second_batch, met = Head.score, threading.Event(), []

    def slow(head, *inputs):
        met.append(second_batch.wait(PATIENCE))
        return score(head, *inputs)

    device.during = lambda: len(device.sizes) > 1 and second_batch.set()
    monkeypatch.setattr(Head, "score", slow)
    serve(on_device, 200, monkeypatch)
    assert set(met) == {True}


def test_score_decodes_the_next_batch_while_the_device_works(on_device, device, monkeypatch):
    met = overlap(device, monkeypatch, Preprocessing, "decode", after=128 + 10)

    def images():
        yield from [IMAGE] * 128
        # Else the two batches' images may mix in the decoders, and one of the first be held.
        wait_until(lambda: device.sizes)
        yield from [IMAGE] * 172

    assert len(on_device.predict_batch(images())) == 300
    assert met == [True]


def test_the_device_sees_only_warmed_sizes_and_one_thread(on_device, device, monkeypatch):
    on_device.warm_up()
    assert device.sizes[:5] == [64, 32, 16, 8, 1]
    device.sizes.clear()
    for count in (2, 17, 70):
        assert len(on_device.score(np.zeros((count, 3, 16, 16), np.float32)).finite) == count
    assert sorted(device.sizes) == [8, 8, 32, 64]
    serve(on_device, 150, monkeypatch)
    assert set(device.sizes) <= {1, 8, 16, 32, 64}
    assert len(device.threads) == 1


@pytest.mark.parametrize(("side", "largest"), [(224, 64), (384, 16), (4000, 1)])
def test_large_images_get_smaller_batches(on_device, side, largest):
    assert warmed_sizes(on_device.engine, side, side)[-1] == largest
