"""What metrics and the guard cost the server: python -m benchmarks.metrics_cost BUNDLE"""

import asyncio
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from prometheus_client import generate_latest

from laplace_serve.service.base.settings import load_settings
from laplace_serve.service.inference.items import Item, Options, Scored
from laplace_serve.service.server.app import Backend


def microseconds(work: Callable[[], object], repeats: int) -> float:
    """This thread's processor time for one call: the median of 15 rounds."""
    rounds = []
    for _ in range(15):
        began = time.thread_time()
        for _ in range(repeats):
            work()
        rounds.append((time.thread_time() - began) / repeats * 1e6)
    return statistics.median(rounds)


def image_cost(backend: Backend, size: int) -> float:
    predictor = backend.models.get()
    pixels = np.random.default_rng(0).normal(size=(size, *predictor.preprocessing.shape))
    scores = predictor.score(pixels.astype(np.float32))
    options = Options(source="gate")
    pairs = [
        (Item(predictor, None, None, options), predictor.result(scores, row)) for row in range(size)
    ]

    def record() -> None:
        backend.monitor.images.observe(predictor, [Scored.of(*pair) for pair in pairs])

    return microseconds(record, 4096 // size) / size


def guard_cost(backend: Backend) -> tuple[float, float]:
    """For an image alone, which is the dearest; and the network and head on a batch, an image."""
    predictor = backend.models.get()
    pixels = np.zeros((16, *predictor.preprocessing.shape), np.float32)
    results = [predictor.result(predictor.score(pixels), 0) | {"ood_score": 0.0}]
    guard = microseconds(
        lambda: backend.guards.judge(predictor, "gate", results, counts=True), 4096
    )
    return guard, microseconds(lambda: predictor.score(pixels), 4) / len(pixels)


def request_cost(backend: Backend) -> float:
    return microseconds(lambda: backend.monitor.requests.count("/v1/predict", 200, None), 4096)


async def main(bundle: Path) -> None:
    settings = load_settings(bundle=bundle, device="cpu", engine_threads=1)
    backend = Backend(settings)
    print(f"An image, scored alone: {image_cost(backend, 1):.1f} µs")
    print(f"An image, in a batch of 16: {image_cost(backend, 16):.1f} µs")
    guard, network = guard_cost(backend)
    print(f"The guard, an image: {guard:.1f} µs, or {guard / network:.1%} of scoring it")
    print(f"Counting a reply: {request_cost(backend):.1f} µs")
    scrape = microseconds(lambda: generate_latest(backend.monitor.prometheus), 5)
    print(f"A scrape: {scrape / 1000:.1f} ms")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(Path(sys.argv[1])))
