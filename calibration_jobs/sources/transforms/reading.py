"""From the steps of a transform to preprocessing settings."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from ....models.base.errors import SettingsError
from ....models.images.decoding import decode_image
from ....models.images.inputs import is_tensor
from .steps import applied, is_albumentation, kind_of, steps_of, unknown_steps

_SCALING = ("ToTensor", "MaybeToTensor", "ConvertImageDtype", "ToPILImage", "ToFloat")


def read_settings(transform: Any, stored: Any, image: Any, title: str) -> dict[str, Any]:
    """Runs each step on `image`, since what a step does depends on what it is handed.

    An unknown step is taken to change nothing. The check on real images shows whether it does.
    """
    reader, steps = _Reader(title), steps_of(transform)
    if len(unknown_steps(transform)) == len(steps):
        return {}
    if image is None or is_float(image):
        image = decode_image(stored)
    for step in steps:
        try:
            result = applied(step, image)
        except Exception:  # The data set calls it in a way of its own.
            return {}
        reader.read(step, image, result)
        image = result
    return reader.finished(image)


@dataclass
class _Reader:
    title: str
    settings: dict[str, Any] = field(default_factory=dict)
    # The values so far are (pixels in 0–1 − mean) / std. They start as 0–255.
    mean: np.ndarray = field(default_factory=lambda: np.zeros(1))
    std: np.ndarray = field(default_factory=lambda: np.full(1, 1 / 255))
    is_cropped: bool = False

    def read(self, step: Any, image: Any, result: Any) -> None:
        kind = kind_of(step)
        if kind == "ImageClassification":
            self._resize(step, step.resize_size, image)
            self._crop()
            self.std = self.std * (1 if is_float(image) else 255)
            self._normalise(step)
        elif kind == "SmallestMaxSize":
            self._resize(step, step.max_size, image)
        elif kind == "Resize" and is_albumentation(step):
            self._resize(step, (step.height, step.width), image)
        elif kind == "Resize":
            self._resize(step, step.size, image)
        elif kind == "CenterCrop":
            self._crop()
        elif kind == "Normalize":
            self.std = self.std * getattr(step, "max_pixel_value", 1)
            self._normalise(step)
        elif kind == "Grayscale" and step.num_output_channels == 3:
            if not _is_grey(image):
                raise self._refusal("Grayscale to three channels, on colour images")
        elif kind in _SCALING or getattr(step, "scale", False):
            self.std = self.std * 255.0 ** (is_float(result) - is_float(image))

    def finished(self, output: Any) -> dict[str, Any]:
        channels, height, width = as_planes(output).shape
        settings = self.settings | {"size": (height, width)}
        settings["channels"] = "gray" if channels == 1 else "rgb"
        resized = settings.get("resize_to")
        if isinstance(resized, int) and not self.is_cropped and height != width:
            raise self._refusal(
                f"Resize({resized}) with no CenterCrop, so its output has no fixed size"
            )
        if resized is None or (isinstance(resized, tuple) and not self.is_cropped):
            settings |= {"resize": "stretch", "resize_to": None}
        if not is_float(output):  # The scaling happens elsewhere, so the user must name it.
            return settings
        # Seven digits are all that float32 holds.
        return settings | {
            name: tuple(float(f"{value:.7g}") for value in values)
            for name, values in (("mean", self.mean), ("std", self.std))
        }

    def _resize(self, step: Any, size: Any, image: Any) -> None:
        if self.settings:
            raise self._refusal("a second Resize")
        if kind_of(step) == "Resize" and getattr(step, "max_size", None) is not None:
            raise self._refusal("Resize with max_size")
        mode = getattr(step.interpolation, "value", step.interpolation)
        if is_albumentation(step):
            if mode != 1:
                raise self._refusal("an interpolation other than cv2.INTER_LINEAR")
            mode = "opencv-bilinear"
        mode = Image.Resampling(mode).name.lower() if isinstance(mode, int) else mode
        if is_tensor(image) and mode == "nearest":
            raise self._refusal("Resize of a tensor with NEAREST, which is not NEAREST_EXACT")
        if is_tensor(image) and mode == "bilinear" and not step.antialias:
            mode = "opencv-bilinear"
        sides = np.ravel(size).tolist()
        self.settings = {
            "resize": "crop",
            "resize_to": sides[0] if len(sides) == 1 else tuple(sides),
            "filter": mode.removesuffix("-exact"),
        }

    def _crop(self) -> None:
        if not self.settings:
            raise self._refusal("CenterCrop with no Resize before it")
        self.is_cropped = True

    def _normalise(self, step: Any) -> None:
        mean, std = (
            np.array(each.tolist() if is_tensor(each) else each, float).ravel()
            for each in (step.mean, step.std)
        )
        self.mean, self.std = self.mean + mean * self.std, self.std * std

    def _refusal(self, what: str) -> SettingsError:
        return SettingsError(
            f"{self.title} has {what}. Serving cannot repeat that: it resizes once, and may then "
            "crop the centre. Give preprocess= a transform of that form, or a settings file."
        )


def as_planes(image: Any) -> np.ndarray:
    """CHW, from a tensor, an array or a Pillow image."""
    if is_tensor(image):
        return image.detach().cpu().float().numpy().reshape(-1, *image.shape[-2:])
    pixels = np.atleast_3d(np.asarray(image, np.float32))
    return pixels if pixels.shape[2] > 4 else pixels.transpose(2, 0, 1)


def is_float(image: Any) -> bool:
    return "float" in str(getattr(image, "dtype", ""))


def _is_grey(image: Any) -> bool:
    planes = as_planes(image)
    return bool((planes == planes[:1]).all())
