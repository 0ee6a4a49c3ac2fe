"""The commands that make a model, `fit` and `train`, and `inspect`, which shows what was made."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from .. import calibration_jobs
from ..models.base import choices
from ..models.io.stores import shown
from ..models.networks import ARCHITECTURES
from . import options
from .options import DATA_FORMS, HARDWARE, PREPROCESSING, BundleArgument, job_arguments, option
from .output import command_line, hide_ray_output, print_blocks, print_table

if TYPE_CHECKING:
    from ..models.bundle.manifest import Manifest

_DEPLOYED = "Matching a deployed model"
_TUNING = "The flag, prediction sets and labels"
_RESEARCH = "Research: the posterior and the flag's signals"
_START, _STEPS = "The network to start from", "Optimisation"
_CALIBRATION = "Research: calibration in training"
_LISTED_CLASSES = 10


def fit(
    context: typer.Context,
    model: Annotated[
        str,
        option(
            "Fit this network: model.onnx, timm:NAME, torchvision:NAME, hf:REPOSITORY, a built-in "
            "architecture, file.py:factory, or a folder that `train` wrote."
        ),
    ],
    data: Annotated[
        Path,
        option(
            f"Sum the curvature on these training images, or others like them: {DATA_FORMS}. "
            "They need no labels. Some thousands are best, and one a class works."
        ),
    ],
    out: Annotated[Path, option("Write the bundle to this folder, which may be at s3://.")],
    val: Annotated[
        Path | None,
        option(
            "Calibrate on these labelled images, which are like production's and which the "
            "network was not trained on. Give some hundreds or more. Without them, 30% of --data "
            "is held out, which is sound only if the network was not trained on that."
        ),
    ] = None,
    weights: Annotated[Path | None, option("Load this checkpoint into a torch model.")] = None,
    classes: Annotated[
        Path | None,
        option(
            "Read the class names from this file, in the order of the network's outputs. They may "
            "rename the model's own names, but not reorder them.",
            default="the model's, else the data's",
        ),
    ] = None,
    max_error: Annotated[
        float | None,
        option(
            "Decide `accept` or `review` for each image, so that at most this share of accepted "
            "images is wrong, such as 0.02."
        ),
    ] = None,
    int8: Annotated[
        bool | None,
        option(
            "Serve faster on a CPU: the network runs in int8, and again in float for an image "
            "whose answer is close. A GPU still runs the float network.",
            default="off",
        ),
    ] = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    preprocess: options.Preprocess = None,
    reduced_jpeg: Annotated[
        bool | None,
        option(
            "Decode large JPEGs at a smaller size, which is faster, in fitting and serving alike.",
            panel=PREPROCESSING,
            default="off",
        ),
    ] = None,
    name: Annotated[
        str | None,
        option(
            "Give the model this name in URLs, results and metrics.",
            panel=_DEPLOYED,
            default="from --model",
        ),
    ] = None,
    expect: Annotated[
        Path | None,
        option(
            "Stop unless the bundle reproduces production's labels or logits, which this CSV "
            "lists beside the paths of their images.",
            panel=_DEPLOYED,
        ),
    ] = None,
    like: Annotated[
        Path | None,
        option(
            "After retraining, reuse this bundle's name, classes, preprocessing and settings. "
            "Options that you give win, and the prior and the temperature are tuned again.",
            panel=_DEPLOYED,
        ),
    ] = None,
    false_flag_rate: Annotated[
        float | None,
        option(
            "Flag this share of ordinary images. A lower rate misses more near outliers, and "
            "--val must have at least 1/rate − 1 images.",
            panel=_TUNING,
            default="0.05",
        ),
    ] = None,
    coverage: Annotated[
        float | None,
        option(
            "Make `prediction_set` hold the true class at least this often. At or below the "
            "accuracy, each set is just the label.",
            panel=_TUNING,
            default="0.9",
        ),
    ] = None,
    per_class: Annotated[
        bool | None,
        option(
            "Hold the false-flag rate and the coverage for each class. Small classes are pooled.",
            panel=_TUNING,
            default="off",
        ),
    ] = None,
    class_offsets: Annotated[
        bool | None,
        option(
            "Correct the probabilities of a network that was trained with class weights or "
            "resampling.",
            panel=_TUNING,
            default="off",
        ),
    ] = None,
    decision_threshold: Annotated[
        float | None,
        option(
            "Make a binary model answer class 1 when the network's own probability is above this.",
            panel=_TUNING,
            default="0.5",
        ),
    ] = None,
    max_far_confidence: Annotated[
        float | None,
        option(
            "Cap a binary model's confidence at this, however far the input is from the data.",
            panel=_TUNING,
        ),
    ] = None,
    device: options.Device = "auto",
    engine: options.Engine = "auto",
    ray: options.Ray = None,
    cache: Annotated[
        Path | None,
        option(
            "Keep the network's features in this folder, so that a second fit skips the network. "
            "The default follows XDG_CACHE_HOME.",
            panel=HARDWARE,
            default="~/.cache/laplace-serve/features",
        ),
    ] = None,
    shift_aware: Annotated[
        bool | None,
        option(
            "Learn from spoiled copies of --val to lower the confidence in unusual images, and to "
            "estimate the accuracy without labels.",
            panel=_RESEARCH,
            default="on, with the default --link and --prior",
        ),
    ] = None,
    structure: Annotated[
        Literal["auto", choices.Structure] | None,
        option("Give the posterior's covariance this structure.", panel=_RESEARCH, default="auto"),
    ] = None,
    link: Annotated[
        choices.Link | None,
        option(
            "Choose how the logits and their variance become probabilities: by one shared scale "
            "with a temperature, by the probit approximation, or by Monte Carlo sampling.",
            panel=_RESEARCH,
            default="shared",
        ),
    ] = None,
    prior: Annotated[
        str | None,
        option(
            "Tune the prior precision by the NLL on --val (nll), the marginal likelihood (marglik) "
            "or a small drop in the mean confidence (mmc), or give it as a number.",
            panel=_RESEARCH,
            default="nll",
        ),
    ] = None,
    ood_score: Annotated[
        choices.OodScore | None,
        option("Flag by all signals fused, or by one alone.", panel=_RESEARCH, default="fused"),
    ] = None,
) -> None:
    """Fit a posterior and a flag for a deployed network, and write a bundle."""
    arguments = job_arguments(context)  # Before the slow imports, so that a typo is told at once.

    from ..calibration_jobs.fitting.report import report
    from ..models.bundle.bundle import read_bundle

    with hide_ray_output(ray):
        manifest = calibration_jobs.fit(**arguments)
    print_blocks(report(read_bundle(out)))
    print(f"\nWrote {shown(out)} (model {manifest.name}, version {manifest.version}). Next:")
    print(f"\n  {command_line('serve', out)}")


def inspect(
    bundle: BundleArgument,
    as_json: Annotated[bool, option("Print the whole manifest as JSON instead.", "--json")] = False,
) -> None:
    """Check a bundle's files, and show what it holds."""
    from ..calibration_jobs.fitting.report import report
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
    print_blocks(report(opened))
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


