"""The CPU and memory limits of the container that this process runs in."""

import math
from collections.abc import Iterator
from pathlib import Path


def cpu_quota(root: Path = Path("/")) -> float:
    """The tightest limit in CPUs; infinite without one."""
    return min(map(_quota_of, _folders(root, "cpu")), default=math.inf)


def memory_limits(root: Path) -> list[int]:
    """Each limit that applies, in bytes."""
    names = ("memory.max", "memory.limit_in_bytes")  # of cgroup versions 2 and 1
    texts = (_read(folder / name).strip() for folder in _folders(root, "memory") for name in names)
    return [int(text) for text in texts if text.isdigit()]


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
