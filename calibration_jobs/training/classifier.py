"""Any network as one function from pixels between 0 and 1 to a logit for each class."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from ...models.base.errors import ModelError
from ...models.images.preprocessing import Preprocessing
from ..base.progress import progress
from ..sources.torch_source import scores_in
from .examples import Examples

Layer = nn.Linear | nn.Conv2d
# Small enough that there is nothing to unlearn, and not zero, so that checks can see the layer.
_NEW_HEAD_DEVIATION = 1e-3
_MOST_IMAGES = 5000
# For features scaled to a mean square of 1.
_PRIOR_PRECISION = 10.0


class Classifier(nn.Module):
    """If the network ends in a softmax or a sigmoid, the logits are read before it."""

    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network = network
        self.head_is_new = False
        self._statistics = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        example = torch.zeros(2, *preprocessing.shape)
        head = layers_in_order(network, example)[-1]
        self._head_name = next(name for name, module in network.named_modules() if module is head)
        with evaluating(network):
            logits, scores = self._run(example)
        self._gives_probabilities = logits.shape == scores.shape and any(
            torch.allclose(scores, closed) for closed in (logits.softmax(dim=1), logits.sigmoid())
        )

    @property
    def head(self) -> Layer:
        head = self.network.get_submodule(self._head_name)
        assert isinstance(head, Layer)
        return head

    @property
    def class_count(self) -> int:
        return max(len(self.head.weight), 2)

    def replace_head(self, class_count: int) -> None:
        # A binary network keeps its single logit: a sigmoid may follow it.
        count = len(self.head.weight) if class_count == self.class_count else class_count
        weight = _NEW_HEAD_DEVIATION * torch.randn(count, *self.head.weight.shape[1:])
        self._set_head(weight, torch.zeros(count))
        self.head_is_new = True

    def select_outputs(self, rows: list[int]) -> None:
        weight, bias = self.head.weight, self.head.bias
        self._set_head(weight[rows], None if bias is None else bias[rows])

    def _set_head(self, weight: Tensor, bias: Tensor | None) -> None:
        self.head.weight = nn.Parameter(weight.detach())
        if self.head.bias is not None and bias is not None:
            self.head.bias = nn.Parameter(bias.detach())

    def forward(self, pixels: Tensor) -> Tensor:
        mean, std = (values.to(pixels.device).view(-1, 1, 1) for values in self._statistics)
        of_head, of_network = self._run((pixels - mean) / std)
        return _as_class_logits(of_head if self._gives_probabilities else of_network)

    def _run(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs: list[Tensor] = []
        # A copy, since the next layer may work in place.
        with self.head.register_forward_hook(lambda *call: outputs.append(call[-1].clone())):
            # Some networks return more while they train than the one tensor that was chosen.
            scores = scores_in(self.network(inputs), len(self.head.weight))
        return outputs[-1].reshape(len(inputs), -1), scores.reshape(len(inputs), -1)


def initialise_head(
    classifier: Classifier, examples: Examples, batch_size: int, device: str
) -> None:
    """First weights for a new last layer on a trained body: logistic regression on its features.

    From random ones, a small data set has too few steps to learn it, and its errors disturb the
    body.
    """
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
        logits = _as_class_logits(nn.functional.linear(features, weight, bias))
        penalty = _PRIOR_PRECISION * weight.square().sum() + bias.square().sum()
        value = nn.functional.cross_entropy(logits, labels) + penalty / (2 * len(labels))
        value.backward()
        return value

    search.step(loss)
    return weight.detach(), bias.detach()


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Evaluation mode with no gradients. Each module gets its own mode back."""
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def layers_in_order(network: nn.Module, example: Tensor) -> list[Layer]:
    """Each layer that runs, placed by its last call."""
    calls: list[Layer] = []
    with ExitStack() as hooks, evaluating(network):
        for module in network.modules():
            # TorchScript modules are of another class, and take no hooks.
            if isinstance(module, Layer):
                hooks.enter_context(module.register_forward_hook(lambda *a: calls.append(a[0])))
        network(example)
    if not calls:
        raise ModelError(
            "The network runs no torch.nn.Linear or Conv2d, so its last layer cannot be found. "
            "Give it as a plain torch module, not as TorchScript."
        )
    return list(dict.fromkeys(reversed(calls)))[::-1]


def centred(logits: Tensor) -> Tensor:
    """A softmax ignores the mean of a row, and a closing log-softmax changes only that."""
    return logits - logits.mean(dim=1, keepdim=True) if logits.shape[1] > 1 else logits


def _as_class_logits(logits: Tensor) -> Tensor:
    """A single logit f becomes [0, f]."""
    return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
