"""laplace-serve update and recalibrate"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..models.io.stores import shown
from .comparison import print_comparison
from .options import BundleArgument, Device
from .output import command_line

if TYPE_CHECKING:
    from ..calibration_jobs import Recalibration

_DATA = "a server's export, class folders, a CSV of path and label, or an .npz."
_OUT = "The new bundle's folder, outside any served model's folder."
_Source = Annotated[
    str | None,
    typer.Option(
        help="Change only this camera's or client's answers.",
        show_default="the only source of an export",
    ),
]


def update(
    bundle: BundleArgument,
    labels: Annotated[Path, typer.Option(help=f"Labelled images of today's traffic: {_DATA}")],
    out: Annotated[Path, typer.Option(help=_OUT)],
    source: _Source = None,
    new_class: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Teach a class that the model lacks. May be repeated."),
    ] = None,
    device: Device = "auto",
) -> None:
    """Teach a bundle's last layer from a few labels, and calibrate it on them."""
    from ..calibration_jobs import update as update_bundle

    result = update_bundle(
        bundle, labels, out=out, source=source, new_classes=new_class or (), device=device
    )
    _print_result(result)
    if not result.learnt:
        print("\nThe labels show no gain, so the last layer was left alone and only recalibrated.")
    _print_next_step(result, out)


def recalibrate(
    bundle: BundleArgument,
    val: Annotated[
        Path, typer.Option(help=f"A labelled random sample of today's traffic: {_DATA}")
    ],
    out: Annotated[Path, typer.Option(help=_OUT)],
    source: _Source = None,
    device: Device = "auto",
) -> None:
    """Calibrate a bundle again on labelled images. Unlike `update`, it changes no label."""
    from ..calibration_jobs import recalibrate as recalibrate_bundle

    result = recalibrate_bundle(bundle, val, out=out, source=source, device=device)
    _print_result(result)
    _print_next_step(result, out)


def _print_next_step(result: "Recalibration", out: Path) -> None:
    manifest = result.manifest
    print(f"\nWrote {shown(out)} (model {manifest.name}, version {manifest.version}).")
    print("Put straight into a served model's folder, it would take all traffic. Try it first:")
    print(f"\n  {command_line('release', out, 'MODEL_FOLDER', '--shadow')}")


def _print_result(result: "Recalibration") -> None:
    print()
    print_comparison(result)
    for more, share in result.forecast:
        print(f"With {more} more labels of the random sample, it would accept about {share:.0%}.")
    if result.source:
        print(f"\nOnly the answers to the source {result.source!r} change.")
    if count := len(result.manifest.validation.warnings):
        print(f"\nRead the {count} warning(s) above. `inspect` shows them again.")
