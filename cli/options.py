"""The options that several commands share, and how their text becomes a job's arguments.

Each help text is a whole sentence, since the manual leaves the options to `--help`.
"""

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


def option(
    text: str,
    *names: str,
    panel: str | None = None,
    default: str | None = None,
    metavar: str | None = None,
) -> Any:
    """`default` is the text to show where the job, not the command, holds the default value."""
    if default:  # Typer's own `show_default` would put it in parentheses.
        text += f"  [default: {default}]"
    return typer.Option(*names, help=text, rich_help_panel=panel, metavar=metavar)


BundleArgument = Annotated[
    Path, typer.Argument(help="Read this bundle, a folder that `fit` or `update` wrote.")
]
Source = Annotated[
    str | None,
    option(
        "Name the camera or client that the images come from, so that its own head answers, if "
        "the bundle has one.",
        metavar="NAME",
    ),
]
Size = Annotated[
    str | None,
    option(
        "Resize each image to N or HEIGHTxWIDTH pixels, with no crop.",
        panel=PREPROCESSING,
        metavar="PIXELS",
    ),
]
Mean = Annotated[
    str | None,
    option(
        "Subtract this mean from pixels that are scaled to 0–1. Give one number, or one a channel.",
        panel=PREPROCESSING,
        metavar="R,G,B",
    ),
]
Std = Annotated[
    str | None,
    option(
        "Divide the pixels by this after --mean is subtracted. Give one number, or one a channel.",
        panel=PREPROCESSING,
        metavar="R,G,B",
    ),
]
Preprocess = Annotated[
    Path | None,
    option(
        "Read the crop, the resize filter, the channel order and the rest of the preprocessing "
        "from this JSON, TOML or YAML file.",
        panel=PREPROCESSING,
    ),
]
Device = Annotated[
    str,
    option(
        "Run the network on cpu, cuda or cuda:N. With auto, a GPU is used if there is one.",
        panel=HARDWARE,
        metavar="DEVICE",
    ),
]
Engine = Annotated[EngineName, option("Choose the library that runs the network.", panel=HARDWARE)]
Ray = Annotated[
    str | None,
    option(
        "Run on the Ray cluster whose head is at HOST:PORT, or give auto on one of its nodes. "
        "The images may then be at s3:// or gs://.",
        panel=HARDWARE,
        metavar="ADDRESS",
    ),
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


def _parse_numbers(flag: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in re.split(r"[,\s]+", text.strip("[]() "))]
    except ValueError:
        raise SettingsError(
            f"{flag} is {text!r}. Give one number, or one a channel, as 0.485,0.456,0.406."
        ) from None
