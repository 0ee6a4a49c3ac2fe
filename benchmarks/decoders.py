"""What `score` costs its main process for each image, with decoding on threads and in processes.

The GPU is simulated: it answers at once, with activations that the network gave earlier. So the
rate is that of decoding, and the main process's share bounds what more cores could give.
"""

import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from laplace_serve.calibration_jobs.data.files import FileDataset
from laplace_serve.models.base.machine import available_cpus
from laplace_serve.models.engines.batcher import BATCH_SIZES, PaddedEngine
from laplace_serve.models.engines.pipeline import Batching
from laplace_serve.models.io.writers import write_results
from laplace_serve.models.predictor import Predictor

from .markdown import table
from .serving.arguments import parser_for, positive
from .serving.networks import prepare
from .simulated_gpu import Recording, SimulatedRunner


def on_instant_gpu(bundle: Path, files: list[Path]) -> Predictor:
    predictor = Predictor.load(bundle, device="cpu")
    runner = SimulatedRunner(Recording.of(predictor, files[: BATCH_SIZES[-1]]), lambda _: 0)
    predictor.engine = PaddedEngine(lambda: runner)
    return predictor


def measure(predictor: Predictor, files: list[Path], count: int, processes: int) -> list[str]:
    names = [str(file) for file in islice(cycle(files), count)]
    images = zip(names, FileDataset("", names, names).sources(), strict=True)
    batching = Batching.for_one_thread(predictor.engine)._replace(processes=processes)
    clocks = (time.perf_counter, time.process_time, time.thread_time)
    with tempfile.TemporaryDirectory() as folder:
        before = np.array([clock() for clock in clocks])
        write_results(predictor.stream(images, batching=batching), Path(folder, "results.jsonl"))
        wall, process, thread = ([clock() for clock in clocks] - before) / count
    figures = (1 / wall, 1e6 * process, 1e6 * thread)
    return [f"{processes} processes" if processes else "threads", *(f"{x:,.0f}" for x in figures)]


def main() -> None:
    parser = parser_for("decoders", __doc__)
    parser.add_argument("--images", type=positive(int), default=5000, help="in each run")
    arguments = parser.parse_args()
    network = prepare("resnet18", arguments.data, arguments.cache)
    files = list(network.labels)
    predictor = on_instant_gpu(network.bundle, files)
    rows = [measure(predictor, files, arguments.images, n) for n in (0, available_cpus())]
    print(table(["Simulated GPU", "images/s", "main process, µs", "its main thread, µs"], rows))


if __name__ == "__main__":
    main()
