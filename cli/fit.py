"""The commands that make a model, `fit` and `train`, and `inspect`, which shows what was made."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .. import calibration_jobs
from ..models.base import choices
from ..models.base.errors import SettingsError
from ..models.io.stores import shown
from .output import command_line, hide_ray_output, print_blocks, print_table

if TYPE_CHECKING:
    from ..models.bundle.manifest import Manifest

_LISTED_CLASSES = 10


def fit(
    *,
    model: str,
    data: Path,
    out: Path,
    val: Path | None = None,
    weights: Path | None = None,
    classes: Path | None = None,
    max_error: float | None = None,
    int8: bool | None = None,
    size: str | None = None,
    mean: str | None = None,
    std: str | None = None,
    preprocess: Path | None = None,
    reduced_jpeg: bool | None = None,
    name: str | None = None,
    expect: Path | None = None,
    like: Path | None = None,
    false_flag_rate: float | None = None,
    coverage: float | None = None,
    per_class: bool | None = None,
    class_offsets: bool | None = None,
    decision_threshold: float | None = None,
    max_far_confidence: float | None = None,
    device: str = "auto",
    engine: choices.EngineName = "auto",
    ray: str | None = None,
    cache: Path | None = None,
    shift_aware: bool | None = None,
    structure: Literal["auto", choices.Structure] | None = None,
    link: choices.Link | None = None,
    prior: str | None = None,
    ood_score: choices.OodScore | None = None,
) -> None:
    """Fit a posterior and a flag for a deployed network, and write a bundle.

    Options:
        model: Fit this network: model.onnx, timm:NAME, torchvision:NAME, hf:REPOSITORY, a built-in
            architecture, file.py:factory, or a folder that `train` wrote.
        data: Learn what is familiar from these training images, or others like them: {data_forms}.
            With --val they need no labels. Some thousands are best, and one for each class works.
        out: Write the bundle to this folder, which may be at s3://.
        val: Calibrate on these labelled images, which are like production's and which the network
            was not trained on. Give some hundreds or more. If it was not trained on --data, give
            that here too, and 30% is held out.
        weights: Load this checkpoint into a torch model.
        classes: Read the class names from this file, in the order of the network's outputs. They
            may rename the model's own names, but not reorder them. [default: the model's, else the
            data's]
        max_error: Decide `accept` or `review` for each image, so that at most this share of
            accepted images is wrong, such as 0.02.
        int8: Serve faster on a CPU: the network runs in int8, and again in float for an image whose
            answer is close. A GPU still runs the float network. [default: off]

    Preprocessing:
        reduced_jpeg: Decode large JPEGs at a smaller size, which is faster, in fitting and serving
            alike. [default: off]

    Matching a deployed model:
        name: Give the model this name in URLs, results and metrics. [default: from --model]
        expect: Stop unless the bundle reproduces production's labels or logits, which this CSV
            lists beside the paths of their images.
        like: After retraining, reuse this bundle's name, classes, preprocessing and settings.
            Options that you give win, and the prior and the temperature are tuned again.

    The flag, prediction sets and labels:
        false_flag_rate: Flag this share of ordinary images. A lower rate misses more near outliers,
            and --val must have at least 1/rate − 1 images. [default: 0.05]
        coverage: Make `prediction_set` hold the true class at least this often. At or below the
            accuracy, each set is just the label. [default: 0.9]
        per_class: Hold the false-flag rate and the coverage for each class. Small classes are
            pooled. [default: off]
        class_offsets: Correct the probabilities of a network that was trained with class weights or
            resampling. [default: off]
        decision_threshold: Make a binary model answer class 1 when the network's own probability is
            above this. [default: 0.5]
        max_far_confidence: Cap a binary model's confidence at this, however far the input is from
            the data.

    Where it runs:
        cache: Keep the network's features in this folder, so that a second fit skips the network.
            The default follows XDG_CACHE_HOME. [default: ~/.cache/laplace-serve/features]

    Research: the posterior and the flag's signals:
        shift_aware: Learn from spoiled copies of --val to lower the confidence in unusual images,
            and to estimate the accuracy without labels. [default: on, with the default --link and
            --prior]
        structure: Give the posterior's covariance this structure. [default: auto]
        link: Choose how the logits and their variance become probabilities: by one shared scale
            with a temperature, by the probit approximation, or by Monte Carlo sampling. [default:
            shared]
        prior: Tune the prior precision by the NLL on --val (nll), the marginal likelihood (marglik)
            or a small drop in the mean confidence (mmc), or give it as a number. [default: nll]
        ood_score: Flag by all signals fused, or by one alone. [default: fused]
    """
    arguments = _job_arguments(locals())  # Before the slow imports, so that a typo is told at once.

    from ..calibration_jobs.fitting.report import report
    from ..models.bundle.bundle import read_bundle

    with hide_ray_output(ray):
        manifest = calibration_jobs.fit(**arguments)
    print_blocks(report(read_bundle(out)))
    print(f"\nWrote {shown(out)} (model {manifest.name}, version {manifest.version}). Next:")
    print(f"\n  {command_line('serve', out)}")


def inspect(bundle: Path, *, json: bool = False) -> None:
    """Check a bundle's files, and show what it holds.

    Options:
        json: Print the whole manifest as JSON instead.
    """
    from ..calibration_jobs.fitting.report import report
    from ..models.bundle.bundle import read_bundle

    opened = read_bundle(bundle)
    manifest = opened.manifest
    if json:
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
    *,
    arch: str,
    data: Path,
    val: Path,
    epochs: int,
    out: Path,
    restart: bool = False,
    weights: Path | None = None,
    classes: Path | None = None,
    width: int | None = None,
    size: str | None = None,
    mean: str | None = None,
    std: str | None = None,
    preprocess: Path | None = None,
    optimizer: choices.Optimizer = "adam",
    learning_rate: float | None = None,
    schedule: choices.Schedule = "cosine",
    warmup: float = 0.0,
    batch_size: int | None = None,
    weight_decay: float = 0.0,
    augment: choices.Augmentation = "none",
    seed: int = 0,
    device: str = "auto",
    cooling: Literal["none", choices.CoolingMode] = "none",
    cooling_period: int | None = None,
    objective: choices.Objective = "plain",
) -> None:
    """Train a network or fine-tune one, and write a folder that `fit` takes.

    Options:
        arch: Train a new {architectures}. Or fine-tune timm:NAME, torchvision:NAME, hf:REPOSITORY,
            file.py:factory or a folder that `train` wrote.
        data: Train on these labelled images: class folders or an archive of them, a CSV of path and
            label, an .npz, or a server's export.
        val: Measure the accuracy and calibration on these labelled images after each epoch.
        epochs: Pass over the training images this often. A larger number extends a run.
        out: Write the network to this folder. The same command resumes a stopped run.
        restart: Replace a run in --out that has finished, or that had other options or data.

    The network to start from:
        weights: Start from the weights in this checkpoint.
        classes: Read the class names from this file, in the order wanted. [default: those of
            --data]
        width: Give each layer of mlp this many units, or the first of lenet or vgg this many
            filters. [default: 256 units, or 32 filters]

    Optimisation:
        optimizer: Use Adam, or SGD with a momentum of 0.9.
        learning_rate: Let the learning rate peak at this. [default: 0.001 for Adam and 0.01 for
            SGD, or a tenth of that to fine-tune]
        schedule: Choose how the learning rate falls. With cosine and linear it falls to zero, with
            exponential-slow and exponential-fast to 1/100 and 1/1000, and with piecewise to a tenth
            at each of 50%, 75% and 95% of the steps.
        warmup: Raise the learning rate from zero over this many epochs, before the schedule starts.
        batch_size: Take at most this many images in a step. [default: 64, or 32 to fine-tune]
        weight_decay: Put this L2 penalty on all parameters.
        augment: Vary the training images: crop shifts each by up to an eighth of its sides, over
            black, and crop-flip also mirrors half of them.
        seed: Seed all that is random. On a CPU, the same seed, machine and number of threads give
            the same weights.

    Research: calibration in training:
        cooling: Calibrate the logits on --val after each epoch. Start with last-layer, which scales
            that layer; distributed spreads the factor over all layers, and periodic does so every
            --cooling-period epochs.
        cooling_period: With --cooling periodic, spread the factors once in this many epochs.
            [default: 10]
        objective: Also train for low confidence on noise: ceda uses uniform noise, and acet first
            makes it as convincing as it can, by 10 signed gradient steps of 0.0075 within 0.3 of
            it. They take about two and eight times as long as plain.
    """
    arguments = _job_arguments(locals())
    history = calibration_jobs.train(**arguments)
    last, bundle = history[-1], Path("bundles", out.resolve().name)
    print(f"\nValidation accuracy {last['val_accuracy']:.1%}, ECE {last['val_ece']:.3f}.")
    print(f"Wrote {out}; {out / 'history.svg'} shows how training went. Next:")
    command = command_line("fit", "--model", out, "--data", data, "--val", val, "--out", bundle)
    print(f"\n  {command}")


def _job_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """A command's options have the names of its job's arguments. Three are given as text."""
    parsed = {name: _parse_numbers(f"--{name}", options[name]) for name in ("mean", "std")}
    return options | parsed | {"size": _parse_size(options["size"])}


def _parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+)(?:\s*[x×,]\s*(\d+))?", text.strip().lower())
    if not match:
        raise SettingsError(f"--size is {text!r}. Give pixels, as 224 or HEIGHTxWIDTH.")
    return int(match[1]), int(match[2] or match[1])


def _parse_numbers(flag: str, text: str | None) -> list[float] | None:
    if text is None:
        return None
    try:
        return [float(part) for part in re.split(r"[,\s]+", text.strip("[]() "))]
    except ValueError:
        raise SettingsError(
            f"{flag} is {text!r}. Give one number, or one a channel, as 0.485,0.456,0.406."
        ) from None
