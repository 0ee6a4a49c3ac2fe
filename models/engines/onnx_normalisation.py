"""`Normalisation.apply` as an ONNX graph, so that a GPU can run it."""

import numpy as np

from ..base.backbone import INPUT
from ..images.normalisation import Normalisation, per_channel

LEVELS = "levels"


def normalisation_graph(normalisation: Normalisation) -> bytes:
    from onnx import TensorProto, helper, numpy_helper  # A CPU has no need of it.

    constants: dict[str, np.ndarray] = {
        "white": np.array(255, np.float32),
        "mean": per_channel(normalisation.mean),
        "std": per_channel(normalisation.std),
    }
    steps = [("Cast", [], {"to": TensorProto.FLOAT}), ("Transpose", [], {"perm": [0, 3, 1, 2]})]
    if normalisation.is_bgr:
        constants["order"] = np.array([2, 1, 0], np.int64)
        steps.append(("Gather", ["order"], {"axis": 1}))
    steps += [("Div", ["white"], {}), ("Sub", ["mean"], {}), ("Div", ["std"], {})]
    names = [LEVELS, *(f"step_{number}" for number in range(1, len(steps))), INPUT]
    graph = helper.make_graph(
        [
            helper.make_node(operator, [names[number], *inputs], [names[number + 1]], **attributes)
            for number, (operator, inputs, attributes) in enumerate(steps)
        ],
        "normalisation",
        [helper.make_tensor_value_info(LEVELS, TensorProto.UINT8, list("nhwc"))],
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, [None] * 4)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()
