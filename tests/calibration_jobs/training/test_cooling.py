import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from laplace_serve.calibration_jobs import Cooling
from laplace_serve.models import LaplaceServeError
from laplace_serve.models.networks import build_network

MODES = ["last-layer", "distributed", "periodic"]
ACTIVATIONS = [nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid, nn.GELU, nn.ReLU6]
CHAINS = {
    "widths": st.lists(st.integers(2, 6), min_size=3, max_size=6),
    "activation": st.sampled_from(ACTIVATIONS),
    "wanted": st.lists(st.floats(0.3, 3), min_size=1, max_size=3),
    "seed": st.integers(0, 1000),
}


def cool_by(cooling, tau):
    """Held-out logits on which 3 of 4 are right, at a margin for which that takes about `tau`."""
    logits = torch.tensor([[0, np.log(3) / tau]]).repeat(4000, 1)
    return cooling.step(logits, torch.tensor([0, 1, 1, 1]).repeat(1000))


def chain(widths, activation, seed):
    torch.manual_seed(seed)
    pairs = [(nn.Linear(a, b), activation()) for a, b in pairwise(widths)]
    network = nn.Sequential(*[module for pair in pairs for module in pair][:-1]).double()
    return network, 4 * torch.randn(5, widths[0]).double()


def traced(network, inputs):
    """The logits, what each later layer's weights are applied to, and each activation's input."""
    seen = {}
    hooks = [m.register_forward_hook(lambda m, x, _: seen.update({m: x[0]})) for m in network]
    logits = network(inputs)
    for hook in hooks:
        hook.remove()
    return logits, [seen[m] for m in network[2::2]], [seen[m] for m in network[1::2]]


@given(**CHAINS)
def test_lemma_a1(widths, activation, wanted, seed):
    network, inputs = chain(widths, activation, seed)
    logits, outputs, pre_activations = traced(network, inputs)
    cooling = Cooling(network, inputs, "distributed")
    tau = np.prod([cool_by(cooling, each) for each in wanted])
    beta = tau ** (1 / (len(widths) - 1))
    new_logits, new_outputs, new_pre_activations = traced(network, inputs)

    is_scaled = any(key.endswith("cooling_scales") for key in network.state_dict())
    assert not (is_scaled and activation in (nn.ReLU, nn.LeakyReLU))
    for i in range(1, len(widths) - 1):
        torch.testing.assert_close(new_outputs[i - 1], beta**i * outputs[i - 1])
        # Where βⁱρ(β⁻ⁱ·) is ρ itself, the two factors are left out.
        given_to_rho = new_pre_activations[i - 1] / (1 if is_scaled else beta**i)
        torch.testing.assert_close(given_to_rho, pre_activations[i - 1])
    torch.testing.assert_close(new_logits, tau * logits)


@given(**CHAINS)
def test_weights_and_gradients_are_those_of_the_papers_formulas(widths, activation, wanted, seed):
    network, inputs = chain(widths, activation, seed)
    original = copy.deepcopy(network)
    cooling = Cooling(network, inputs, "distributed")
    depth = len(widths) - 1
    beta = np.prod([cool_by(cooling, each) for each in wanted]) ** (1 / depth)

    values, reference = inputs, []
    for i, layer in enumerate(original[::2], 1):
        weight, bias = beta * layer.weight, beta**i * layer.bias
        reference += [weight, bias]
        values = functional.linear(values, weight, bias)
        if i < depth:
            values = beta**i * activation()(values / beta**i)
    ours = list(network.parameters())
    torch.testing.assert_close(ours, reference)
    torch.testing.assert_close(
        torch.autograd.grad(network(inputs).logsumexp(1).sum(), ours),
        torch.autograd.grad(values.logsumexp(1).sum(), reference),
    )


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.unused = nn.Linear(6, 3), nn.Linear(2, 2)
        self.first, self.middle = nn.Conv2d(3, 6, 3), nn.Linear(6, 6)

    def forward(self, pixels):
        features = self.first(pixels).relu().mean((2, 3))
        return self.last(features + self.middle(features).relu()).log_softmax(1)


