"""Any network as one function from pixels between 0 and 1 to a logit for each class."""

import torch
from torch import Tensor, nn

from ...models.images.preprocessing import Preprocessing
from ..sources.export import scores_in
from .layers import Layer, evaluating, layers_in_order

# Small enough that there is nothing to unlearn, and not zero, so that checks can see the layer.
_NEW_HEAD_DEVIATION = 1e-3


def as_class_logits(logits: Tensor) -> Tensor:
    """A single logit f becomes [0, f]."""
    return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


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
        return as_class_logits(of_head if self._gives_probabilities else of_network)

    def _run(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs: list[Tensor] = []
        # A copy, since the next layer may work in place.
        with self.head.register_forward_hook(lambda *call: outputs.append(call[-1].clone())):
            # Some networks return more while they train than the one tensor that was chosen.
            scores = scores_in(self.network(inputs), len(self.head.weight))
        return outputs[-1].reshape(len(inputs), -1), scores.reshape(len(inputs), -1)
