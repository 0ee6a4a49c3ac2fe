"""One HTML page that needs no network and no scripts."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from . import figures
from .gates import as_typed
from .sections import Section
from .summary import promise_verdicts
from .thumbnails import Thumbnail
from .verdict_words import verdict_cells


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
    return page.render(metrics, galleries=galleries, figures=figures, titles=figures.TITLES)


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
