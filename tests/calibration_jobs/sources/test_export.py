"""Modules as people have them: each gives the logits of its plain float32 twin."""

import copy
import runpy

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.models.base.errors import ModelError

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

SETTINGS = {"size": 10, "mean": 0, "std": 1}


class Net(nn.Module):
    def __init__(self, middle=None, width=8):
        super().__init__()
        self.stem, self.middle = nn.Conv2d(3, 8, 1), middle or nn.ReLU()
        self.head = nn.Linear(width, 3)

    def forward(self, pixels):
        maps = self.middle(self.stem(pixels))
        return self.head(maps.mean((2, 3)) if self.head.in_features == 8 else maps.flatten(1))


class Step(nn.Module):
    def __init__(self, run, part=None):
        super().__init__()
        self.run, self.part = run, part

    def forward(self, values):
        return self.run(self.part, values)


@pytest.fixture
def check(assert_reproduces):
    def load_and_compare(module, twin=None):
        twin = twin or copy.deepcopy(module)
        network = load_network(module, preprocessing=SETTINGS)
        assert_reproduces(network, twin)
        (pixels,) = onnx.load_from_string(network.backbone.onnx).graph.input
        assert pixels.type.tensor_type.shape.dim[0].dim_param  # It takes a batch of any size.
        assert not torch.is_autocast_enabled("cpu")

    return load_and_compare


def on_tokens(run, part=None):
    def forward(part, maps):
        return run(part, maps.flatten(2).transpose(1, 2)).transpose(1, 2)[..., None]

    return Step(forward, part)


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


ATTENTION = {
    "multihead": lambda: on_tokens(
        lambda part, x: part(x, x, x, need_weights=False)[0],
        nn.MultiheadAttention(8, 2, batch_first=True),
    ),
    "encoder": lambda: on_tokens(
        lambda part, x: part(x), nn.TransformerEncoder(encoder_layer(), 2)
    ),
    "function": lambda: on_tokens(lambda _, x: functional.scaled_dot_product_attention(x, x, x)),
}


@pytest.mark.parametrize("kind", ATTENTION)
def test_attention(kind, check):
    check(Net(ATTENTION[kind]()))


@pytest.mark.parametrize("kind", [nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d])
@pytest.mark.parametrize("size", [7, (3, 13), (None, 4), (5, 2), (1, 3)])
def test_an_adaptive_pool_of_any_size(kind, size, check):
    check(Net(kind(size), width=kind(size)(torch.zeros(8, 10, 10)).numel()))


@pytest.mark.parametrize("kind", [nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d])
def test_an_adaptive_pool_over_tokens(kind, check):
    check(Net(nn.Sequential(nn.Flatten(2), kind(7)), width=56))


def in_autocast(part, pixels):
    with torch.autocast("cpu", torch.bfloat16):
        return part(pixels)


@torch.autocast("cpu", torch.float16)
def under_autocast(part, pixels):
    return part(pixels).float()


@pytest.mark.parametrize(
    ("dtype", "run"),
    [
        (torch.float32, in_autocast),
        (torch.float32, under_autocast),
        (torch.float32, torch.inference_mode()(lambda part, x: part(x))),
        (torch.float16, lambda part, x: part(x)),
        (torch.float16, lambda part, x: part(x.half())),
        (torch.bfloat16, lambda part, x: part(x.to(torch.bfloat16))),
        (torch.bfloat16, lambda part, x: part(x.to(device="cpu", dtype=torch.bfloat16))),
        (torch.float16, lambda part, x: part(x.cuda().half())),
        (torch.float32, lambda part, x: part(x.to("cuda:1") + torch.zeros(1, device="cuda"))),
        (torch.float64, lambda part, x: part(x.double())),
    ],
)
def test_any_precision_or_device_becomes_float32_on_the_cpu(dtype, run, check):
    net = Net().to(dtype)
    check(Step(run, net), twin=copy.deepcopy(net).float())
    assert net.head.weight.dtype == dtype


def never(*_):
    raise AssertionError("Nothing should be compiled.")


def compiled(what):
    return torch.compile(what, backend=never)


WRAPPINGS = {
    "compiled": compiled,
    "compiled in place": lambda net: net.compile(backend=never),
    "a compiled part": lambda net: setattr(net, "stem", compiled(net.stem)),
    "a part compiled in place": lambda net: net.stem.compile(backend=never),
    "a compiled forward": lambda net: setattr(net, "forward", compiled(net.forward)),
    "a compiled function": lambda net: Step(compiled(lambda part, x: part(x)), net),
    "autocast on forward": lambda net: setattr(net, "forward", torch.autocast("cpu")(net.forward)),
    "parallel and compiled": lambda net: nn.DataParallel(compiled(net)),
    "a parallel part": lambda net: setattr(net, "stem", nn.DataParallel(net.stem)),
    "scripted": torch.jit.script,
    "a scripted part": lambda net: setattr(net, "stem", torch.jit.script(net.stem)),
    "a traced head": lambda net: nn.Sequential(torch.jit.trace(net, torch.zeros(1, 3, 10, 10))),
}


@pytest.mark.parametrize("kind", WRAPPINGS)
def test_compiled_parallel_and_scripted_parts(kind, check):
    net = Net()
    twin = copy.deepcopy(net)
    wrapped = WRAPPINGS[kind](net)
    module = net if wrapped is None else wrapped
    before = [dict(vars(layer)) for layer in module.modules()]
    check(module, twin)
    assert [vars(layer) for layer in module.modules()] == before


