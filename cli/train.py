from pathlib import Path
from typing import Annotated, Literal

import typer

from ..models.base.choices import Augmentation, CoolingMode, Objective, Optimizer, Schedule
from ..models.networks import ARCHITECTURES
from .options import Device, PerChannel, Preprocess, Size, in_panel, job_arguments
from .output import command_line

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
