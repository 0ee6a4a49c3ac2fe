"""What reduced JPEG decoding saves, and how often it changes ResNet-18's label.

The public photos have 256 px. Large ones are made from them: cut to 4:3, enlarged with Lanczos,
given sensor-like grain so that the file is as heavy as a camera's, and saved at quality 92. They
lack the fine detail of real large photos, so agreement on those may be lower.
"""

import io
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageOps

from laplace_serve.calibration_jobs.base.progress import progress
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.models import Predictor

from .markdown import table
from .serving.arguments import parser_for, positive
from .serving.networks import prepare, show_progress
from .serving.plain import Plain
from .serving.report import verdict

# The smaller is the worst case for agreement: the least that is still decoded at an eighth.
SIZES = ((4000, 3000), (3352, 2514))
TARGET = 4
_GRAIN = 5  # grey levels


def large_photos(folder: Path, size: tuple[int, int], count: int) -> Iterator[bytes]:
    noise = np.random.default_rng(0).normal(128, _GRAIN, size[::-1]).round().astype(np.uint8)
    grain = Image.fromarray(noise).convert("RGB")
    dataset = open_dataset(folder)
    for index in islice(np.random.default_rng(0).permutation(len(dataset)), count):
        small = Image.open(io.BytesIO(dataset.item(index))).convert("RGB")
        large = ImageOps.fit(small, size, Image.Resampling.LANCZOS)
        file = io.BytesIO()
        ImageChops.add(large, grain, offset=-128).save(file, "JPEG", quality=92)
        yield file.getvalue()


def timed(decode: Callable[[bytes], np.ndarray], data: bytes, times: list[float]) -> np.ndarray:
    began = time.thread_time()
    pixels = decode(data)
    times.append(time.thread_time() - began)
    return pixels


def compare(folder: Path, photos: Iterator[bytes], count: int) -> tuple[list[str], float]:
    """A row of the table, and the speed-up."""
    predictor, plain = Predictor.load(folder / "bundle", device="cpu"), Plain(folder)
    rule = predictor.preprocessing.model_copy(update={"reduced_jpeg": True})
    sizes, full_times, reduced_times, same, shifts = [], [], [], [], []
    with progress("Comparing", count) as advance:
        for data in photos:
            pair = [timed(plain.decode, data, full_times), timed(rule.prepare, data, reduced_times)]
            scores = predictor.score(np.stack(pair))
            full, reduced = scores.class_index
            sizes.append(len(data))
            same.append(full == reduced)
            shifts.append(np.ptp(scores.probabilities[:, full]))
            advance(1)
    full, reduced = statistics.median(full_times), statistics.median(reduced_times)
    return [
        f"{statistics.median(sizes) / 1e6:.1f}",
        f"{1000 * full:.0f}",
        f"{1000 * reduced:.0f}",
        f"{full / reduced:.1f}",
        f"{sum(same)} of {len(same)}",
        f"{np.mean(shifts):.4f} ({max(shifts):.3f})",
    ], full / reduced


def main() -> None:
    parser = parser_for("reduced_jpeg", __doc__)
    parser.add_argument("--photos", type=positive(int), default=200, help="of each size")
    arguments = parser.parse_args()
    show_progress()
    network = prepare("resnet18", arguments.data, arguments.cache)
    rows, speed_ups = [], []
    for size in SIZES:
        photos = large_photos(arguments.data / "photos" / "test", size, arguments.photos)
        row, speed_up = compare(network.folder, photos, arguments.photos)
        rows.append(["{} × {}".format(*size), *row])
        speed_ups.append(speed_up)
    header = ["Pixels", "MB a file", "Plain Pillow, CPU ms", "Reduced, CPU ms", "Speed-up"]
    print(table([*header, "Same label", "Change of confidence: mean (most)"], rows))
    print(f"\nAt least {TARGET} × at 12 megapixels: {verdict(speed_ups[0] >= TARGET)}")
    print("\n" + __doc__.partition("\n\n")[2], end="")


if __name__ == "__main__":
    main()
