"""From 8-bit pixels to the network's input. A GPU does the same sums, on a quarter of the bytes."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Normalisation(NamedTuple):
    mean: tuple[float, ...]  # in the network's channel order, as is `std`
    std: tuple[float, ...]
    is_bgr: bool = False

    def apply(self, levels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """From NHWC in RGB order to NCHW."""
        planes = levels.transpose(0, 3, 1, 2)[:, :: -1 if self.is_bgr else 1]
        pixels = planes.astype(np.float32, order="C")
        pixels /= 255
        pixels -= per_channel(self.mean)
        pixels /= per_channel(self.std)
        return pixels


@lru_cache(256)
def per_channel(values: tuple[float, ...]) -> NDArray[np.float32]:
    array = np.array(values, np.float32).reshape(-1, 1, 1)
    array.flags.writeable = False
    return array
