"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from ..models.base.choices import EngineName
from ..models.base.errors import SettingsError

DATA_FORMS = (
    "class folders, a flat folder, a zip or tar of those, a CSV of path and label, or an .npz"
)
PREPROCESSING, HARDWARE = "Preprocessing", "Where it runs"


def in_panel(panel: str, text: str, default: str | bool = False) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, show_default=default)


BundleArgument = Annotated[Path, typer.Argument(help="A folder that `fit` wrote.")]
Device = Annotated[str, in_panel(HARDWARE, "auto, cpu or cuda[:N].", True)]
Source = Annotated[
    str | None, typer.Option(help="The camera or client that the images are from, for its head.")
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Run on the Ray cluster at HOST:PORT, or auto. Images may then be at s3:// or gs://.",
        rich_help_panel=HARDWARE,
    ),
]
Engine = Annotated[EngineName, in_panel(HARDWARE, "What runs the network.", True)]
Size = Annotated[str | None, in_panel(PREPROCESSING, "N or HEIGHTxWIDTH; no crop.")]
PerChannel = Annotated[str | None, in_panel(PREPROCESSING, "R,G,B, of pixels scaled to 0–1.")]
Preprocess = Annotated[
    Path | None, in_panel(PREPROCESSING, "A JSON, TOML or YAML file for crop, filter and the rest.")
]


def job_arguments(context: typer.Context) -> dict[str, Any]:
    """A command's options have the names of its job's arguments. Three are given as text."""
    given = context.params
    parsed = {name: _parse_numbers(f"--{name}", given[name]) for name in ("mean", "std")}
    return given | parsed | {"size": _parse_size(given["size"])}


def _parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)(?:\s*[x×,]\s*(\d+))?", text.strip().lower())
    if not match:
        raise SettingsError(f"--size is {text!r}. Give pixels, as 224 or HEIGHTxWIDTH.")
    return int(match[1]), int(match[2] or match[1])


def _parse_numbers(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in re.split(r"[,\s]+", text.strip("[]() "))]
    except ValueError:
        raise SettingsError(
            f"{option} is {text!r}. Give one number, or one a channel, as 0.485,0.456,0.406."
        ) from None
