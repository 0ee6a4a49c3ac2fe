from pathlib import Path
from typing import Annotated

import typer

from ..models.base.choices import Precision
from .options import DATA_FORMS, HARDWARE, BundleArgument, Device, Engine, Ray, Source, in_panel
from .output import hide_ray_output


def score(
    context: typer.Context,
    bundle: BundleArgument,
    data: Annotated[Path, typer.Argument(help=f"One image, {DATA_FORMS}.")],
    out: Annotated[Path, typer.Option(help="A .jsonl, .csv or .parquet file.")],
    top_k: Annotated[int, typer.Option(help="How many classes `top` lists.")] = 5,
    false_flag_rate: Annotated[
        float | None, typer.Option(help="Flag at this rate in place of the bundle's.")
    ] = None,
    source: Source = None,
    device: Device = "auto",
    engine: Engine = "auto",
    precision: Annotated[Precision, in_panel(HARDWARE, "float16 is for a GPU.", True)] = "float32",
    ray: Ray = None,
) -> None:
    """Score images into a file, one row each, in input order."""
    from ..calibration_jobs import score as score_data
    from ..calibration_jobs.base.stops import describe_stops
    from ..models.head.accuracy import describe

    with hide_ray_output(ray):
        summary = score_data(**context.params)
    print(
        f"Wrote {out}: {summary.scored} scored, {summary.flagged} of them flagged "
        f"({summary.flagged / summary.scored:.1%}), {summary.failed} unreadable."
    )
    if (accepted := summary.accepted) is not None:
        print(f"Accepted {accepted} ({accepted / summary.scored:.1%}); the rest are for review.")
    for sentence in describe_stops(summary.stops, decides=accepted is not None):
        print(sentence)
    if summary.estimated_accuracy is not None:
        print(f"Estimated accuracy: {describe(summary.estimated_accuracy)}.")