def network_named(name):
    torch.manual_seed(0)
    if name == "skipping":
        return Skipping()
    if name == "batch norm":
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(784, 3)
        return nn.Sequential(*layers)
    return build_network(name, class_count=3, size=(16, 16))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name", ["lenet", "vgg-crelu", "resnet8", "preact-resnet20", "skipping", "batch norm"]
)
def test_every_mode_multiplies_the_logits_and_finishes_as_a_plain_network(name, mode):
    network, images = network_named(name).double(), torch.randn(4, 3, 16, 16).double()
    plain = copy.deepcopy(network)
    cooling = Cooling(network, images, mode, period=2)
    assert network.training
    tau = np.prod([cool_by(cooling, each) for each in (0.5, 0.7, 1.5)])
    for training in (True, False):  # Batch norm computes otherwise in each.
        cooled, before = (each.train(training)(images) for each in (network, plain))
        torch.testing.assert_close(cooled.softmax(1), (tau * before).softmax(1))
    cooling.finish()
    plain.load_state_dict(network.state_dict())
    torch.testing.assert_close([plain(images), network(images)], [cooled, cooled])


def test_periodic_cooling_moves_the_factor_out_of_the_last_layer_at_each_period():
    network, inputs = chain([3, 4, 4, 2], nn.ReLU, 0)
    start = copy.deepcopy(network)
    cooling = Cooling(network, inputs, "periodic", period=2)

    def growth():
        pairs = zip(network[::2], start[::2], strict=True)
        return [(now.weight.norm() / then.weight.norm()).item() for now, then in pairs]

    first = cool_by(cooling, 0.5)
    assert growth() == pytest.approx([1, 1, first])
    beta = (first * cool_by(cooling, 0.4)) ** (1 / 3)
    assert growth() == pytest.approx([beta] * 3)
    third = cool_by(cooling, 2)
    assert growth() == pytest.approx([beta, beta, beta * third])


@pytest.mark.parametrize(("regrowth", "spread"), [(2, 0.4), (10, 1), (0.5, 0.2)])
def test_periodic_cooling_spreads_only_what_training_has_not_undone(regrowth, spread):
    network, inputs = chain([3, 4, 2], nn.ReLU, 0)
    first = network[0].weight.clone()
    cooling = Cooling(network, inputs, "periodic", period=2)
    cool_by(cooling, 0.5)
    network[-1].weight.data *= regrowth
    before = network(inputs)
    torch.testing.assert_close(before * cool_by(cooling, 0.4), network(inputs))
    torch.testing.assert_close(network[0].weight, spread**0.5 * first, rtol=2e-3, atol=0)


def test_scales_are_saved_with_the_weights_and_a_plain_network_refuses_them():
    network, inputs = chain([3, 4, 4, 2], nn.Tanh, 0)
    cool_by(Cooling(network, inputs, "distributed"), 0.3)
    other, _ = chain([3, 4, 4, 2], nn.Tanh, 1)
    with pytest.raises(RuntimeError, match="cooling_scales"):
        other.load_state_dict(network.state_dict())
    Cooling(other, inputs, "distributed")
    other.load_state_dict(network.state_dict())
    assert torch.equal(other(inputs), network(inputs))


def test_scales_stay_within_float32_however_long_they_compound():
    network, inputs = (each.float() for each in chain([3, 4, 4, 2], nn.Tanh, 0))
    cooling = Cooling(network, inputs, "distributed")
    for _ in range(70):
        before = network(inputs)
        tau = cool_by(cooling, 0.2)
        torch.testing.assert_close(network(inputs), tau * before, rtol=1e-3, atol=1e-6)
        network[-1].weight.data /= tau  # as training does
        network[-1].bias.data /= tau


def tau_for(logits, labels, **options):
    return Cooling(nn.Linear(2, 2), torch.ones(1, 2), **options).step(logits, labels)


@given(st.floats(0.2, 5), st.integers(1, 6))
def test_tau_minimises_the_held_out_nll(sharpness, width):
    torch.manual_seed(0)
    logits = 2 * torch.randn(3000, width)
    padded = functional.pad(logits, (1, 0)) if width == 1 else logits
    labels = torch.distributions.Categorical(logits=padded).sample()
    grid = torch.logspace(-1, 1, 400)
    losses = [functional.cross_entropy(tau * sharpness * padded, labels) for tau in grid]
    best = grid[torch.stack(losses).argmin()].item()
    assert tau_for(sharpness * logits, labels) == pytest.approx(best, rel=0.015)


