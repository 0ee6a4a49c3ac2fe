from pathlib import Path
from typing import Annotated, Literal

import typer

from ..models.base.choices import Damping, Link, OodScore, Structure
from .options import (
    DATA_FORMS,
    PREPROCESSING,
    Device,
    Engine,
    PerChannel,
    Preprocess,
    Ray,
    Size,
    in_panel,
    parse_numbers,
    parse_size,
)
from .output import command_line, print_budgets, print_validation

_POSTERIOR, _DECISION = "Posterior", "Flag, sets and decision"


def fit(
    model: Annotated[
        str,
        typer.Option(
            help="model.onnx, timm:NAME, torchvision:NAME, hf:REPOSITORY, a built-in "
            "architecture, file.py:factory, or a trained network's folder."
        ),
    ],
    data: Annotated[Path, typer.Option(help=f"Training images: {DATA_FORMS}.")],
    out: Annotated[Path, typer.Option(help="The bundle folder to write.")],
    val: Annotated[
        Path | None, typer.Option(help="Labelled images that the network was not trained on.")
    ] = None,
    weights: Annotated[Path | None, typer.Option(help="A checkpoint for a torch model.")] = None,
    classes: Annotated[Path | None, typer.Option(help="Class names in the model's order.")] = None,
    name: Annotated[str | None, typer.Option(help="The model's name in URLs and metrics.")] = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            help="Decide `accept` or `review`, so that at most this share of accepted images "
            "is wrong, such as 0.02."
        ),
    ] = None,
    expect: Annotated[
        Path | None,
        typer.Option(help="A CSV of paths with production's labels or logits, to be reproduced."),
    ] = None,
    like: Annotated[
        Path | None, typer.Option(help="Take name, classes and settings from this bundle.")
    ] = None,
    device: Device = "auto",
    engine: Engine = "auto",
    ray: Ray = None,
    cache: Annotated[
        Path | None,
        typer.Option(help="Where features are kept.", show_default="~/.cache/laplace-serve"),
    ] = None,
    size: Size = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    preprocess: Preprocess = None,
    reduced_jpeg: Annotated[
        bool | None,
        in_panel(PREPROCESSING, "Decode large JPEGs at a smaller size, which is faster."),
    ] = None,
    shift_aware: Annotated[
        bool | None,
        in_panel(
            _POSTERIOR,
            "Lower the confidence in unusual images, as learnt from spoiled copies of --val.",
            "on, with the default link and prior",
        ),
    ] = None,
    structure: Annotated[
        Literal["auto", Structure] | None, in_panel(_POSTERIOR, "Of the covariance.", "auto")
    ] = None,
    damping: Annotated[
        Damping | None, in_panel(_POSTERIOR, "How kron adds the prior.", "exact")
    ] = None,
    link: Annotated[
        Link | None, in_panel(_POSTERIOR, "From logits to probabilities.", "shared")
    ] = None,
    prior: Annotated[
        str | None, in_panel(_POSTERIOR, "nll, marglik, mmc, or the prior precision.", "nll")
    ] = None,
    max_far_confidence: Annotated[
        float | None, in_panel(_POSTERIOR, "Binary models: cap the confidence far from the data.")
    ] = None,
    class_offsets: Annotated[
        bool | None, in_panel(_POSTERIOR, "Correct for class weights in training.")
    ] = None,
    ood_score: Annotated[
        OodScore | None, in_panel(_DECISION, "All signals fused, or one alone.", "fused")
    ] = None,
    false_flag_rate: Annotated[
        float | None, in_panel(_DECISION, "The share of ordinary images to flag.", "0.05")
    ] = None,
    coverage: Annotated[
        float | None, in_panel(_DECISION, "How often the set holds the true class.", "0.9")
    ] = None,
    per_class: Annotated[
        bool | None, in_panel(_DECISION, "Hold the rate and the coverage for each class.")
    ] = None,
    decision_threshold: Annotated[
        float | None,
        in_panel(_DECISION, "Binary models: say class 1 above this plain probability."),
    ] = None,
) -> None:
    """Fit a posterior and a flag for a deployed network, and write a bundle."""
    from ..calibration_jobs import fit as fit_bundle
    from ..models.bundle.bundle import read_bundle

    manifest = fit_bundle(
        model,
        data,
        val,
        out=out,
        weights=weights,
        size=parse_size(size),
        mean=parse_numbers("--mean", mean),
        std=parse_numbers("--std", std),
        preprocess=preprocess,
        reduced_jpeg=reduced_jpeg,
        classes=classes,
        name=name,
        expect=expect,
        like=like,
        device=device,
        engine=engine,
        ray=ray,
        cache=cache,
        structure=structure,
        damping=damping,
        link=link,
        prior=prior,
        max_far_confidence=max_far_confidence,
        class_offsets=class_offsets,
        ood_score=ood_score,
        false_flag_rate=false_flag_rate,
        coverage=coverage,
        per_class=per_class,
        decision_threshold=decision_threshold,
        shift_aware=shift_aware,
        max_error=max_error,
    )
    print()
    print_validation(manifest)
    print_budgets(read_bundle(out))
    print(f"\nWrote {out} (model {manifest.name}, version {manifest.version}). Next:")
    print(f"\n  {command_line('serve', out)}")
