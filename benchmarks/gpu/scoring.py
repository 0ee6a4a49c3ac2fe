"""Time `score` by watching its result file grow, so that its start does not count."""

import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..process_table import children, cpu_seconds
from ..serving.load import BenchmarkError
from ..serving.networks import Network

_LOOK_SECONDS = 0.1
# Of the rows. Earlier, the decoders are starting; later, they run out of files.
_STEADY = (0.25, 0.9)


class Scored(NamedTuple):
    rate: float
    core_ms: dict[str, float]  # an image, by the role of the process
    start_seconds: float  # to the first row


class _Look(NamedTuple):
    seconds: float
    written: int  # bytes
    cpu: Counter[str]


def time_score(command: Sequence[str], network: Network, count: int) -> Scored:
    """`command` lacks the images and the result file."""
    sent = list(islice(cycle(network.labels.items()), count))
    with tempfile.TemporaryDirectory(dir=network.folder) as work:
        images, out = Path(work, "images"), Path(work, "out", "results.jsonl")
        images.mkdir()
        for index, (file, _) in enumerate(sent):
            os.link(file, images / f"{index:07d}.jpg")
        looks = _watch([*command, str(images), f"--out={out}"], out.parent)
        lines = out.read_bytes().splitlines(keepends=True)
    if [json.loads(line).get("class_index") for line in lines] != [label for _, label in sent]:
        raise BenchmarkError("A row is missing, or does not name its own image's class.")

    ends = np.cumsum([len(line) for line in lines])
    rows = ends.searchsorted([look.written for look in looks], "right")

    def an_image(values: Sequence[float]) -> float:
        window = count * np.array(_STEADY)
        return float(np.ptp(np.interp(window, rows, values)) / np.ptp(window))

    return Scored(
        1 / an_image([look.seconds for look in looks]),
        {role: 1000 * an_image([look.cpu[role] for look in looks]) for role in looks[-1].cpu},
        next(look.seconds for look in looks if look.written),
    )


def _watch(command: Sequence[str], folder: Path) -> list[_Look]:
    began, looks = time.monotonic(), [_Look(0, 0, Counter())]
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            is_running = True
            while is_running:
                time.sleep(_LOOK_SECONDS)
                # The greater of each, since processes that have ended show nothing.
                cpu = looks[-1].cpu | cpu_seconds([process.pid, *children(process.pid)])
                is_running = process.poll() is None
                with suppress(FileNotFoundError):  # The file is renamed at the end.
                    written = sum(file.stat().st_size for file in folder.glob("*"))
                    looks.append(_Look(time.monotonic() - began, written, cpu))
        finally:
            process.kill()
        if process.wait():
            output.seek(0)
            raise BenchmarkError(output.read()[-3000:])
    return looks