LABELS = torch.arange(400) % 2
RIGHT = 2.0 * functional.one_hot(LABELS) - 1


def test_tau_is_clipped_on_both_sides():
    mostly_right = torch.cat([RIGHT[:320], -RIGHT[320:]])
    assert tau_for(0.01 * RIGHT, LABELS) == 10
    assert tau_for(8 * mostly_right, LABELS) == 0.1
    assert tau_for(2 * mostly_right, LABELS, limits=(0.5, 2)) == 0.5
    assert tau_for(0 * RIGHT, LABELS) == 1


def test_epochs_at_chance_halve_the_logits_once_and_no_more():
    cooling = Cooling(nn.Linear(2, 2), torch.ones(1, 2))
    assert [cooling.step(-RIGHT, LABELS) for _ in range(3)] == [0.5, 1, 1]
    assert cool_by(cooling, 0.2) == pytest.approx(0.2, rel=0.01)
    assert cooling.step(-RIGHT, LABELS) == 0.5


def test_a_perfect_held_out_set_does_not_sharpen_the_logits_for_ever():
    logits = RIGHT
    for _ in range(30):
        logits = logits * tau_for(logits, LABELS)
    assert logits.softmax(1).max() == pytest.approx(401 / 402, abs=1e-4)


def test_a_last_layer_of_zeros_does_not_hide_the_activations():
    network, inputs = chain([3, 4, 4, 2], nn.Tanh, 0)
    for parameter in network[-1].parameters():
        nn.init.zeros_(parameter)
    cooling = Cooling(network, inputs, "distributed")
    assert not network(inputs).any()
    nn.init.normal_(network[-1].weight)
    before = network(inputs)
    torch.testing.assert_close(before * cool_by(cooling, 0.2), network(inputs))


def test_a_second_cooling_must_wait_for_the_first_to_finish():
    network, inputs = chain([3, 4, 2], nn.Tanh, 0)
    first = Cooling(network, inputs, "distributed")
    cool_by(first, 0.5)
    before = network(inputs)
    with pytest.raises(LaplaceServeError, match="already has a Cooling"):
        Cooling(network, inputs, "distributed")
    first.finish()
    Cooling(network, inputs, "distributed")
    torch.testing.assert_close(network(inputs), before)


def tied():
    network = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))
    network[2].weight = network[0].weight
    return network


@pytest.mark.parametrize(
    ("make", "mode", "reason"),
    [
        (lambda: nn.Sequential(nn.Linear(3, 2), nn.Softmax(1)), "last-layer", "no softmax"),
        (lambda: nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), "last-layer", "or norm"),
        (tied, "distributed", "shared.*use last-layer"),
        (tied, "periodic", "shared.*use last-layer"),
        (nn.Identity, "last-layer", "no torch.nn.Linear"),
        (tied, "everywhere", "not one of"),
    ],
)
def test_a_network_that_cannot_be_cooled_exactly_is_refused_and_left_alone(make, mode, reason):
    torch.manual_seed(0)
    network = make()
    before = copy.deepcopy(network.state_dict())
    with pytest.raises(LaplaceServeError, match=reason):
        Cooling(network, torch.randn(4, 3), mode)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("logits", "labels", "reason"),
    [
        (torch.ones(3, 2), [0, 1], "a row of logits for each"),
        (torch.ones(2, 2), [0, 2], "from 0 to 1"),
        (torch.ones(2, 2), [0, -100], "from 0 to 1"),
        (torch.ones(2, 2) / 2, [0, 1], "probabilities"),
        ([torch.ones(2, 2), torch.ones(1, 2)], [0, 1, 1], "not a tensor"),
        (torch.ones(2, 2) / 0, [0, 1], "NaN or infinity"),
    ],
)
def test_bad_held_out_data_is_refused(logits, labels, reason):
    with pytest.raises(LaplaceServeError, match=reason):
        tau_for(logits, labels)
