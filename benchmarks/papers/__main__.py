"""Reproduce a table or figure of the papers: python -m benchmarks.papers EXPERIMENT

Tables go to stdout, progress to stderr, and networks and pictures to --out. The same command goes
on after a kill. Needs the `bench` extra.
"""

import argparse
from pathlib import Path

from laplace_serve.cli.output import show_logs
from laplace_serve.models.base.errors import LaplaceServeError

from . import cooling, ood_tables, toy
from .runs import Options

_EXPERIMENTS = {
    "toy": (toy.run, "Figures 1, 3 and 4 of the Laplace paper"),
    "mnist": (ood_tables.run_mnist, "its Tables 1 and 2 for MNIST"),
    "cifar": (ood_tables.run_cifar, "its Tables 1 and 2 for CIFAR-10"),
    "cooling": (cooling.run, "Tables 3 and 4 of the Cooling paper"),
}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.papers", description=__doc__)
    experiments = parser.add_subparsers(dest="experiment", required=True)
    for name, (_, title) in _EXPERIMENTS.items():
        each = experiments.add_parser(name, help=title, description=title)
        each.add_argument(
            "--out", type=Path, default=Path("paper-runs"), help="default: %(default)s"
        )
        each.add_argument("--epochs", type=_count, help="in place of the experiment's own number")
        if name == "toy":
            each.add_argument("--centred", action="store_true", help="the data around the origin")
            continue
        each.add_argument("data", type=Path, help="the folder with small/ and checkpoints/")
        each.add_argument("--full", action="store_true", help="the full size; downloads data")
        if name != "cooling":
            each.add_argument("--post-hoc", action="store_true", help="leave out CEDA and ACET")
        each.add_argument("--seeds", type=_count, default=3, help="default: %(default)s")
        each.add_argument("--jobs", type=_count, default=2, help="networks to train at once")
        each.add_argument("--device", default="auto", help="auto, cpu or cuda[:N]")
    arguments = vars(parser.parse_args())
    run, _ = _EXPERIMENTS[arguments.pop("experiment")]
    show_logs()
    try:
        print(run(Options(**arguments)))
    except (LaplaceServeError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None


if __name__ == "__main__":
    main()
