import math
import os

import pytest

from laplace_serve.models.base import machine
from laplace_serve.models.base.errors import SettingsError
from laplace_serve.models.base.machine import available_cpus


@pytest.mark.parametrize(
    ("text", "device"),
    [("auto", "auto"), ("CPU", "cpu"), ("cuda", "cuda:0"), ("cuda:12", "cuda:12")],
)
def test_a_device_gets_one_spelling(text, device):
    assert machine.parse_device(text) == device


@pytest.mark.parametrize("text", ["gpu", "mps", "cuda:", "cuda:-1", "cuda:0,1", "cpu:0", ""])
def test_an_unknown_device_is_refused(text):
    with pytest.raises(SettingsError, match="auto, cpu, cuda or cuda:N"):
        machine.parse_device(text)


def version_1(quota):
    return {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pod/app", {"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "100000 50000"}, 2),
        ("0::/pod/app", {"pod/app/cpu.max": "100000 100000", "pod/cpu.max": "max 100000"}, 1),
        ("5:memory:/a\n4:cpu,cpuacct:/docker/abc", version_1("50000\n"), 0.5),
        ("4:cpu,cpuacct:/", version_1("-1\n"), math.inf),
        (None, {}, math.inf),
    ],
)
def test_the_tightest_cgroup_quota_is_found(membership, files, quota, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if membership:
        files["proc/self/cgroup"] = membership
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "cpus"), [(math.inf, 8), (16, 8), (2.5, 2), (0.2, 1)])
def test_cpus_follow_both_affinity_and_quota(quota, cpus, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(machine, "cpu_quota", lambda: quota)
    assert available_cpus() == cpus


def test_a_gpu_that_is_hidden_does_not_count(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_GPU_DEVICE_FILES", [tmp_path])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert machine.has_nvidia_device()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not machine.has_nvidia_device()


@pytest.mark.parametrize(
    ("visible", "device", "left"),
    [("3,GPU-ab", "cuda:1", "GPU-ab"), ("3,1", "auto", "3"), ("3", "cuda:1", ""), ("", "auto", "")],
)
def test_a_process_keeps_one_of_the_gpus_that_it_was_given(visible, device, left, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine.show_only(device)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == left
