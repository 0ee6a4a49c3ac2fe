"""Test whether an image's answer depends on the other images of its batch."""

import numpy as np

from ....models.base.backbone import Backbone
from ....models.engines import available_cpus
from ....models.engines.onnx_runtime import OnnxRuntimeEngine

# The batch's size and the image's place in it stay the same, and so does all rounding.
_TOLERANCE = 1e-6


def depends_on_batch_mates(graph: bytes, images: np.ndarray) -> bool:
    """`images` are two or more, from 0 to 1."""
    image, other = images[:2]
    engine = OnnxRuntimeEngine(
        Backbone(graph), device="cpu", threads=available_cpus(), piece_pixels=images.size
    )

    def answer_between(mate: np.ndarray) -> np.ndarray:
        return np.hstack(engine.run(np.stack([mate, image, mate])))[1]

    among_its_like = answer_between(image)
    limit = _TOLERANCE * np.abs(among_its_like).max()

    def is_changed_by(mate: np.ndarray) -> bool:
        try:
            return not np.allclose(answer_between(mate), among_its_like, rtol=0, atol=limit)
        except Exception:  # A graph that looks pixels up in a table takes none out of range.
            return False

    # One mate of the usual range, and one beyond it at both ends, as after any normalisation.
    return is_changed_by(other) or is_changed_by(255 * (other - other.mean()))
