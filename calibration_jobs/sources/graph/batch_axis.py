"""Undo the batch size that an export wrote into its Reshape constants."""

import numpy as np
import onnx

from .dataflow import Additions, Dataflow


def freed_reshapes(flow: Dataflow, features: str, batch: int) -> list[onnx.NodeProto]:
    """Replacements that let the first axis follow the input.

    That the first axis is the batch is a guess, which the caller has to verify.
    """
    new = Additions("batch")
    for node in flow.varying_nodes(features):
        if node.op_type != "Reshape" or not flow.is_constant(node.input[1]):
            continue
        first, *rest = flow.constant(node.input[1]).tolist() or [0]
        if first <= 0 or first % batch:
            continue
        # Only one axis may be inferred (-1); 0 copies the size from the input.
        target = new.constant([0 if -1 in rest else -1, *rest], np.int64)
        new.add("Reshape", node.input[0], target, output=node.output[0])
    return new.nodes
