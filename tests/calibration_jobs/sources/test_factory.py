import sys
from types import ModuleType

import pytest
import torch
from torch import nn

from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.models.base.errors import ModelError
from laplace_serve.models.networks import build_network

NETWORK = """\
import types
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Dropout())
        self.head = nn.Linear(6, classes)

    def forward(self, images):
        features = self.body(images).mean((2, 3))
        logits = self.head(features)
        return {result}
"""
NET = NETWORK.format(result="logits")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Write a user's files, and work in their folder."""
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


@pytest.mark.parametrize("package", ["models", "service", "cli"])
@pytest.mark.parametrize("marker", ["__init__.py", "no-init.txt"])
@pytest.mark.parametrize("source", ["{}/build.py:build", "{}.build:build", "main.py:build"])
def test_a_users_package_may_share_a_name_with_ours(project, plain, package, marker, source):
    project(
        {
            f"{package}/{marker}": "",
            f"{package}/net.py": NET,
            f"{package}/sizes.py": f"CLASSES = {len(package)}",
            f"{package}/build.py": (
                f"from .net import Net\nfrom {package}.sizes import CLASSES\n"
                "def build(): return Net(CLASSES)"
            ),
            "main.py": f"from {package}.build import build",
        }
    )
    path_before = list(sys.path)
    network = load_network(source.format(package), preprocessing=plain)
    assert network.last_layer.class_count == len(package)
    assert network.backbone.torch_recipe is None
    assert (sys.path, sys.modules.get(package)) == (path_before, None)


def test_a_file_elsewhere_imports_its_siblings_even_from_forward(project, plain):
    folder = project(
        {
            "far/my net.py": "from layers import Net",
            "far/layers.py": NETWORK.format(result="__import__('late').same(logits)"),
            "far/late.py": "def same(value): return value",
        }
    )
    network = load_network(f"{folder}/far/my net.py:Net", preprocessing=plain)
    assert (network.name, network.provenance["source"]) == ("my-net", "my net.py:Net")


def test_a_namesake_that_is_already_imported_is_not_used_instead(project, plain, monkeypatch):
    project({"models/__init__.py": "", "models/net.py": NET})
    monkeypatch.setitem(sys.modules, "models", ModuleType("models"))
    with pytest.raises(ModelError, match="another package named models"):
        load_network("models/net.py:Net", preprocessing=plain)


@pytest.mark.parametrize(
    "result",
    [
        "logits, features",
        "dict(features=features, logits=logits)",
        "types.SimpleNamespace(logits=logits)",
        "logits.softmax(1)",
        "logits.log_softmax(1)",
    ],
)
def test_logits_are_found_in_what_forward_returns(project, plain, result):
    project({"net.py": NETWORK.format(result=result)})
    assert load_network("net.py:Net", preprocessing=plain).last_layer.weight.shape == (3, 6)


def test_a_binary_network_may_end_in_a_squeezed_sigmoid(project, plain):
    net = NETWORK.format(result="logits.squeeze(1).sigmoid()")
    project({"net.py": f"{net}\nnetwork = nn.DataParallel(Net(1))"})
    assert load_network("net.py:network", preprocessing=plain).last_layer.weight.shape == (1, 6)


@pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript)")
def test_torchscript_loads_through_a_factory_only(project, plain, assert_reproduces):
    project({"net.py": "import torch\ndef load(): return torch.jit.load('traced.pt')"})
    trained = build_network("resnet8", class_count=3).eval()
    torch.jit.trace(trained, torch.zeros(1, 3, 32, 32)).save("traced.pt")
    with pytest.raises(ModelError, match=r"TorchScript.*file.py:factory"):
        load_network("traced.pt", preprocessing=plain)
    assert_reproduces(load_network("net.py:load", preprocessing=plain), trained)


def test_a_factorys_network_takes_weights(project, plain, saved, assert_reproduces):
    project({"net.py": NET})
    own = {}
    exec(NET, own)
    trained = own["Net"](5)
    weights = saved(nn.DataParallel(trained).state_dict())
    assert_reproduces(load_network("net.py:Net", weights=weights, preprocessing=plain), trained)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("\nimport absent_package", r"No module named 'absent_package' \(.*net.py, line 2\)"),
        ("\n\ndef build(:", r"SyntaxError.*net.py, line 3"),
        ("import sys\nsys.exit(2)", r"net.py, line 2.*__main__"),
        ("import torch\ndef build():\n  torch.load('no.pt')", r"no.pt.*net.py, line 3"),
        ("def build(classes): ...", "classes.*without arguments"),
        ("def build(): return {}", "gives a dict"),
        ("def built(): ...", "Did you mean built"),
        (NETWORK.format(result="logits.view(7, 7)") + "build = Net", r"32×32.*net.py, line 14"),
        (NETWORK.format(result="dict(a=logits, b=features)") + "build = Net", "keys a, b"),
        (NETWORK.format(result="logits / 0") + "build = Net", "NaN or infinity"),
    ],
)
def test_a_fault_in_the_users_code_is_one_clear_line(project, plain, code, message):
    project({"net.py": code})
    with pytest.raises(ModelError, match=message) as caught:
        load_network("net.py:build", preprocessing=plain)
    assert "\n" not in str(caught.value)


