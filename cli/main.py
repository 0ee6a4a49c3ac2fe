"""The `laplace-serve` command: its subcommands, its help, and how errors end it.

A command's positional parameter is an argument, and a keyword-only one an option. Its
docstring describes each as `name: text` or `name METAVAR: text`, under the title of its panel in
`--help`. Each text is a whole sentence, since the manual leaves the options to `--help`.
"""

import re
import signal
import sys
from collections.abc import Callable
from importlib.metadata import version
from inspect import Parameter, getdoc, signature
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand

from ..models.base.errors import LaplaceServeError
from ..models.networks import ARCHITECTURES
from .demo import demo
from .evaluate import evaluate, score
from .fit import fit, inspect, train
from .output import show_logs
from .release import activate, promote, release, withdraw
from .serve import serve
from .update import recalibrate, update

_COMMANDS = (
    *(demo, fit, serve, score, evaluate, inspect),
    *(update, recalibrate, release, promote, withdraw, activate, train),
)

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
    engine: Run the network in this library. With auto, torch is used only if a GPU needs it.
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


def _describe(command: Callable[..., None]) -> str:
    """Put the docstring's entries into the annotations, where Typer looks. Gives its other text."""
    docstring = getdoc(command) or ""
    entries = {
        name: _Help(" ".join(text.format_map(_PLACEHOLDERS).split()), title, metavar or None)
        for title, body in _PANEL.findall(_SHARED + docstring)
        for name, metavar, text in _ENTRY.findall(body)
    }
    for name, parameter in signature(command).parameters.items():
        about = _for_typer(parameter, entries.get(name, _Help()))
        command.__annotations__[name] = Annotated[parameter.annotation, about]
    return _PANEL.sub("", docstring).strip()


def _for_typer(parameter: Parameter, entry: _Help) -> Any:
    if parameter.kind != parameter.KEYWORD_ONLY:
        return typer.Argument(help=entry.text)
    name = "--" + parameter.name.replace("_", "-")
    # A flag that is off unless given needs no opposite.
    has_opposite = parameter.annotation == bool | None or parameter.default is True
    names = [f"{name}/--no-{name[2:]}" if has_opposite else name, *_SHORT_NAMES.get(name, ())]
    return typer.Option(*names, help=entry.text, rich_help_panel=entry.panel, metavar=entry.metavar)


class _PanelledCommand(TyperCommand):
    """Puts each text under its option. Rich's tables leave it a third of a narrow terminal."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        panels: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for each in self.get_params(ctx):
            unnamed = "Arguments" if each.param_type_name == "argument" else "Options"
            if row := each.get_help_record(ctx):
                panels.setdefault(getattr(each, "rich_help_panel", None) or unnamed, []).append(row)
        for title, rows in panels.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=2)


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in _COMMANDS:
    # The options of `serve` are made from its settings.
    text = (serve.__doc__ or "") if command is serve else _describe(command)
    # Click would cut the summary off at the end of the line.
    app.command(cls=_PanelledCommand, help=text, short_help=text.partition("\n")[0])(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("laplace-serve"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Give a deployed image classifier a calibrated confidence and an out-of-distribution flag.

    Start with `demo`, or with `fit` and then `serve`. Each command has its own --help.
    """
    show_logs()


def main() -> None:
    # As an exception, so that unfinished files are removed. The status is the one a shell gives.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app()
    except LaplaceServeError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        sys.exit(
            f"Error: {error.strerror or error}{place}. Check the path, its rights and the disk."
        )
