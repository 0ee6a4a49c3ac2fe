"""What `fit --int8` does to labels, calibration and the flag, beside the float bundle.

`python -m benchmarks.serving` measures its speed, with the same bundles.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from laplace_serve.calibration_jobs.base.metrics import Outcomes, auroc
from laplace_serve.calibration_jobs.data.class_lists import ClassList
from laplace_serve.calibration_jobs.data.labels import class_indices
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.calibration_jobs.fitting.features import FeatureExtractor, default_cache
from laplace_serve.models.base.backbone import Activations
from laplace_serve.models.bundle.bundle import read_bundle
from laplace_serve.models.engines import open_engine

from .markdown import table
from .serving.arguments import parser_for, some_of
from .serving.networks import INT8_NETWORKS, Network, prepare_int8, recipe_of, show_progress

_SHIFTS = {"waste": ["field/waste/shift-web.zip"]}
_HEADER = ("Images", "Run twice", "Labels that differ", "ECE", "Flagged", "AUROC")


def rows(network: Network, data: Path) -> Iterator[list[str]]:
    """Each cell has the float bundle, the int8 bundle, and the int8 bundle where it runs float."""
    exact, int8 = (read_bundle(network.folder / name) for name in ("bundle", "int8"))
    manifest, recipe = exact.manifest, recipe_of(network.name)
    classes = ClassList(manifest.classes, manifest.class_ids, manifest.class_aliases)
    engines = [open_engine(each.backbone, device="cpu", threads=1) for each in (exact, int8)]
    extractors = [
        FeatureExtractor.for_backbone(
            each.backbone, manifest.preprocessing, engine, default_cache()
        )
        for each, engine in zip((exact, int8), engines, strict=True)
    ]
    usual = None
    for path in (recipe.pool[1], *_SHIFTS.get(network.name, []), *recipe.ood.values()):
        dataset = open_dataset(data / path)
        runs = [extractor.extract(dataset) for extractor in extractors]
        pixels = np.concatenate([*runs[0].read_pixels()])
        found = [
            Activations(*map(np.concatenate, zip(*r.rows.batches(), strict=True))) for r in runs
        ]
        pairs = (exact, found[0]), (int8, found[1]), (int8, found[0])
        scores = [bundle.head.score(activations, pixels) for bundle, activations in pairs]
        usual = usual or scores
        twice = np.isclose(found[0].features, found[1].features, atol=1e-4).all(axis=1)
        eces = aurocs = []
        if path in recipe.ood.values():
            aurocs = [auroc(a.ood_score, b.ood_score) for a, b in zip(usual, scores, strict=True)]
        else:
            labels = class_indices(dataset, classes)[runs[0].indices]
            eces = [
                Outcomes.of(each.probabilities, each.class_index, labels).ece() for each in scores
            ]
        yield [
            Path(path).stem,
            f"{twice.mean():.0%}",
            f"{np.sum(scores[0].class_index != scores[1].class_index)} of {len(twice):,}",
            " / ".join(f"{value:.3f}" for value in eces),
            " / ".join(f"{np.mean(each.ood_p_value <= 0.05):.1%}" for each in scores),
            " / ".join(f"{100 * value:.1f}" for value in aurocs),
        ]


def main() -> None:
    parser = parser_for("int8", __doc__)
    parser.add_argument("--networks", type=some_of(INT8_NETWORKS), default=",".join(INT8_NETWORKS))
    arguments = parser.parse_args()
    show_progress()
    for name in arguments.networks:
        network = prepare_int8(name, arguments.data, arguments.cache)
        plain = Network.read(network.folder, "labels-int8.json").labels
        shared = plain.keys() & network.labels.keys()
        changed = sum(plain[file] != network.labels[file] for file in shared)
        print(f"## {name}\n\n{table(_HEADER, rows(network, arguments.data))}\n")
        print(f"The peers' plain int8 changes {changed} of {len(shared)} labels.\n", flush=True)


if __name__ == "__main__":
    main()
