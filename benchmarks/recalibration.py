"""ResNet-20 before and after `recalibrate`, on CIFAR-10 images that neither version has seen.

The samples are a random half of the test images, which the bundle was not tuned on, and all
figures come from the other half. Both are darkened or blurred alike.
"""

import logging
import tempfile
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter

from laplace_serve.calibration_jobs import recalibrate
from laplace_serve.calibration_jobs.base.metrics import Outcomes
from laplace_serve.models import Predictor

from .markdown import table
from .serving.arguments import parser_for
from .serving.networks import prepare

CHANGES = {
    "None": lambda images: images,
    "Brightness 0.25": lambda images: images * 0.25,
    "Brightness 0.125": lambda images: images * 0.125,
    "Blur of 0.7 pixels": lambda images: gaussian_filter(images * 1.0, (0, 0.7, 0.7, 0)),
    "Blur of 1 pixel": lambda images: gaussian_filter(images * 1.0, (0, 1, 1, 0)),
}
SAMPLES, SAMPLE_SIZE = 3, 500
# The title of each column of `measure`, and its format.
COLUMNS = {"Accuracy": ".1%", "ECE": ".3f", "Flagged": ".1%", "Set coverage": ".1%"}
COLUMNS |= {"Textures flagged": ".0%"}


def measure(bundle: Path, images: np.ndarray, labels: np.ndarray, far: np.ndarray) -> list[float]:
    predictor = Predictor.load(bundle, device="cpu")
    results = predictor.predict_batch(images)
    correct = np.array([each["class_index"] for each in results]) == labels
    confidence = np.array([each["confidence"] for each in results])
    names = [predictor.classes[label] for label in labels]
    return [
        correct.mean(),
        Outcomes(correct, confidence, confidence, confidence).ece(),  # It reads the first two.
        np.mean([each["ood"] for each in results]),
        np.mean(
            [name in each["prediction_set"] for name, each in zip(names, results, strict=True)]
        ),
        np.mean([each["ood"] for each in predictor.predict_batch(far)]),
    ]


def ranges(runs: list[list[float]]) -> list[str]:
    columns = zip(zip(*runs, strict=True), COLUMNS.values(), strict=True)
    ends = ([f"{end(values):{style}}" for end in (min, max)] for values, style in columns)
    return [" to ".join(dict.fromkeys(pair)) for pair in ends]


def main() -> None:
    arguments = parser_for("recalibration", __doc__).parse_args()
    bundle = prepare("resnet20", arguments.data, arguments.cache).bundle
    logging.getLogger("laplace_serve").setLevel(logging.ERROR)  # The warnings are expected.
    test = dict(np.load(arguments.data / "small/cifar10-test.npz"))
    textures = np.load(arguments.data / "small/textures.npz")["images"][::3]
    order = np.random.default_rng(0).permutation(len(test["labels"]))
    *samples, unseen = np.split(order, SAMPLE_SIZE * np.arange(1, SAMPLES + 1))
    labels, rows = test["labels"], []
    with tempfile.TemporaryDirectory() as scratch:
        val, new = Path(scratch, "val.npz"), Path(scratch, "new")
        for name, change in CHANGES.items():
            print(f"Change: {name}", flush=True)
            images, far = (np.uint8(np.rint(change(each))) for each in (test["images"], textures))
            judged, runs = (images[unseen], labels[unseen], far), []
            for sample in samples:
                np.savez(val, images=images[sample], labels=labels[sample])
                recalibrate(bundle, val, out=new, device="cpu")
                runs.append(measure(new, *judged))
            rows.append([name, "old", *ranges([measure(bundle, *judged)])])
            rows.append(["", "new", *ranges(runs)])
    print(table(["Change", "Version", *COLUMNS], rows))


if __name__ == "__main__":
    main()
