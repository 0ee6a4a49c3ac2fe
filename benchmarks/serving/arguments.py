"""The command-line arguments that the speed benchmarks share."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path

from .networks import CACHE, INT8_NETWORKS, NETWORKS


def parser_for(module: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{module}",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("data", type=Path, help="the folder with small/, photos/ and checkpoints/")
    parser.add_argument("--cache", type=Path, default=CACHE, help="for bundles and tuned settings")
    return parser


def add_networks(parser: argparse.ArgumentParser) -> None:
    everything = ",".join(NETWORKS)
    parser.add_argument(
        "--networks",
        type=some_of(dict.fromkeys(NETWORKS + INT8_NETWORKS)),
        default=everything,
        help="to run",
    )


def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"choose from {','.join(known)}")
        return names

    return parse


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError("must be above 0")
        return kind(text)

    return number
