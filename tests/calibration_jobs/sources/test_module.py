import threading

import pytest
import torch
from torch import nn

from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.models import LaplaceServeError

SETTINGS = {"size": 8, "mean": 0.5, "std": 0.25}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.ReLU())
        self.head = nn.Linear(4, 3)

    def forward(self, pixels):
        self.features = self.body(pixels).mean((2, 3))
        return self.head(self.features), self.features  # Picking one of two takes a hook.


def state(module):
    tensors = [*module.parameters(), *module.buffers(), module.features]
    tensors += [each.grad for each in module.parameters() if each.grad is not None]
    attributes = [
        {
            key: list(value) if isinstance(value, dict) else id(value)
            for key, value in vars(layer).items()
        }
        for layer in module.modules()
    ]
    return attributes, [(id(x), x.dtype, x.device, x.requires_grad, x.tolist()) for x in tensors]


@pytest.mark.parametrize("wrap", [lambda module: module, nn.DataParallel])
def test_a_module_in_the_middle_of_training_is_left_as_it_was(wrap):
    module = Net().double()
    module.body[2].eval()
    module.body[0].bias.requires_grad_(False)
    module.head.register_full_backward_hook(lambda *_: None)
    module(torch.rand(5, 3, 8, 8).double())[0].sum().backward()
    before, generator = state(module), torch.get_rng_state()

    network = load_network(wrap(module), preprocessing=SETTINGS, class_count=3)
    assert (network.name, network.last_layer.class_count) == ("net", 3)
    assert state(module) == before
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_module_whose_copy_would_run_the_original_is_refused_unharmed():
    module = Net()
    module.features = torch.zeros(1)
    module.forward = lambda pixels: module.head(module.body(pixels).mean((2, 3)))
    before = state(module)
    with pytest.raises(LaplaceServeError, match="still calls the original's Sequential"):
        load_network(module, preprocessing=SETTINGS)
    assert state(module) == before
    module(torch.rand(2, 3, 8, 8))


def test_a_module_that_cannot_be_copied_is_explained():
    module = Net()
    module.lock = threading.Lock()
    with pytest.raises(LaplaceServeError, match=r"Net cannot be copied.*lock"):
        load_network(module, preprocessing=SETTINGS)
