"""How a command's function becomes its options and its help, and their text a job's arguments.

A positional parameter is an argument, and a keyword-only one an option. The docstring describes
each as `name: text` or `name METAVAR: text`, under the title of its panel in `--help`. Each text is
a whole sentence, since the manual leaves the options to `--help`.
"""

import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from ..models.base.errors import SettingsError
from ..models.networks import ARCHITECTURES

# For a command whose own docstring leaves one of these out.
_SHARED = """
Arguments:
    bundle: Read this bundle, a folder that `fit` or `update` wrote.
    model_folder: Work on this model's folder, ROOT/NAME, which may be at s3://.
Options:
    source NAME: Name the camera or client that the images come from, so that its own head answers,
        if the bundle has one.
Preprocessing:
    size PIXELS: Resize each image to N or HEIGHTxWIDTH pixels, with no crop.
    mean R,G,B: Subtract this mean from pixels that are scaled to 0–1. Give one number, or one a
        channel.
    std R,G,B: Divide the pixels by this after --mean is subtracted. Give one number, or one a
        channel.
    preprocess: Read the crop, the resize filter, the channel order and the rest of the
        preprocessing from this JSON, TOML or YAML file.
Where it runs:
    device DEVICE: Run the network on cpu, cuda or cuda:N. With auto, a GPU is used if there is one.
    engine: Choose the library that runs the network.
    ray ADDRESS: Run on the Ray cluster whose head is at HOST:PORT, or give auto on one of its
        nodes. The images may then be at s3:// or gs://.
"""
_PLACEHOLDERS = {
    "architectures": ", ".join(ARCHITECTURES),
    "data_forms": "class folders, a flat folder, a zip or tar of those, a CSV of path and label, "
    "or an .npz",
}
_SHORT_NAMES = {"--learning-rate": ["--lr"]}

_PANEL = re.compile(r"^(\S.*):\n((?: {4}.*\n?)+)", re.MULTILINE)
_ENTRY = re.compile(r"^ {4}(\w+) ?(\S+)?: (.*(?:\n {8}.*)*)", re.MULTILINE)


class _Help(NamedTuple):
    text: str = ""  # `python -OO` drops the docstrings.
    panel: str | None = None
    metavar: str | None = None


def describe_command(command: Callable[..., None]) -> str:
    """Put the docstring's entries into the annotations, where Typer looks. Gives its other text."""
    docstring = inspect.getdoc(command) or ""
    entries = {
        name: _Help(" ".join(text.format_map(_PLACEHOLDERS).split()), title, metavar or None)
        for title, body in _PANEL.findall(_SHARED + docstring)
        for name, metavar, text in _ENTRY.findall(body)
    }
    for name, parameter in inspect.signature(command).parameters.items():
        about = _for_typer(parameter, entries.get(name, _Help()))
        command.__annotations__[name] = Annotated[parameter.annotation, about]
    return _PANEL.sub("", docstring).strip()


def job_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """A command's options have the names of its job's arguments. Three are given as text."""
    parsed = {name: _parse_numbers(f"--{name}", options[name]) for name in ("mean", "std")}
    return options | parsed | {"size": _parse_size(options["size"])}


def _for_typer(parameter: inspect.Parameter, entry: _Help) -> Any:
    if parameter.kind != parameter.KEYWORD_ONLY:
        return typer.Argument(help=entry.text)
    name = "--" + parameter.name.replace("_", "-")
    # A flag that is off unless given needs no opposite.
    has_opposite = parameter.annotation == bool | None or parameter.default is True
    names = [f"{name}/--no-{name[2:]}" if has_opposite else name, *_SHORT_NAMES.get(name, ())]
    return typer.Option(*names, help=entry.text, rich_help_panel=entry.panel, metavar=entry.metavar)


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
