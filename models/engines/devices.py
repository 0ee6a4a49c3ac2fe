"""What this process may compute on."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..base.errors import SettingsError

# Native Linux, WSL 2 and Jetson.
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/nvgpu")


def parse_device(text: str) -> str:
    """Spell a device as "auto", "cpu" or "cuda:N"."""
    name = text.strip().lower()
    if name in ("auto", "cpu"):
        return name
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", name):
        return f"cuda:{int(match[1] or 0)}"
    raise SettingsError(f"{text!r} is not a device. Use auto, cpu, cuda or cuda:N.")


def has_nvidia_device() -> bool:
    """Whether a GPU is worth asking for, found without loading any CUDA library."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    windows_driver = Path(os.environ.get("SYSTEMROOT", "/"), "System32", "nvcuda.dll")
    return any(Path(file).exists() for file in (*_GPU_DEVICE_FILES, windows_driver))


def available_cpus() -> int:
    """The CPUs that this process can keep busy, within its affinity and container limit."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # Rounded down: a thread that the quota cannot feed gets the whole process throttled.
    return max(1, math.floor(min(cores, cpu_quota())))


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest cgroup limit on this process, in CPUs; infinite without one."""
    return min(map(_quota_of, _cgroup_folders(root)), default=math.inf)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        # A parent's limit binds too, and a container may see its own group as the mount's top.
        own = Path(group.lstrip("/"))
        yield from (mount / folder for folder in (own, *own.parents))


def _quota_of(folder: Path) -> float:
    version_1 = [_read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")]
    try:
        quota, period = map(int, _read(folder / "cpu.max").split() or version_1)
    except ValueError:  # "max", or no such files
        return math.inf
    return quota / period if quota > 0 and period > 0 else math.inf


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
