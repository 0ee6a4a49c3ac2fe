"""Preprocessing from the user's own transform or data set, to which the bundle is then held.

The steps of torchvision, timm and albumentations are read into settings. A few real images then go
through both that code and serving's, so that a step that was misread or unknown stops the job.
"""

import io
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ...models.base.errors import DataError, ImageError, ModelError, SettingsError
from ...models.engines import Engine
from ...models.head.laplace import class_logits, softmax
from ...models.images.decoding import decode_image, exif_orientation, read_picture
from ...models.images.inputs import image_content, is_tensor
from ...models.images.preprocessing import Preprocessing, build_preprocessing
from ..base.progress import log
from ..data.dataset import Dataset
from ..data.in_memory import MemoryDataset, OwnCode, sample_positions
from .network import Network

_LIBRARIES = ("torchvision.transforms.", "timm.data.", "torch.nn.", "albumentations.")
_PRESET = "ImageClassification"  # torchvision's weights.transforms(): it does all of the below
_RESIZES = ("Resize", "SmallestMaxSize", _PRESET)
_CROPS = ("CenterCrop", _PRESET)
_SCALING = ("ToTensor", "MaybeToTensor", "ConvertImageDtype", "ToPILImage", "ToFloat", _PRESET)
_REPEATABLE = (
    *(*_RESIZES, *_CROPS, *_SCALING, "Normalize", "Grayscale", "RGB", "Identity", "ToDtype"),
    *("PILToTensor", "MaybePILToTensor", "ToImage", "ToPureTensor", "ToTensorV2"),
)
_RANDOM_WORDS = ("Rand", "Augment", "AugMix", "Jitter", "Noise", "Elastic")
# In levels of 0–255. Torch resizes tensors with other rounding and clipping than Pillow.
_MEAN_GAP, _COMMON_GAP = 1.0, 4.0
_SEARCH_SECONDS = 2
# Of the largest logit: on the same pixels, and on pixels that are rounded in another way.
_ENGINE_GAP, _ROUNDING_GAP = 0.01, 0.1
_AS_SENT = "give the images as the server will get them, as (images or paths, labels)"
_FOR_FIT = (
    "Check that data and val have one transform, that size=, mean= and std= agree with it, and "
    f"that without a Resize all images have one size. Or {_AS_SENT}, with classes=, and give "
    "preprocess= a settings file or a transform with Resize and CenterCrop."
)
_FOR_A_BUNDLE = f"The bundle prepares images itself, so {_AS_SENT}."


class _Sample(NamedTuple):
    stored: Any  # as a server would get it
    image: Any  # as the transform gets it, or None
    output: Any


class _Trial(NamedTuple):
    """A few real images, each with what the user's own code makes of it."""

    title: str
    steps: list[Any]  # those that the samples went through
    samples: list[_Sample]

    def check(self, preprocessing: Preprocessing, remedy: str) -> None:
        if not (fault := _disagreement(preprocessing, self.samples)):
            return
        if self.swaps_channels(preprocessing):
            cause = "Its red and blue are swapped: `channels` in a settings file sets their order."
        elif unknown := [_name_of(step) for step in self.steps if not _is_repeatable(step)]:
            cause = f"It uses {' and '.join(unknown)}, which serving cannot repeat."
        else:
            cause = (
                "It may change the image outside its transform, or pass over EXIF orientation or "
                "transparency, which serving shows upright and on white."
            )
        raise SettingsError(
            f"{self.title} does not do what serving will ({preprocessing.describe()}): {fault}. "
            f"{cause} {remedy}"
        )

    def swaps_channels(self, preprocessing: Preprocessing) -> bool:
        """Whether only the other order of the channels gives what the user's code gives."""
        other = {"rgb": "bgr", "bgr": "rgb"}.get(preprocessing.channels, "gray")
        swapped = preprocessing.model_copy(update={"channels": other})
        is_wrong = bool(_disagreement(preprocessing, self.samples))
        return is_wrong and not _disagreement(swapped, self.samples)


