"""Time and memory of fitting a 1000-class, 2048-feature head from activations on disk."""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from laplace_serve.calibration_jobs.base.rows import Rows
from laplace_serve.calibration_jobs.fitting.calibration import calibrate
from laplace_serve.calibration_jobs.fitting.statistics import fit_statistics
from laplace_serve.models.base.backbone import Activations, LastLayer
from laplace_serve.models.bundle.manifest import FitSettings

CLASSES, FEATURES, STAGES, CHUNK = 1000, 2048, 1856, 125


def write_rows(folder: Path, means: np.ndarray, count: int) -> tuple[Rows, np.ndarray]:
    rng = np.random.default_rng(count)
    labels = rng.integers(CLASSES, size=count)
    files = [folder / f"{count}-{start}.npy" for start in range(0, count, CHUNK)]
    for file, start in zip(files, range(0, count, CHUNK), strict=True):
        centres = np.pad(means[labels[start : start + CHUNK]], ((0, 0), (0, STAGES)))
        np.save(file, np.maximum(centres + rng.standard_normal(centres.shape, np.float32), 0))

    def read() -> Iterator[Activations]:
        for file in files:
            yield Activations(*np.split(np.load(file), [FEATURES], axis=1))

    return Rows(read, np.ones(count, bool)), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", type=int, default=20_000, help="simulated fit images")
    parser.add_argument("--val", type=int, default=5_000, help="simulated validation images")
    arguments = parser.parse_args()
    means = 0.1 * np.random.default_rng(0).standard_normal((CLASSES, FEATURES), np.float32)
    layer = LastLayer(2 * means, -0.8 * means.sum(axis=1))
    with tempfile.TemporaryDirectory() as folder:
        fit_rows, _ = write_rows(Path(folder), means, arguments.fit)
        validation, labels = write_rows(Path(folder), means, arguments.val)
        start, settings = time.perf_counter(), FitSettings()
        calibrate(fit_statistics(layer, fit_rows, settings), validation, labels, settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{time.perf_counter() - start:.1f} s, peak memory {peak:.0f} MB")


if __name__ == "__main__":
    main()
