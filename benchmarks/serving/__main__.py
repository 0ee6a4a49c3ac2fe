"""Compare laplace-serve with other servers and the bare engine, on the CPU.

Needs Linux, wrk, the `bench` extra and an idle machine. Tables go to stdout, progress to stderr.
The first run also fits the bundles and tunes the peers, and keeps both.
"""

import argparse
import json
import shlex
import shutil
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from laplace_serve.models.base.machine import available_cpus

from .arguments import add_networks, parser_for, positive, some_of
from .contenders import BARE, CONNECTIONS, OURS, OURS_INT8, PEER_INT8, TITLES
from .load import BenchmarkError
from .networks import prepare, prepare_int8, show_progress
from .report import markdown
from .rounds import measure
from .servers import exit_on_signals

# Those that we are held against run next to us.
_ORDER = (BARE, OURS, "litserve-onnx", "litserve-torch", "fastapi")


def parse_arguments() -> argparse.Namespace:
    parser = parser_for("serving", __doc__)
    add_networks(parser)
    add = parser.add_argument
    add("--contenders", type=some_of(TITLES), default=",".join(_ORDER), help="in this order")
    add("--seconds", type=positive(float), default=10, help="of load, for each in each round")
    add("--rounds", type=positive(int), default=3, help="the median counts")
    add("--sweep", choices=("once", "again", "skip"), default="once", help="the peers' settings")
    add("--options", type=shlex.split, default="", help="for our server: --options='--workers 3'")
    add("--out", type=Path, help="a JSON file for every figure")
    arguments = parser.parse_args()
    if not shutil.which("wrk"):
        parser.error("wrk is not installed. On Debian: apt install wrk")
    if any("litserve" in name for name in arguments.contenders) and not find_spec("litserve"):
        parser.error('LitServe is not installed. Run: pip install ".[bench]"')
    if arguments.out and not arguments.out.parent.is_dir():
        parser.error(f"there is no folder {arguments.out.parent} for --out")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    show_progress()
    exit_on_signals()
    ready = prepare_int8 if {OURS_INT8, PEER_INT8} & {*arguments.contenders} else prepare
    networks = [ready(name, arguments.data, arguments.cache) for name in arguments.networks]
    print(
        f"{available_cpus()} CPUs, shared with wrk; {CONNECTIONS} connections; median and range of "
        f"{arguments.rounds} round(s) of {arguments.seconds:g} s. Peers return a softmax only.\n"
    )
    records = {}
    for network in networks:
        figures = measure(
            network,
            arguments.contenders,
            rounds=arguments.rounds,
            seconds=arguments.seconds,
            sweep=arguments.sweep,
            options=arguments.options,
        )
        print(markdown(network.name, figures), end="\n\n", flush=True)
        records[network.name] = {name: asdict(own) for name, own in figures.items()}
        if arguments.out:
            arguments.out.write_text(json.dumps(records) + "\n")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
