"""From an image to the network's input, by the rule that the network was trained with."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..base.backbone import Floats, Normalisation, per_channel
from ..base.choices import MAX_PIXELS
from ..base.errors import SettingsError
from ..io.text import check_keys, read_settings_file
from .decoding import HighDepthImage, ImageInput, is_rgb_png, read_picture, small_plain_png
from .memory import Claim
from .reasons import measure_levels, measure_pixels
from .resizing import Filter, Span, resize_window, resizing_bytes

_Side = Annotated[int, Field(ge=1, le=16384)]

_EXPECTED = {
    "size": "a number of pixels from 1 to 16384, HEIGHTxWIDTH or [height, width]",
    "resize_to": "the shorter side in pixels from 1 to 16384, HEIGHTxWIDTH or [height, width]",
    "mean": "one number or one for each channel, such as [0.485, 0.456, 0.406]",
    "std": "one number or one for each channel, such as [0.229, 0.224, 0.225]",
    "pad": "one number from 0 to 1, or one for each channel",
    "intensity_range": "[black, white], such as [0, 4095]",
    "reduced_jpeg": "true or false",
}


class Preprocessing(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    size: tuple[_Side, _Side]  # height, width
    resize: Literal["stretch", "crop", "letterbox"] = "stretch"
    # Before the centre crop: the shorter side, or (height, width). None just covers `size`.
    resize_to: _Side | tuple[_Side, _Side] | None = None
    filter: Filter = "bilinear"
    # An odd margin is halved by round() in torchvision and timm, and by // in Hugging Face.
    crop_rounding: Literal["round", "floor"] = "round"
    channels: Literal["rgb", "bgr", "gray"] = "rgb"
    # These three are on the 0–1 scale: one value, or one for each of the network's channels.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    pad: tuple[float, ...] = (0.0,)
    # The values that become 0 and 1 in images of more than 8 bits.
    intensity_range: tuple[float, float] | None = None
    # Decode a large JPEG at a half, quarter or eighth of its size. That changes pixels a little.
    reduced_jpeg: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return (1 if self.channels == "gray" else 3, *self.size)

    @property
    def normalisation(self) -> Normalisation:
        return Normalisation(self.mean, self.std, self.channels == "bgr")

    def prepare(self, image: ImageInput, *, max_pixels: int = MAX_PIXELS) -> NDArray[np.float32]:
        """The network's input for one image, CHW."""
        return self.network_input(self.decode(image, max_pixels=max_pixels)[None])[0]

    def decode(
        self, image: ImageInput, *, max_pixels: int = MAX_PIXELS, claim: Claim | None = None
    ) -> np.ndarray:
        """One image for `gather`: uint8 HWC where that is all it takes, else the network's input.

        Each NumPy call hands the GIL to another thread, so those are left to the batch.
        """
        height, width = self.size
        if (
            isinstance(image, bytes)
            and is_rgb_png(image, width, height)
            and self.channels != "gray"
            and self._resized_size(width, height) == self.size
            and (plain := small_plain_png(image, max_pixels))
        ):  # At 32 px, finding that nothing is left to do would add half to the time.
            return np.frombuffer(plain.tobytes(), np.uint8).reshape(height, width, 3)
        window, rows, columns = self._window(image, max_pixels, claim)
        if window.dtype == np.uint8 and window.shape == (*self.size, self.shape[0]):
            return np.ascontiguousarray(window)
        if window.dtype == np.uint8 and window.shape == (*self.size, 1):
            return np.dstack([window] * 3)  # Or one grey photo would make its whole batch float32.
        return self.normalise(self._placed(window, rows, columns))

    def gather(self, decoded: Sequence[np.ndarray]) -> np.ndarray:
        """A batch of what `decode` gave: uint8 NHWC if all of it is, else the network's input."""
        if any(each.dtype != np.uint8 for each in decoded):
            return np.concatenate([self.network_input(each[None]) for each in decoded])
        levels = np.frombuffer(b"".join(each.data for each in decoded), np.uint8)
        return levels.reshape(len(decoded), *self.size, -1)

    def network_input(self, batch: np.ndarray) -> NDArray[np.float32]:
        """NCHW, from what `gather` gave."""
        return self.normalisation.apply(batch) if batch.dtype == np.uint8 else batch

    def scaled(self, image: ImageInput) -> NDArray[np.float32]:
        """The image at the network's size and in its channel order, CHW in 0–1."""
        return self._placed(*self._window(image))

    def unpadded(self, image: ImageInput) -> NDArray[np.float32]:
        """What `scaled` gives, without the bars of a letterbox."""
        window, rows, columns = self._window(image)
        pixels = self._placed(window, rows, columns)
        return pixels[:, rows.target, columns.target] if self.resize == "letterbox" else pixels

    def pixel_statistics(self, batch: np.ndarray) -> Floats:
        """Of what `gather` or `network_input` gave, with the same result."""
        pad = self.pad if self.resize == "letterbox" else None
        if batch.dtype != np.uint8:
            return measure_pixels(batch, self.mean, self.std, pad)
        if pad is None:
            return measure_levels(batch, self.normalisation)
        return self.pixel_statistics(self.normalisation.apply(batch))

    def normalise(self, pixels: np.ndarray) -> NDArray[np.float32]:
        """(pixels − mean) / std for CHW or NCHW, in a new array."""
        centred = np.subtract(pixels, per_channel(self.mean), dtype=np.float32)
        centred /= per_channel(self.std)
        return centred

    def describe(self) -> str:
        size = "{}x{}".format(*self.size)
        if self.resize != "crop":
            steps = [f"{self.resize} to {size} ({self.filter})"]
        else:
            if isinstance(self.resize_to, tuple):
                resize = "resize to {}x{}".format(*self.resize_to)
            else:
                resize = (
                    f"shorter side to {self.resize_to}" if self.resize_to else "resize to cover"
                )
            rounding = " (floor)" if self.crop_rounding == "floor" else ""
            steps = [f"{resize} ({self.filter})", f"centre crop {size}{rounding}"]
        if self.reduced_jpeg:
            steps.insert(0, "reduced JPEG decoding")
        if self.resize == "letterbox" or any(self.pad):
            steps.append(f"pad {_listed(self.pad)}")
        if self.intensity_range:
            steps.append("intensities {:g} to {:g}".format(*self.intensity_range))
        channels = "gray" if self.channels == "gray" else self.channels.upper()
        return ", ".join(
            [*steps, channels, f"mean {_listed(self.mean)}", f"std {_listed(self.std)}"]
        )

    def _window(
        self, image: ImageInput, max_pixels: int = MAX_PIXELS, claim: Claim | None = None
    ) -> tuple[np.ndarray, Span, Span]:
        """The resized pixels that reach the network, HWC in uint8 or in 0–1, and their place."""
        height, width = self.size
        if (
            isinstance(image, np.ndarray)
            and (image.dtype, image.shape, self.shape[0]) == (np.uint8, (height, width, 3), 3)
            and self._resized_size(width, height) == self.size
            and width * height <= max_pixels
        ):  # Pillow would only copy it twice.
            return image, *self._spans(width, height)
        with claim or Claim() as claim:  # Around a call, so that the picture is freed first.
            return self._decoded_window(image, max_pixels, claim)

    def _decoded_window(
        self, image: ImageInput, max_pixels: int, claim: Claim
    ) -> tuple[np.ndarray, Span, Span]:
        def reserve(width: int, height: int, size: int) -> None:
            side = max(self._resized_size(1, 1))
            resizing = resizing_bytes(width, height, side, self.filter, self.reduced_jpeg)
            claim.reserve(size + resizing + width * height * (self.channels == "gray"))

        picture, reduction = read_picture(
            image,
            self._resized_size if self.reduced_jpeg else None,
            max_pixels=max_pixels,
            deep_colour=self.intensity_range is not None,
            reserve=reserve,
        )
        if isinstance(picture, HighDepthImage):
            rows, columns = self._spans(*picture.planes[0].size)
            return self._deep_window(picture, rows, columns), rows, columns
        if self.channels == "gray" and picture.mode != "L":
            picture = picture.convert("L")
        full_size, box = reduction or (picture.size, None)
        rows, columns = self._spans(*full_size)
        return resize_window(picture, rows, columns, self.filter, box), rows, columns

    def _placed(self, window: np.ndarray, rows: Span, columns: Span) -> NDArray[np.float32]:
        planes = window.transpose(2, 0, 1)[:: -1 if self.channels == "bgr" else 1]
        pixels = covered = np.empty(self.shape, np.float32)
        if planes.shape[1:] != self.size:
            pixels[:] = per_channel(self.pad)
            covered = pixels[:, rows.target, columns.target]
        covered[:] = planes  # One grey plane fills all three channels.
        if window.dtype == np.uint8:
            covered /= 255
        return pixels

    def _deep_window(self, picture: HighDepthImage, rows: Span, columns: Span) -> np.ndarray:
        planes = picture.unit_planes(self.intensity_range)
        window = np.dstack([resize_window(plane, rows, columns, self.filter) for plane in planes])
        if self.channels == "gray" and len(planes) == 3:
            window = window @ np.array([[0.299], [0.587], [0.114]], np.float32)  # as Pillow's L
        return window.clip(0, 1)  # Bicubic and Lanczos overshoot.

    def _spans(self, width: int, height: int) -> tuple[Span, Span]:
        rows, columns = map(self._centred, self._resized_size(width, height), self.size)
        return rows, columns

    def _resized_size(self, width: int, height: int) -> tuple[int, int]:
        if self.resize == "stretch":
            return self.size
        if self.resize == "letterbox":
            scale = min(self.size[0] / height, self.size[1] / width)
            return max(round(height * scale), 1), max(round(width * scale), 1)
        if isinstance(self.resize_to, tuple):
            return self.resize_to
        least_height, least_width = (self.resize_to,) * 2 if self.resize_to else self.size
        # The longer side is rounded down, as in torchvision.
        if least_height * width >= least_width * height:
            return least_height, least_height * width // height
        return least_width * height // width, least_width

    def _centred(self, resized: int, length: int) -> Span:
        margin = resized - length
        if self.resize == "crop" and self.crop_rounding == "floor":
            return Span(resized, margin // 2, length)
        return Span(resized, round(margin / 2) if margin > 0 else -(-margin // 2), length)

    @field_validator("size", "resize_to", mode="before")
    @classmethod
    def _sides(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str) and len(sides := re.split("[xX×]", value)) == 2:
            return tuple(sides)
        is_one_number = isinstance(value, int | float | str | np.integer) and value is not True
        return (value, value) if is_one_number and info.field_name == "size" else value

    @field_validator("mean", "std", "pad", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        if isinstance(value, str):  # As pasted from Python or a command line: (0.5, 0.4, 0.3).
            return value.strip("()[], ").split(",")
        return (value,) if isinstance(value, int | float | np.number) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, values in (("mean", self.mean), ("std", self.std), ("pad", self.pad)):
            if len(values) not in (1, self.shape[0]):
                needed = "one" if self.channels == "gray" else "one or three"
                raise ValueError(
                    f"{name} has {len(values)} values, but channels is {self.channels}: "
                    f"give {needed}"
                )
        if min(self.std) < 1e-8:
            raise ValueError("std must be above 0; for no normalisation, give mean 0 and std 1")
        if max(map(abs, self.mean + self.std)) > 1:
            raise ValueError(
                "mean and std apply to pixels scaled to 0-1, but these look like the 0-255 scale. "
                f"If so, divide both by 255: mean {_listed(self.mean, 255)} and "
                f"std {_listed(self.std, 255)}"
            )
        if not all(0 <= value <= 1 for value in self.pad):
            raise ValueError("pad goes from 0 (black) to 1 (white): divide a 0-255 level by 255")
        if self.resize_to is not None and self.resize != "crop":
            raise ValueError(
                f"resize_to is the size before a centre crop, but resize is {self.resize}: "
                "set resize to crop, or leave resize_to out"
            )
        if self.intensity_range and self.intensity_range[0] >= self.intensity_range[1]:
            raise ValueError("intensity_range must rise from black to white, such as [0, 4095]")
        if self.reduced_jpeg and self.filter in ("nearest", "opencv-bilinear"):
            raise ValueError(
                f"reduced JPEG decoding averages pixels, and the filter {self.filter} does not, so "
                "the network would see smoother images than in training: "
                "fit with --no-reduced-jpeg"
            )
        return self


def read_preprocessing_file(path: str | Path) -> dict[str, Any]:
    """The settings in a --preprocess file, which may give only some of them."""
    return read_settings_file(path, keys=list(Preprocessing.model_fields))


def build_preprocessing(settings: dict[str, Any]) -> Preprocessing:
    """Check the settings, and name every fault in one SettingsError."""
    check_keys(settings, list(Preprocessing.model_fields), where="The preprocessing")
    try:
        return Preprocessing.model_validate(settings)
    except ValidationError as error:
        faults = dict.fromkeys(_explain(fault, settings) for fault in error.errors())
        raise SettingsError(f"The preprocessing is wrong: {'; '.join(faults)}.") from None


def _explain(fault: Any, settings: dict[str, Any]) -> str:
    if not fault["loc"]:
        return str(fault["ctx"]["error"])
    name = fault["loc"][0]
    if name not in settings:
        return f"{name} is missing (give --{name}, or set it in the --preprocess file)"
    expected = _EXPECTED.get(name) or fault["ctx"]["expected"]
    return f"{name} is {settings[name]!r}, but must be {expected}"


def _listed(values: tuple[float, ...], divisor: float = 1) -> str:
    return ",".join(f"{value / divisor:.6g}" for value in values)