def train(
    context: typer.Context,
    arch: Annotated[
        str,
        option(
            f"Train a new {', '.join(ARCHITECTURES)}. Or fine-tune timm:NAME, torchvision:NAME, "
            "hf:REPOSITORY, file.py:factory or a folder that `train` wrote."
        ),
    ],
    data: Annotated[
        Path,
        option(
            "Train on these labelled images: class folders or an archive of them, a CSV of path "
            "and label, an .npz, or a server's export."
        ),
    ],
    val: Annotated[Path, option("Validate and cool on these labelled images after each epoch.")],
    epochs: Annotated[
        int, option("Pass over the training images this often. A larger number extends a run.")
    ],
    out: Annotated[
        Path, option("Write the network to this folder. The same command resumes a stopped run.")
    ],
    restart: Annotated[
        bool, option("Replace a run in --out that has finished or that differs.", "--restart")
    ] = False,
    weights: Annotated[
        Path | None, option("Start from the weights in this checkpoint.", panel=_START)
    ] = None,
    classes: Annotated[
        Path | None,
        option(
            "Read the class names from this file, in the order wanted.",
            panel=_START,
            default="those of --data",
        ),
    ] = None,
    width: Annotated[
        int | None,
        option(
            "Give each layer of mlp this many units, or the first of lenet or vgg this many "
            "filters.",
            panel=_START,
            default="256 units, or 32 filters",
        ),
    ] = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    preprocess: options.Preprocess = None,
    optimizer: Annotated[
        choices.Optimizer,
        option("Use Adam, or SGD with a momentum of 0.9.", panel=_STEPS),
    ] = "adam",
    learning_rate: Annotated[
        float | None,
        option(
            "Let the learning rate peak at this.",
            "--learning-rate",
            "--lr",
            panel=_STEPS,
            default="0.001 for Adam and 0.01 for SGD, or a tenth of that to fine-tune",
        ),
    ] = None,
    schedule: Annotated[
        choices.Schedule,
        option(
            "Choose how the learning rate falls. With cosine and linear it falls to zero, with "
            "exponential-slow and exponential-fast to 1/100 and 1/1000, and with piecewise to a "
            "tenth at each of 50%, 75% and 95% of the steps.",
            panel=_STEPS,
        ),
    ] = "cosine",
    warmup: Annotated[
        float,
        option(
            "Raise the learning rate from zero over this many epochs, before the schedule starts.",
            panel=_STEPS,
        ),
    ] = 0.0,
    batch_size: Annotated[
        int | None,
        option(
            "Take at most this many images in a step.",
            panel=_STEPS,
            default="64, or 32 to fine-tune",
        ),
    ] = None,
    weight_decay: Annotated[
        float, option("Put this L2 penalty on all parameters.", panel=_STEPS)
    ] = 0.0,
    augment: Annotated[
        choices.Augmentation,
        option(
            "Vary the training images: crop shifts each by up to an eighth of its sides, over "
            "black, and crop-flip also mirrors half of them.",
            panel=_STEPS,
        ),
    ] = "none",
    seed: Annotated[
        int,
        option(
            "Seed all that is random. On a CPU, the same seed, machine and number of threads give "
            "the same weights.",
            panel=_STEPS,
        ),
    ] = 0,
    device: options.Device = "auto",
    cooling: Annotated[
        Literal["none", choices.CoolingMode],
        option(
            "Calibrate the logits on --val after each epoch. Start with last-layer, which scales "
            "that layer; distributed spreads the factor over all layers, and periodic does so "
            "every --cooling-period epochs.",
            panel=_CALIBRATION,
        ),
    ] = "none",
    cooling_period: Annotated[
        int | None,
        option(
            "With --cooling periodic, spread the factors once in this many epochs.",
            panel=_CALIBRATION,
            default="10",
        ),
    ] = None,
    objective: Annotated[
        choices.Objective,
        option(
            "Also train for low confidence on noise: ceda uses uniform noise, and acet first makes "
            "it as convincing as it can, by 10 signed gradient steps of 0.0075 within 0.3 of it. "
            "They take about two and eight times as long as plain.",
            panel=_CALIBRATION,
        ),
    ] = "plain",
) -> None:
    """Train a network or fine-tune one, and write a folder that `fit` takes."""
    arguments = job_arguments(context)

    history = calibration_jobs.train(**arguments)
    last, bundle = history[-1], Path("bundles", out.resolve().name)
    print(f"\nValidation accuracy {last['val_accuracy']:.1%}, ECE {last['val_ece']:.3f}.")
    print(f"Wrote {out}; {out / 'history.svg'} shows how training went. Next:")
    command = command_line("fit", "--model", out, "--data", data, "--val", val, "--out", bundle)
    print(f"\n  {command}")
