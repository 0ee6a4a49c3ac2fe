"""The figures of the simulated GPU, as Markdown."""

from collections.abc import Callable, Iterator

import numpy as np

from ...markdown import table
from ...process_table import ENGINE, FRONT_END, MAIN
from ..report import spread, verdict
from .rounds import Turn

Figure = Callable[[Turn], float]


def _ratio(turn: Turn) -> float:
    return turn.usage.rate / turn.decoding_rate


def _engine_share(turn: Turn) -> float:
    return turn.usage.core_ms.get(ENGINE, 0) / turn.usage.server_core_ms


def _front_end_megabytes(turn: Turn) -> float:
    return turn.usage.front_end_pss / 1e6


def markdown(turns: dict[int, list[Turn]], decoders: int) -> str:
    figures: list[tuple[str, Figure, str]] = [
        ("`serve`, images/s", lambda turn: turn.usage.rate, ",.0f"),
        (f"{decoders} processes that only decode and resize", lambda t: t.decoding_rate, ",.0f"),
        ("The ratio", _ratio, ".2f"),
        ("Core-ms an image: the server", lambda turn: turn.usage.server_core_ms, ".3f"),
        ("… its main process", lambda turn: turn.usage.core_ms[MAIN], ".3f"),
        ("… its front ends", lambda turn: turn.usage.core_ms.get(FRONT_END, 0), ".3f"),
        ("… its engine process", lambda turn: turn.usage.core_ms.get(ENGINE, 0), ".3f"),
        ("Core-ms an image: wrk", lambda turn: turn.usage.client_core_ms, ".3f"),
        ("Busy cores", _busy_cores, ".2f"),
        ("The engine process's share of the server's CPU time", _engine_share, ".1%"),
        ("Mean batch at the device", lambda turn: turn.device_batch, ".1f"),
        ("Mean batch at the head", lambda turn: turn.usage.head_batch, ".1f"),
        ("One client's median latency, ms", lambda turn: 1000 * turn.one_client, ".2f"),
        ("PSS of the largest front end, MB", _front_end_megabytes, ".0f"),
    ]
    rows = (
        [title, *(_cell(own, figure, form) for own in turns.values())]
        for title, figure, form in figures
    )
    parts = [table(["**Simulated** GPU", *(f"`--processes {count}`" for count in turns)], rows)]
    if (most := max(turns)) > 1:
        header = (f"Target, **simulated**, with {most} processes", "Measured", "")
        parts.append(table(header, _targets(turns[most])))
    return "\n\n".join(parts)


def _busy_cores(turn: Turn) -> float:
    return turn.usage.rate * (turn.usage.server_core_ms + turn.usage.client_core_ms) / 1000


def _cell(turns: list[Turn], figure: Figure, form: str) -> str:
    values = [figure(turn) for turn in turns]
    return spread(values, form) if any(values) else "–"


def _targets(turns: list[Turn]) -> Iterator[list[str]]:
    for title, figure, form, is_met in (
        ("Throughput ≥ 0.6 × decoding alone", _ratio, ".2f", lambda x: x >= 0.6),
        ("The engine process's share < 10%", _engine_share, ".1%", lambda x: x < 0.1),
        ("Each further front end < 100 MB", _front_end_megabytes, ".0f", lambda x: x < 100),
    ):
        median = np.median([figure(turn) for turn in turns])
        yield [title, format(median, form), verdict(is_met(median))]
