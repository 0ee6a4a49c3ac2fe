"""The training job: from labelled images to a folder that `fit` takes."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch

from ...models.base.arguments import check_types
from ...models.base.backbone import Ints
from ...models.base.choices import Augmentation, CoolingMode, Objective, Optimizer, Schedule
from ...models.base.errors import DataError, DeviceError, ModelError, SettingsError
from ...models.base.machine import available_cpus, parse_device
from ...models.engines.pytorch import check_cuda
from ...models.io.files import expanded
from ...models.io.stores import check_local
from ...models.networks import ARCHITECTURES
from ...models.networks.recipe import WEIGHTS_FILE
from ...models.networks.weights import serialise_weights
from ..base.options import (
    PathLike,
    option_name,
    optional_path,
    parse_settings,
    preprocessing_settings,
)
from ..base.progress import log, shown_in_notebook
from ..data.class_lists import ClassList
from ..data.dataset import Dataset
from ..data.labels import class_indices, infer_classes
from ..data.load import open_data
from ..fitting.features import check_groups_apart
from ..fitting.settings import Classes, class_list
from ..sources.torch_source import located
from .classifier import initialise_head
from .examples import Examples, read_examples
from .initial_network import open_initial_network
from .loop import Epoch, Trainer, TrainSettings, seeded
from .run_folder import RunFolder, lock_folder

# TrainSettings checks these, and also takes 3.0 and "3", as a configuration file may give them.
_Whole = Annotated[int, "a setting"]
_Number = Annotated[float, "a setting"]


@check_types
@shown_in_notebook()
def train(
    arch: PathLike,
    data: PathLike,
    val: PathLike,
    *,
    out: PathLike,
    epochs: _Whole,
    weights: PathLike | None = None,
    width: int | None = None,
    size: int | tuple[int, int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    preprocess: PathLike | None = None,
    classes: Classes | None = None,
    device: str = "auto",
    restart: bool = False,
    seed: _Whole = 0,
    optimizer: Optimizer = "adam",
    learning_rate: _Number | None = None,
    schedule: Schedule = "cosine",
    warmup: _Number = 0.0,
    batch_size: _Whole | None = None,
    weight_decay: _Number = 0.0,
    augment: Augmentation = "none",
    objective: Objective = "plain",
    cooling: Literal["none", CoolingMode] = "none",
    cooling_period: _Whole | None = None,
) -> list[Epoch]:
    """Train a network or fine-tune one, and write a folder that `fit` takes.

    Args:
        arch: A built-in network such as "resnet20"; or, to fine-tune, "timm:NAME",
            "torchvision:NAME", "hf:REPOSITORY", "file.py:factory" or a trained network's folder.
        data: The training images: class folders, an archive, a table with labels or an .npz file.
        val: Other labelled images, to validate and cool on.
        out: The folder to write. The same call resumes an unfinished run in it.
        epochs: Passes over the training images, in all.
        weights: A checkpoint to start from.
        width: Units or filters in the first layer of mlp, lenet or vgg.
        size: The network's input, as a side or (height, width). Like `mean` and `std`, it comes by
            default from a trained network, or for a new one from the images.
        mean: For pixels scaled to 0–1: one value, or one for each channel.
        std: The standard deviation, given like `mean`.
        preprocess: A file of preprocessing settings.
        classes: The class names in the order wanted, or a file of them. By default, the labels.
        device: "auto", "cpu", "cuda" or "cuda:N".
        restart: Replace a finished or different run in `out`.
        seed: For the first weights and all that is random.
        optimizer: "adam", or "sgd" with a momentum of 0.9.
        learning_rate: At its peak. By default 0.001 for Adam and 0.01 for SGD, or a tenth of
            that to fine-tune.
        schedule: How the learning rate falls.
        warmup: Epochs over which the learning rate first rises.
        batch_size: Images a step. By default 64, or 32 to fine-tune.
        weight_decay: The L2 penalty.
        augment: "crop" for random shifts, or "crop-flip" for mirror images too.
        objective: "ceda" and "acet" also train for low confidence on noise.
        cooling: How the logits are rescaled on `val` after each epoch; see `Cooling`.
        cooling_period: Epochs between two spreads of periodic Cooling. By default 10.

    Returns:
        A dict for each epoch, as in the folder's history.jsonl.

    Raises:
        LaplaceServeError: An argument, the data or `out` cannot be used, or training diverged.
    """
    arguments = locals()
    settings = {name: arguments[name] for name in TrainSettings.model_fields}
    chosen = parse_settings(TrainSettings, settings)
    chosen.check()
    if width is not None and width < 1:
        raise SettingsError(f"--width is {width}, and must be 1 or more.")
    given = preprocessing_settings({"size": size, "mean": mean, "std": std}, preprocess, None)
    device = _choose_device(device)
    check_local(out, "--out")
    folder = expanded(out)
    datasets = [open_data(data, "data", export=True), open_data(val, "val", export=True)]
    _check_not_overwritten(folder, arch, weights)
    model_classes, labels = _labels(datasets, class_list(classes))

    arch, weights = os.fspath(arch), optional_path(weights)
    with (
        _explain_errors(),
        lock_folder(folder),
        seeded(chosen.seed, 0),
        open_initial_network(arch, weights, width, given, datasets[0], model_classes) as initial,
    ):
        chosen = chosen.with_defaults(pretrained=initial.pretrained)
        run = RunFolder(folder, chosen.epochs, restart=restart)
        first_weights = serialise_weights(initial.source.module) if initial.pretrained else b""
        run.record({"--arch": initial.source.title, "--width": width})
        run.record({"--weights": hashlib.sha256(first_weights).hexdigest()})
        run.record({option_name(key): value for key, value in chosen if key != "epochs"})
        run.record({"the classes": model_classes.names})
        run.record({"the preprocessing": initial.preprocessing.model_dump()})
        training, validation = (
            read_examples(dataset, indices, initial.preprocessing, folder, f"skipped-{name}.txt")
            for dataset, indices, name in zip(datasets, labels, ("data", "val"), strict=True)
        )
        run.record(
            {"the images of --data": training.digest, "the images of --val": validation.digest}
        )
        initial = initial.measured_on(training)
        log.info("Preprocessing: %s", initial.preprocessing.describe())
        classifier = initial.classifier()
        log.info(
            "Training %s on %d images of %d classes, on %s: %s at a rate of %g, schedule %s",
            *(initial.source.title, len(training), len(model_classes.names), device),
            *(chosen.optimizer, chosen.learning_rate, chosen.schedule),
        )
        try:  # The user's code runs in training mode for the first time.
            if initial.pretrained and classifier.head_is_new and not run.history:
                initialise_head(classifier, training, chosen.batch_size, device)
            trainer = Trainer(classifier, training, validation, chosen, device)
            run.restore(trainer)
            _run_epochs(trainer, run, chosen.epochs)
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            _check_memory(error)
            raise ModelError(
                f"The network failed in training with {located(error)}. Check that it has weights "
                "to train, and takes batches of this --batch-size and --size in training mode."
            ) from error
        trainer.finish()
        initial.save(folder)
    _warn_if_nothing_was_learnt(run.history[-1], validation, chosen)
    return run.history


def _choose_device(text: str) -> str:
    device = parse_device(text)
    if device == "auto":
        device = "cuda:0" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        check_cuda(device)
    # torch counts the machine's cores, whatever the container's limit.
    if torch.get_num_threads() > available_cpus():
        torch.set_num_threads(available_cpus())
    return device


def _labels(datasets: list[Dataset], given: ClassList | None) -> tuple[ClassList, list[Ints]]:
    training, validation = datasets
    for dataset in datasets:
        if not dataset.label_fault and not any(dataset.labels or ()):
            raise DataError(
                f"{dataset.path} has no labels, and training needs them. Give class folders, a CSV "
                "with a label column, or an .npz with `labels`."
            )
    check_groups_apart(training, validation)
    classes = given or infer_classes(training)
    labels = [class_indices(dataset, classes) for dataset in datasets]
    present = set(np.unique(labels[0]).tolist()) - {-1}
    if len(present) < 2:
        raise DataError(f"All images of {training.path} are of one class. Give two or more.")
    if empty := [name for at, name in enumerate(classes.names) if at not in present]:
        log.warning("%d class(es), such as %r, have no training image.", len(empty), empty[0])
    if training.fingerprint == validation.fingerprint:
        log.warning(
            "--val holds the images of --data, so its figures are too good, and Cooling would make "
            "the network more overconfident. Give --val images that are not trained on."
        )
    return classes, labels


def _check_not_overwritten(folder: Path, arch: PathLike, weights: PathLike | None) -> None:
    initial, written = expanded(weights or arch), folder.resolve()
    is_read = initial.exists() and (weights is not None or arch not in ARCHITECTURES)
    if is_read and initial.resolve() in (written, written / WEIGHTS_FILE):
        raise SettingsError(
            f"--out would replace {initial}, which this run starts from. Give another folder."
        )


def _run_epochs(trainer: Trainer, run: RunFolder, epochs: int) -> None:
    if run.history:
        log.info("Resuming: %d of %d epochs are done", len(run.history), epochs)
    for number in range(len(run.history) + 1, epochs + 1):
        began = time.monotonic()
        epoch = trainer.run_epoch(number)
        run.add(epoch, trainer)
        log.info(
            "Epoch %d/%d: loss %.3f, validation accuracy %.1f%%, ECE %.3f, tau %.3f (%.0f s)",
            *(number, epochs, epoch["train_loss"], 100 * epoch["val_accuracy"]),
            *(epoch["val_ece"], epoch["tau"], time.monotonic() - began),
        )


def _warn_if_nothing_was_learnt(last: Epoch, validation: Examples, settings: TrainSettings) -> None:
    commonest = np.bincount(validation.labels).max() / len(validation)
    if last["val_accuracy"] <= commonest < 1:
        log.warning(
            "The network is right no more often than always naming the commonest class (%.1f%%). "
            "Check the labels, and try more --epochs or another --learning-rate.",
            100 * commonest,
        )
    elif settings.cooling != "none" and last["tau"] == 1:
        log.warning(
            "Cooling left the last epoch as it was: its accuracy on --val could be chance. "
            "Give more images, with the classes in the same shares in --data and --val."
        )


@contextmanager
def _explain_errors() -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        # The readers of networks word their remedies for `fit`.
        raise ModelError(str(error).replace("--model ", "--arch ")) from error
    except (MemoryError, RuntimeError) as error:
        _check_memory(error)
        raise


def _check_memory(error: Exception) -> None:
    # On a CPU, torch raises a plain RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate" in str(error):
        message = "Training ran out of memory. Lower --batch-size, --size or --width."
        raise DeviceError(message) from error
