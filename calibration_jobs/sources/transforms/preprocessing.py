"""Read the preprocessing from the user's own code, and hold the bundle to that code."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ....models.base.errors import ModelError, SettingsError
from ....models.engines import Engine
from ....models.head.links import class_logits, softmax
from ....models.images.preprocessing import Preprocessing, build_preprocessing
from ...base.progress import log
from ...data import Dataset
from ...data.in_memory.dataset import MemoryDataset
from ...data.in_memory.examples import OwnCode, sample_positions
from ..network import Network
from .reading import read_settings
from .samples import Sample, disagreement, own_input, own_samples, samples_through, swaps_channels
from .steps import random_steps, unknown_steps

# Of the largest logit: on the same pixels, and on pixels that are rounded in another way.
_ENGINE_GAP, _ROUNDING_GAP = 0.01, 0.1
_AS_SENT = "give the images as the server will get them, as (images or paths, labels)"
_FOR_FIT = (
    "Check that data and val have one transform, that size=, mean= and std= agree with it, and "
    f"that without a Resize all images have one size. Or {_AS_SENT}, with classes=, and give "
    "preprocess= a settings file or a transform with Resize and CenterCrop."
)
_FOR_A_BUNDLE = f"The bundle prepares images itself, so {_AS_SENT}."


class _Trial(NamedTuple):
    title: str
    transforms: list[Any]  # those that the samples went through
    samples: list[Sample]


@dataclass(frozen=True)
class Transforms:
    """The user's code for a fit. With none, it has no settings and checks nothing."""

    settings: dict[str, Any] = field(default_factory=dict)
    trials: Sequence[_Trial] = ()

    def check(self, preprocessing: Preprocessing) -> None:
        for trial in self.trials:
            _check(preprocessing, trial, _FOR_FIT)
            log.info("%s gives serving's pixels on %d images.", trial.title, len(trial.samples))

    def check_module(self, module: Any, network: Network, engine: Engine, val: Dataset) -> None:
        """The user's own items through their module, and the same images through the bundle."""
        from ..export import ScoresOnly, call_module, tensors_in
        from ..module import open_module

        preprocessing = _in_full(network.preprocessing)
        samples = [each for trial in self.trials[-2:] for each in trial.samples]
        if not samples:
            for item in val.items_at(sample_positions(len(val))):
                if not disagreement(preprocessing, [sample := Sample(item, item, item)]):
                    samples.append(sample)
        if not samples:
            return
        served = np.stack([preprocessing.prepare(each.stored) for each in samples])
        ours = network.last_layer.logits(engine.run(served).features)
        own = preprocessing.normalise(np.stack([own_input(preprocessing, x) for x in samples]))
        with open_module(module) as opened:
            for pixels, allowed in ((served, _ENGINE_GAP), (own, _ROUNDING_GAP)):
                gaps = [
                    _gap(each.float().numpy().reshape(ours.shape), ours)
                    for each in tensors_in(call_module(ScoresOnly(opened.module).outputs, pixels))
                    if each.numel() == ours.size
                ]
                if (gap := min(gaps, default=np.inf)) > allowed:
                    raise ModelError(
                        f"On {len(samples)} of your items, the bundle's logits differ from those "
                        f"of {opened.title} by up to {gap:.0%} of the largest. "
                        + (
                            "If forward() branches on the pixels, make it one fixed function."
                            if pixels is served
                            else f"If the data set changes a few pixels, {_AS_SENT}."
                        )
                    )
                if np.allclose(own, served, atol=1e-4):
                    break
        log.info("The bundle gives %s's own logits on %d images.", opened.title, len(samples))


