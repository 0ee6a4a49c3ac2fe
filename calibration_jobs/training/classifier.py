"""Any network as one function from pixels between 0 and 1 to a logit for each class."""

import torch
from torch import Tensor, nn

from ...models.preprocessing import Preprocessing
from .layers import Layer, layers_in_order

# Small enough that there is nothing to unlearn, and not zero, so that checks can see the layer.
_NEW_HEAD_DEVIATION = 1e-3


class Classifier(nn.Module):
    """Reads the logits at the last layer, so that a softmax after it does no harm."""

    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network = network
        self._statistics = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        head = layers_in_order(network, torch.zeros(2, *preprocessing.shape))[-1]
        self._head_name = next(name for name, module in network.named_modules() if module is head)
        self.head_is_new = False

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
        head, shape = self.head, (count, *self.head.weight.shape[1:])
        head.weight = nn.Parameter(_NEW_HEAD_DEVIATION * torch.randn(shape))
        if head.bias is not None:
            head.bias = nn.Parameter(torch.zeros(count))
        self.head_is_new = True

    def forward(self, pixels: Tensor) -> Tensor:
        mean, std = (values.to(pixels.device).view(-1, 1, 1) for values in self._statistics)
        outputs: list[Tensor] = []
        # A copy, since the next layer may work in place.
        with self.head.register_forward_hook(lambda *call: outputs.append(call[-1].clone())):
            self.network((pixels - mean) / std)
        logits = outputs[-1].flatten(2).mean(dim=2) if outputs[-1].ndim > 2 else outputs[-1]
        return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
