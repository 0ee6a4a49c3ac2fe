"""The network that a run starts from: a new built-in one, or any torch source."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...models.base.errors import ModelError, SettingsError
from ...models.engines import open_engine
from ...models.head.laplace import class_logits
from ...models.images.preprocessing import Preprocessing
from ...models.networks import ARCHITECTURES, build_network
from ...models.networks.recipe import Architecture, Description, save_trained
from ...models.networks.weights import input_channels
from ..base.progress import log
from ..data.class_lists import ClassList
from ..data.dataset import Dataset
from ..data.labels import ClassFinder
from ..sources.architectures import described_by_folder
from ..sources.convert import agree, convert, sample_images, with_one_output
from ..sources.load import open_torch_source
from ..sources.network import resolve_preprocessing
from ..sources.torch_source import ScoresOnly, TorchSource, export_onnx, located, run_module
from .classifier import Classifier, centred, evaluating
from .examples import Examples, infer_image_format

_UNNORMALISED = {"mean": 0, "std": 1}
_FACTORY_NOTE = (
    "With no --weights, the factory's network is taken to be new. If it loads trained weights "
    "itself, give their --size, --mean and --std, and a --learning-rate such as 0.0001."
)


@dataclass(frozen=True)
class InitialNetwork:
    source: TorchSource
    preprocessing: Preprocessing
    classes: ClassList
    pretrained: bool
    # Of mean and std, those that are still to be measured on the training images.
    unmeasured: tuple[str, ...] = ()

    def measured_on(self, examples: Examples) -> "InitialNetwork":
        if not self.unmeasured:
            return self
        measured = examples.mean_and_std()
        update = {key: measured[key] for key in self.unmeasured}
        return replace(self, preprocessing=self.preprocessing.model_copy(update=update))

    def classifier(self) -> Classifier:
        """The network with a last layer for the classes."""
        source = self.source
        run_module(ScoresOnly(source.module), sample_images(self.preprocessing))
        classifier = Classifier(source.module, self.preprocessing)
        self._adapt_head(classifier)
        if source.architecture is not None and source.architecture.library == "builtin":
            # A quarter faster. Other code may call view() on its maps, which this would break.
            classifier.to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]
        else:
            self._check_serving(classifier)
        return classifier

    def _adapt_head(self, classifier: Classifier) -> None:
        title, count = self.source.title, len(self.classes.names)
        offered = self.source.classes
        if offered is not None and len(offered.names) != classifier.class_count:
            offered = None  # A checkpoint may keep the names of an earlier last layer.
        rows = _positions(self.classes, offered)
        if classifier.class_count == count and rows == list(range(count)):
            return
        if classifier.class_count == count and offered is None:
            if self.pretrained:
                log.info("Keeping the last layer. If its order of classes differs, give --classes.")
        elif rows and len(classifier.head.weight) > 1:
            log.info("Keeping the %d outputs of %s that name these classes", count, title)
            classifier.select_outputs(rows)
        else:
            log.info("Giving %s a new last layer for %d classes", title, count)
            classifier.replace_head(count)

    def _check_serving(self, classifier: Classifier) -> None:
        """What `fit` would refuse or read otherwise is refused before training, not after it."""
        pixels = torch.rand(2, *self.preprocessing.shape)
        try:
            with evaluating(classifier):
                ours = centred(classifier(pixels))
        except RuntimeError as error:
            raise ModelError(
                f"{self.source.title} fails with a last layer for {len(self.classes.names)} "
                f"classes ({located(error)}). Build it for that many in a function of your own, "
                "and pass --arch file.py:factory."
            ) from error
        served = convert(replace(self.source, classes=None), self.preprocessing.model_dump())
        engine = open_engine(served.backbone, device="cpu", threads=1)
        features = engine.run(self.preprocessing.normalise(pixels.numpy())).features
        theirs = centred(torch.from_numpy(class_logits(served.last_layer.logits(features))))
        if not agree(ours.numpy(), theirs.numpy()):
            raise ModelError(
                f"The logits of {self.source.title} cannot be told from what it returns. "
                "Let it return them, with no softmax or sigmoid."
            )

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
def open_initial_network(
    arch: str,
    weights: Path | None,
    width: int | None,
    given: dict[str, Any],
    dataset: Dataset,
    classes: ClassList,
) -> Iterator[InitialNetwork]:
    """`given` holds the user's preprocessing settings."""
    unmeasured = tuple(key for key in _UNNORMALISED if key not in given)
    if arch in ARCHITECTURES and weights is None:
        form = infer_image_format(dataset) | _UNNORMALISED
        if any(np.size(given.get(key, 0)) == 3 for key in _UNNORMALISED):
            form["channels"] = "rgb"
        preprocessing, _ = resolve_preprocessing(arch, form, given)
        module = build_network(
            arch,
            class_count=len(classes.names),
            channels=preprocessing.shape[0],
            size=preprocessing.size,
            width=width,
        )
        source = TorchSource(module, arch, arch, architecture=Architecture("builtin", arch))
        yield InitialNetwork(
            source, preprocessing, classes, pretrained=False, unmeasured=unmeasured
        )
        return
    if width is not None:
        raise SettingsError("--width is for a built-in network with no --weights. Leave it out.")
    with open_torch_source(arch, weights) as opened:
        source = described_by_folder(opened)
        pretrained = bool(source.checkpoint or source.libraries)
        for note in source.notes if pretrained else (_FACTORY_NOTE,):
            log.info("%s", note)
        channels = input_channels(source.module)
        channels = channels if channels in (1, 3) else None
        declared = source.preprocessing
        if not pretrained:
            declared = infer_image_format(dataset) | _UNNORMALISED
            if channels:
                declared["channels"] = "gray" if channels == 1 else "rgb"
        title = source.checkpoint.name if weights and source.checkpoint else source.title
        preprocessing, _ = resolve_preprocessing(title, declared, given, channels)
        told = len(source.notes)
        hint = len((source.classes or classes).names)
        source = with_one_output(source, sample_images(preprocessing), hint)
        for note in source.notes[told:]:
            log.info("%s", note)
        yield InitialNetwork(
            source, preprocessing, classes, pretrained, () if pretrained else unmeasured
        )


def _positions(wanted: ClassList, offered: ClassList | None) -> list[int] | None:
    """Where each wanted class is among the offered ones, if each is there once."""
    if offered is None:
        return None
    if wanted.names == offered.names:
        return list(range(len(wanted.names)))
    found = list(map(ClassFinder(offered).find, wanted.names))
    rows = [each[0] for each in found if len(each) == 1]
    return rows if len(set(rows)) == len(found) else None
