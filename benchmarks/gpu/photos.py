"""Made-up JPEG files that take as long to decode as photos of their size."""

from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 256
_QUALITY = 75
_SLOPE = 1.2  # A photo's amplitudes fall with the frequency to about this power.


def write_photos(folder: Path, count: int) -> list[Path]:
    rng = np.random.default_rng(0)
    frequencies = np.hypot(np.fft.fftfreq(SIDE)[:, None], np.fft.rfftfreq(SIDE))
    amplitudes = np.maximum(frequencies, 1 / SIDE) ** -_SLOPE
    files = [folder / f"{index:04d}.jpg" for index in range(count)]
    folder.mkdir()
    for file in files:
        planes = np.fft.irfft2(amplitudes * np.exp(2j * np.pi * rng.random((2, *amplitudes.shape))))
        light, tint = planes[..., None] / planes.std()
        pixels = rng.normal(120, 25, 3) + rng.uniform(25, 65) * light + rng.normal(0, 12, 3) * tint
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, quality=_QUALITY)
    return files
