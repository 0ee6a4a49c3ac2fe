"""Line charts and histograms as inline SVG. Every text is escaped here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from markupsafe import Markup

_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 24, 30, 42
_LEGEND_CHARACTER_WIDTH = 6.3


class Style(NamedTuple):
    """A colour of Okabe and Ito's palette, with dashes that tell it apart in grey print."""

    colour: str
    dashes: str = "none"
    opacity: float = 1


# In the colour of the text around the chart, so that they suit a light page and a dark one.
_GRID, _AXIS = Style("currentColor", opacity=0.14), Style("currentColor", opacity=0.7)


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[float]
    format: str = "g"
    warp: Callable[[float], float] = float

    def fraction(self, value: float) -> float:
        start = self.warp(self.low)
        return (self.warp(value) - start) / (self.warp(self.high) - start)


@dataclass(frozen=True)
class Series:
    name: str  # empty for a line that the legend leaves out
    style: Style
    points: Sequence[tuple[float, float]]
    radii: Sequence[float] | None = None  # of a dot on each point
    filled: bool = False


def share_axis(title: str, largest: float = 1.0) -> Axis:
    """From zero to a round percentage that is at least `largest`."""
    step = next((s for s in (0.002, 0.005, 0.01, 0.02, 0.05, 0.1) if 5 * s >= largest), 0.2)
    count = max(1, math.ceil(largest / step - 1e-9))
    ticks = [step * number for number in range(count + 1)]
    return Axis(title, 0, ticks[-1], ticks, ".1%" if step < 0.01 else ".0%")


def linear_axis(title: str, values: Sequence[float]) -> Axis:
    """Between round numbers that hold all `values`."""
    low, high = min(values), max(values)
    span = high - low or abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    step = next(unit * size for size in (1, 2, 5, 10) if 6 * unit * size >= span)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    numbers = range(first, last + 1) if last > first else range(first - 1, first + 2)
    ticks = [step * number for number in numbers]
    return Axis(title, ticks[0], ticks[-1], ticks)


def log_axis(title: str, values: Sequence[float]) -> Axis:
    """Between powers of ten that hold all `values`, which are positive."""
    first, last = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1
    ticks = [10.0**power for power in range(first, last + 1, math.ceil((last - first) / 8))]
    return Axis(title, 10.0**first, 10.0**last, ticks, warp=math.log10)


def steps(edges: Sequence[float], heights: Sequence[float]) -> list[tuple[float, float]]:
    """The outline of a histogram."""
    tops = [(edge, height) for at, height in enumerate(heights) for edge in edges[at : at + 2]]
    return [(edges[0], 0), *tops, (edges[-1], 0)]


def chart(
    title: str, x: Axis, y: Axis, series: Sequence[Series], size: tuple[int, int] = (470, 330)
) -> Markup:
    width, height = size
    right, bottom = width - _RIGHT, height - _BOTTOM

    def across(value: float) -> float:
        return round(_LEFT + x.fraction(value) * (right - _LEFT), 1)

    def down(value: float) -> float:
        return round(bottom - y.fraction(value) * (bottom - _TOP), 1)

    parts = []
    for tick in y.ticks:
        parts.append(_line([(_LEFT, down(tick)), (right, down(tick))], _GRID, 1))
        parts.append(_text(format(tick, y.format), _LEFT - 6, down(tick) + 4, "end"))
    for tick in x.ticks:
        parts.append(_line([(across(tick), bottom), (across(tick), bottom + 4)], _AXIS, 1))
        parts.append(_text(format(tick, x.format), across(tick), bottom + 17, "middle"))
    parts.append(_line([(_LEFT, bottom), (right, bottom)], _AXIS, 1))
    parts.append(_text(x.title, (_LEFT + right) / 2, height - 6, "middle"))
    upright = _text(y.title, -(_TOP + bottom) / 2, 12, "middle")
    parts.append(Markup('<g transform="rotate(-90)">{}</g>').format(upright))
    for each in series:
        points = [(across(a), down(b)) for a, b in each.points]
        parts.append(_line(points, each.style, 1.8 if each.name else 1, each.filled))
        for (a, b), radius in zip(points, each.radii or (), strict=False):
            dot = Markup('<circle cx="{}" cy="{}" r="{:.1f}" fill="{}" fill-opacity=".8"/>')
            parts.append(dot.format(a, b, radius, each.style.colour))
    frame = Markup('<svg viewBox="0 0 {} {}" role="img" aria-label="{}">{}</svg>')
    return frame.format(width, height, title, Markup().join([*parts, *_legend(series)]))


def _legend(series: Sequence[Series]) -> list[Markup]:
    parts, start = [], float(_LEFT)
    for each in series:
        if each.name:
            parts.append(_line([(start, 10), (start + 24, 10)], each.style, 2.2))
            parts.append(_text(each.name, start + 29, 14, "start"))
            start = round(start + 48 + _LEGEND_CHARACTER_WIDTH * len(each.name), 1)
    return parts


def _line(
    points: Sequence[tuple[float, float]], style: Style, width: float, filled: bool = False
) -> Markup:
    outline = " ".join(f"{a},{b}" for a, b in points)
    fill = style.colour if filled else "none"
    return Markup(
        '<polyline points="{}" stroke="{}" stroke-dasharray="{}" stroke-width="{}" fill="{}" '
        'fill-opacity=".18" stroke-opacity="{}" stroke-linejoin="round"/>'
    ).format(outline, style.colour, style.dashes, width, fill, style.opacity)


def _text(words: str, x: float, y: float, anchor: str) -> Markup:
    return Markup('<text x="{}" y="{}" text-anchor="{}">{}</text>').format(x, y, anchor, words)
