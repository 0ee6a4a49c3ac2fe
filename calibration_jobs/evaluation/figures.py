"""The report's charts, drawn from metrics.json alone."""

import math

from markupsafe import Markup

from ..base.charts import Axis, Series, Style, chart, share_axis, steps
from .sections import Section

TITLES = {"map": "MAP", "temperature": "Temperature scaling", "bundle": "Bundle"}
# style.css gives each colour a light and a dark value.
_STYLES = {
    "map": Style("var(--map)", "7 3"),
    "temperature": Style("var(--temperature)", "2 3"),
    "bundle": Style("var(--bundle)"),
}
# A bin of a few images is noise, and would draw the eye.
_FEWEST_IN_BIN = 10


def reliability(methods: Section) -> Markup:
    series = [Series("", Style("var(--muted)"), [(0, 0), (1, 1)])]
    for method, figures in methods.items():
        total = sum(each["images"] for each in figures["reliability"])
        fewest = min(_FEWEST_IN_BIN, total / 100)
        bins = [each for each in figures["reliability"] if each["images"] >= fewest]
        points = [(each["confidence"], each["accuracy"]) for each in bins]
        radii = [1.8 + 5 * math.sqrt(each["images"] / total) for each in bins]
        series.append(Series(TITLES[method], _STYLES[method], points, radii))
    return chart("Reliability diagram", share_axis("Confidence"), share_axis("Accuracy"), series)


def risk_coverage(methods: Section) -> Markup:
    series = []
    for method, figures in methods.items():
        curve = figures["risk_coverage"]
        points = list(zip(curve["coverage"], curve["risk"], strict=True))
        series.append(Series(TITLES[method], _STYLES[method], points))
    highest = max(risk for each in series for _, risk in each.points)
    x = share_axis("Share of images kept, most confident first")
    return chart("Risk against coverage", x, share_axis("Errors among them", highest), series)


def scale(points: list[Section]) -> Markup:
    series = [
        Series(
            TITLES[method], style, [(p["scale"], p[method]) for p in points], [2.5] * len(points)
        )
        for method, style in _STYLES.items()
    ]
    x = Axis("Input scale δ", 1, 10_000, [10**power for power in range(5)], ",", math.log)
    return chart("Confidence against input scale", x, share_axis("Mean confidence"), series)


def histogram(counts: Section) -> Markup:
    edges = counts["edges"]
    series = []
    for key, name, method in (("data", "Data", "bundle"), ("ood", "This set", "map")):
        total = sum(counts[key])
        outline = steps(edges, [count / total for count in counts[key]])
        series.append(Series(name, _STYLES[method], outline, filled=True))
    highest = max(height for each in series for _, height in each.points)
    ticks = _score_ticks(edges[0], edges[-1])
    x = Axis("Score (higher is more unusual)", edges[0], edges[-1], ticks, "g", math.asinh)
    return chart("Score histograms", x, share_axis("Share of images", highest), series, (320, 220))


def _score_ticks(low: float, high: float) -> list[float]:
    """Round values that stand well apart on an asinh axis."""
    room = 6.5 if high < 10_000 else 4.5  # for this many labels, which grow with the scores
    gap = (math.asinh(high) - math.asinh(low)) / room
    sizes = [digit * 10.0**power for digit in (1, 3, 2, 5) for power in range(39)]
    ticks: list[float] = []
    for tick in (0.0, *sizes, *(-size for size in sizes)):
        apart = all(abs(math.asinh(tick) - math.asinh(other)) >= gap for other in ticks)
        if low <= tick <= high and apart:
            ticks.append(tick)
    return ticks
