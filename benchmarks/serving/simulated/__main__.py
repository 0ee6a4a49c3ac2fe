"""Serve ResNet-50's head and 256 px JPEGs from a simulated H200, which only sleeps.

Needs Linux, wrk and an idle machine. The first run also fits the bundle, and keeps it.
"""

import argparse
import shlex
import shutil
import sys

from laplace_serve.models.base.machine import available_cpus

from ..arguments import parser_for, positive
from ..load import BenchmarkError
from ..networks import prepare, show_progress
from ..servers import exit_on_signals
from . import bundle
from .report import markdown
from .rounds import measure


def parse_arguments() -> argparse.Namespace:
    parser = parser_for("serving.simulated", __doc__)
    add = parser.add_argument
    both = sorted({1, available_cpus()})
    add("--processes", type=positive(int), nargs="+", default=both, help="a server for each")
    add("--connections", type=positive(int), default=128, help="of the load")
    add("--seconds", type=positive(float), default=6, help="of load, for each in each round")
    add("--rounds", type=positive(int), default=3, help="the median counts")
    add("--options", type=shlex.split, default="", help="for the server: --options='--workers 3'")
    arguments = parser.parse_args()
    if not shutil.which("wrk"):
        parser.error("wrk is not installed. On Debian: apt install wrk")
    return arguments


def main() -> None:
    arguments, cpus = parse_arguments(), available_cpus()
    show_progress()
    exit_on_signals()
    network = prepare("simulated", arguments.data, arguments.cache, bundle.write)
    if arguments.connections > len(network.labels):
        raise BenchmarkError(f"There are images for {len(network.labels)} connections at most.")
    turns = measure(
        network,
        arguments.processes,
        decoders=cpus,
        connections=arguments.connections,
        rounds=arguments.rounds,
        seconds=arguments.seconds,
        options=arguments.options,
    )
    print(
        f"SIMULATED GPU: it sleeps for an H200's ResNet-50 batch times. {cpus} CPUs, shared with "
        f"wrk; {arguments.connections} connections; median and range of {arguments.rounds} "
        f"round(s) of {arguments.seconds:g} s; {shlex.join(arguments.options) or 'defaults'}.\n"
    )
    print(markdown(turns, cpus))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
