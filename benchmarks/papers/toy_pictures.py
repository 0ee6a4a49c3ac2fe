"""Maps of the plane, shaded by what a method says of each point."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from scipy.special import entr

from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.models.base.backbone import Floats, Ints

NEAR = 10  # half the side of the near view
_GRID = 200
_CLASS_COLOURS = np.array(["#e69f00", "#009e73", "#cc79a7", "#f0e442"])

Predict = Callable[[Floats], Floats]  # from points to class probabilities


class Points(NamedTuple):
    places: Floats
    labels: Ints


class Panel(NamedTuple):
    title: str
    shade: Callable[[Floats], Floats]  # of what `predict` gives, or with none of the places
    points: Points
    reach: float
    scale: str | None = None  # what the shade measures; None for yes or no
    limits: tuple[float, float] | None = None
    predict: Predict | None = None  # for the decision boundary


def confidence_panel(title: str, predict: Predict, points: Points, reach: float) -> Panel:
    limits = (1 / (points.labels.max() + 1), 1)
    return Panel(title, lambda p: p.max(1), points, reach, "confidence", limits, predict)


def entropy_panel(title: str, predict: Predict, points: Points, reach: float) -> Panel:
    limits = (0, np.log(points.labels.max() + 1))
    return Panel(title, lambda p: entr(p).sum(1), points, reach, "entropy", limits, predict)


def draw(rows: list[list[Panel]], path: Path) -> None:
    figure = Figure((2.6 * len(rows[0]) + 0.8, 2.7 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    for places, panels in zip(grid, rows, strict=True):
        following = [panel.scale for panel in panels[1:]] + [None]
        for axes, panel, next_scale in zip(places, panels, following, strict=True):
            shading = _draw_panel(axes, panel)
            if panel.scale not in (None, next_scale):
                ticks = panel.limits and np.linspace(
                    *panel.limits, 4 if panel.limits[0] < 0.5 else 6
                )
                figure.colorbar(shading, label=panel.scale, ticks=ticks, format="%.3g", shrink=0.85)
    figure.savefig(path, dpi=100)
    log.info("Wrote %s", path)


@cache  # The figures share panels.
def _on_grid(function: Callable[[Floats], Floats], reach: float) -> Floats:
    side = np.linspace(-reach, reach, _GRID)
    return function(np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2))


def _draw_panel(axes: Axes, panel: Panel) -> ContourSet:
    side = np.linspace(-panel.reach, panel.reach, _GRID)
    values = _on_grid(panel.predict or panel.shade, panel.reach)
    shade = (panel.shade(values) if panel.predict else values).reshape(_GRID, _GRID)
    if panel.scale is None:
        shading = axes.contourf(side, side, shade, [-1, 0.5, 2], colors=["white", "#f4b8a0"])
    else:
        levels = np.linspace(*panel.limits, 21) if panel.limits else 20
        shade = shade.clip(*panel.limits) if panel.limits else shade
        shading = axes.contourf(side, side, shade, levels, cmap="Blues")
    if panel.predict:
        labels = values.argmax(axis=1).reshape(_GRID, _GRID)
        for label in np.unique(labels)[1:]:
            axes.contour(side, side, labels == label, [0.5], colors="black", linewidths=0.9)
    colours = _CLASS_COLOURS[panel.points.labels]
    axes.scatter(*panel.points.places.T, s=6, c=colours, edgecolors="black", linewidths=0.15)
    ticks = [-panel.reach, 0, panel.reach]
    axes.set(title=panel.title, aspect="equal", xticks=ticks, yticks=ticks)
    return shading
