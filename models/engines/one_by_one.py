"""One image a call, for a graph in which the images of a batch would change each other's answers.

`fit` ties such a graph to a batch of one, which every engine obeys. Bundles of release 0.1.0 have
no such tie, so the usual cause is looked for at load too.
"""

import numpy as np

from ..base.arrays import Activations, Floats
from .base import Engine


def quantises_dynamically(graph: bytes) -> bool:
    """Such operators take their scale from the range of the whole batch."""
    return b"DynamicQuantize" in graph  # Parsing would cost a second copy of the weights.


class OneByOneEngine:
    def __init__(self, batched: Engine) -> None:
        self.name, self.device, self.precision = batched.name, batched.device, batched.precision
        self.batched = batched

    def run(self, pixels: Floats) -> Activations:
        answers = [self.batched.run(image[None]) for image in pixels]
        return Activations(*map(np.concatenate, zip(*answers, strict=True)))
