"""Times `serve` and `score` with each engine, against processes that only decode."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from laplace_serve.models.base.machine import available_cpus

from ..markdown import table
from ..process_table import MAIN
from ..serving.decoding import decoding_rate
from ..serving.networks import Network
from ..serving.report import verdict
from .bundle import make_bundle
from .options import Options
from .photos import SIDE
from .scoring import time_score
from .serving import time_serve

_COMMAND = (sys.executable, "-P", "-c", "from laplace_serve.cli.main import main; main()")
_HEADINGS = ("Command", "Images/s", "Of decoding alone", "Core-ms an image", "Start, s", "")
# Images a second, for ResNet-50 at 224 px on 16 cores.
_TARGETS = {"serve": 4000, "score": 4500}
_FEWEST_SCORED = 1000  # `score` decodes fewer on threads.

# Images a second, core-ms by process, seconds to start, and remarks.
_Row = tuple[float, dict[str, float], float, str]


def time_commands(options: Options, engines: Sequence[str]) -> list[str]:
    """Prints each row as it comes, and gives the faults."""
    faults, cpus = [], available_cpus()
    with tempfile.TemporaryDirectory() as folder:
        network = make_bundle(options, Path(folder))
        files = list(network.labels)
        ceiling = decoding_rate(network.bundle, files, cpus, options.load_seconds / 2)
        kilobytes = sum(file.stat().st_size for file in files) / len(files) / 1000
        print(
            f"\n{options.precision}, made-up JPEGs of {SIDE} px and {kilobytes:.0f} kB, "
            f"{options.connections} connections. {cpus} processes that only decode and resize: "
            f"{ceiling:,.0f} images/s, {1000 * cpus / ceiling:.2f} core-ms each.\n"
        )
        print(table(_HEADINGS, []))
        for title, target, measure in _measurements(options, engines, network, ceiling):
            try:
                rate, core_ms, start, remarks = measure()
            except Exception as error:  # the other rows must still run
                faults.append(f"{title}: {type(error).__name__}: {error}")
                continue
            figure = f"{rate:,.0f}"
            if target and options.on_gpu and (options.network, options.size) == ("resnet50", 224):
                figure += f"; {target:,} on 16 cores: {verdict(rate >= target)}"
            shares = ", ".join(f"{role} {core_ms[role]:.2f}" for role in sorted(core_ms))
            cost = f"{sum(core_ms.values()):.2f}" + f": {shares}" * (set(core_ms) != {MAIN})
            print(
                f"| {title} | {figure} | {rate / ceiling:.2f} | {cost} | {start:.1f} | {remarks} |"
            )
    return faults


def _measurements(
    options: Options, engines: Sequence[str], network: Network, ceiling: float
) -> Iterator[tuple[str, int | None, Callable[[], _Row]]]:
    def command(name: str, engine: str, *more: str) -> list[str]:
        hardware = [f"--device={options.device}", f"--precision={options.precision}"]
        return [*_COMMAND, name, str(network.bundle), f"--engine={engine}", *hardware, *more]

    def serve(engine: str, processes: list[str]) -> _Row:
        usage, alone, start = time_serve(
            command("serve", engine, *processes, *options.options), network, options
        )
        remarks = f"mean batch {usage.head_batch:.1f}; one client {1000 * alone:.1f} ms; "
        remarks += f"the load takes {usage.client_core_ms:.2f} core-ms"
        if usage.front_ends:
            remarks += f"; {usage.front_ends} front ends of {usage.front_end_pss / 1e6:.0f} MB"
        return usage.rate, usage.core_ms, start, remarks

    def score(engine: str) -> _Row:
        count = max(round(ceiling * options.load_seconds), _FEWEST_SCORED)
        return *time_score(command("score", engine), network, count), f"{count:,} files"

    for engine in engines:
        for count in options.processes if "serve" in options.parts else ():
            processes = [f"--processes={count}"] if count else []
            title = f"`{' '.join(['serve', *processes])}`, {engine}"
            yield title, None if count else _TARGETS["serve"], partial(serve, engine, processes)
        if "score" in options.parts:
            yield f"`score`, {engine}", _TARGETS["score"], partial(score, engine)
