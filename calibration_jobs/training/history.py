"""The record of a run: a line of JSON for each epoch, and a plot of them."""

import json
import math
from collections.abc import Sequence
from typing import TypedDict

from markupsafe import Markup

from ..base.charts import Axis, Series, Style, chart, linear_axis, log_axis

_PANEL = (420, 260)
_COLUMNS = 3
_MAIN, _OTHER = Style("#0072b2"), Style("#d55e00", "6 4")


class Epoch(TypedDict):
    """Validation figures are those of the network as the epoch left it, after Cooling."""

    epoch: int
    val_accuracy: float
    val_ece: float
    grad_norm: float
    tau: float
    val_nll: float
    val_ece_before_cooling: float
    train_loss: float
    train_accuracy: float
    learning_rate: float


def as_lines(history: Sequence[Epoch]) -> str:
    return "".join(json.dumps(epoch) + "\n" for epoch in history)


def as_plot(history: Sequence[Epoch]) -> str:
    """An SVG file."""
    eces = {"val_ece": "validation"}
    if any(epoch["tau"] != 1 for epoch in history):
        eces = {"val_ece": "validation, cooled", "val_ece_before_cooling": "before Cooling"}
    panels = [
        _panel(history, "accuracy", {"val_accuracy": "validation", "train_accuracy": "training"}),
        _panel(history, "NLL", {"val_nll": "validation", "train_loss": "training"}),
        _panel(history, "ECE", eces),
        _panel(history, "gradient norm", {"grad_norm": "mean over the steps"}, logarithmic=True),
        _panel(history, "tau", {"tau": "Cooling's factor on the logits"}),
        # Its long numbers leave no room for a title.
        _panel(history, "", {"learning_rate": "learning rate at the epoch's end"}),
    ]
    width, height = _PANEL
    place = Markup('<svg x="{}" y="{}" width="{}" height="{}">{}</svg>')
    placed = (
        place.format(at % _COLUMNS * width, 8 + at // _COLUMNS * (height + 8), *_PANEL, panel)
        for at, panel in enumerate(panels)
    )
    return Markup(
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {} {}" font-family="sans-serif" '
        'font-size="12" fill="#39424e"><rect width="100%" height="100%" fill="#fff"/>{}</svg>\n'
    ).format(
        _COLUMNS * width,
        8 + math.ceil(len(panels) / _COLUMNS) * (height + 8),
        Markup().join(placed),
    )


def _panel(
    history: Sequence[Epoch], title: str, names: dict[str, str], logarithmic: bool = False
) -> Markup:
    dots = [2.5] * len(history) if len(history) <= 30 else None
    series = [
        Series(name, style, [(epoch["epoch"], epoch[key]) for epoch in history], dots)
        for (key, name), style in zip(names.items(), (_MAIN, _OTHER), strict=False)
    ]
    values = [value for each in series for _, value in each.points]
    y = (log_axis if logarithmic and min(values) > 0 else linear_axis)(title, values)
    last = max(len(history), 2)
    ticks = [
        tick for tick in linear_axis("", [1, last]).ticks if tick % 1 == 0 and 1 <= tick <= last
    ]
    return chart(title, Axis("epoch", 1, last, ticks), y, series, _PANEL)