FACTORY = """
import threading, torch
from torch import nn

def build():
    net = nn.Sequential(nn.Conv2d(3, 8, 10), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3))
    {change}
    return net
"""


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ("net.lock = threading.Lock()", "cannot be copied"),
        ("net.forward = lambda x: net[3](net[0](x).flatten(1))", "still calls the original"),
        ("net[0] = torch.compile(net[0], backend='eager'); net.compile(backend='eager')", None),
    ],
)
def test_a_factory_takes_what_cannot_be_copied(change, refusal, tmp_path, saved, assert_reproduces):
    (file := tmp_path / "net.py").write_text(FACTORY.format(change=change))
    module = runpy.run_path(str(file))["build"]()
    if refusal:
        with pytest.raises(ModelError, match=f"{refusal}.*file.py:factory"):
            load_network(module, preprocessing=SETTINGS)
    weights = saved(module.state_dict())
    network = load_network(f"{file}:build", weights=weights, preprocessing=SETTINGS)
    with torch.compiler.set_stance("force_eager"):
        assert_reproduces(network, module)


class Scaled(Net):
    def __init__(self, run):
        super().__init__()
        self.run, self.t = run, nn.Parameter(torch.tensor([1.5]))
        self.register_buffer("each", torch.tensor([0.5, 2.0, 3.0]))

    def forward(self, pixels):
        return self.run(self, super().forward(pixels))


TEMPERATURES = {
    "constant": lambda net, z: z / 1.5,
    "in place": lambda net, z: z.div_(net.t),
    "log": lambda net, z: z * (-net.t).exp().clamp(max=100),
    "expanded": lambda net, z: z / net.t.unsqueeze(1).expand(z.size(0), z.size(1)),
    "expanded log": lambda net, z: z / net.t.expand_as(z).exp(),
    "repeated": lambda net, z: z / net.t.repeat(z.shape[0], 1),
    "ones": lambda net, z: z / (torch.ones_like(z) * net.t),
    "per class": lambda net, z: z * net.each.expand_as(z) + net.each.flip(0),
}


@pytest.mark.parametrize("kind", TEMPERATURES)
def test_a_temperature_becomes_part_of_the_last_layer(kind, check):
    check(Scaled(TEMPERATURES[kind]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "free"), [(False, False), (False, True), (True, True)])
def test_a_temperature_in_an_onnx_file(dynamo, free, tmp_path, assert_reproduces):
    net = Scaled(lambda net, z: z / net.t.expand(z.size(0), 1) + net.each.expand_as(z)).eval()
    axes = {"dynamic_shapes": ({0: "n"},)} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    options = {"input_names": ["x"], "dynamo": dynamo, **(axes if free else {})}
    torch.onnx.export(net, (torch.zeros(2, 3, 10, 10),), tmp_path / "net.onnx", **options)
    assert_reproduces(load_network(str(tmp_path / "net.onnx"), preprocessing=SETTINGS), net)


def test_what_only_the_current_exporter_takes(check):
    layers = nn.Sequential(nn.AdaptiveMaxPool2d(7), Step(lambda _, x: torch.fft.fft(x).real))
    check(Step(in_autocast, net := Net(layers)), twin=net)


def scripted_pool(wrap):
    return Net(wrap(nn.AdaptiveAvgPool2d(7)))


def branch(_, x):
    return x if x.std((2, 3)).max() < 1e-4 else x.relu()


def chosen(_, x):
    return torch.where(x.std((2, 3), keepdim=True).amax(1, keepdim=True) < 1e-4, x, x.relu())


REFUSALS = {
    "before torch.jit.script": (
        lambda: scripted_pool(torch.jit.script),
        lambda: scripted_pool(lambda pool: pool),
    ),
    "cummax.*other torch operations": (
        lambda: Net(Step(lambda _, x: x.cummax(3)[0][..., -1:])),
        lambda: Net(Step(lambda _, x: x.amax(3, keepdim=True))),
    ),
    "own outputs.*torch.where": (lambda: Net(Step(branch)), lambda: Net(Step(chosen))),
    "ends at its logits": (lambda: Scaled(lambda _, z: z / z.norm(dim=1, keepdim=True)), Net),
    "only rescales finished logits, leave it out": (lambda: Scaled(lambda _, z: z.tanh()), Net),
}


@pytest.mark.parametrize("remedy", REFUSALS)
def test_a_refusal_is_one_line_whose_remedy_works(remedy, check, capfd):
    refused, mended = REFUSALS[remedy]
    with pytest.raises(ModelError, match=remedy) as caught:
        load_network(refused(), preprocessing=SETTINGS)
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")
    check(mended())


@pytest.mark.filterwarnings("ignore")
def test_the_remedy_for_an_exported_program_works(tmp_path, monkeypatch, assert_reproduces):
    monkeypatch.chdir(tmp_path)
    net = Net().eval()
    torch.export.save(torch.export.export(net, (torch.zeros(1, 3, 10, 10),)), "model.pt2")
    with pytest.raises(ModelError) as caught:
        load_network("model.pt2", preprocessing=SETTINGS)
    command = str(caught.value).rpartition(", then ")[2].removesuffix(".")
    exec(command, {"torch": torch, "FILE": "model.pt2"})
    assert_reproduces(load_network("model.onnx", preprocessing=SETTINGS), net)
