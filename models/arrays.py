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
    stages: Floats  # (n, m): pooled channels of the earlier stages; m may be 0
