"""The forms in which a Python program holds an image, brought to those that decoding takes."""

import io
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import ExifTags, Image

from ..base.choices import MAX_PIXELS
from ..base.errors import ImageError, SettingsError
from .decoding import ImageInput, exif_orientation, not_pixels, read_picture


class OpenFile(Protocol):
    def read(self) -> bytes: ...


class Tensor(Protocol):
    """A torch tensor, named without importing torch."""

    def detach(self) -> Any: ...


AnyImage = ImageInput | bytearray | memoryview | str | os.PathLike[str] | OpenFile | Tensor


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    return torch is not None and isinstance(value, torch.Tensor)


def image_name(image: object) -> str | None:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    name = getattr(image, "name", None) if hasattr(image, "read") else None
    return name if isinstance(name, str) else None


def image_content(image: Any) -> ImageInput | ImageError:
    """The image as it is now: an iterator may put the next one into the same object.

    What is no image at all is passed on, for decoding to refuse.
    """
    if isinstance(image, str | os.PathLike):
        return _read_path(os.fspath(image))
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if is_tensor(image):
        return _from_tensor(image)
    if isinstance(image, np.ndarray):
        return _copy_array(image)
    if isinstance(image, Image.Image):
        return _copy_pillow(image)
    return _read_open_file(image) if hasattr(image, "read") else image


def _copy_array(pixels: np.ndarray) -> np.ndarray:
    # Decoding refuses a larger one by its shape alone.
    return pixels.copy() if pixels.size <= 4 * MAX_PIXELS else pixels


def _copy_pillow(image: Image.Image) -> Image.Image | ImageError:
    try:
        read_picture(image)  # Loads it within the limits, or says why it cannot.
    except ImageError as error:
        return error
    copied = image.copy()
    # Decoding also reads these, which copy() leaves behind.
    if tags := getattr(image, "tag_v2", None):
        levels = ExifTags.Base.BitsPerSample, ExifTags.Base.PhotometricInterpretation
        vars(copied)["tag_v2"] = {tag: tags.get(tag) for tag in levels}
    if (orientation := exif_orientation(image)) != exif_orientation(copied):
        copied.getexif()[ExifTags.Base.Orientation] = orientation
    return copied


def _read_path(path: str) -> bytes | ImageError:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        return ImageError(f"Cannot read {path}: {error.strerror}. Check the path.")
    except ValueError:  # It holds a NUL.
        return ImageError("This text is no path. Give a path, or the file's content as bytes.")


def _read_open_file(file: OpenFile) -> bytes | ImageError:
    if isinstance(file, io.TextIOBase):
        return ImageError('The file is open as text. Open it with open(path, "rb").')
    try:
        content = file.read()
    except (OSError, ValueError) as error:  # The second, if it is closed.
        return ImageError(f"Cannot read the open file ({error}). Open it again, or give its path.")
    return content or ImageError(
        "The open file is empty, or was read to its end before. If so, call seek(0) on it."
    )


def _from_tensor(tensor: Any) -> ImageInput | ImageError:
    dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    if dtype not in ("uint8", "uint16"):
        return ImageError(not_pixels(f"A tensor of {dtype}"))
    if len(shape) not in (2, 3):
        return ImageError(
            f"A tensor of shape {shape} is not one image. Give (channels, height, width), "
            "or use predict_batch() for many."
        )
    pixels = tensor.detach().cpu().numpy()
    # Channels come first in torch, unless only the last axis can be theirs.
    return _copy_array(pixels.transpose(1, 2, 0) if len(shape) == 3 and shape[0] <= 4 else pixels)


def check_many(images: Any) -> None:
    """A path, a file and a single image can be iterated too, over what are no images."""
    if isinstance(images, str | os.PathLike):
        raise SettingsError(
            f"predict_batch() takes many images, and got the one path {os.fspath(images)!r}. Use "
            "predict() for a file, and sorted(Path(folder).iterdir()) or score() for a folder."
        )
    axes, dtype = getattr(images, "ndim", None), str(getattr(images, "dtype", ""))
    # One value, or a row of numbers as np.fromfile gives. A row of paths is fine, or an empty one.
    is_flat = axes == 0 or (axes == 1 and re.search("int|float|bool", dtype) and len(images))
    # iter() would start a DataLoader's workers, so only what has no __iter__ is tried.
    many = (isinstance(images, Iterable) or np.iterable(images)) and not is_flat
    if not many or isinstance(images, bytes | bytearray | memoryview) or hasattr(images, "read"):
        raise SettingsError(
            f"predict_batch() got images={type(images).__name__}(…). Give a list of images, or "
            "use predict() for one."
        )
    shape = getattr(images, "shape", None) or ()
    channel_axes = (0, 2) if is_tensor(images) else (2,)
    if len(shape) == 2 or (len(shape) == 3 and any(shape[at] in (1, 3, 4) for at in channel_axes)):
        raise SettingsError(
            f"predict_batch() got an array of shape {tuple(shape)}, which is one image. Use "
            "predict(), or give a list of images."
        )
