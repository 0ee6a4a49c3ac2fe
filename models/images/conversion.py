"""Decoded pixels of any mode or depth, brought to what an image viewer shows."""

import io
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ..base.errors import ImageError

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class HighDepthImage(NamedTuple):
    """A picture of more than 8 bits a sample, for which Pillow has no colour mode."""

    planes: list[Image.Image]  # grey, or red, green and blue, in mode F with the file's values
    white: float  # the value that a viewer shows as white

    def unit_planes(self, intensity_range: tuple[float, float] | None) -> list[Image.Image]:
        """The planes with the range, or else black to white, mapped to 0–1 and clipped."""
        low, high = intensity_range or (0.0, self.white)
        planes = []
        for plane in self.planes:
            values = np.asarray(plane)
            if intensity_range is None:
                self._check_displayable(values)
            planes.append(Image.fromarray(((values - low) / (high - low)).clip(0, 1)))
        return planes

    def to_8_bits(self) -> Image.Image:
        levels = [np.rint(np.asarray(plane) * 255) for plane in self.unit_planes(None)]
        bands = [Image.fromarray(band.astype(np.uint8)) for band in levels]
        return bands[0] if len(bands) == 1 else Image.merge("RGB", bands)

    def _check_displayable(self, values: np.ndarray) -> None:
        # Float images overshoot a little after filtering. More than that is another scale.
        low, high = values.min(), values.max()
        if low < -0.5 or high > self.white + 1:
            raise ImageError(
                f"The image has values from {low:g} to {high:g}, where 0 to {self.white:g} was "
                "expected. Rescale it, or fit with intensity_range in the --preprocess file."
            )


# Upright and opaque. A Pillow image here has mode L or RGB.
DecodedImage = Image.Image | HighDepthImage


def is_high_depth(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def from_pillow(image: Image.Image, orientation: int | None = None) -> DecodedImage:
    """The picture in a loaded image, which is left unchanged and may itself be returned."""
    picture = _deep_grey(image) if is_high_depth(image) else _opaque_8_bits(image)
    return upright(picture, exif_orientation(image) if orientation is None else orientation)


def from_samples(samples: np.ndarray, white: float | None = None) -> DecodedImage:
    """The picture in an HW or HWC array of grey or RGB, each with or without alpha."""
    samples = np.atleast_3d(samples)
    if samples.dtype == np.uint8:
        return _opaque_8_bits(
            Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
        )
    white = white or white_level(samples.dtype)
    values = samples.astype(np.float32)
    if not np.isfinite(values).all():
        raise ImageError("The image has NaN or infinite values. Replace them with numbers.")
    if values.shape[2] in (2, 4):
        alpha = (values[..., -1:] / white).clip(0, 1)
        values = values[..., :-1] * alpha + white * (1 - alpha)
    return HighDepthImage([Image.fromarray(plane) for plane in values.transpose(2, 0, 1)], white)


def white_level(dtype: np.dtype) -> float:
    # Pillow holds 16-bit samples of some formats as 32-bit integers.
    return 1.0 if dtype.kind == "f" else 255.0 if dtype.itemsize == 1 else 65535.0


def exif_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A damaged block fails in many ways, and must not cost a good picture.
        return 1


def upright(picture: DecodedImage, orientation: int) -> DecodedImage:
    # Not ImageOps.exif_transpose: it writes the block again, which fails on damaged ones.
    turn = _UPRIGHT.get(orientation)
    if turn is None:
        return picture
    if isinstance(picture, HighDepthImage):
        return picture._replace(planes=[plane.transpose(turn) for plane in picture.planes])
    return picture.transpose(turn)


def _deep_grey(image: Image.Image) -> DecodedImage:
    samples = np.asarray(image)
    white = white_level(samples.dtype)
    tiff_tags = getattr(image, "tag_v2", {})
    if tiff_tags.get(ExifTags.Base.BitsPerSample) == (12,):
        white = 4095.0
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        samples = white - samples  # "Zero is white", which Pillow undoes only up to 8 bits.
    if "transparency" in image.info:
        samples = np.where(samples == image.info["transparency"], white, samples)
    return from_samples(samples, white)


def _opaque_8_bits(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        mode = "LA" if image.mode == "La" else "RGBA"
        with_alpha = image if image.mode == mode else image.convert(mode)  # That would copy it.
        page = Image.new("RGB", image.size, "white")
        page.paste(with_alpha, mask=with_alpha)
        return page
    if image.mode in ("L", "RGB"):
        return image
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _cmyk_to_rgb(image)
    return image.convert("L" if image.mode == "1" else "RGB")


def _cmyk_to_rgb(image: Image.Image) -> Image.Image:
    """Inks have no colour without their profile. RGB profiles are ignored, as in training."""
    from PIL import ImageCms

    try:
        profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB")
    except ImageCms.PyCMSError:
        converted = None
    return converted or image.convert("RGB")
