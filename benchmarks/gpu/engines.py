"""Checks and times each engine, precision and layout."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import numpy as np

from laplace_serve.models.base.errors import DeviceError
from laplace_serve.models.base.machine import available_cpus
from laplace_serve.models.engines.batcher import PaddedEngine
from laplace_serve.models.engines.factory import open_for_gpu
from laplace_serve.models.head.head import Head

from ..markdown import table
from .checks import CHECKS, LIMITS
from .options import Options
from .subjects import NORMALISATION, Subject, make_head, make_subject

HEADINGS = (
    *("Engine", "Precision", "Layout", "Checks"),
    *("Batch 1", "16", "64", "Mixed", "With head", "uint8, joined"),
)
MIXED = (1, 5, 64, 12, 2, 40, 23)
# As when a server's front ends call.
_JOINED_CALLERS, _JOINED_IMAGES = 16, 8


def check_engines(options: Options, engines: Sequence[str]) -> list[str]:
    """Prints each row as it comes, and gives the faults."""
    subject, seconds = make_subject(options.network, options.size), options.seconds
    head = make_head(subject.expected)
    print(f"\nImages a second:\n\n{table(HEADINGS, [])}")

    faults: list[str] = []
    for name, precision, channels_last in product(engines, LIMITS, (False, True)):
        title = f"{name} | {precision} | {'NHWC' if channels_last else 'NCHW'}"
        form = {"device": options.device, "precision": precision, "channels_last": channels_last}
        try:
            engine = open_for_gpu(subject.backbone, engine=name, threads=1, **form)
            failed = _failed_checks(engine, subject)
            faults += [f"{title}: {each}" for each in failed]
            rates = " | ".join(f"{rate:,.0f}" for rate in _rates(engine, head, subject, seconds))
            print(f"| {title} | {len(CHECKS) - len(failed)}/{len(CHECKS)} | {rates} |")
        except Exception as error:  # the other rows must still run
            faults.append(f"{title}: {type(error).__name__}: {error}")
    alone = _rate(head.score, [subject.batch(64)[1]], 64, seconds)
    print(f"\nThe head alone (1000 classes, batch 64, one thread): {alone:,.0f}")
    return faults


def _failed_checks(engine: PaddedEngine, subject: Subject) -> list[str]:
    failed = []
    for check in CHECKS:
        try:
            check(engine, subject)
        except (AssertionError, DeviceError) as error:
            failed.append(f"{check.__name__}: {error}")
    return failed


def _rates(engine: PaddedEngine, head: Head, subject: Subject, seconds: float) -> list[float]:
    """From host memory to host memory. The last three have several callers."""

    def rate(work: Callable, counts: Sequence[int], callers: int = 1) -> float:
        return _rate(
            work, [subject.batch(count)[0] for count in counts], sum(counts), seconds, callers
        )

    def score(pixels: np.ndarray) -> None:
        head.score(engine.run(pixels))

    callers = max(available_cpus() // 4, 2)
    score(subject.pixels)  # the head's first call fills its caches
    alone = [rate(engine.run, [count]) for count in (1, 16, 64)]
    shared = [rate(engine.run, MIXED, callers), rate(score, [64], callers)]
    levels = [subject.batch_of_levels(_JOINED_IMAGES)[0]]
    send = partial(engine.run, normalisation=NORMALISATION)
    return [*alone, *shared, _rate(send, levels, _JOINED_IMAGES, seconds, _JOINED_CALLERS)]


def _rate(
    work: Callable, batches: Sequence[object], images: int, seconds: float, callers: int = 1
) -> float:
    def repeat(_: int) -> int:
        rounds = 0
        while not rounds or time.perf_counter() - began < seconds:
            for batch in batches:
                work(batch)
            rounds += 1
        return rounds

    began = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(repeat, range(callers))) * images / (time.perf_counter() - began)
