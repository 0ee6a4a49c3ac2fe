"""The real command, with the simulated GPU in place of CUDA.

Arguments: a recording, a file of 8 bytes that counts the device's batches, and the command's own.
"""

import sys
from typing import Any

import numpy as np

from laplace_serve.models.base import processes
from laplace_serve.models.engines import factory
from laplace_serve.models.engines.batcher import PaddedEngine

from ...simulated_gpu import Recording, SimulatedRunner, h200_seconds

_CHILDS_START = "\nrun_as_child()"


def simulate(recording_file: str, count_file: str) -> None:
    def open_for_gpu(*_: Any, **__: Any) -> PaddedEngine:
        batches = memoryview(np.memmap(count_file, np.int64))

        def seconds(batch: int) -> float:
            batches[0] += 1
            return h200_seconds(batch)

        with np.load(recording_file) as arrays:
            runner = SimulatedRunner(Recording(**arrays), seconds)
        return PaddedEngine(lambda: runner)

    factory.open_for_gpu = open_for_gpu


if __name__ == "__main__":
    from laplace_serve.cli.main import main

    files = sys.argv.pop(1), sys.argv.pop(1)
    simulate(*files)
    patch = f"\nfrom {__spec__.name} import simulate\nsimulate(*{files!r})"
    assert _CHILDS_START in processes._CHILD
    processes._CHILD = processes._CHILD.replace(_CHILDS_START, patch + _CHILDS_START)
    main()
