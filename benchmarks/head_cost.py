"""The cost of the whole head, as a share of the network's forward pass.

    python benchmarks/head_cost.py BUNDLE [--threads 1] [--rounds 15] [--heads 50]

The target is for a ResNet-50 bundle: 1000 classes and 2048 features. The head is the posterior,
link, pixel statistics, flag, moderation, set and decision. The last layer's own product is counted
as part of the network. The images are noise, so each is moderated, which is the dearest case.

With --heads, it measures what so many sources' heads add to BUNDLE: on disk, in a running server's
memory (Linux), and in time. One is a real `update` on 200 made-up pictures of 20 classes, or of as
many as BUNDLE has if that is more. The others are copies, since only the shapes decide the cost.
"""

import argparse
import io
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from laplace_serve.calibration_jobs import update
from laplace_serve.calibration_jobs.updating.teaching import recall, remember
from laplace_serve.models import Predictor
from laplace_serve.models.base.errors import LaplaceServeError
from laplace_serve.models.bundle.bundle import Bundle, read_bundle, write_bundle
from laplace_serve.models.engines import Engine, open_engine

BATCH_SIZES = (1, 8, 32)
TARGET_PERCENT = 2
WARM_UP_ROUNDS = 2
LABELS, CLASSES, TARGET_MEGABYTES = 200, 20, 50


