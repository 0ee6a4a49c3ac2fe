import logging
import os
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from laplace_serve.models.base.backbone import Backbone, Normalisation
from laplace_serve.models.base.errors import (
    DeviceError,
    MissingExtraError,
    ModelError,
    SettingsError,
)
from laplace_serve.models.engines import factory, onnx_cuda, onnx_runtime, open_engine
from laplace_serve.models.engines.onnx_cuda import CPU_PROVIDER, CUDA_PROVIDER

PIXELS = np.random.default_rng(0).random((7, 3, 4, 4), np.float32)


def backbone(batch="n", *, stages=True, op="Flatten", recipe=None):
    """Its features are the pixels, and its stages their means."""
    outputs = f"float[{batch},48] features" + (f", float[{batch},3] stages" if stages else "")
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[{batch},3,4,4] pixels) => ({outputs}) {{
            features = {op}(pixels)
            means = GlobalAveragePool(pixels)
            stages = Flatten(means)
        }}""")
    return Backbone(model.SerializeToString(), recipe)


@pytest.mark.parametrize("batch", ["n", 1, 3, 16])
def test_any_number_of_images_is_answered_in_order(batch):
    features, stages = open_engine(backbone(batch), device="cpu").run(PIXELS)
    assert_allclose(features, PIXELS.reshape(7, -1))
    assert_allclose(stages, PIXELS.mean(axis=(2, 3)), rtol=1e-5)


def test_a_graph_loads_under_a_limit_on_the_size_of_files():
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, usual[1]))
    try:
        engine = open_engine(backbone(), device="cpu")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert_allclose(engine.run(PIXELS).features, PIXELS.reshape(7, -1))


def test_a_graph_loads_where_proc_has_the_process_ids_of_another_namespace(monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 0)
    features, _ = open_engine(backbone(), device="cpu").run(PIXELS)
    assert_allclose(features, PIXELS.reshape(7, -1))


@pytest.mark.parametrize("batch", ["n", 3])
@pytest.mark.parametrize("stages", [True, False])
def test_bound_buffers_take_fixed_batches_and_no_stages(batch, stages):
    options = {"engine": "onnxruntime", "device": "cpu", "threads": 1, "precision": "float32"}
    answer = factory.open_for_gpu(backbone(batch, stages=stages), **options).run(PIXELS)
    assert_allclose(answer.features, PIXELS.reshape(7, -1))
    assert answer.stages.shape == (7, 3 * stages)


def test_a_backbone_without_stages_gives_empty_ones():
    assert open_engine(backbone(stages=False), device="cpu").run(PIXELS).stages.shape == (7, 0)


@pytest.mark.parametrize(("limit", "sizes"), [(50, [3, 3, 1]), (1, [1] * 7)])
def test_a_large_batch_runs_in_bounded_pieces(limit, sizes, monkeypatch):
    seen, run = [], onnxruntime.InferenceSession.run

    def spy(session, outputs, feed):
        seen.append(len(feed["pixels"]))
        return run(session, outputs, feed)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", spy)
    monkeypatch.setattr(onnx_runtime, "CPU_PIECE_PIXELS", limit)
    features, _ = open_engine(backbone(), device="cpu").run(PIXELS)
    assert seen == sizes
    assert_allclose(features, PIXELS.reshape(7, -1))


def test_threads_get_their_own_answers():
    engine = open_engine(backbone(3), device="cpu")
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda shift: engine.run(PIXELS + shift).features, range(40)))
    for shift, features in enumerate(answers):
        assert_allclose(features, (PIXELS + shift).reshape(7, -1))


def test_sessions_keep_to_the_cpu_limit_and_do_not_spin(monkeypatch):
    monkeypatch.setattr(factory, "available_cpus", lambda: 3)
    engine = open_engine(backbone(), device="cpu")
    for part, threads in ((engine.one_core, 1), (engine.all_cores, 3)):
        options = part._session.get_session_options()
        assert options.intra_op_num_threads == threads
        assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_an_engine_keeps_no_second_copy_of_the_weights():
    graph = backbone().onnx
    holders = sys.getrefcount(graph)
    engine = open_engine(Backbone(graph), device="cpu")
    assert sys.getrefcount(graph) == holders
    assert_allclose(engine.run(PIXELS).features, PIXELS.reshape(7, -1))


@pytest.mark.parametrize("broken", [Backbone(b"no graph"), backbone(op="Unheard")])
def test_a_graph_that_does_not_load_is_one_quiet_error(broken, capfd):
    with pytest.raises(ModelError, match="cannot load"):
        open_engine(broken, device="cpu")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "setting", [{"engine": "tvm"}, {"device": "tpu"}, {"threads": 0}, {"precision": "int8"}]
)
def test_a_wrong_setting_is_refused(setting):
    with pytest.raises(SettingsError):
        open_engine(backbone(), **setting)


def test_the_torch_engine_needs_a_recipe_and_torch(monkeypatch):
    with pytest.raises(DeviceError, match="--engine onnxruntime"):
        open_engine(backbone(), engine="torch", device="cpu")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MissingExtraError, match=r"\[torch\]"):
        open_engine(backbone(recipe={}), engine="torch", device="cpu")


def test_running_without_a_gpu_imports_nothing_heavy():
    script = f"""