class Transforms(NamedTuple):
    """The user's code for a fit. With none, it has no settings and checks nothing."""

    settings: dict[str, Any]
    trials: list[_Trial]

    def check(self, preprocessing: Preprocessing) -> None:
        for trial in self.trials:
            trial.check(preprocessing, _FOR_FIT)
            log.info("%s gives serving's pixels on %d images.", trial.title, len(trial.samples))

    def check_module(self, module: Any, network: Network, engine: Engine, val: Dataset) -> None:
        """The user's own items through their module, and the same images through the bundle."""
        from .factory import open_module
        from .torch_source import ScoresOnly, call_module, tensors_in

        preprocessing = _in_full(network.preprocessing)
        samples = [each for trial in self.trials[-2:] for each in trial.samples]
        if not samples:  # Arrays or files, which the module may take as they are.
            items = (_Sample(x, x, x) for x in val.items_at(sample_positions(len(val))))
            samples = [each for each in items if not _disagreement(preprocessing, [each])]
        if not samples:
            return
        served = np.stack([preprocessing.prepare(each.stored) for each in samples])
        ours = network.last_layer.logits(engine.run(served).features)
        own = preprocessing.normalise(np.stack([_own_input(preprocessing, x) for x in samples]))
        runs = [(served, _ENGINE_GAP, "If forward() branches on the pixels, make it one function.")]
        if not np.allclose(own, served, atol=1e-4):
            runs.append((own, _ROUNDING_GAP, f"If the data set changes a few pixels, {_AS_SENT}."))
        with open_module(module) as opened:
            for pixels, allowed, remedy in runs:
                gaps = [
                    _gap(each.float().numpy().reshape(ours.shape), ours)
                    for each in tensors_in(call_module(ScoresOnly(opened.module).outputs, pixels))
                    if each.numel() == ours.size
                ]
                if (gap := min(gaps, default=np.inf)) > allowed:
                    raise ModelError(
                        f"On {len(samples)} of your items, the bundle's logits differ from those "
                        f"of {opened.title} by up to {gap:.0%} of the largest. {remedy}"
                    )
        log.info("The bundle gives %s's own logits on %d images.", opened.title, len(samples))


def read_transforms(
    preprocess: Any, datasets: Sequence[Dataset], given: dict[str, Any] | None = None
) -> Transforms:
    """Of `preprocess`, or if that is None, of the data sets. `given` overrules what is read."""
    is_file = isinstance(preprocess, str | os.PathLike)
    if not (preprocess is None or is_file or callable(preprocess)):
        raise SettingsError(
            f"fit() got preprocess={type(preprocess).__name__}(…). Give a torchvision, timm or "
            "albumentations transform, or the path of a settings file."
        )
    trials: list[_Trial] = []
    val = datasets[-1]
    for dataset in datasets:
        # A training set's augmentation is left out, where something else says how to evaluate.
        may_be_random = preprocess is not None or (dataset is not val and _own_code(val))
        remedy = None if may_be_random else "Give preprocess= the transform that you evaluate with."
        trials += _trials(dataset, remedy, preprocess if callable(preprocess) else None)
    if callable(preprocess):
        if _random_steps(steps := _steps_of(preprocess)):
            raise _randomness("preprocess=", steps, "Give the one that you evaluate with.")
        trials.append(_Trial("preprocess=", steps, _samples_through(steps, val)))
    if is_file or not trials:
        return Transforms({}, trials)
    settings = _read_settings(trials[-1])
    with suppress(SettingsError):  # What is missing is asked for later.
        if trials[-1].swaps_channels(build_preprocessing(settings | (given or {}))):
            log.info("%s gives the channels as BGR, and so will the bundle.", trials[-1].title)
            settings |= {"channels": "bgr"}
    return Transforms(settings, trials)


def check_own_transforms(preprocessing: Preprocessing, datasets: Sequence[Dataset]) -> None:
    """For a bundle that exists. To pass over another transform would answer another question."""
    for dataset in datasets:
        for trial in _trials(dataset, _FOR_A_BUNDLE):
            trial.check(preprocessing, _FOR_A_BUNDLE)


def _in_full(preprocessing: Preprocessing) -> Preprocessing:
    """Reduced decoding changes pixels, and whoever asks for it knows that."""
    return preprocessing.model_copy(update={"reduced_jpeg": False})


