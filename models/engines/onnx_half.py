"""A graph in half precision, with float32 still going in and coming out."""

import warnings

from ..base.choices import Precision
from ..base.errors import ModelError


def graph_in(precision: Precision, graph: bytes) -> bytes:
    if precision == "float32":
        return graph
    # Imported late: they cost time and memory that float32 has no need of.
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    try:
        with warnings.catch_warnings(action="ignore"):
            half = convert_float_to_float16(onnx.load_from_string(graph), keep_io_types=True)
        return half.SerializeToString()
    except Exception as error:  # the converter's errors share no narrower base
        raise ModelError(
            f"The network cannot be converted to float16 ({error}). Use --precision float32."
        ) from error
