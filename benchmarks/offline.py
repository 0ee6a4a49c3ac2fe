"""The speed and memory of `fit` and `score`, against the bare engine in the same run.

Each command runs on a folder of N image files and on one of 10 N. The difference gives the steady
rate, and the rest is start-up (for `fit`, with calibration). `fit` reads the network as ONNX, so
that torch's memory hides nothing. Needs Linux and an idle machine.
"""

import hashlib
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.calibration_jobs.fitting.features import FeatureExtractor
from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.models.base.backbone import Activations
from laplace_serve.models.base.machine import available_cpus
from laplace_serve.models.bundle.bundle import read_manifest
from laplace_serve.models.engines import Engine, open_engine
from laplace_serve.models.engines.pipeline import Batching

from .markdown import table
from .serving.arguments import add_networks, parser_for, positive
from .serving.bare import BareEngine, Layout
from .serving.contenders import BARE, settings_of
from .serving.networks import Network, prepare, show_progress
from .serving.report import spread, verdict
from .uncertainty.workloads import RECIPES

IMAGES = {"resnet20": 2000, "resnet18": 100}
TARGET = 0.9
FLAT = 1.1  # Ten times the images may take so many times the memory.

# The command reports its own peak, since getrusage counts that of the parent too.
_COMMAND = """import atexit, pathlib
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
from laplace_serve.cli.main import main
main()"""


class Run(NamedTuple):
    seconds: float
    megabytes: float
    said: str


@dataclass(frozen=True)
class Bench:
    network: Network
    validation: Path
    scratch: Path

    def run(self, command: str, data: Path) -> Run:
        if command == "score":
            words = [self.network.bundle, data, "--out", self.scratch / "results.jsonl"]
        else:
            words = ["--model", self.network.folder / "whole.onnx", "--like", self.network.bundle]
            words += ["--data", data, "--val", self.validation, "--out", self.scratch / "bundle"]
            # The spoiled copies stop at 4,000, so they are no part of the steady rate.
            words += ["--cache", self.scratch / "cache", "--no-shift-aware"]
        line = [sys.executable, "-c", _COMMAND, command, *map(str, words), "--device", "cpu"]
        began = time.perf_counter()
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - began
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr}")
        peak = int(re.search(r"VmHWM:\s*(\d+) kB", done.stdout)[1])
        return Run(seconds, peak * 1024 / 1e6, done.stderr)

    def new_folder(self, count: int) -> Path:
        """Links to the images, under names that no cache knows."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        for index, file in enumerate(islice(cycle(self.network.labels), count)):
            (folder / f"{index:08d}{file.suffix}").symlink_to(file)
        return folder


def speed_and_memory(bench: Bench, count: int, rounds: int, seconds: float) -> list[list[str]]:
    bare = BareEngine(bench.network)
    layout = Layout(**settings_of(bench.network, BARE, "once"))
    bench.run("fit", bench.new_folder(count))  # From now on, the validation set is cached.
    figures = {"fit": [], "score": []}
    before = bare.rate(layout, seconds)
    for _ in range(rounds):
        for command, own in figures.items():
            log.info("%s: %s on %d and %d images", bench.network.name, command, count, 10 * count)
            few, many = (bench.run(command, bench.new_folder(n)) for n in (count, 10 * count))
            after = bare.rate(layout, seconds)
            rate, ceiling = 9 * count / (many.seconds - few.seconds), (before + after) / 2
            start = few.seconds - count / rate
            own.append((rate, ceiling, rate / ceiling, start, few.megabytes, many.megabytes))
            before = after
    rows = []
    for command, own in figures.items():
        rate, ceiling, _, start, few, many = np.median(own, axis=0)
        ratios = [each[2] for each in own]
        speed = [f"{rate:.1f}", f"{ceiling:.1f}", spread(ratios, ".2f")]
        speed += [verdict(np.median(ratios) >= TARGET), f"{start:.1f}"]
        rows.append([f"{bench.network.name} {command}", *speed, *_memory_cells(count, few, many)])
    return rows


def _memory_cells(count: int, few: float, many: float) -> list[str]:
    return [f"{count:,}", f"{few:.0f}", f"{many:.0f}", verdict(many <= FLAT * few)]


class Replay:
    """Stands in for an engine while the cache is filled: real activations, drawn at random."""

    def __init__(self, engine: Engine, real: Activations) -> None:
        self._engine, self._real, self._random = engine, real, np.random.default_rng(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run(self, pixels: np.ndarray) -> Activations:
        rows = self._random.integers(len(self._real.features), size=len(pixels))
        return Activations(*(part[rows] for part in self._real))


def cached_rows(bench: Bench, images: Path, count: int) -> list[str]:
    """The peak of `fit` when the cache holds a tenth of `count` rows, and all of them."""
    rule = read_manifest(bench.network.bundle).preprocessing
    model = load_network(str(bench.network.folder / "whole.onnx"), preprocessing=rule.model_dump())
    engine = open_engine(model.backbone, device="cpu")
    rest = (hashlib.sha256(model.backbone.onnx).hexdigest(), rule, bench.scratch / "cache")
    real = FeatureExtractor(engine, *rest).extract(open_dataset(images)).rows.load()
    FeatureExtractor(engine, *rest).extract(open_dataset(bench.validation))
    peaks = []
    for rows in (count // 10, count):
        data = bench.scratch / f"{rows}.npz"
        np.savez(data, images=np.zeros((rows, 1, 1, 3), np.uint8))
        FeatureExtractor(Replay(engine, real), *rest, Batching(decodes_ahead=False)).extract(
            open_dataset(data)
        )
        run = bench.run("fit", data)
        if "running the network" in run.said:
            sys.exit(f"fit did not find the rows in its cache:\n{run.said}")
        peaks.append(run.megabytes)
    return [f"{bench.network.name} fit, from cached rows", *_memory_cells(count // 10, *peaks)]


def main() -> None:
    parser = parser_for("offline", __doc__)
    add_networks(parser)
    add = parser.add_argument
    add("--images", type=positive(int), help=f"N, in place of {IMAGES}")
    add("--rounds", type=int, default=2, help="0 leaves speed out")
    add("--seconds", type=positive(float), default=6, help="of each run of the bare engine")
    add("--rows", type=int, default=1_000_000, help="in the cache, for resnet20; 0 leaves it out")
    arguments = parser.parse_args()
    show_progress()
    speeds, cached = [], []
    for name in arguments.networks:
        network = prepare(name, arguments.data, arguments.cache)
        validation, test = (arguments.data / path for path in RECIPES[name].pool)
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(network, validation, Path(scratch))
            if arguments.rounds > 0:
                count = arguments.images or IMAGES[name]
                speeds += speed_and_memory(bench, count, arguments.rounds, arguments.seconds)
            if name == "resnet20" and arguments.rows >= 10:
                cached.append(cached_rows(bench, test, arguments.rows))
    memory = ["N", "MB at N", "MB at 10 N", f"≤ {FLAT:g} ×"]
    if speeds:
        speed = [f"{available_cpus()} CPUs", "images/s", "bare", "ratio", f"≥ {TARGET:g}"]
        print(table([*speed, "start-up s", *memory], speeds), end="\n\n")
    if cached:
        print(table(["", *memory], cached))


if __name__ == "__main__":
    main()
