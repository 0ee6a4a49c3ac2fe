"""Checks and times each engine, precision and layout."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import onnxruntime
import torch
from checks import CHECKS, LIMITS
from subjects import Subject, make_head, make_subject

from laplace_serve.models.base.errors import DeviceError
from laplace_serve.models.engines import Engine, available_cpus
from laplace_serve.models.engines.devices import parse_device
from laplace_serve.models.engines.factory import open_for_gpu
from laplace_serve.models.engines.onnx_cuda import CUDA_PROVIDER
from laplace_serve.models.head.head import Head

HEADINGS = ("Engine", "Precision", "Layout", "Checks", "Batch 1", "16", "64", "Mixed", "With head")
MIXED = (1, 5, 64, 12, 2, 40, 23)


def run(device: str, network: str | None, size: int | None, seconds: float) -> None:
    device = parse_device(device).replace("auto", "cuda:0")
    on_gpu = device != "cpu"
    engines = _usable_engines(on_gpu)
    network, size = (
        network or ("resnet50" if on_gpu else "resnet8"),
        size or (224 if on_gpu else 16),
    )
    print(
        f"{network} at {size} px on {device}, {available_cpus()} CPUs, torch {torch.__version__}, "
        f"onnxruntime {onnxruntime.__version__}. Figures are images a second.",
        flush=True,
    )
    for number in range(torch.cuda.device_count() if on_gpu else 0):
        print(f"cuda:{number} is {torch.cuda.get_device_name(number)}")
    subject = make_subject(network, size)
    head = make_head(subject.expected)
    print(f"\n| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")

    faults: list[str] = []
    for name, precision, channels_last in product(engines, LIMITS, (False, True)):
        title = f"{name} | {precision} | {'NHWC' if channels_last else 'NCHW'}"
        options = {"device": device, "precision": precision, "channels_last": channels_last}
        try:
            engine = open_for_gpu(subject.backbone, engine=name, threads=1, **options)
            failed = _failed_checks(engine, subject)
            faults += [f"{title}: {each}" for each in failed]
            rates = " | ".join(f"{rate:,.0f}" for rate in _rates(engine, head, subject, seconds))
            print(f"| {title} | {len(CHECKS) - len(failed)}/{len(CHECKS)} | {rates} |", flush=True)
        except Exception as error:  # the other rows must still run
            faults.append(f"{title}: {type(error).__name__}: {error}")
    alone = _rate(head.score, [subject.batch(64)[1]], 64, seconds)
    print(f"\nThe head alone (1000 classes, batch 64, one thread): {alone:,.0f}")
    if faults:
        raise SystemExit("\n".join(["FAILED", *faults]))
    print(f"All checks passed on {device} for {' and '.join(engines)}.")


def _usable_engines(on_gpu: bool) -> list[str]:
    usable = {
        "onnxruntime": not on_gpu or CUDA_PROVIDER in onnxruntime.get_available_providers(),
        "torch": not on_gpu or torch.cuda.is_available(),
    }
    if not any(usable.values()):
        raise DeviceError("Neither engine finds a GPU. Check nvidia-smi, or pass --device cpu.")
    for name in (name for name in usable if not usable[name]):
        print(f"NOT TESTED: {name}, which has no CUDA device here.")
    return [name for name in usable if usable[name]]


def _failed_checks(engine: Engine, subject: Subject) -> list[str]:
    failed = []
    for check in CHECKS:
        try:
            check(engine, subject)
        except (AssertionError, DeviceError) as error:
            failed.append(f"{check.__name__}: {error}")
    return failed


def _rates(engine: Engine, head: Head, subject: Subject, seconds: float) -> list[float]:
    """From host memory to host memory. The last two have as many callers as a server has."""

    def rate(work: Callable, counts: Sequence[int], callers: int = 1) -> float:
        return _rate(
            work, [subject.batch(count)[0] for count in counts], sum(counts), seconds, callers
        )

    def score(pixels: np.ndarray) -> None:
        head.score(engine.run(pixels))

    callers = max(available_cpus() // 4, 2)
    score(subject.pixels)  # the head's first call fills its caches
    alone = [rate(engine.run, [count]) for count in (1, 16, 64)]
    return [*alone, rate(engine.run, MIXED, callers), rate(score, [64], callers)]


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
