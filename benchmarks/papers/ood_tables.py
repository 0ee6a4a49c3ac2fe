"""Tables 1 and 2 of the Laplace paper: mean maximum confidence (MMC) and AUROC on outliers."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from laplace_serve.calibration_jobs import fit
from laplace_serve.calibration_jobs.base.metrics import auroc
from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.models import Predictor
from laplace_serve.models.base.backbone import Floats
from laplace_serve.models.head.laplace import softmax

from ..markdown import table
from ..uncertainty.workloads import RECIPES
from . import sets
from .runs import Options, logits_on, outputs_on, train_all
from .tables import beside, diverged, over_seeds

_TEST, _NOISE = "test set", "uniform noise"
_PAPER_METHODS = ("MAP", "CEDA", "ACET", "Temperature scaling", "LLLA")
_DEFAULT, _DEFAULT_FLAG = "Ours: confidence", "Ours: `ood_score`"
_LLLA = {"structure": "kron", "damping": "factored", "link": "mc", "prior": "mmc"}

# In the order of _PAPER_METHODS.
_PAPER_MMC = {
    "MNIST": (0.993, 0.993, 0.993, 0.990, 0.962),
    "notMNIST": (0.715, 0.676, 0.649, 0.715, 0.511),
    "EMNIST": (0.803, 0.802, 0.790, 0.803, 0.608),
    "Fashion-MNIST": (0.570, 0.458, 0.471, 0.570, 0.383),
    "CIFAR-10": (0.910, 0.906, 0.883, 0.875, 0.880),
    "SVHN": (0.716, 0.692, 0.678, 0.716, 0.606),
    "LSUN classrooms": (0.732, 0.699, 0.649, 0.732, 0.623),
}
_PAPER_AUROC = {
    "notMNIST": (0.976, 0.979, 0.983, 0.961, 0.978),
    "EMNIST": (0.944, 0.943, 0.948, 0.914, 0.947),
    "Fashion-MNIST": (0.993, 0.995, 0.995, 0.989, 0.995),
    "SVHN": (0.813, 0.824, 0.797, 0.748, 0.823),
    "LSUN classrooms": (0.810, 0.824, 0.829, 0.824, 0.818),
}
_STANDS_IN_FOR = {"textures": "SVHN", "rooms": "LSUN classrooms"}

# The paper's Appendix D. It names no weight decay, but its posterior assumes one.
_TRAINING = {"batch_size": 128, "schedule": "piecewise", "weight_decay": 5e-4}
_LENET = {"arch": "lenet", "optimizer": "adam", "learning_rate": 1e-3}
_RESNET = {"arch": "preact-resnet20", "optimizer": "sgd", "learning_rate": 0.1, "augment": "crop"}
_PAPER_EPOCHS, _REDUCED_EPOCHS = 100, 10


class Answers(NamedTuple):
    """One method's, for one set of images."""

    label: np.ndarray
    confidence: Floats
    unusual: Floats

    @classmethod
    def of(cls, probabilities: Floats) -> "Answers":
        confidence = probabilities.max(axis=1)
        return cls(probabilities.argmax(axis=1), confidence, -confidence)


# By method, a dict for each seed, by set.
Results = dict[str, list[dict[str, Answers]]]


def run_mnist(options: Options) -> str:
    folder = options.folder("mnist")
    data = sets.mnist(options, folder)
    images = _images(data, sets.mnist_outliers(options))
    return _report("MNIST", data, *_train_and_score(_LENET, data, images, folder, options))


def run_cifar(options: Options) -> str:
    folder = options.folder("cifar")
    data = sets.cifar(options, folder)
    images = _images(data, sets.cifar_outliers(options))
    if options.full:
        return _report("CIFAR-10", data, *_train_and_score(_RESNET, data, images, folder, options))
    known = RECIPES["resnet20"]
    source = {"model": known.source, "weights": options.data / known.weights, **known.preprocessing}
    answers = _post_hoc(source, data, images, folder / "resnet20", options)
    return _report("CIFAR-10", data, {method: [each] for method, each in answers.items()}, [])


