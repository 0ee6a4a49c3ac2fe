"""TorchCP's split predictor with the LAC score.

It is optional, because TorchCP needs torchsort, which has to be compiled against the local torch:

    pip install --no-build-isolation torchsort  # with no GPU, keep nvcc off the PATH
    pip install torch_geometric && pip install --no-deps torchcp
"""

import torch

from laplace_serve.models.base.backbone import Bools, Floats, Ints

try:
    from torchcp.classification.predictor import SplitPredictor
    from torchcp.classification.score import LAC
except ImportError as error:
    IMPORT_FAILURE: str | None = str(error)
else:
    IMPORT_FAILURE = None


def lac_sets(validation: Floats, labels: Ints, test: Floats, coverage: float) -> Bools | None:
    """Set membership for the `test` logits, or None without TorchCP."""
    if IMPORT_FAILURE:
        return None
    predictor = SplitPredictor(LAC(), alpha=1 - coverage, device="cpu")
    predictor.calculate_threshold(torch.tensor(validation), torch.tensor(labels))
    return predictor.predict_with_logits(torch.tensor(test)).numpy().astype(bool)
