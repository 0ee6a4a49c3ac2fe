"""What this process may compute on: its container's CPU and memory limits, and its GPUs."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .errors import SettingsError

# Native Linux, WSL 2 and Jetson.
_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/nvgpu")
# CUDA's words for the errors after which every call in the process fails. Both engines quote them.
_FATAL = re.compile(
    "illegal memory access|illegal instruction|misaligned address|unspecified launch failure"
    "|launch timed out|device-side assert triggered|hardware stack error|invalid program counter"
    "|not supported on global/shared address space|uncorrectable (ECC|NVLink) error"
)


def available_cpus() -> int:
    """The CPUs that this process can keep busy, within its affinity and container limit."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # Rounded down: a thread that the quota cannot feed gets the whole process throttled.
    return max(1, math.floor(min(cores, cpu_quota())))


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit in CPUs; infinite without one."""
    return min(map(_quota_of, _folders(root, "cpu")), default=math.inf)


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, or the tightest cgroup limit on this process if that is less."""
    names = ("memory.max", "memory.limit_in_bytes")  # of cgroup versions 2 and 1
    texts = (_read(folder / name).strip() for folder in _folders(root, "memory") for name in names)
    limits = [int(text) for text in texts if text.isdigit()]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min((limit for limit in limits if limit > 0), default=8 * 2**30)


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


def gpu_count() -> int:
    """How many CUDA may see, found without loading it."""
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def gpu_number(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def show_only(device: str) -> None:
    """Make this GPU the cuda:0 of every thread, and hide the others. Before CUDA is loaded."""
    number, visible = gpu_number(device), os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = [str(number)] if visible is None else visible.split(",")[number : number + 1]
    os.environ["CUDA_VISIBLE_DEVICES"] = "".join(chosen)


def is_fatal_to_cuda(error: BaseException) -> bool:
    """Whether only a new process can use the GPU again."""
    cause = error.__cause__
    return bool(_FATAL.search(str(error))) or (cause is not None and is_fatal_to_cuda(cause))


def _folders(root: Path, controller: str) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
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
