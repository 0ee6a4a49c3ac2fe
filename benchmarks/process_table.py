"""What Linux says of a command's processes."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

MAIN, FRONT_END, ENGINE = "main", "front end", "engine"


def members(group: int) -> list[int]:
    return [pid for pid in _everyone() if _status(pid)[2:3] == [str(group)]]


def children(parent: int) -> list[int]:
    return [pid for pid in _everyone() if _status(pid)[1:2] == [str(parent)]]


def exists(pid: int) -> bool:
    """Until its parent has taken note of its end."""
    return bool(_status(pid))


def role(pid: int) -> str:
    """A child of laplace-serve names it in its last argument."""
    last = _read(pid, "cmdline").rstrip("\0").rpartition("\0")[2]
    return last.removeprefix("laplace-serve ") if last.startswith("laplace-serve ") else MAIN


def cpu_seconds(pids: Iterable[int]) -> Counter[str]:
    """By role, over all their threads."""
    seconds = Counter[str]()
    for pid in pids:
        seconds[role(pid)] += sum(map(int, _status(pid)[11:13])) / os.sysconf("SC_CLK_TCK")
    return seconds


def resident_bytes(pids: Iterable[int]) -> int:
    return _memory(pids, "status", "VmRSS")


def proportional_bytes(pids: Iterable[int]) -> int:
    """PSS: a page that several processes share is divided among them."""
    return _memory(pids, "smaps_rollup", "Pss")


def _memory(pids: Iterable[int], file: str, field: str) -> int:
    found = (re.search(rf"^{field}:\s*(\d+) kB", _read(pid, file), re.MULTILINE) for pid in pids)
    return sum(1024 * int(each[1]) for each in found if each)


def _everyone() -> list[int]:
    return [int(folder.name) for folder in Path("/proc").iterdir() if folder.name.isdigit()]


def _status(pid: int) -> list[str]:
    """The fields after its name, which may hold spaces."""
    return _read(pid, "stat").rpartition(")")[2].split()


def _read(pid: int, file: str) -> str:
    """Empty once the process is gone."""
    try:
        return Path(f"/proc/{pid}/{file}").read_text(errors="replace")
    except OSError:
        return ""
