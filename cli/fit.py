from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ..models.base.choices import (
    Augmentation,
    CoolingMode,
    Damping,
    Link,
    Objective,
    OodScore,
    Optimizer,
    Schedule,
    Structure,
)
from ..models.io.stores import shown
from ..models.networks import ARCHITECTURES
from . import options
from .options import (
    DATA_FORMS,
    HARDWARE,
    PREPROCESSING,
    BundleArgument,
    Device,
    PerChannel,
    Preprocess,
    Size,
    in_panel,
    job_arguments,
)
from .output import command_line, hide_ray_output, print_report, print_table

if TYPE_CHECKING:
    from ..models.bundle.manifest import Manifest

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
    from ..calibration_jobs.fitting.job import fit as fit_bundle
    from ..models.bundle.bundle import read_bundle

    with hide_ray_output(ray):
        manifest = fit_bundle(**options.job_arguments(context))
    print_report(read_bundle(out))
    print(f"\nWrote {shown(out)} (model {manifest.name}, version {manifest.version}). Next:")
    print(f"\n  {command_line('serve', out)}")


_LISTED_CLASSES = 10


def inspect(
    bundle: BundleArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifest.")] = False,
) -> None:
    """Check a bundle's files, and show what it holds."""
    from ..models.bundle.bundle import read_bundle

    opened = read_bundle(bundle)
    manifest = opened.manifest
    if as_json:
        print(manifest.model_dump_json(indent=2))
        return
    settings, fitted, classes = manifest.settings, manifest.fitted, manifest.classes
    listed = ", ".join(classes[:_LISTED_CLASSES]) + (", …" if classes[_LISTED_CLASSES:] else "")
    logits, features = opened.head.fit.layer.weight.shape
    threshold, cap = settings.decision_threshold, settings.max_far_confidence
    scope = "for each class" if settings.per_class else "over all classes"
    facts = {
        "Model": f"{manifest.name}, version {manifest.version}, format {manifest.format_version}",
        "Created": f"{manifest.created:%Y-%m-%d %H:%M} UTC",
        "Made from": ", ".join(f"{key} {value}" for key, value in manifest.provenance.items()),
        "Classes": f"{len(classes)}: {listed}",
        "Preprocessing": manifest.preprocessing.describe(),
        "Last layer": f"{features} features to {logits} logit(s)",
        "Label": "the largest logit" if threshold is None else f"class 1 above {threshold:g}",
        "Posterior": f"{fitted.structure} on {manifest.validation.fit_images} images, prior "
        f"precision {fitted.prior_precision:.3g} ({settings.prior})"
        + (", factored damping" if settings.damping == "factored" else ""),
        "Link": f"{settings.link}, temperature {fitted.temperature:.3g}"
        + (", class offsets" if settings.class_offsets else "")
        + ("" if cap is None else f", confidence at most {cap:g} far from the data"),
        "Shift-aware": "yes" if settings.shift_aware else "no",
        "Flag": f"{' + '.join(fitted.signals)}, rate {settings.false_flag_rate:g} {scope}",
        "Sets": f"coverage {settings.coverage:g} {scope}",
        "Engines": "onnxruntime"
        + " (int8 on a CPU)" * bool(opened.backbone.int8)
        + (", torch" if manifest.torch_recipe else ""),
        "Files": f"{', '.join(manifest.files)}: all match their hashes",
    }
    if manifest.updated:
        facts["Last layer"] += f", since taught by {manifest.updated.labels} labels"
    print_table(["", ""], facts.items())
    print_report(opened)
    for warning in manifest.validation.warnings:
        print(f"Warning from the fit: {warning}")
    if manifest.heads:
        _print_heads(manifest)


