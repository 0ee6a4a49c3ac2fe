"""Names for the arrays that pass between modules."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


class Activations(NamedTuple):
    """What the network computes for n images, short of its last layer."""

    features: Floats  # (n, d): the input of the last linear layer
    # (n, m): the mean of each channel of the earlier stages, and in a last column the final
    # stage's peak (each channel's highest value, averaged). m is 0 with no earlier stage.
    stages: Floats
