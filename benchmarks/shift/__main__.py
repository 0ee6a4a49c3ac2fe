"""Compare our defaults with the peers on corrupted images: python -m benchmarks.shift DATA_FOLDER

Tables go to stdout and progress to stderr. Needs the `bench` extra.
"""

import argparse
import logging
from pathlib import Path

from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.models.base.errors import LaplaceServeError

from ..uncertainty.workloads import RECIPES, load_workload
from .report import markdown
from .running import measure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.shift", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with small/, photos/ and checkpoints/")
    parser.add_argument("--networks", nargs="+", choices=RECIPES, default=list(RECIPES))
    arguments = parser.parse_args()
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    for name in arguments.networks:
        try:
            results = measure(load_workload(RECIPES[name], arguments.data))
        except LaplaceServeError as error:
            raise SystemExit(str(error)) from None
        print(markdown(RECIPES[name].source, results), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
