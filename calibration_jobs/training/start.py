"""The network that a run starts from: a new built-in one, or any torch source."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...models.errors import SettingsError
from ...models.networks import ARCHITECTURES, build_network
from ...models.networks.folder import Description, save_trained
from ...models.networks.recipe import Architecture
from ...models.networks.weights import input_channels
from ...models.preprocessing import Preprocessing
from ..data import ClassList, Dataset
from ..progress import log
from ..sources.convert import convert
from ..sources.export import ScoresOnly, export_onnx, run_module
from ..sources.load import open_torch_source
from ..sources.settings import settle_preprocessing
from ..sources.torch_source import TorchSource
from .classifier import Classifier
from .examples import Examples
from .from_data import image_form

_UNNORMALISED = {"mean": 0, "std": 1}


@dataclass(frozen=True)
class Start:
    source: TorchSource
    preprocessing: Preprocessing
    classes: ClassList
    pretrained: bool
    # Of mean and std, those that are still to be measured on the training images.
    unmeasured: tuple[str, ...] = ()

    def measured_on(self, examples: Examples) -> "Start":
        if not self.unmeasured:
            return self
        measured = examples.mean_and_std()
        update = {key: measured[key] for key in self.unmeasured}
        return replace(self, preprocessing=self.preprocessing.model_copy(update=update))

    def classifier(self) -> Classifier:
        """The network with a last layer for the classes."""
        source, count = self.source, len(self.classes.names)
        run_module(ScoresOnly(source.module), np.zeros((2, *self.preprocessing.shape), np.float32))
        classifier = Classifier(source.module, self.preprocessing)
        same_names = source.classes is None or source.classes.names == self.classes.names
        if classifier.class_count != count or not same_names:
            log.info("Giving %s a new last layer for %d classes", source.title, count)
            classifier.replace_head(count)
            classifier.head_is_new = self.pretrained
        if source.architecture is not None and source.architecture.library == "builtin":
            # A quarter faster. Other code may call view() on its maps, which this would break.
            classifier.to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]
        else:
            # What `fit` would refuse is refused before the training, not after it.
            convert(replace(source, classes=None), self.preprocessing.model_dump())
        return classifier

    def save(self, folder: Path) -> None:
        network, architecture = self.source.module, self.source.architecture
        description = Description(
            architecture=architecture,
            preprocessing=self.preprocessing.model_dump(),
            classes=self.classes.names,
            class_ids=self.classes.ids,
            class_aliases=self.classes.aliases,
        )
        graph = None
        if architecture is None:
            graph = export_onnx(ScoresOnly(network), self.preprocessing.shape).SerializeToString()
        save_trained(folder, network, description, graph)


@contextmanager
def open_start(
    arch: str,
    weights: Path | None,
    width: int | None,
    given: dict[str, Any],
    dataset: Dataset,
    classes: ClassList,
) -> Iterator[Start]:
    """`given` holds the user's preprocessing settings."""
    unmeasured = tuple(key for key in _UNNORMALISED if key not in given)
    if arch in ARCHITECTURES and weights is None:
        form = image_form(dataset) | _UNNORMALISED
        if any(np.size(given.get(key, 0)) == 3 for key in _UNNORMALISED):
            form["channels"] = "rgb"
        preprocessing, _ = settle_preprocessing(arch, declared=form, given=given, channels=None)
        module = build_network(
            arch,
            class_count=len(classes.names),
            channels=preprocessing.shape[0],
            size=preprocessing.size,
            width=width,
        )
        source = TorchSource(module, arch, arch, architecture=Architecture("builtin", arch))
        yield Start(source, preprocessing, classes, pretrained=False, unmeasured=unmeasured)
        return
    if width is not None:
        raise SettingsError("--width is for a built-in network with no --weights. Leave it out.")
    with open_torch_source(arch, weights) as source:
        # A factory alone may or may not load weights. It is taken to make a new network.
        pretrained = bool(source.checkpoint or source.libraries)
        for note in source.notes if pretrained else ():
            log.info("%s", note)
        channels = input_channels(source.module)
        declared = source.preprocessing if pretrained else image_form(dataset) | _UNNORMALISED
        if not pretrained and channels in (1, 3):
            declared["channels"] = "gray" if channels == 1 else "rgb"
        preprocessing, _ = settle_preprocessing(
            source.checkpoint.name if weights and source.checkpoint else source.title,
            declared=declared,
            given=given,
            channels=channels if channels in (1, 3) else None,
        )
        yield Start(source, preprocessing, classes, pretrained, () if pretrained else unmeasured)
