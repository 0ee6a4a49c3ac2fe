"""What a run was asked for, with the defaults of its device."""

import shlex
from dataclasses import dataclass
from typing import Any, Self

from laplace_serve.models.base.machine import available_cpus, parse_device


@dataclass(frozen=True)
class Options:
    """`__main__` explains each."""

    device: str
    parts: list[str]
    engines: list[str]
    network: str
    size: int
    seconds: float
    load_seconds: float
    processes: list[int | None]  # None leaves it to the server
    connections: int
    options: list[str]

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        device = parse_device(given["device"]).replace("auto", "cuda:0")
        if device == "cpu":  # Its server might choose one process.
            defaults = {"network": "resnet8", "size": 16, "load_seconds": 1, "processes": [2, 1]}
        else:
            defaults = {"network": "resnet50", "size": 224, "load_seconds": 8}
            defaults |= {"processes": [None, 1]}
        defaults |= {"connections": min(32 * available_cpus(), 512)}
        chosen = {key: value for key, value in given.items() if value is not None}
        parsed = {"device": device, "options": shlex.split(given["options"])}
        return cls(**defaults | chosen | parsed)

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def precision(self) -> str:
        """Of `serve` and `score`."""
        return "float16" if self.on_gpu else "float32"
