"""The `laplace-serve` command: its subcommands, its help, and how errors end it."""

import signal
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..models.base.errors import LaplaceServeError
from .demo import demo
from .evaluate import evaluate, score
from .fit import fit, inspect, train
from .options import describe_command
from .output import show_logs
from .release import activate, promote, release, withdraw
from .serve import serve
from .update import recalibrate, update

_COMMANDS = (
    *(demo, fit, serve, score, evaluate, inspect),
    *(update, recalibrate, release, promote, withdraw, activate, train),
)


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
    text = (serve.__doc__ or "") if command is serve else describe_command(command)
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
