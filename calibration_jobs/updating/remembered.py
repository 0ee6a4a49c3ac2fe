"""The examples that taught a bundle's heads, so that the next update can learn from all of them.

Each update starts again from the network's own layer, with these beside the new labels. An image
that comes again replaces its earlier self, so no label is forgotten and none counts twice.
"""

from typing import NamedTuple

import numpy as np
import safetensors.numpy

from ...models.base.arrays import Floats, Ints
from ...models.bundle.bundle import Bundle
from ...models.head.update import same_pictures
from ..base.rows import concatenate, select

# Four bits a value keep a head of 200 labels on a ResNet-50 under a megabyte. The steps are finest
# at the low end, where most activations lie.
_TOP = 15


class Remembered(NamedTuple):
    features: Floats
    stages: Floats
    pixels: Floats  # the pixel statistics, by which an image is known again
    labels: Ints

    def and_those_of(self, earlier: "Remembered | None") -> "Remembered":
        """These, and then the earlier ones that are not among them."""
        if earlier is None:
            return self
        kept = same_pictures(earlier.pixels, self.pixels) < 0
        return concatenate([self, select(earlier, kept)])


def recall(bundle: Bundle, source: str) -> Remembered | None:
    """Those of this source's head, or with no source of the bundle's own."""
    stored = _arrays(bundle)
    if (codes := stored.get(f"{source}/codes")) is None:
        return None
    low, span = stored[f"{source}/ranges"]
    steps = np.stack([codes >> 4, codes & _TOP], axis=2).reshape(len(codes), -1)[:, : len(low)]
    values = low + span * np.square(steps / np.float32(_TOP))
    features, stages = np.hsplit(values, [bundle.head.fit.layer.weight.shape[1]])
    return Remembered(features, stages, stored[f"{source}/pixels"], stored[f"{source}/labels"])


def remember(bundle: Bundle, source: str, examples: Remembered) -> bytes:
    """The bundle's file of examples, with these as the source's."""
    values = np.hstack([examples.features, examples.stages])
    low, span = values.min(axis=0), np.ptp(values, axis=0)
    steps = np.rint(_TOP * np.sqrt((values - low) / np.where(span > 0, span, 1))).astype(np.uint8)
    steps = np.pad(steps, [(0, 0), (0, len(low) % 2)])
    own = {
        "codes": steps[:, ::2] << 4 | steps[:, 1::2],
        "ranges": np.array([low, span], np.float32),
        "pixels": examples.pixels,
        "labels": examples.labels,
    }
    named = {f"{source}/{name}": np.ascontiguousarray(array) for name, array in own.items()}
    return safetensors.numpy.save(_arrays(bundle) | named)


def _arrays(bundle: Bundle) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(bundle.examples) if bundle.examples else {}
