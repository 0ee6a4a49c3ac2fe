"""What the metrics cost the server, in-process: python -m benchmarks.metrics_cost BUNDLE"""

import asyncio
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from fastapi import FastAPI
from prometheus_client import generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from laplace_serve.service.catalog import Models
from laplace_serve.service.core import Core
from laplace_serve.service.items import Item
from laplace_serve.service.metrics import CountRequests
from laplace_serve.service.settings import load_settings


def microseconds(work: Callable[[], object], repeats: int) -> float:
    """This thread's processor time for one call: the median of 15 rounds."""
    rounds = []
    for _ in range(15):
        began = time.thread_time()
        for _ in range(repeats):
            work()
        rounds.append((time.thread_time() - began) / repeats * 1e6)
    return statistics.median(rounds)


def image_cost(core: Core, size: int) -> float:
    predictor = core.models.get()
    pixels = np.random.default_rng(0).normal(size=(size, *predictor.preprocessing.shape))
    scores = predictor.score(pixels.astype(np.float32))
    items = [Item(predictor, None) for _ in range(size)]
    scored = [(item, predictor.result(scores, row)) for row, item in enumerate(items)]
    for item, prediction in scored:
        item.finish(prediction)

    def record() -> None:
        label = core.metrics.sources.label("gate")
        for item in items:  # What `submitted` and the scheduler note for the metrics.
            item.source, item.submitted_at = label, time.monotonic()
            item.decode_seconds = time.monotonic() - item.submitted_at
            item.queue_seconds = item.inference_seconds = time.monotonic() - item.submitted_at
        core.metrics.observe(predictor, scored)
        core.metrics.count_image_errors(items)

    return microseconds(record, 4096 // size) / size


def request_cost(core: Core) -> float:
    app = FastAPI()
    scope = {"type": "http", "path": "/v1/predict", "route": app.routes[0]}

    async def reply(scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    async def receive() -> Message:
        return {}

    async def send(_: Message) -> None:
        pass

    def cost(application: ASGIApp) -> float:
        return microseconds(lambda: list(application(scope, receive, send).__await__()), 4096)

    return cost(CountRequests(reply, app, core.metrics.registry)) - cost(reply)


async def main(bundle: Path) -> None:
    settings = load_settings(bundle=bundle, device="cpu")
    core = Core(settings, Models(settings))
    print(f"An image, scored alone: {image_cost(core, 1):.1f} µs")
    print(f"An image, in a batch of 16: {image_cost(core, 16):.1f} µs")
    print(f"A request: {request_cost(core):.1f} µs")
    scrape = microseconds(lambda: generate_latest(core.metrics.registry), 5)
    print(f"A scrape: {scrape / 1000:.1f} ms")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(Path(sys.argv[1])))
