"""Compare our defaults with the peer libraries: python -m benchmarks.uncertainty DATA_FOLDER

Tables go to stdout and progress to stderr. Needs the `bench` extra.
"""

import argparse
import json
import logging
import time
from importlib.metadata import version
from pathlib import Path

import torch

from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.models.base.errors import LaplaceServeError

from .report import markdown, record
from .running import measure
from .workloads import RECIPES, load_workload

_LIBRARIES = ("laplace-serve", "laplace-torch", "netcal", "pytorch-ood", "torch", "numpy")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.uncertainty", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with small/, photos/ and checkpoints/")
    parser.add_argument("--networks", default=",".join(RECIPES), help="default: %(default)s")
    parser.add_argument("--splits", type=int, default=20, help="for calibration and AUROC")
    parser.add_argument("--rate-splits", type=int, default=200, help="for false flags and sets")
    parser.add_argument("--jobs", type=int, default=2, help="processes, of one thread each")
    parser.add_argument("--out", type=Path, help="a JSON file for every figure of every split")
    arguments = parser.parse_args()
    if unknown := set(arguments.networks.split(",")) - set(RECIPES):
        parser.error(f"no network {', '.join(sorted(unknown))}: choose from {', '.join(RECIPES)}")
    if arguments.splits < 2 or arguments.jobs < 1:
        parser.error("--splits must be at least 2, and --jobs at least 1")
    if arguments.out and not arguments.out.parent.is_dir():
        parser.error(f"there is no folder {arguments.out.parent} for --out")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # Torch's thread pool does not survive the fork that starts the workers.
    torch.set_num_threads(1)
    records = {"versions": {name: version(name) for name in _LIBRARIES}, "networks": {}}
    for name in arguments.networks.split(","):
        start, recipe = time.perf_counter(), RECIPES[name]
        log.info("Loading %s", recipe.source)
        try:
            work = load_workload(recipe, arguments.data)
        except LaplaceServeError as error:
            raise SystemExit(str(error)) from None
        results = measure(recipe, work, arguments.splits, arguments.rate_splits, arguments.jobs)
        print(markdown(results), end="\n\n", flush=True)
        log.info("%s took %.0f s", name, time.perf_counter() - start)
        records["networks"][name] = record(results)
        if arguments.out:
            arguments.out.write_text(json.dumps(records, indent=1) + "\n")


if __name__ == "__main__":
    main()