import os, sys
os.environ["CUDA_VISIBLE_DEVICES"] = ""
from laplace_serve.models.base.backbone import Backbone
from laplace_serve.models.engines import open_engine
assert open_engine(Backbone({backbone().onnx!r}, {{}})).device == "cpu"
assert not {{"torch", "rich"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def machine(monkeypatch):
    """A make-believe machine with a GPU, which neither engine can use until a test says so."""
    machine = SimpleNamespace(built_with_cuda=False, cuda_starts=False, torch_has_cuda=False)

    class Session(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers, **keywords):
            super().__init__(graph, options, [CPU_PROVIDER], **keywords)
            machine.providers, machine.options = providers, options

        def get_providers(self):
            return [CUDA_PROVIDER, CPU_PROVIDER] if machine.cuda_starts else [CPU_PROVIDER]

    def open_torch(device, _):
        if not machine.torch_has_cuda:
            raise DeviceError("torch finds no GPU.")
        return SimpleNamespace(name="torch", device=device)

    def available_providers():
        return [CUDA_PROVIDER, CPU_PROVIDER] if machine.built_with_cuda else [CPU_PROVIDER]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", available_providers)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None, raising=False)
    monkeypatch.setattr(factory, "has_nvidia_device", lambda: True)
    monkeypatch.setattr(factory, "_open_torch", open_torch)
    return machine


@pytest.mark.parametrize("built_with_cuda", [False, True])
@pytest.mark.parametrize("recipe", [None, {}])
def test_cuda_that_is_asked_for_and_missing_is_an_error(built_with_cuda, recipe, machine):
    machine.built_with_cuda = built_with_cuda
    with pytest.raises(DeviceError, match=r"cuda:0.*pip install.*onnxruntime-gpu.*--device cpu"):
        open_engine(backbone(recipe=recipe), device="cuda")


def test_a_cpu_package_beside_the_gpu_one_is_named(machine, monkeypatch):
    monkeypatch.setattr(onnx_cuda.metadata, "version", lambda _: "1.20.0")
    with pytest.raises(DeviceError, match="installed beside onnxruntime-gpu"):
        open_engine(backbone(), device="cuda")


def test_cuda_is_asked_for_by_number_and_without_tf32(machine):
    machine.built_with_cuda = machine.cuda_starts = True
    assert open_engine(backbone(), device="cuda:1").device == "cuda:1"
    provider, options = machine.providers[0]
    assert (provider, options["device_id"], options["use_tf32"]) == (CUDA_PROVIDER, "1", "0")
    assert options["prefer_nhwc"] == "0"
    open_engine(backbone(), device="cuda", precision="float16")
    assert machine.providers[0][1]["prefer_nhwc"] == "1"


@pytest.mark.parametrize(
    ("onnx_cuda", "torch_cuda", "recipe", "engine", "expected"),
    [
        (True, True, {}, "auto", ("onnxruntime", "cuda:0")),
        (False, True, {}, "auto", ("torch", "cuda:0")),
        (False, True, None, "auto", ("onnxruntime", "cpu")),
        (False, True, {}, "onnxruntime", ("onnxruntime", "cpu")),
        (False, False, {}, "auto", ("onnxruntime", "cpu")),
    ],
)
def test_auto_takes_the_gpu_if_it_can_and_logs_its_choice(
    onnx_cuda, torch_cuda, recipe, engine, expected, machine, caplog
):
    machine.built_with_cuda = machine.cuda_starts = onnx_cuda
    machine.torch_has_cuda = torch_cuda
    with caplog.at_level(logging.INFO, "laplace_serve"):
        opened = open_engine(backbone(recipe=recipe), engine=engine)
    assert (opened.name, opened.device) == expected
    assert f"{opened.device} with {opened.name}" in caplog.text
    assert ("Leaving the GPU unused" in caplog.text) == (opened.device == "cpu")


def test_float16_keeps_the_tensor_cores(machine):
    machine.built_with_cuda = machine.cuda_starts = True
    open_engine(backbone(), device="cuda", precision="float16")
    assert machine.providers[0][1]["use_tf32"] == "1"


def test_a_gpu_that_fails_at_its_first_run_is_explained_or_left(machine, monkeypatch, caplog):
    machine.built_with_cuda = machine.cuda_starts = True
    run = onnxruntime.InferenceSession.run

    def run_without_kernels(session, *arguments):
        if machine.providers != [CPU_PROVIDER]:
            raise Fail("CUDA error: no kernel image is available\n{the graph}")
        return run(session, *arguments)

    class Fail(Exception): ...

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run_without_kernels)
    with pytest.raises(DeviceError, match=r"no kernel image is available\. cuDNN.*--device cpu"):
        open_engine(backbone(), device="cuda")
    with caplog.at_level(logging.INFO, "laplace_serve"):
        engine = open_engine(backbone())
    assert engine.device == "cpu"
    assert "no kernel image" in caplog.text
    assert_allclose(engine.run(PIXELS).features, PIXELS.reshape(7, -1))
    machine.torch_has_cuda = True
    assert open_engine(backbone(recipe={})).name == "torch"


def test_a_batch_size_that_the_gpu_has_no_room_for_is_explained(machine, monkeypatch):
    def allocate(*_):
        raise RuntimeError("Failed to allocate memory")

    machine.built_with_cuda = machine.cuda_starts = True
    engine = open_engine(backbone(), device="cuda")
    monkeypatch.setattr(onnxruntime.OrtValue, "ortvalue_from_shape_and_type", allocate)
    with pytest.raises(DeviceError, match=r"Failed to allocate.*nvidia-smi"):
        engine.run(PIXELS)


@pytest.fixture
def cuda_calls(monkeypatch):
    """Each call that would reach CUDA, with its thread. A bound array lands only with a wait."""
    calls, copies = [], []
    bind = onnxruntime.IOBinding.bind_cpu_input

    def bind_late(binding, name, array):
        copies.append((target := np.zeros_like(array), array))
        bind(binding, name, target)

    def wait(_):
        while copies:
            np.copyto(*copies.pop())

    def note(owner, name, function=None):
        function = function or getattr(owner, name)

        def noted(*arguments):
            calls.append((name, threading.get_ident()))
            return function(*arguments)

        monkeypatch.setattr(owner, name, noted)

    note(onnxruntime.IOBinding, "bind_cpu_input", bind_late)
    note(onnxruntime.IOBinding, "synchronize_inputs", wait)
    note(onnxruntime.IOBinding, "synchronize_outputs", wait)
    note(onnxruntime.OrtValue, "ortvalue_from_shape_and_type")
    note(onnxruntime.OrtValue, "update_inplace")
    note(onnxruntime.InferenceSession, "run_with_iobinding")
    return calls


def test_one_thread_scores_each_callers_pixels_and_never_waits_for_the_device(cuda_calls):
    options = {"engine": "onnxruntime", "device": "cpu", "threads": 1, "precision": "float32"}
    engine, rule = factory.open_for_gpu(backbone(8), **options), Normalisation((0.5,), (0.2,))
    batches = np.random.default_rng(0).integers(256, size=(30, 8, 4, 4, 3), dtype=np.uint8)
    engine.run(batches[0], rule)
    cuda_calls.clear()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda levels: engine.run(levels, rule), batches))
    for levels, answer in zip(batches, answers, strict=True):
        assert_allclose(answer.features, rule.apply(levels).reshape(8, -1), atol=1e-5)
    names, threads = map(set, zip(*cuda_calls, strict=True))
    assert names == {"update_inplace", "run_with_iobinding"}  # To free memory is to wait, too.
    assert threads == {engine._device.submit(threading.get_ident).result()}