def _own_code(dataset: Dataset) -> Sequence[OwnCode]:
    return dataset.own_code if isinstance(dataset, MemoryDataset) else ()


def _trials(dataset: Dataset, remedy: str | None, instead: Any = None) -> Iterator[_Trial]:
    """A transform that is random, or that `instead` replaces, is refused with the `remedy`.

    With no remedy, the data set's code is tried only up to that transform.
    """
    title = f"The code of {dataset.path}"
    for own in _own_code(dataset):
        steps = _steps_of(own.transforms)
        is_replaced = instead is not None and steps and repr(own.transforms) != repr([instead])
        # A step that is rarely taken shows only by its name.
        if not (is_replaced or _random_steps(steps)) and (samples := _own_samples(own, title)):
            yield _Trial(title, steps, samples)
        elif remedy:
            raise _randomness(title, steps, remedy)
        elif samples := _own_samples(own, title, transformed=False):
            yield _Trial(title, [], samples)


def _randomness(title: str, steps: list[Any], remedy: str) -> SettingsError:
    names = " and ".join(_random_steps(steps))
    fault = f"has the random step {names}" if names else "gives another image each time"
    return SettingsError(
        f"{title} {fault}, and serving must give an image the same answer each time. {remedy}"
    )


def _gap(theirs: np.ndarray, ours: np.ndarray) -> float:
    """As a share of the largest logit. The module may end in a softmax, its log, or a sigmoid."""
    probabilities = softmax(ours)[:, -ours.shape[1] :]
    wanted, given = (x - x.mean(axis=1, keepdims=True) for x in map(class_logits, (theirs, ours)))
    gaps = [np.abs(wanted - given).max() / max(np.abs(given).max(), 1)]
    if ((theirs >= 0) & (theirs <= 1)).all():
        gaps.append(np.abs(theirs - probabilities).max())
    return float(min(gaps))


def _steps_of(transform: Any) -> list[Any]:
    if isinstance(transform, list | tuple) or _kind_of(transform) == "Sequential":
        return [step for part in transform for step in _steps_of(part)]
    return _steps_of(transform.transforms) if _kind_of(transform) == "Compose" else [transform]


def _kind_of(step: Any) -> str | None:
    """The name of a library's class. A user's own may do anything, whatever it is called."""
    return type(step).__name__ if type(step).__module__.startswith(_LIBRARIES) else None


def _name_of(step: Any) -> str:
    if hasattr(step, "__name__"):
        return f"the function {step.__name__}"
    kind = type(step)
    return kind.__name__ if _kind_of(step) else f"{kind.__module__}.{kind.__name__}"


def _is_repeatable(step: Any) -> bool:
    return _kind_of(step) in _REPEATABLE and getattr(step, "num_output_channels", 1) == 1


def _random_steps(steps: list[Any]) -> list[str]:
    return [
        type(step).__name__
        for step in steps
        if any(word in type(step).__name__ for word in _RANDOM_WORDS)
        or (_is_albumentation(step) and step.p < 1)
    ]


def _is_albumentation(step: Any) -> bool:
    return type(step).__module__.startswith("albumentations.")


def _applied(image: Any, step: Any) -> Any:
    return step(image=np.asarray(image))["image"] if _is_albumentation(step) else step(image)


