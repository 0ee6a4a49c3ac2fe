"""The training job: from labelled images to a folder that `fit` takes."""

import hashlib
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch

from ...models.base.arguments import check_types
from ...models.base.arrays import Ints
from ...models.base.errors import DataError, SettingsError
from ...models.engines.devices import available_cpus, parse_device
from ...models.engines.pytorch import check_cuda
from ...models.networks import ARCHITECTURES
from ...models.networks.folder import WEIGHTS_FILE
from ...models.networks.weights import serialise_weights
from ..base import options
from ..base.options import PathLike, optional_path
from ..base.progress import log
from ..data import ClassList, Dataset, class_indices, open_dataset
from ..data.object_store import check_local
from ..fit import holdout
from . import faults
from .examples import Examples, read_examples
from .from_data import classes_of
from .history import Epoch
from .loop import Trainer, seeded
from .new_head import fit_head
from .run_folder import RunFolder, claimed
from .settings import TrainSettings
from .start import open_start


@check_types
def train(
    arch: PathLike,
    data: PathLike,
    val: PathLike,
    *,
    out: PathLike,
    epochs: Annotated[int, "left to TrainSettings, which also takes 3.0 and '3'"],
    weights: PathLike | None = None,
    width: int | None = None,
    size: int | tuple[int, int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    preprocess: PathLike | None = None,
    classes: options.Classes | None = None,
    device: str = "auto",
    restart: bool = False,
    **settings: Any,
) -> list[Epoch]:
    """Train or fine-tune `arch`, write its folder to `out`, and return a dict for each epoch.

    The arguments are the options of `laplace-serve train`, with `cooling`, `learning_rate` and
    their like among `settings`. Raises LaplaceServeError on bad input and on divergence.
    """
    chosen = options.checked("train", TrainSettings, settings | {"epochs": epochs})
    chosen.check()
    if width is not None and width < 1:
        raise SettingsError(f"--width is {width}, and must be 1 or more.")
    flags = {"size": size, "mean": mean, "std": std}
    given = options.preprocessing_settings(flags, optional_path(preprocess), None)
    device = _choose_device(device)
    check_local(out, "--out")
    folder, datasets = Path(out).expanduser(), [open_dataset(Path(path)) for path in (data, val)]
    _check_apart(folder, arch, weights)
    class_list, labels = _labels(datasets, options.class_list(classes))

    with ExitStack() as stack:
        stack.enter_context(faults.explained())
        stack.enter_context(claimed(folder))
        stack.enter_context(seeded(chosen.seed, 0))
        start = stack.enter_context(
            open_start(
                os.fspath(arch), optional_path(weights), width, given, datasets[0], class_list
            )
        )
        chosen = chosen.suited_to(pretrained=start.pretrained)
        run = RunFolder(folder, restart=restart)
        first_weights = serialise_weights(start.source.module) if start.pretrained else b""
        run.record({"--arch": start.source.title, "--width": width})
        run.record({"--weights": hashlib.sha256(first_weights).hexdigest()})
        run.record({options.flag(key): value for key, value in chosen if key != "epochs"})
        run.record({"the classes": class_list.names})
        run.record({"the preprocessing": start.preprocessing.model_dump()})
        run.allow_at_most(chosen.epochs)
        training, validation = (
            read_examples(dataset, indices, start.preprocessing, folder, f"skipped-{name}.txt")
            for dataset, indices, name in zip(datasets, labels, ("data", "val"), strict=True)
        )
        run.record(
            {"the images of --data": training.digest, "the images of --val": validation.digest}
        )
        start = start.measured_on(training)
        log.info("Preprocessing: %s", start.preprocessing.describe())
        classifier = start.classifier()
        log.info(
            "Training %s on %d images of %d classes, on %s: %s at a rate of %g, schedule %s",
            *(start.source.title, len(training), len(class_list.names), device),
            *(chosen.optimizer, chosen.learning_rate, chosen.schedule),
        )
        with faults.blamed_on_the_network():
            if start.pretrained and classifier.head_is_new and not run.history:
                fit_head(classifier, training, chosen.batch_size, device)
            trainer = Trainer(classifier, training, validation, chosen, device)
            run.restore(trainer)
            _run_epochs(trainer, run, chosen.epochs)
        trainer.finish()
        start.save(folder)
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
    holdout.check_groups_apart(training, validation)
    classes = given or classes_of(training)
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


def _check_apart(folder: Path, arch: PathLike, weights: PathLike | None) -> None:
    if weights is None and arch in ARCHITECTURES:
        return
    start = Path(weights or arch).expanduser()
    if start.exists() and start.resolve() in (folder.resolve(), folder.resolve() / WEIGHTS_FILE):
        raise SettingsError(
            f"--out would replace {start}, which this run starts from. Give another folder."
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