def timed(function: Callable[[Any], Any], argument: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(argument), time.perf_counter() - start


def one_round(engine: Engine, bundle: Bundle, pixels: np.ndarray) -> tuple[float, float]:
    """Seconds in the network and in the head.

    Each part follows a forward pass, so it finds the processor's caches as cold as in a server.
    """
    head, measure = bundle.head, bundle.manifest.preprocessing.pixel_statistics
    activations, first = timed(engine.run, pixels)
    _, last_layer = timed(head.layer.logits, activations.features)
    activations, second = timed(engine.run, pixels)
    _, scoring = timed(lambda rows: head.score(rows, measure(pixels)), activations)
    return (first + second) / 2 + last_layer, scoring - last_layer


def write_with_heads(old: Path, sources: list[str], out: Path) -> None:
    manifest, rng = read_bundle(old).manifest, np.random.default_rng(0)
    added = [f"new {number}" for number in range(len(manifest.classes), CLASSES)]
    classes, (_, height, width) = [*manifest.classes, *added], manifest.preprocessing.shape
    labels = np.arange(LABELS) * len(classes) // LABELS
    tints = rng.uniform(40, 215, (len(classes), 1, 1, 3))[labels]
    spots = (tints + rng.normal(0, 40, (LABELS, 8, 8, 3))).clip(0, 255).astype(np.uint8)
    images = [Image.fromarray(each).resize((width, height)) for each in spots]
    labelled = images, [classes[label] for label in labels]
    assert update(old, labelled, out=out, source=sources[0], new_classes=added).learnt
    bundle = read_bundle(out)
    first, examples = bundle.for_source(sources[0]), recall(bundle, sources[0])
    for source in sources[1:]:
        bundle = bundle.with_head(source, first.manifest, first.head)
        bundle = replace(bundle, examples=remember(bundle, source, examples))
    write_bundle(bundle, out)


def bytes_on_disk(bundle: Path) -> int:
    return sum(file.stat().st_size for file in bundle.iterdir())


def bytes_in_server(bundle: Path, sources: list[str]) -> float:
    """Once each source has sent an image."""
    Image.new("RGB", (64, 64), "grey").save(image := io.BytesIO(), "PNG")
    command = [Path(sys.executable).with_name("laplace-serve"), "serve", bundle, "--port", "0"]
    with tempfile.TemporaryDirectory() as state:
        command += ["--device", "cpu", "--processes", "1", "--state-dir", state]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as server:
            try:
                lines = (re.search(r"Ready at (\S+) ", line) for line in server.stdout)
                with httpx.Client(base_url=next(filter(None, lines))[1], trust_env=False) as client:
                    for source in sources:
                        query, body = {"source": source}, image.getvalue()
                        client.post("/v1/predict", params=query, content=body).raise_for_status()
                    metrics = client.get("/metrics").text
            finally:
                server.kill()
    return float(re.search(r"^process_resident_memory_bytes (\S+)", metrics, re.MULTILINE)[1])


def added_percent(old: Predictor, new: Predictor, sources: list[str], rounds: int) -> np.ndarray:
    """Of the whole time, in each round. One forward pass stands for both, as its noise is large."""
    shape, shares = (len(sources), *old.preprocessing.shape), []
    pixels = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(WARM_UP_ROUNDS + rounds):
        seconds = []
        for predictor in (old, new):
            start = time.process_time()
            activations = old.engine.run(pixels)
            middle = time.process_time()
            predictor.score_sources(pixels, sources, activations)
            seconds.append((middle - start, time.process_time() - middle))
        (network, before), (_, after) = seconds
        shares.append(100 * (after - before) / (network + before))
    return np.array(shares[WARM_UP_ROUNDS:])


def report_heads(old: Path, count: int, threads: int, rounds: int) -> None:
    def row(name: str, figure: str, is_met: bool) -> None:
        print(f"| {name} | {figure} | {'met' if is_met else '**missed**'} |", flush=True)

    sources = [f"camera {number}" for number in range(count)]
    with tempfile.TemporaryDirectory() as scratch:
        write_with_heads(old, sources, new := Path(scratch, "new"))
        print(f"| {count} heads add | | Under {TARGET_MEGABYTES} MB or {TARGET_PERCENT}% |")
        print("|---|---|---|")
        sizes = {
            "On disk": bytes_on_disk(new) - bytes_on_disk(old),
            "In the server": bytes_in_server(new, sources) - bytes_in_server(old, sources),
        }
        pair = [Predictor.load(each, device="cpu", threads=threads) for each in (old, new)]
    for name, size in sizes.items():
        row(name, f"{size / 1e6:.1f} MB", size < TARGET_MEGABYTES * 1e6)
    for size in BATCH_SIZES:
        # The dearest case: each image has another head, and one has the bundle's own.
        mixed = ["", *sources][:size] if size > 1 else sources[:1]
        with threadpool_limits(threads):
            low, share, high = np.quantile(added_percent(*pair, mixed, rounds), [0.25, 0.5, 0.75])
        figure = f"{share:.2f}% [{low:.2f}, {high:.2f}]"
        row(f"CPU time, batch of {len(mixed)}", figure, share < TARGET_PERCENT)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the head against the forward pass.")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--threads", type=int, default=1, help="for the network and the head alike")
    parser.add_argument("--rounds", type=int, default=15, help="for each batch size")
    parser.add_argument("--heads", type=int, default=0, help="measure so many sources' heads")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        if arguments.heads > 0:
            report_heads(arguments.bundle, arguments.heads, arguments.threads, arguments.rounds)
            return
        bundle = read_bundle(arguments.bundle)
        engine = open_engine(bundle.backbone, device="cpu", threads=arguments.threads)
    except LaplaceServeError as error:
        raise SystemExit(str(error)) from None

    logits, features = bundle.head.layer.weight.shape
    print(
        f"{bundle.manifest.name}: k={logits}, d={features}, {engine.name}, "
        f"{arguments.threads} thread(s), medians of {arguments.rounds} rounds\n"
    )
    print(f"| Batch | Network, ms | Head, ms | Share, % [quartiles] | Under {TARGET_PERCENT}% |")
    print("|---|---|---|---|---|")
    rng = np.random.default_rng(0)
    for size in BATCH_SIZES:
        pixels = rng.standard_normal((size, *bundle.manifest.preprocessing.shape), np.float32)
        with threadpool_limits(arguments.threads):
            count = WARM_UP_ROUNDS + arguments.rounds
            rounds = [one_round(engine, bundle, pixels) for _ in range(count)]
        network, head = 1000 * np.array(rounds[WARM_UP_ROUNDS:]).T
        low, share, high = np.quantile(100 * head / network, [0.25, 0.5, 0.75])
        print(
            f"| {size} | {np.median(network):.1f} | {np.median(head):.2f} "
            f"| {share:.2f} [{low:.2f}, {high:.2f}] "
            f"| {'met' if share < TARGET_PERCENT else '**missed**'} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