def _read_settings(trial: _Trial) -> dict[str, Any]:
    """Runs each step on an image, since what a step does depends on what it is handed.

    An unknown step is taken to change nothing. The check on real images shows whether it does.
    """
    title, steps, ((stored, image, _), *_) = trial
    if not any(_kind_of(step) in _REPEATABLE for step in steps):
        return {}
    if image is None or _is_float(image):
        image = decode_image(stored)
    settings: dict[str, Any] = {}
    # The values so far are (pixels in 0–1 − mean) / std. They start as 0–255.
    mean, std = np.zeros(1), np.full(1, 1 / 255)
    for step in steps:
        try:
            kind, result = _kind_of(step), _applied(image, step)
        except Exception:  # The data set calls it in a way of its own.
            return {}
        if kind in _RESIZES:
            if settings:
                raise _unrepeatable(title, "a second Resize")
            settings = _read_resize(step, image, title)
        if kind in _CROPS:
            if not settings:
                raise _unrepeatable(title, "CenterCrop with no Resize before it")
            settings["crop_rounding"] = "floor" if _is_albumentation(step) else "round"
        if kind in _SCALING or getattr(step, "scale", False):
            std = std * 255.0 ** (_is_float(result) - _is_float(image))
        if kind in ("Normalize", _PRESET):
            std = std * getattr(step, "max_pixel_value", 1)
            mean, std = mean + std * _numbers(step.mean), std * _numbers(step.std)
        image = result

    channels, height, width = _as_planes(image).shape
    settings |= {"size": (height, width), "channels": "gray" if channels == 1 else "rgb"}
    resized, is_cropped = settings.get("resize_to"), "crop_rounding" in settings
    if isinstance(resized, int) and not is_cropped and height != width:
        raise _unrepeatable(title, f"Resize({resized}) with no CenterCrop, and so no fixed size")
    if not (is_cropped or isinstance(resized, int)):
        settings |= {"resize": "stretch", "resize_to": None}
    if _is_float(image):  # Or else the scaling happens elsewhere, and the user must name it.
        for name, values in (("mean", mean), ("std", std)):
            settings[name] = tuple(float(f"{value:.7g}") for value in values)  # as in float32
    return settings


def _read_resize(step: Any, image: Any, title: str) -> dict[str, Any]:
    mode = getattr(step.interpolation, "value", step.interpolation)
    if _is_albumentation(step):
        if mode != 1:
            raise _unrepeatable(title, "an interpolation other than cv2.INTER_LINEAR")
        size = (step.height, step.width) if _kind_of(step) == "Resize" else step.max_size
        mode = "opencv-bilinear"
    else:
        if getattr(step, "max_size", None) is not None:
            raise _unrepeatable(title, "Resize with max_size")
        size = step.resize_size if _kind_of(step) == _PRESET else step.size
        mode = Image.Resampling(mode).name.lower() if isinstance(mode, int) else mode
    if is_tensor(image) and mode == "nearest":
        raise _unrepeatable(title, "Resize of a tensor with NEAREST, which is not NEAREST_EXACT")
    if is_tensor(image) and mode == "bilinear" and not step.antialias:
        mode = "opencv-bilinear"
    sides = np.ravel(size).tolist()
    resize_to = sides[0] if len(sides) == 1 else tuple(sides)
    return {"resize": "crop", "resize_to": resize_to, "filter": mode.removesuffix("-exact")}


def _unrepeatable(title: str, what: str) -> SettingsError:
    return SettingsError(
        f"{title} has {what}. Serving cannot repeat that: it resizes once, and may then "
        "crop the centre. Give preprocess= a transform of that form, or a settings file."
    )


def _numbers(values: Any) -> np.ndarray:
    return np.array(values.tolist() if is_tensor(values) else values, float).ravel()


def _as_planes(image: Any) -> np.ndarray:
    """CHW, from a tensor, an array or a Pillow image."""
    if is_tensor(image):
        return image.detach().cpu().float().numpy().reshape(-1, *image.shape[-2:])
    pixels = np.atleast_3d(np.asarray(image, np.float32))
    return pixels if pixels.shape[2] > 4 else pixels.transpose(2, 0, 1)


def _is_float(image: Any) -> bool:
    return "float" in str(getattr(image, "dtype", ""))


def _own_samples(own: OwnCode, title: str, *, transformed: bool = True) -> list[_Sample] | None:
    """What a data set itself gives, or hands to its transform. None if that is random."""
    samples, failure = [], None
    give = own.after if transformed else own.before
    for index in dict.fromkeys(sample_positions(own.count) + _unusual_files(own)):
        try:
            stored: Any = image_content(own.stored(index))
            read_picture(stored)
            image, output = None, _copied(give(index))
            if not np.array_equal(_values(output), _values(give(index))):
                return None
            with suppress(Exception):  # Its code may need what the transform makes.
                image = _copied(own.before(index))
            samples.append(_Sample(stored, image, output))
        except Exception as error:  # A damaged file is reported later, with the others.
            failure = error
    if failure and transformed and not samples:
        raise DataError(f"{title} fails with {failure!r:.300}. Check that its items can be read.")
    return samples if transformed else [each for each in samples if not _is_float(each.output)]


