"""The figures and the targets, as Markdown."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..markdown import table
from .contenders import BARE, OURS, OURS_INT8, TITLES
from .rounds import Figures

# Our throughput over each contender's, at least.
_THROUGHPUT_TARGETS = {
    "resnet20": {BARE: 0.65, "litserve-torch": 2, "litserve-onnx": 1},
    "resnet18": {BARE: 0.88, "litserve-torch": 1.2, "litserve-onnx": 1},
}
# With int8, over the faster of LitServe with torch and with ONNX Runtime.
_INT8_TARGETS = {"resnet50": 2.2, "waste": 2.2, "resnet18": 1.7}


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def spread(values: Sequence[float], form: str) -> str:
    """The median, and the range if there is one."""
    text = format(np.median(values), form)
    return f"{text} ({min(values):{form}}–{max(values):{form}})" if len(values) > 1 else text


def markdown(network: str, figures: dict[str, Figures]) -> str:
    header = ("", "images/s", "p50 ms", "p99 ms", "RSS MB", "PSS MB", "start s", "settings")
    parts = [f"## {network}", table(header, (_row(*pair) for pair in figures.items()))]
    targets = [*_targets(network, figures)] if OURS in figures else []
    if OURS_INT8 in figures:
        targets += _int8_targets(network, figures)
    if targets:
        parts.append(table(("Target", "Measured", "Ratio", ""), targets))
    return "\n\n".join(parts)


def _row(name: str, own: Figures) -> list[str]:
    served = ["–"] * 5
    if name != BARE:
        served = [f"{1000 * value:.0f}" for value in np.percentile(own.latencies, (50, 99))]
        served += [f"{own.rss / 1e6:.0f}", f"{own.pss / 1e6:.0f}", f"{own.start_seconds:.1f}"]
    return [TITLES[name], spread(own.rates, ".1f"), *served, own.settings]


def _targets(network: str, figures: dict[str, Figures]) -> Iterator[list[str]]:
    """Ratios are taken within each round, and their median is judged."""
    ours = figures[OURS]
    for name, least in _THROUGHPUT_TARGETS.get(network, {}).items():
        if name in figures:
            ratios = np.divide(ours.rates, figures[name].rates)
            yield [
                f"Throughput ≥ {least:g} × {TITLES[name]}",
                f"{np.median(ours.rates):.1f} against {np.median(figures[name].rates):.1f}",
                spread(ratios, ".2f"),
                verdict(np.median(ratios) >= least),
            ]
    if BARE in figures:
        own, floor = (1000 * np.array(figures[name].one_client) for name in (OURS, BARE))
        allowed = 1.1 * floor + 2
        yield _at_most(
            "One client: p50 ≤ 1.1 × (decoding + bare engine on all cores) + 2 ms",
            f"{np.median(own):.2f} ms against {np.median(floor):.2f}, "
            f"so {np.median(allowed):.2f} allowed",
            own / allowed,
        )
    if network == "resnet18":
        yield _at_most("Memory under load < 400 MB", f"{ours.rss / 1e6:.0f} MB", [ours.rss / 400e6])
        yield _at_most("Ready in < 3 s", f"{ours.start_seconds:.2f} s", [ours.start_seconds / 3])


def _int8_targets(network: str, figures: dict[str, Figures]) -> Iterator[list[str]]:
    peers = [name for name in ("litserve-torch", "litserve-onnx") if name in figures]
    if peers and (least := _INT8_TARGETS.get(network)):
        name = max(peers, key=lambda peer: np.median(figures[peer].rates))
        ours, theirs = figures[OURS_INT8].rates, figures[name].rates
        yield [
            f"With int8, throughput ≥ {least:g} × {TITLES[name]}",
            f"{np.median(ours):.1f} against {np.median(theirs):.1f}",
            spread(np.divide(ours, theirs), ".2f"),
            verdict(np.median(np.divide(ours, theirs)) >= least),
        ]


def _at_most(target: str, measured: str, shares: Sequence[float]) -> list[str]:
    return [
        target,
        measured,
        f"{spread(shares, '.2f')} of the limit",
        verdict(np.median(shares) < 1),
    ]
