"""Compare our defaults with the peers on real shifts: python -m benchmarks.field DATA_FOLDER

Tables go to stdout and progress to stderr. Needs the `bench` extra.
"""

import argparse
import logging
from pathlib import Path

from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.models.base.errors import LaplaceServeError

from .networks import NETWORKS, Task
from .streams import markdown, measure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.field", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with field/")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument(
        "--work", type=Path, default=Path("field-runs"), help="keeps the trained networks"
    )
    arguments = parser.parse_args()
    if not (arguments.data / "field").is_dir():
        parser.error(f"{arguments.data} has no field/ folder. See benchmarks/README.md#real-data.")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    tasks = [Task(name, arguments.data, arguments.work) for name in arguments.networks]
    try:
        print(markdown([stream for task in tasks for stream in measure(task)]))
    except LaplaceServeError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
