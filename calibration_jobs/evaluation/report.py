"""One HTML page that needs no network and no scripts.

The report's charts, drawn from metrics.json alone.

Small pictures of the images at both ends of the score, as the network saw them.
"""

import base64
import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image

from ...models.base.backbone import Floats, Ints
from ...models.base.choices import Reason
from ...models.head.reasons import reason_names
from ...models.predictor import Predictor
from ..base.charts import Axis, Series, Style, chart, share_axis, steps
from .baseline import BundleAnswers, verdict_cells
from .gates import as_typed
from .measures import Section
from .records import ScoredSet, read_again
from .summary import promise_verdicts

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


_ROW = 8
_LONGEST_SIDE = 112


class Thumbnail(NamedTuple):
    source: str  # a data: URL
    name: str
    label: str
    truth: str | None  # only where it differs from the label
    confidence: float
    p_value: float
    flagged: bool
    reasons: list[Reason]
    signal: str
    accepted: bool


def galleries(predictor: Predictor, run: BundleAnswers) -> list[tuple[str, list[Thumbnail]]]:
    order = np.argsort(run.data.records.ood_score, kind="stable")
    chosen = [
        ("Most unusual in the data", run.data, order[::-1][: 2 * _ROW]),
        ("Least unusual in the data", run.data, order[:_ROW]),
    ]
    for name, scored in run.ood.items():
        rows = np.argsort(scored.records.ood_score, kind="stable")[:_ROW]
        chosen.append((f"Hardest to catch in {name}", scored, rows))
    return [(title, _thumbnails(predictor, scored, rows)) for title, scored, rows in chosen]


def _thumbnails(predictor: Predictor, scored: ScoredSet, rows: Ints) -> list[Thumbnail]:
    records, preprocessing = scored.records.select(rows), predictor.preprocessing
    pictures = read_again(scored.dataset, records.position, preprocessing)
    if preprocessing.channels == "bgr":
        pictures = pictures[:, ::-1]
    wrong = (records.label >= 0) & (records.label != records.predicted)
    return [
        Thumbnail(
            source=_data_url(picture),
            name=scored.dataset.names[int(records.position[row])],
            label=predictor.classes[int(records.predicted[row])],
            truth=predictor.classes[int(records.label[row])] if wrong[row] else None,
            confidence=float(records.confidence[row, -1]),
            p_value=float(records.p_value[row]),
            flagged=bool(records.flagged[row]),
            reasons=reason_names(records.reason_strengths[row]) if records.flagged[row] else [],
            signal=predictor.head.flag.names[int(records.strongest_signal[row])],
            accepted=bool(records.accepted[row]),
        )
        for row, picture in enumerate(pictures)
    ]


def _data_url(planes: Floats) -> str:
    pixels = (planes.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)
    image = Image.fromarray(pixels[..., 0] if len(planes) == 1 else pixels)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def render_report(metrics: Section, galleries: list[tuple[str, list[Thumbnail]]]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shown": format, "setting": _setting, "counted": _counted}
    environment.filters |= {"as_typed": as_typed, "cells": verdict_cells}
    environment.globals["promised"] = promise_verdicts(metrics)
    page = environment.get_template("report.html")
    figures = {each.__name__: each for each in (histogram, reliability, risk_coverage, scale)}
    return page.render(metrics, galleries=galleries, figures=figures, titles=TITLES)


def _counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def _setting(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, float):
        return f"{value:.4g}"
    return "–" if value is None else str(value)
