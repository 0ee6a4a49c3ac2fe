from pathlib import Path
from typing import Annotated, Literal

import typer

from ..models.base.choices import Damping, Link, OodScore, Structure
from ..models.io.stores import shown
from . import options
from .options import DATA_FORMS, HARDWARE, PREPROCESSING, in_panel
from .output import command_line, hide_ray_output, print_report

_DEPLOYED = "Matching a deployed model"
_TUNING = "Tuning: flag, prediction sets and labels"
_RESEARCH = "Research: the posterior and the flag's signals"


def fit(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Option(
            help="model.onnx, timm:NAME, torchvision:NAME, hf:REPOSITORY, a built-in "
            "architecture, file.py:factory, or a trained network's folder."
        ),
    ],
    data: Annotated[Path, typer.Option(help=f"Training images: {DATA_FORMS}.")],
    out: Annotated[Path, typer.Option(help="The bundle folder to write; may be at s3://.")],
    val: Annotated[
        Path | None, typer.Option(help="Labelled images that the network was not trained on.")
    ] = None,
    weights: Annotated[Path | None, typer.Option(help="A checkpoint for a torch model.")] = None,
    classes: Annotated[Path | None, typer.Option(help="Class names in the model's order.")] = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            help="Decide `accept` or `review`, so that at most this share of accepted images "
            "is wrong, such as 0.02."
        ),
    ] = None,
    int8: Annotated[
        bool | None,
        typer.Option(help="Serve faster on a CPU: run in int8, and close answers again in float."),
    ] = None,
    size: options.Size = None,
    mean: options.PerChannel = None,
    std: options.PerChannel = None,
    preprocess: options.Preprocess = None,
    reduced_jpeg: Annotated[
        bool | None,
        in_panel(PREPROCESSING, "Decode large JPEGs at a smaller size, which is faster."),
    ] = None,
    name: Annotated[
        str | None, in_panel(_DEPLOYED, "The model's name in URLs and metrics.")
    ] = None,
    expect: Annotated[
        Path | None,
        in_panel(_DEPLOYED, "A CSV of paths with production's labels or logits, to be reproduced."),
    ] = None,
    like: Annotated[
        Path | None, in_panel(_DEPLOYED, "Take name, classes and settings from this bundle.")
    ] = None,
    device: options.Device = "auto",
    engine: options.Engine = "auto",
    ray: options.Ray = None,
    cache: Annotated[
        Path | None, in_panel(HARDWARE, "Where features are kept.", "~/.cache/laplace-serve")
    ] = None,
    false_flag_rate: Annotated[
        float | None, in_panel(_TUNING, "The share of ordinary images to flag.", "0.05")
    ] = None,
    coverage: Annotated[
        float | None, in_panel(_TUNING, "How often the set holds the true class.", "0.9")
    ] = None,
    per_class: Annotated[
        bool | None, in_panel(_TUNING, "Hold the rate and the coverage for each class.")
    ] = None,
    class_offsets: Annotated[
        bool | None, in_panel(_TUNING, "Correct for class weights in training.")
    ] = None,
    decision_threshold: Annotated[
        float | None, in_panel(_TUNING, "Binary models: say class 1 above this plain probability.")
    ] = None,
    max_far_confidence: Annotated[
        float | None, in_panel(_TUNING, "Binary models: cap the confidence far from the data.")
    ] = None,
    shift_aware: Annotated[
        bool | None,
        in_panel(
            _RESEARCH,
            "Lower the confidence in unusual images, as learnt from spoiled copies of --val.",
            "on, with the default link and prior",
        ),
    ] = None,
    structure: Annotated[
        Literal["auto", Structure] | None, in_panel(_RESEARCH, "Of the covariance.", "auto")
    ] = None,
    damping: Annotated[
        Damping | None, in_panel(_RESEARCH, "How kron adds the prior.", "exact")
    ] = None,
    link: Annotated[
        Link | None, in_panel(_RESEARCH, "From logits to probabilities.", "shared")
    ] = None,
    prior: Annotated[
        str | None, in_panel(_RESEARCH, "nll, marglik, mmc, or the prior precision.", "nll")
    ] = None,
    ood_score: Annotated[
        OodScore | None, in_panel(_RESEARCH, "All signals fused, or one alone.", "fused")
    ] = None,
) -> None:
    """Fit a posterior and a flag for a deployed network, and write a bundle."""
    from ..calibration_jobs.fit.job import fit as fit_bundle
    from ..models.bundle.bundle import read_bundle

    with hide_ray_output(ray):
        manifest = fit_bundle(**options.job_arguments(context))
    print_report(read_bundle(out))
    print(f"\nWrote {shown(out)} (model {manifest.name}, version {manifest.version}). Next:")
    print(f"\n  {command_line('serve', out)}")