def test_only_the_cpu_plans_its_memory_as_one_block(machine):
    machine.built_with_cuda = machine.cuda_starts = True
    for device in ("cuda", "cpu"):
        open_engine(backbone(), device=device)
        assert machine.options.enable_mem_pattern == (device == "cpu")


@pytest.mark.parametrize(
    "quantise",
    ["levels = QuantizeLinear(flat, scale)", "levels, _, zero = DynamicQuantizeLinear(flat)"],
)
def test_a_quantised_graph_runs_where_the_log_says(quantise, machine, monkeypatch, caplog):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[n,3,4,4] pixels) => (float[n,48] features) <float scale = {{0.01}}> {{
            flat = Flatten(pixels)
            {quantise}
            features = DequantizeLinear(levels, scale)
        }}""")
    quantised = Backbone(model.SerializeToString())
    machine.built_with_cuda = machine.cuda_starts = True
    monkeypatch.setattr(factory, "available_cpus", lambda: 3)
    with pytest.raises(DeviceError, match=r"quantised.*--device cpu"):
        open_engine(quantised, device="cuda")
    with caplog.at_level(logging.INFO, "laplace_serve"):
        assert open_engine(quantised).device == "cpu"
    assert machine.options.intra_op_num_threads == 3
    assert "Leaving the GPU unused. This network is quantised" in caplog.text


def test_auto_does_not_hide_a_fatal_error_behind_the_cpu(machine, monkeypatch):
    def run(*_):
        raise RuntimeError("CUDNN failure 5000\nCUDA failure 700: an illegal memory access")

    machine.built_with_cuda = machine.cuda_starts = True
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run)
    with pytest.raises(DeviceError, match="CUDNN failure"):
        open_engine(backbone())