def _unusual_files(own: OwnCode) -> list[int]:
    """One of each mode, orientation and transparency, since loaders differ on those."""
    kinds: dict[Any, int] = {}
    deadline = time.monotonic() + _SEARCH_SECONDS
    for index in np.random.default_rng(0).permutation(own.count).tolist():
        with suppress(Exception):  # A damaged file is reported later, with the others.
            file = own.stored(index)
            with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
                shows_through = image.has_transparency_data and (
                    np.asarray(image.convert("RGBA"))[..., 3].mean() < 255 - _MEAN_GAP
                )
                kinds.setdefault((image.mode, exif_orientation(image), shows_through), index)
        if time.monotonic() > deadline:
            break
    return list(kinds.values())


def _samples_through(steps: list[Any], dataset: Dataset) -> list[_Sample]:
    """The transform is handed Pillow images or else uint8 tensors, whichever it takes."""
    pictures: list[Image.Image] = []
    for item in dataset.items_at(sample_positions(len(dataset))):
        with suppress(ImageError):
            pictures += [] if isinstance(item, ImageError) else [decode_image(item)]
    if not pictures:
        raise DataError(f"No image of {dataset.path} can be read, to check preprocess= on it.")
    modes = ("L", "RGB") if all(picture.mode == "L" for picture in pictures) else ("RGB",)
    failures = []
    for mode, form in product(modes, (_copied, _as_tensor)):
        try:
            images = [form(picture.convert(mode)) for picture in pictures]
            outputs = [reduce(_applied, steps, image) for image in images]
            return list(map(_Sample, pictures, images, outputs))
        except Exception as error:
            failures.append(error)
    raise SettingsError(
        f"preprocess= fails on the images of {dataset.path} with {failures[0]!r:.300}. Give a "
        "transform that takes a Pillow image or a uint8 tensor."
    )


def _own_input(preprocessing: Preprocessing, sample: _Sample) -> np.ndarray:
    """What the user's code gives the network, in 0–1. Serving finishes what is still a picture."""
    if _is_float(sample.output):
        planes = _as_planes(sample.output)
        if planes.shape != preprocessing.shape:
            return planes
        mean, std = (np.reshape(x, (-1, 1, 1)) for x in (preprocessing.mean, preprocessing.std))
        return planes * std + mean
    picture: Any = image_content(sample.output)
    readings: list[np.ndarray] = [preprocessing.scaled(picture)]
    if preprocessing.channels == "bgr":  # It may be in the network's order already.
        readings.append(readings[0][::-1])
    if not isinstance(picture, bytes) and _as_planes(picture).shape == preprocessing.shape:
        readings.append(_as_planes(picture) / 255)  # or resized already
    served = preprocessing.scaled(sample.stored)
    return min(readings, key=lambda each: np.abs(each - served).mean())


def _disagreement(preprocessing: Preprocessing, samples: list[_Sample]) -> str | None:
    """How serving's input to the network differs from that of the user's code, if it does."""
    preprocessing = _in_full(preprocessing)
    for sample in samples:
        try:
            theirs, served = _own_input(preprocessing, sample), preprocessing.scaled(sample.stored)
        except (ImageError, TypeError, ValueError):
            return f"it gives a {type(sample.output).__name__} that is not one image"
        if theirs.shape != served.shape:
            return f"it gives an image of shape {theirs.shape}, and serving {served.shape}"
        gaps = 255 * np.abs(theirs - served)
        if not (gaps.mean() <= _MEAN_GAP and np.quantile(gaps, 0.95) <= _COMMON_GAP):
            return f"an image's pixels differ by {gaps.mean():.1f} of 255 levels on average"
    return None


def _values(image: Any) -> np.ndarray:
    return _as_planes(image) if is_tensor(image) else np.asarray(image)


def _copied(image: Any) -> Any:
    """A data set may put its next image into the same object."""
    if is_tensor(image):
        return image.clone()
    return image.copy() if isinstance(image, np.ndarray | Image.Image) else image


def _as_tensor(picture: Image.Image) -> Any:
    import torch

    return torch.tensor(np.atleast_3d(np.asarray(picture))).permute(2, 0, 1)
