import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..models.choices import Damping, Link, OodScore, Structure
from ..models.errors import SettingsError
from .options import DATA_FORMS, Device, Engine, Ray
from .output import command_line, print_validation

_IMAGES, _POSTERIOR, _DECISION = "Preprocessing", "Posterior", "Flag, sets and decision"


def _option(panel: str, text: str, default: str | bool = False) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, show_default=default)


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
    size: Annotated[str | None, _option(_IMAGES, "N or HEIGHTxWIDTH; no crop.")] = None,
    mean: Annotated[str | None, _option(_IMAGES, "R,G,B, of pixels scaled to 0–1.")] = None,
    std: Annotated[str | None, _option(_IMAGES, "R,G,B, of pixels scaled to 0–1.")] = None,
    preprocess: Annotated[
        Path | None, _option(_IMAGES, "A JSON, TOML or YAML file for crop, filter and the rest.")
    ] = None,
    reduced_jpeg: Annotated[
        bool | None, _option(_IMAGES, "Decode large JPEGs at a smaller size, which is faster.")
    ] = None,
    structure: Annotated[
        Literal["auto", Structure] | None, _option(_POSTERIOR, "Of the covariance.", "auto")
    ] = None,
    damping: Annotated[
        Damping | None, _option(_POSTERIOR, "How kron adds the prior.", "exact")
    ] = None,
    link: Annotated[
        Link | None, _option(_POSTERIOR, "From logits to probabilities.", "shared")
    ] = None,
    prior: Annotated[
        str | None, _option(_POSTERIOR, "nll, marglik, mmc, or the prior precision.", "nll")
    ] = None,
    max_far_confidence: Annotated[
        float | None, _option(_POSTERIOR, "Binary models: cap the confidence far from the data.")
    ] = None,
    class_offsets: Annotated[
        bool | None, _option(_POSTERIOR, "Correct for class weights in training.")
    ] = None,
    ood_score: Annotated[
        OodScore | None, _option(_DECISION, "All signals fused, or one alone.", "fused")
    ] = None,
    false_flag_rate: Annotated[
        float | None, _option(_DECISION, "The share of ordinary images to flag.", "0.05")
    ] = None,
    coverage: Annotated[
        float | None, _option(_DECISION, "How often the set holds the true class.", "0.9")
    ] = None,
    per_class: Annotated[
        bool | None, _option(_DECISION, "Hold the rate and the coverage for each class.")
    ] = None,
    decision_threshold: Annotated[
        float | None, _option(_DECISION, "Binary models: say class 1 above this plain probability.")
    ] = None,
) -> None:
    """Fit a posterior and a flag for a deployed network, and write a bundle."""
    from ..calibration_jobs import fit as fit_bundle

    manifest = fit_bundle(
        model,
        data,
        val,
        out=out,
        weights=weights,
        size=_size(size),
        mean=_numbers("--mean", mean),
        std=_numbers("--std", std),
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
    )
    print()
    print_validation(manifest)
    print(f"Wrote {out} (model {manifest.name}, version {manifest.version}). Next:")
    print(f"\n  {command_line('serve', out)}")


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)(?:\s*[x×,]\s*(\d+))?", text.strip().lower())
    if not match:
        raise SettingsError(f"--size is {text!r}. Give pixels, as 224 or HEIGHTxWIDTH.")
    return int(match[1]), int(match[2] or match[1])


def _numbers(option: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in re.split(r"[,\s]+", text.strip("[]() "))]
    except ValueError:
        raise SettingsError(
            f"{option} is {text!r}. Give one number, or one a channel, as 0.485,0.456,0.406."
        ) from None