def _print_heads(manifest: "Manifest") -> None:
    print("\nThat head answers every source but these, which have their own:\n")
    rows = [
        [
            source,
            head.head_version,
            f"{head.created:%Y-%m-%d %H:%M}",
            str(head.updated.labels if head.updated else 0),
            str(head.validation.images),
            f"{head.validation.after.accuracy:.1%}",
            ", ".join(head.added_classes),
        ]
        for source, head in sorted(manifest.heads.items())
    ]
    print_table(
        ["source", "head", "created", "taught by", "calibrated on", "accuracy", "new classes"], rows
    )
    for source, head in sorted(manifest.heads.items()):
        for warning in head.validation.warnings:
            print(f"Warning for {source!r}: {warning}")


_STEPS, _CALIBRATION = "Tuning: size and optimisation", "Research: calibration in training"


def train(
    context: typer.Context,
    arch: Annotated[
        str,
        typer.Option(
            help=f"{', '.join(ARCHITECTURES)}; or, to fine-tune, timm:NAME, torchvision:NAME, "
            "hf:REPOSITORY, file.py:factory or a trained network's folder."
        ),
    ],
    data: Annotated[
        Path,
        typer.Option(help="Class folders or an archive of them, a CSV with labels, or an .npz."),
    ],
    val: Annotated[Path, typer.Option(help="Labelled images to validate and cool on.")],
    epochs: Annotated[int, typer.Option(help="Passes over the training images, in all.")],
    out: Annotated[Path, typer.Option(help="The folder to write. The same command resumes it.")],
    weights: Annotated[Path | None, typer.Option(help="A checkpoint to start from.")] = None,
    classes: Annotated[Path | None, typer.Option(help="Class names, in the order wanted.")] = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Replace a finished or different run in --out.")
    ] = False,
    size: Size = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    preprocess: Preprocess = None,
    device: Device = "auto",
    width: Annotated[
        int | None, in_panel(_STEPS, "Units or filters in the first layer of mlp, lenet or vgg.")
    ] = None,
    seed: Annotated[
        int, in_panel(_STEPS, "For the first weights and all that is random.", True)
    ] = 0,
    optimizer: Annotated[
        Optimizer | None, in_panel(_STEPS, "SGD has a momentum of 0.9.", "adam")
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(
            "--learning-rate",
            "--lr",
            help="At its peak. Fine-tuning takes a tenth of the default.",
            rich_help_panel=_STEPS,
            show_default="0.001 for Adam, 0.01 for SGD",
        ),
    ] = None,
    schedule: Annotated[Schedule | None, in_panel(_STEPS, "How the rate falls.", "cosine")] = None,
    warmup: Annotated[
        float | None, in_panel(_STEPS, "Epochs over which the rate first rises.", "0")
    ] = None,
    batch_size: Annotated[
        int | None, in_panel(_STEPS, "Images a step.", "64, or 32 to fine-tune")
    ] = None,
    weight_decay: Annotated[float | None, in_panel(_STEPS, "The L2 penalty.", "0")] = None,
    augment: Annotated[
        Augmentation | None, in_panel(_STEPS, "Random shifts, and mirror images.", "none")
    ] = None,
    cooling: Annotated[
        Literal["none", CoolingMode] | None,
        in_panel(_CALIBRATION, "Rescale the logits on --val after each epoch.", "none"),
    ] = None,
    cooling_period: Annotated[
        int | None, in_panel(_CALIBRATION, "Epochs between two spreads of periodic Cooling.", "10")
    ] = None,
    objective: Annotated[
        Objective | None,
        in_panel(_CALIBRATION, "ceda and acet also train for low confidence on noise.", "plain"),
    ] = None,
) -> None:
    """Train a network or fine-tune one, and write a folder that `fit` takes."""
    from ..calibration_jobs import train as train_network

    history = train_network(**job_arguments(context))
    last, bundle = history[-1], Path("bundles", out.resolve().name)
    print(f"\nValidation accuracy {last['val_accuracy']:.1%}, ECE {last['val_ece']:.3f}.")
    print(f"Wrote {out}; {out / 'history.svg'} shows how training went. Next:")
    command = command_line("fit", "--model", out, "--data", data, "--val", val, "--out", bundle)
    print(f"\n  {command}")
