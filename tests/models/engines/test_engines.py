"""Both engines pass the same tests, on the CPU and, where there is one, on a GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.models.base.errors import BundleError, DeviceError
from laplace_serve.models.engines import open_engine
from laplace_serve.models.networks import build_network

HAS_CUDA = {
    "torch": torch.cuda.is_available(),
    "onnxruntime": torch.cuda.is_available()
    and "CUDAExecutionProvider" in onnxruntime.get_available_providers(),
}


def on_gpu(name):
    absent = pytest.mark.skipif(not HAS_CUDA[name], reason=f"{name} has no CUDA device")
    return pytest.param((name, "cuda:0"), marks=[pytest.mark.gpu, absent], id=f"{name}-cuda")


def on_cpu(name):
    return pytest.param((name, "cpu"), id=f"{name}-cpu")


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return build_network("resnet8", class_count=5).eval()


@pytest.fixture(scope="module")
def network(module, tmp_path_factory):
    weights = tmp_path_factory.mktemp("engines") / "weights.pt"
    torch.save(module.state_dict(), weights)
    settings = {"size": (20, 24), "mean": 0, "std": 1}
    return load_network("resnet8", weights=weights, preprocessing=settings)


@pytest.fixture(scope="module", params=[*map(on_cpu, HAS_CUDA), *map(on_gpu, HAS_CUDA)])
def engine(request, network):
    name, device = request.param
    engine = open_engine(network.backbone, engine=name, device=device, threads=1)
    assert (engine.name, engine.device) == (name, device)
    return engine


@pytest.fixture
def pixels():
    return np.random.default_rng(1).normal(size=(7, 3, 20, 24)).astype(np.float32)


def assert_close(ours, theirs):
    # Tight enough that TF32 fails.
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5 * np.abs(theirs).max())


def test_features_give_the_networks_logits(engine, network, module, pixels):
    with torch.no_grad():
        expected = module(torch.tensor(pixels)).numpy()
    assert_close(network.last_layer.logits(engine.run(pixels).features), expected)


def test_stages_are_the_earlier_resolutions_means_and_the_last_ones_peak(engine, module, pixels):
    with torch.no_grad():
        first = module.layer1(module.bn1(module.conv1(torch.tensor(pixels))).relu())
        second = module.layer2(first)
        peak = module.layer3(second).amax((2, 3)).mean(1, keepdim=True)
        expected = torch.cat([first.mean((2, 3)), second.mean((2, 3)), peak], dim=1)
    assert_close(engine.run(pixels).stages, expected.numpy())


def test_an_image_scores_the_same_alone_and_in_a_batch(engine, pixels):
    for alone, together in zip(engine.run(pixels[3:4]), engine.run(pixels), strict=True):
        assert alone.dtype == np.float32
        assert_close(alone, together[3:4])


def test_read_only_strided_and_float64_input_is_taken(engine, pixels):
    odd = pixels.astype(np.float64)[::-1]
    odd.flags.writeable = False
    assert_close(engine.run(odd).features, engine.run(pixels).features[::-1])


def test_threads_get_their_own_answers(engine, pixels):
    batches = [pixels[: 1 + index % 7] * index for index in range(1, 60)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(engine.run, batches))
    for batch, answer in zip(batches, answers, strict=True):
        for ours, expected in zip(answer, engine.run(batch), strict=True):
            assert_close(ours, expected)


@pytest.mark.parametrize("name", HAS_CUDA)
def test_a_gpu_that_is_not_there_is_an_error_with_a_remedy(network, name):
    with pytest.raises(DeviceError, match=r"cuda:99.*--device"):
        open_engine(network.backbone, engine=name, device="cuda:99")


def open_with_recipe(network, **changes):
    backbone = replace(network.backbone, torch_recipe=network.backbone.torch_recipe | changes)
    return open_engine(backbone, engine="torch", device="cpu", threads=1)


def test_a_recipe_without_stages_gives_rows_of_no_columns(network, pixels):
    assert open_with_recipe(network, stages=[]).run(pixels).stages.shape == (7, 0)


@pytest.mark.parametrize(
    ("library", "architecture"),
    [
        ("timm", "hf-hub:timm/resnet18.a1_in1k"),
        ("timm", "local-dir:."),
        ("torchvision", "fasterrcnn_resnet50_fpn"),  # would download its backbone
        ("json", "loads"),
    ],
)
def test_a_recipe_can_name_only_a_librarys_classifiers(network, library, architecture):
    with pytest.raises(BundleError, match="no architecture named"):
        open_with_recipe(network, library=library, architecture=architecture)


@pytest.mark.parametrize(
    "damage",
    [
        {"architecture": "resnet20"},
        {"features": {"module": "nowhere", "side": "input"}},
        {"features": {"module": "linear", "side": "left"}},
        {"stages": None},
    ],
)
def test_a_damaged_recipe_points_to_the_other_engine(network, damage):
    with pytest.raises(BundleError, match="--engine onnxruntime"):
        open_with_recipe(network, **damage)


def test_the_torch_engine_imports_neither_pydantic_nor_rich():
    script = (
        "import sys, laplace_serve.models.engines.pytorch;"
        "print({'pydantic', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_the_torch_engine_keeps_to_its_threads_and_leaves_the_hosts(network, pixels):
    def hosts():
        with ThreadPoolExecutor(1) as new_thread:
            return torch.get_num_threads(), new_thread.submit(torch.get_num_threads).result()

    before, seen = hosts(), []
    threads = max(before) + 1
    engine = open_engine(network.backbone, engine="torch", device="cpu", threads=threads)
    engine._network.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(engine.run, [pixels[:1]] * 6))
    assert (hosts(), set(seen)) == (before, {threads})


def test_tf32_is_off_only_while_the_network_runs_on_a_gpu(network, pixels, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    switches, seen = (torch.backends.cuda.matmul, torch.backends.cudnn.conv), []
    engine = open_engine(network.backbone, engine="torch", device="cpu", threads=1)
    engine.device = "cuda:0"  # Its tensors stay on the CPU.
    engine._network.register_forward_hook(
        lambda *_: seen.extend(switch.fp32_precision for switch in switches)
    )
    engine.run(pixels[:1])
    assert seen == ["ieee", "ieee"]
    assert torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_a_gpu_for_which_torch_has_no_kernels_is_explained(network, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with more")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(DeviceError, match=r"no kernel image is available\).*--device cpu"):
        open_engine(network.backbone, engine="torch", device="cuda")
