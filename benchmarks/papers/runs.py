"""Training many networks side by side, and reading their logits."""

import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from laplace_serve.calibration_jobs import train
from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.calibration_jobs.sources.network import Network
from laplace_serve.calibration_jobs.training.loop import Epoch
from laplace_serve.models.base.backbone import Floats
from laplace_serve.models.base.errors import DivergenceError
from laplace_serve.models.base.machine import available_cpus
from laplace_serve.models.engines import open_engine
from laplace_serve.models.engines.pipeline import run_in_order
from laplace_serve.models.images.preprocessing import Preprocessing


@dataclass(frozen=True)
class Options:
    out: Path
    data: Path = Path()
    epochs: int | None = None
    full: bool = False
    centred: bool = False
    post_hoc: bool = False
    seeds: int = 3
    jobs: int = 2
    device: str = "auto"

    def folder(self, experiment: str) -> Path:
        # A longer run would otherwise go on from a trial, whose schedule was another.
        length = f"-{self.epochs}-epochs" if self.epochs else ""
        folder = self.out / (experiment + "-full" * self.full + length)
        folder.mkdir(parents=True, exist_ok=True)
        return folder


def train_all(runs: Mapping[Path, dict[str, Any]], options: Options) -> dict[Path, list[Epoch]]:
    """The history of each folder's run. One that diverges has none."""
    threads = max(available_cpus() // options.jobs, 1)
    # Neither torch's threads nor CUDA survive a fork.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, _start_worker, (threads,)) as pool:
        arguments = [run | {"out": out, "device": options.device} for out, run in runs.items()]
        histories = dict(zip(runs, pool.map(_train, arguments), strict=True))
    return {folder: history for folder, history in histories.items() if history}


def _start_worker(threads: int) -> None:
    torch.set_num_threads(threads)

    def end_with_parent() -> None:
        # After a kill, a worker would go on holding its folder against the next command.
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _train(arguments: dict[str, Any]) -> list[Epoch]:
    name = arguments["out"].name
    logging.basicConfig(format=f"{name}: %(message)s", force=True)
    log.setLevel(logging.INFO)
    try:
        return train(**arguments)
    except DivergenceError as error:
        log.warning("%s", error)
        return []


def outputs_on(
    images: np.ndarray, preprocessing: Preprocessing, run: Callable[[Floats], Floats]
) -> Floats:
    batches = run_in_order(
        enumerate(images), preprocessing, lambda batch: run(preprocessing.network_input(batch))
    )
    return np.concatenate([batch.output for batch in batches])


def logits_on(images: np.ndarray, network: Network) -> Floats:
    """From the graph that would be served."""
    engine, layer = open_engine(network.backbone, device="cpu"), network.last_layer
    return outputs_on(images, network.preprocessing, lambda x: layer.logits(engine.run(x).features))
