"""How far equally good ResNet-20 bundles may differ, and how often `--no-worse` fails one.

The two bundles of a pair are fitted on separate validation images, drawn from one pool. Each is
then evaluated with the other as its baseline, on images outside that pool.
"""

import logging
import tempfile
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path

import numpy as np

from laplace_serve.calibration_jobs import evaluate, fit

from .markdown import table
from .serving.arguments import parser_for
from .uncertainty.workloads import RECIPES

SIZES, PAIRS, TEST_IMAGES = (200, 500, 1000), 5, 2000
# The title of each figure's column, and its format.
COLUMNS = {
    "false_flag_rate": ("False flags", ".1%"),
    "flagged": ("Detection", ".0%"),
    "auroc": ("AUROC", ".3f"),
    "ece": ("ECE", ".3f"),
    "nll": ("NLL", ".3f"),
    "accepted": ("Share accepted", ".0%"),
}


def compare_refits(data: Path, size: int, scratch: Path) -> Iterator[dict]:
    recipe, rng = RECIPES["resnet20"], np.random.default_rng(size)
    files = [np.load(data / path) for path in recipe.pool]
    images, labels = (np.concatenate([each[key] for each in files]) for key in ("images", "labels"))
    test = images[-TEST_IMAGES:], labels[-TEST_IMAGES:]
    ood = {"textures": data / "small/textures.npz"}
    model = recipe.preprocessing | {"weights": data / recipe.weights, "device": "cpu"}
    bundles = [scratch / "first", scratch / "second"]
    for pair in range(1, PAIRS + 1):
        print(f"{size} validation images, pair {pair} of {PAIRS}", flush=True)
        drawn = rng.choice(len(labels) - TEST_IMAGES, (2, size), replace=False)
        for bundle, chosen in zip(bundles, drawn, strict=True):
            val = images[chosen], labels[chosen]
            fit(recipe.source, data / recipe.fit, val, out=bundle, max_error=0.05, **model)
        for new, old in permutations(bundles):
            report = scratch / "report"
            yield evaluate(
                new, test, out=report, ood=ood, baseline=old, no_worse=True, device="cpu"
            )


def median_noise(runs: list[dict], figure: str) -> float:
    verdicts = [row for run in runs for row in run["baseline"]["verdicts"] if not row["built_in"]]
    return float(np.median([row["noise"] for row in verdicts if row["figure"] == figure]))


def main() -> None:
    arguments = parser_for("refit_noise", __doc__).parse_args()
    logging.getLogger("laplace_serve").setLevel(logging.ERROR)  # The warnings are expected.
    rows = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            runs = list(compare_refits(arguments.data, size, Path(scratch)))
        noises = [f"{median_noise(runs, name):{style}}" for name, (_, style) in COLUMNS.items()]
        missed = sum(not run["passed"] for run in runs)
        rows.append([f"{size:,}", *noises, f"{missed} of {len(runs)}"])
    titles = [title for title, _ in COLUMNS.values()]
    print(table(["Validation images", *titles, "Missed `--no-worse`"], rows))


if __name__ == "__main__":
    main()
