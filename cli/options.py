"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from ..models.choices import EngineName

DATA_FORMS = "class folders, a flat folder, a CSV of path and label, or an .npz"

BundleArgument = Annotated[Path, typer.Argument(help="A folder that `fit` wrote.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda[:N].")]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Run on the Ray cluster at HOST:PORT, or auto. Images may then be at s3:// or gs://.",
    ),
]
Engine = Annotated[EngineName, typer.Option(help="What runs the network.")]
