"""First weights for a new last layer on a trained body: logistic regression on its features.

From random ones, a small data set has too few steps to learn it, and its errors disturb the body.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from ..base.progress import progress
from .classifier import Classifier, as_class_logits
from .examples import Examples
from .layers import evaluating

_MOST_IMAGES = 5000
# For features scaled to a mean square of 1.
_PRIOR_PRECISION = 10.0


def initialise_head(
    classifier: Classifier, examples: Examples, batch_size: int, device: str
) -> None:
    rows = torch.randperm(len(examples))[:_MOST_IMAGES]
    batches = rows.tensor_split(math.ceil(len(rows) / batch_size))
    head, pieces = classifier.to(device).head, []

    def pixels(description: str) -> Iterator[Tensor]:
        with progress(description, len(rows)) as advance:
            for batch in batches:
                yield examples.batch(batch.numpy(), device)[0]
                advance(len(batch))

    # The steps use the statistics of these images. A short run would not catch up with them.
    update_bn(pixels("Measuring batch norm's statistics"), classifier)
    with (
        head.register_forward_pre_hook(lambda _, inputs: pieces.append(inputs[0].flatten(1).cpu())),
        evaluating(classifier),
    ):
        for batch in pixels("Fitting the new last layer"):
            classifier(batch)
    features = torch.cat(pieces)
    centre = features.mean(dim=0) * (head.bias is not None)
    scale = (features - centre).square().mean().sqrt().clamp(min=1e-12)
    labels = torch.from_numpy(examples.labels)[rows]
    weight, bias = _regress((features - centre) / scale, labels, len(head.weight))
    with torch.no_grad():
        head.weight.copy_((weight / scale).view_as(head.weight))
        if head.bias is not None:
            head.bias.copy_(bias - weight / scale @ centre)


def _regress(features: Tensor, labels: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
    weight = torch.zeros(outputs, features.shape[1], requires_grad=True)
    bias = torch.zeros(outputs, requires_grad=True)
    search = torch.optim.LBFGS(
        [weight, bias], 1, 100, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        search.zero_grad()
        logits = as_class_logits(nn.functional.linear(features, weight, bias))
        penalty = _PRIOR_PRECISION * weight.square().sum() + bias.square().sum()
        value = nn.functional.cross_entropy(logits, labels) + penalty / (2 * len(labels))
        value.backward()
        return value

    search.step(loss)
    return weight.detach(), bias.detach()
