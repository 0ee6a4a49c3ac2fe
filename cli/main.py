"""The `laplace-serve` command."""

import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ..models.base.errors import LaplaceServeError
from .demo import demo
from .evaluate import evaluate, score
from .fit import fit, inspect, train
from .output import show_logs
from .release import activate, promote, release, withdraw
from .serve import serve
from .update import recalibrate, update

app = typer.Typer(
    help="Calibrated confidence and an out-of-distribution flag for a deployed image classifier.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    demo,
    fit,
    update,
    recalibrate,
    serve,
    activate,
    release,
    promote,
    withdraw,
    score,
    evaluate,
    inspect,
    train,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("laplace-serve"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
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
