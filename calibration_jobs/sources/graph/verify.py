"""Check that a backbone and its last layer give the source's answers, in any batch."""

import numpy as np
from onnx import TensorProto

from ....models.base.backbone import Backbone
from ....models.base.errors import ModelError
from ....models.engines import available_cpus
from ....models.engines.onnx_runtime import OnnxRuntimeEngine
from .dataflow import Dataflow, attribute
from .head import FINAL_OPS, GraphHead
from .trial_run import TrialRun

_EXPORT_IN_EVAL_MODE = "Export the model in evaluation mode, so that it ends at its logits."
# The batch's size and the image's place in it stay the same, and so does all rounding.
_BATCH_TOLERANCE = 1e-6


def tolerance_for(flow: Dataflow) -> float:
    """Relative to the logits: taps change which nodes are fused, and so how they round."""
    is_coarse = any(
        tensor.data_type == TensorProto.FLOAT16 for tensor in flow.initializers.values()
    ) or any(
        "quantize" in node.op_type.lower() or attribute(node, "to") == TensorProto.FLOAT16
        for node in flow.nodes
    )
    return 2e-2 if is_coarse else 2e-4


def check_answers(head: GraphHead, trial: TrialRun) -> None:
    """Stop unless the source gives one finite row of class scores an image."""
    logits, output = trial.values[head.logits], trial.values[head.output]
    count = len(head.last_layer.weight)
    if logits.shape[1] != count:
        raise ModelError(
            f"The model gives {logits.shape[1]} values an image from a last layer of {count}, so "
            "it scores positions, as a segmenter or detector does. Only a classifier of whole "
            "images can be calibrated."
        )
    if not np.isfinite(logits).all():
        raise ModelError(
            "The model's logits are not finite on test images. Check its weights for NaN; "
            "if it is float16, export it in float32."
        )
    expected = FINAL_OPS[head.final_op](logits.astype(np.float64))
    if head.final_op == "LogSoftmax":  # The tolerances are for probabilities.
        output, expected = np.exp(output), np.exp(expected)
    if not np.allclose(output, expected, rtol=5e-3, atol=5e-3):
        raise ModelError(
            f"The model's output {head.output!r} is not the {head.final_op or 'value'} of each "
            "image's logits. Check the axis and type of its last nodes, or export it so that it "
            "ends at its logits."
        )


def check_backbone(graph: bytes, head: GraphHead, trial: TrialRun, tolerance: float) -> None:
    """Compare before the final op, where a saturated softmax cannot hide a difference."""
    engine = _engine(graph, trial.pixels)
    try:
        # In other batches than the source's, to expose a graph that mixes its images.
        parts = [engine.run(pixels) for pixels in (trial.pixels[:1], trial.pixels[1:4])]
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise ModelError(
            f"The model does not run without its last layer: {error}. {_EXPORT_IN_EVAL_MODE}"
        ) from error
    if [(len(part.features), len(part.stages)) for part in parts] != [(1, 1), (3, 3)]:
        raise ModelError(
            "The model's last layer does not take one feature vector an image. Export it with "
            "the pooling before that layer."
        )
    features = np.concatenate([part.features for part in parts]).astype(np.float64)
    expected = trial.values[head.logits][:4].astype(np.float64)
    difference = np.abs(head.last_layer.logits(features) - expected).max()
    # The terms of a sum set its rounding error, even where they cancel.
    terms = np.sqrt(features**2 @ head.last_layer.weight.T.astype(np.float64) ** 2)
    if not difference <= tolerance * max(np.abs(expected).max(), terms.max()):
        raise ModelError(
            f"The last layer that was found does not reproduce the model's logits: they differ "
            f"by up to {difference:.3g}. The model may be random, mix the images of a batch, or "
            f"rearrange its logits. {_EXPORT_IN_EVAL_MODE}"
        )


def depends_on_batch(graph: bytes, images: np.ndarray) -> bool:
    """Whether an image's output depends on the rest of its batch. Takes two or more, in 0–1."""
    image, other = images[:2]
    engine = _engine(graph, images)

    def output_beside(neighbour: np.ndarray) -> np.ndarray:
        return np.hstack(engine.run(np.stack([neighbour, image, neighbour])))[1]

    expected = output_beside(image)
    limit = _BATCH_TOLERANCE * np.abs(expected).max()

    def is_changed_by(neighbour: np.ndarray) -> bool:
        try:
            return not np.allclose(output_beside(neighbour), expected, rtol=0, atol=limit)
        except Exception:  # A graph that looks pixels up in a table takes none out of range.
            return False

    # One image of the usual range, and one beyond it at both ends, as after any normalisation.
    return is_changed_by(other) or is_changed_by(255 * (other - other.mean()))


def _engine(graph: bytes, images: np.ndarray) -> OnnxRuntimeEngine:
    return OnnxRuntimeEngine(
        Backbone(graph), device="cpu", threads=available_cpus(), piece_pixels=images.size
    )
