"""The cost of the whole head, as a share of the network's forward pass.

    python benchmarks/head_cost.py BUNDLE [--threads 1] [--rounds 15]

The target is for a ResNet-50 bundle: 1000 classes and 2048 features. The head is the posterior,
link, pixel statistics, flag, moderation, set and decision. The last layer's own product is counted
as part of the network. The images are noise, so each is moderated, which is the dearest case.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from laplace_serve.models.base.errors import LaplaceServeError
from laplace_serve.models.bundle.bundle import Bundle, read_bundle
from laplace_serve.models.engines import Engine, open_engine

BATCH_SIZES = (1, 8, 32)
TARGET_PERCENT = 2
WARM_UP_ROUNDS = 2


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


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the head against the forward pass.")
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--threads", type=int, default=1, help="for the network and the head alike")
    parser.add_argument("--rounds", type=int, default=15, help="for each batch size")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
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