def _images(data: sets.Sets, outliers: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    noise = np.random.default_rng(0).integers(0, 256, data.test_images[:1000].shape, np.uint8)
    return {_TEST: data.test_images, **outliers, _NOISE: noise}


def _train_and_score(
    recipe: dict[str, Any],
    data: sets.Sets,
    images: dict[str, np.ndarray],
    folder: Path,
    options: Options,
) -> tuple[Results, list[str]]:
    epochs = options.epochs or (_PAPER_EPOCHS if options.full else _REDUCED_EPOCHS)
    common = recipe | _TRAINING | {"data": data.train, "val": data.val, "epochs": epochs}
    objectives = ["plain"] if options.post_hoc else ["acet", "ceda", "plain"]  # the longest first
    costly_seeds = options.seeds if options.full else 1
    runs = {
        folder / f"{objective}-{seed}": common | {"objective": objective, "seed": seed}
        for objective in objectives
        for seed in range(options.seeds if objective == "plain" else costly_seeds)
    }
    results: Results = defaultdict(list)
    histories = train_all(runs, options)
    for trained in histories:
        if (objective := runs[trained]["objective"]) == "plain":
            for method, each in _post_hoc(
                {"model": trained}, data, images, trained, options
            ).items():
                results[method].append(each)
        else:
            network = load_network(str(trained))
            answers = {
                name: Answers.of(softmax(logits_on(x, network))) for name, x in images.items()
            }
            results[objective.upper()].append(answers)
    return results, diverged(runs, histories)


def _post_hoc(
    source: dict[str, Any],
    data: sets.Sets,
    images: dict[str, np.ndarray],
    stem: Path,
    options: Options,
) -> dict[str, dict[str, Answers]]:
    """The methods that leave the network as it is, from two bundles."""
    inputs = source | {"data": data.train, "val": data.val, "device": options.device}
    inputs["cache"] = options.out / "features"
    paper, default = Path(f"{stem}-llla"), Path(f"{stem}-default")
    fit(**inputs, **_LLLA, out=paper, ood_score="confidence")
    temperature = fit(**inputs, out=default, shift_aware=False).fitted.baseline_temperature
    paper, default = (Predictor.load(each, device=options.device) for each in (paper, default))

    def side_by_side(pixels: Floats) -> Floats:
        scores = default.score(pixels)
        theirs = paper.score(pixels).probabilities
        return np.hstack([scores.logits, theirs, scores.probabilities, scores.ood_score[:, None]])

    answers: dict[str, dict[str, Answers]] = defaultdict(dict)
    for name, each in images.items():
        columns = outputs_on(each, default.preprocessing, side_by_side)
        logits, theirs, ours = np.split(columns[:, :-1], 3, axis=1)
        answers["MAP"][name] = Answers.of(softmax(logits))
        answers["Temperature scaling"][name] = Answers.of(softmax(logits / temperature))
        answers["LLLA"][name] = Answers.of(theirs)
        answers[_DEFAULT][name] = Answers.of(ours)
        answers[_DEFAULT_FLAG][name] = Answers.of(ours)._replace(unusual=columns[:, -1])
    return answers


def _report(title: str, data: sets.Sets, results: Results, notes: list[str]) -> str:
    methods = [m for m in (*_PAPER_METHODS, _DEFAULT, _DEFAULT_FLAG) if m in results]
    outliers = [name for name in results[methods[0]][0] if name != _TEST]

    def cell(figures: dict[str, Any], method: str, name: str, values: list[float]) -> str:
        printed = figures.get(_STANDS_IN_FOR.get(name, name))
        paper = dict(zip(_PAPER_METHODS, printed or (), strict=False)).get(method)
        return beside(over_seeds(values, 3), paper and f"{paper:.3f}")

    confidences, aurocs = [], []
    for method in methods:
        seeds = results[method]
        if method != _DEFAULT_FLAG:
            row = [
                over_seeds([100 * np.mean(s[_TEST].label == data.test_labels) for s in seeds], 2)
            ]
            for key, name in [(_TEST, title), *zip(outliers, outliers, strict=True)]:
                row.append(
                    cell(_PAPER_MMC, method, name, [s[key].confidence.mean() for s in seeds])
                )
            confidences.append([method, *row])
        row = [
            cell(_PAPER_AUROC, method, n, [auroc(s[_TEST].unusual, s[n].unusual) for s in seeds])
            for n in outliers
        ]
        aurocs.append([method, *row])
    names = [f"{n}, for {_STANDS_IN_FOR[n]}" if n in _STANDS_IN_FOR else n for n in outliers]
    return "\n\n".join(
        [
            "The paper's figures are in brackets, and ± is the standard deviation over seeds.",
            table(["MMC", "Accuracy", title, *names], confidences),
            table(["AUROC", *names], aurocs),
            *notes,
        ]
    )