def read_transforms(
    preprocess: Any, datasets: Sequence[Dataset], given: dict[str, Any] | None = None
) -> Transforms:
    """Of `preprocess`, or if that is None, of the data sets. `given` overrules what is read."""
    is_file = isinstance(preprocess, str | bytes) or hasattr(preprocess, "__fspath__")
    if not (preprocess is None or is_file or callable(preprocess)):
        raise SettingsError(
            f"fit() got preprocess={type(preprocess).__name__}(…). Give a torchvision, timm or "
            "albumentations transform, or the path of a settings file."
        )
    trials = []
    for dataset in datasets:
        # A training set's augmentation is left out, where something else says how to evaluate.
        may_be_random = preprocess is not None or (
            dataset is not datasets[-1] and bool(_own_code(datasets[-1]))
        )
        for own in _own_code(dataset):
            title = f"The code of {dataset.path}"
            is_replaced = callable(preprocess) and repr(own.transforms) not in (
                "[]",
                repr([preprocess]),
            )
            if not is_replaced and (trial := _trial(title, own)):
                trials.append(trial)
            elif not may_be_random:
                remedy = "Give preprocess= the transform that you evaluate with."
                raise _randomness(title, own.transforms, remedy)
            elif samples := own_samples(own, title, transformed=False):
                trials.append(_Trial(title, [], samples))
    if callable(preprocess):
        if random_steps(preprocess):
            raise _randomness("preprocess=", preprocess, "Give the one that you evaluate with.")
        trials.append(
            _Trial("preprocess=", [preprocess], samples_through(preprocess, datasets[-1]))
        )
    if is_file or not trials:
        return Transforms({}, trials)
    title, transforms, samples = trials[-1]
    settings = read_settings(transforms, samples[0].stored, samples[0].image, title)
    with suppress(SettingsError):  # What is missing is asked for later.
        if swaps_channels(_in_full(build_preprocessing(settings | (given or {}))), samples):
            log.info("%s gives the channels as BGR, and so will the bundle.", title)
            settings |= {"channels": "bgr"}
    return Transforms(settings, trials)


def check_own_transforms(preprocessing: Preprocessing, datasets: Sequence[Dataset]) -> None:
    """For a bundle that exists. To pass over another transform would answer another question."""
    for dataset in datasets:
        for own in _own_code(dataset):
            title = f"The code of {dataset.path}"
            if not (trial := _trial(title, own)):
                raise _randomness(title, own.transforms, _FOR_A_BUNDLE)
            _check(preprocessing, trial, _FOR_A_BUNDLE)


def _in_full(preprocessing: Preprocessing) -> Preprocessing:
    """Reduced decoding changes pixels, and whoever asks for it knows that."""
    return preprocessing.model_copy(update={"reduced_jpeg": False})


def _own_code(dataset: Dataset) -> Sequence[OwnCode]:
    return dataset.own_code if isinstance(dataset, MemoryDataset) else ()


def _trial(title: str, own: OwnCode) -> _Trial | None:
    """None for random code. A rare step shows only by its name."""
    samples = None if random_steps(own.transforms) else own_samples(own, title)
    return _Trial(title, own.transforms, samples) if samples else None


def _randomness(title: str, transforms: Any, remedy: str) -> SettingsError:
    steps = " and ".join(random_steps(transforms))
    fault = f"has the random step {steps}" if steps else "gives another image each time"
    return SettingsError(
        f"{title} {fault}, and serving must give an image the same answer each time. {remedy}"
    )


def _check(preprocessing: Preprocessing, trial: _Trial, remedy: str) -> None:
    if fault := disagreement(_in_full(preprocessing), trial.samples):
        unknown = " and ".join(unknown_steps(trial.transforms))
        raise SettingsError(
            f"{trial.title} does not do what serving will ({preprocessing.describe()}): {fault}. "
            + (f"It uses {unknown}, which serving cannot repeat. " if unknown else "")
            + remedy
        )


def _gap(theirs: np.ndarray, ours: np.ndarray) -> float:
    """As a share of the largest logit. The module may end in a softmax, its log, or a sigmoid."""
    probabilities = softmax(ours)[:, -ours.shape[1] :]
    wanted, given = (x - x.mean(axis=1, keepdims=True) for x in map(class_logits, (theirs, ours)))
    gaps = [np.abs(wanted - given).max() / max(np.abs(given).max(), 1)]
    if ((theirs >= 0) & (theirs <= 1)).all():
        gaps.append(np.abs(theirs - probabilities).max())
    return float(min(gaps))