def test_an_export_that_differs_from_the_network_is_refused(project, plain):
    # Tracing keeps only the branch that it saw.
    result = "logits if images.sum() == 0 else self.head(features + 1)"
    project({"net.py": NETWORK.format(result=result)})
    with pytest.raises(ModelError, match="does not give the network's own outputs"):
        load_network("net.py:Net", preprocessing=plain)


def several(result):
    """With a projection to 16 values beside the logits, and auxiliary logits."""
    layers = "self.project, self.aux = nn.Linear(6, 16), nn.Linear(6, classes)\n        self.head ="
    return NETWORK.format(result=result).replace("self.head =", layers)


@pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript)")
@pytest.mark.parametrize(
    ("result", "class_count", "factory"),
    [
        ("self.project(features), logits", 3, "Net"),
        ("self.project(features), logits", 3, "traced"),
        ("logits, self.project(features)", 3, "Net"),
        ("features, logits", None, "Net"),
        ("logits.argmax(1), [logits.sum(), None, logits]", None, "Net"),
        ("features, logits, self.aux(features)", None, "Net"),
        ("torch.fft.fft(features).real, logits", 3, "Net"),
    ],
)
def test_the_logits_are_told_from_other_outputs(project, plain, result, class_count, factory):
    code = (
        several(result)
        + "def traced(): return torch.jit.trace(Net().eval(), torch.ones(2,3,32,32))"
    )
    project({"net.py": code})
    network = load_network(f"net.py:{factory}", preprocessing=plain, class_count=class_count)
    own = {}
    exec(code, own)
    torch.manual_seed(0)
    assert torch.equal(torch.tensor(network.last_layer.weight), own["Net"]().head.weight)
    assert any("is taken as its logits" in note for note in network.notes)


@pytest.mark.parametrize(
    ("result", "counts", "is_guessed"),
    [
        ("logits, self.side(features)", {"at_least": 2}, True),
        ("logits, self.project(features)", {"at_least": 2}, True),
        ("self.side(features), logits", {"at_least": 3}, False),
        ("(code := self.side(features)), self.top(code)", {"at_least": 2}, False),
        ("(code := self.side(features)), self.top(code)", {"class_count": 2}, False),
    ],
)
def test_the_count_of_labels_does_not_overrule_the_graph(
    project, plain, result, counts, is_guessed
):
    layers = "self.side, self.top = nn.Linear(6, 2), nn.Linear(2, 3)\n        self.head ="
    project({"net.py": several(result).replace("self.head =", layers)})
    network = load_network("net.py:Net", preprocessing=plain, **counts)
    assert (network.last_layer.class_count, network.output_is_guessed) == (3, is_guessed)


@pytest.mark.parametrize("class_count", [None, 5])
def test_outputs_that_nothing_tells_apart_are_refused(project, plain, class_count):
    project({"net.py": several("self.project(features), logits")})
    with pytest.raises(ModelError, match=r"number 1 has 16, number 2 has 3.*--classes"):
        load_network("net.py:Net", preprocessing=plain, class_count=class_count)


def test_an_embedding_does_not_stand_in_for_logits_that_cannot_be_calibrated(project, plain):
    project({"net.py": several("self.project(features), logits.relu()")})
    with pytest.raises(ModelError, match="comes from Relu, not from a last linear layer"):
        load_network("net.py:Net", preprocessing=plain, class_count=3)


def test_an_exported_program_is_refused_with_the_remedy(project, plain):
    code = """
program = torch.export.export(nn.Linear(2, 2), (torch.zeros(2),))
def wrapped(): return nn.Sequential(program.module())
"""
    project({"net.py": NET + code, "model.pt2": ""})
    for source in ("net.py:program", "net.py:wrapped", "model.pt2"):
        with pytest.raises(ModelError, match=r"an exported program.*torch.onnx.export"):
            load_network(source, preprocessing=plain)
