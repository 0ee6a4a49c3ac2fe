"""Measure every contender in turn, round after round, so that a slow minute hits them all."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from laplace_serve.calibration_jobs.base.progress import log

from .bare import BareEngine, Layout
from .contenders import (
    BARE,
    CONNECTIONS,
    OURS,
    OURS_INT8,
    TITLES,
    settings_of,
    start_ours,
    start_peer,
)
from .networks import Network

_ONE_CLIENT_SHARE = 0.3  # of the seconds under load


@dataclass
class Figures:
    settings: str
    rates: list[float] = field(default_factory=list)  # one a round
    one_client: list[float] = field(default_factory=list)  # each round's p50, in seconds
    latencies: list[float] = field(default_factory=list, repr=False)
    start_seconds: float | None = None
    rss: int | None = None
    pss: int | None = None


def measure(
    network: Network,
    names: Sequence[str],
    *,
    rounds: int,
    seconds: float,
    sweep: str,
    options: Sequence[str],
) -> dict[str, Figures]:
    ours = [name for name in names if name in (OURS, OURS_INT8)]
    settings = {name: settings_of(network, name, sweep) for name in names if name not in ours}
    figures = {name: Figures(" ".join(options) or "defaults") for name in ours}
    for name, chosen in settings.items():
        figures[name] = Figures(", ".join(f"{key} {value}" for key, value in chosen.items()))
    alone = seconds * _ONE_CLIENT_SHARE
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                start_peer(network, name, settings[name])
                if name in settings
                else start_ours(network, options, name)
            )
            for name in names
            if name != BARE
        }
        bare = BareEngine(network)
        for number in range(rounds):
            for name in names[:: -1 if number % 2 else 1]:
                own = figures[name]
                if name == BARE:
                    own.rates.append(bare.rate(Layout(**settings[BARE]), seconds))
                    own.one_client.append(bare.one_image_seconds(alone))
                else:
                    load = servers[name].measure(CONNECTIONS, seconds)
                    own.rates.append(load.rate)
                    own.latencies += load.latencies.tolist()
                if name == OURS:
                    own.one_client.append(np.median(servers[name].measure(1, alone).latencies))
                log.info("Round %d, %s: %.1f a second", number + 1, TITLES[name], own.rates[-1])
    for name, server in servers.items():
        own = figures[name]
        own.start_seconds, own.rss, own.pss = server.start_seconds, server.rss, server.pss
    return figures
