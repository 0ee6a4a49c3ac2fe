"""Figures 1, 3 and 4 of the Laplace paper: points in the plane, from two or four Gaussians."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.calibration_jobs.base.rows import Rows
from laplace_serve.calibration_jobs.fitting.calibration import calibrate
from laplace_serve.calibration_jobs.fitting.statistics import fit_statistics
from laplace_serve.calibration_jobs.training.classifier import Classifier
from laplace_serve.calibration_jobs.training.examples import Examples, to_levels
from laplace_serve.calibration_jobs.training.loop import Trainer, TrainSettings, seeded
from laplace_serve.models.base.backbone import Activations, Floats, LastLayer
from laplace_serve.models.bundle.manifest import FitSettings
from laplace_serve.models.head.flag import is_flagged
from laplace_serve.models.head.head import Scores
from laplace_serve.models.head.laplace import PROBIT_FACTOR, softmax
from laplace_serve.models.images.preprocessing import build_preprocessing
from laplace_serve.models.networks import build_network

from ..markdown import table
from .runs import Options
from .toy_pictures import NEAR, Panel, Points, Predict, confidence_panel, draw, entropy_panel

_CENTRES = {2: [(-1.2, -1.2), (1.2, 1.2)], 4: [(-2, -2), (2, -2), (-2, 2), (2, 2)]}
_SPREAD = 0.75
_POINTS_A_CLASS = 250
_EPOCHS = 100
_DROPOUT, _DROPOUT_SAMPLES = 0.1, 30
_FAR, _ZOOMED_OUT = 1000, 100
_POSTERIORS = {
    "Isotropic": "isotropic",
    "Diagonal": "diag",
    "Feature covariance": "feature-covariance",
    "Laplace": "full",
}
_DEFAULT = "Ours"


def _drawn(class_count: int, seed: int) -> Points:
    labels = np.arange(class_count).repeat(_POINTS_A_CLASS)
    scatter = np.random.default_rng(seed).normal(0, _SPREAD, (len(labels), 2))
    return Points(np.array(_CENTRES[class_count])[labels] + scatter, labels)


def _examples(points: Points) -> Examples:
    return Examples(to_levels(_as_pixels(points.places).numpy().clip(0, 1)), points.labels)


class Problem:
    """One data set, and each method trained or fitted on it."""

    def __init__(self, class_count: int, epochs: int, centred: bool) -> None:
        # A point is an image of two pixels, whose range from black to white is the near view.
        # The mean decides where the network's origin lies: in a corner, or among the clusters.
        pixels = {"size": (1, 2), "channels": "gray", "mean": 0.5 if centred else 0, "std": 0.25}
        self._preprocessing = build_preprocessing(pixels)
        self.train, self.val, self.test = (_drawn(class_count, seed) for seed in range(3))
        self._class_count, self._epochs = class_count, epochs
        plain = self._trained("MAP")
        self.scorers = {
            name: self._fitted(plain, FitSettings(structure=structure, prior="mmc"))
            for name, structure in _POSTERIORS.items()
        }
        self.scorers[_DEFAULT] = self._fitted(plain, FitSettings())
        self.methods: dict[str, Predict] = {
            "MAP": _predictor(plain),
            "MC dropout": _predictor(self._trained("MC dropout").train(), _DROPOUT_SAMPLES),
            "ACET": _predictor(self._trained("ACET")),
        }
        for name, score in self.scorers.items():
            self.methods[name] = lambda places, score=score: score(places).probabilities

    def flag(self, name: str) -> Callable[[Floats], Floats]:
        rate = FitSettings().false_flag_rate
        return lambda places: is_flagged(self.scorers[name](places).ood_p_value, rate)

    def _trained(self, method: str) -> Classifier:
        log.info("Training for %s on %d classes", method, self._class_count)
        logits = 1 if self._class_count == 2 else self._class_count
        with seeded(0, 0):
            network = build_network("mlp", class_count=logits, channels=1, size=(1, 2), width=100)
        if method == "MC dropout":
            for name, layer in network.named_children():
                if isinstance(layer, nn.ReLU):
                    setattr(network, name, nn.Sequential(layer, nn.Dropout(_DROPOUT)))
        objective = "acet" if method == "ACET" else "plain"
        settings = TrainSettings(epochs=self._epochs, weight_decay=5e-4, objective=objective)
        classifier = Classifier(network, self._preprocessing)
        trainer = Trainer(classifier, _examples(self.train), _examples(self.val), settings)
        for epoch in range(1, self._epochs + 1):
            trainer.run_epoch(epoch)
        return classifier.eval()

    def _fitted(self, classifier: Classifier, settings: FitSettings) -> Callable[[Floats], Scores]:
        *body, head = classifier.network

        @torch.no_grad()
        def activations(places: Floats) -> Activations:
            inputs = self._preprocessing.normalise(_as_pixels(places).numpy())
            features = nn.Sequential(*body)(torch.from_numpy(inputs)).numpy()
            return Activations(features, features[:, :0])

        layer = LastLayer(head.weight.detach().numpy(), head.bias.detach().numpy())
        statistics = fit_statistics(layer, Rows.of(activations(self.train.places)), settings)
        validation = Rows.of(activations(self.val.places))
        fitted = calibrate(statistics, validation, self.val.labels, settings).head
        return lambda places: fitted.score(activations(places))


def _as_pixels(places: Floats) -> torch.Tensor:
    return torch.tensor(0.5 + places * 0.5 / NEAR).float().view(-1, 1, 1, 2)


def _predictor(classifier: Classifier, samples: int = 1) -> Predict:
    def predict(places: Floats) -> Floats:
        with torch.no_grad(), seeded(0, 0):
            pixels = _as_pixels(places)
            return sum(softmax(classifier(pixels).numpy()) for _ in range(samples)) / samples

    return predict


def run(options: Options) -> str:
    folder = options.folder("toy-centred" if options.centred else "toy")
    two, four = (Problem(count, options.epochs or _EPOCHS, options.centred) for count in (2, 4))

    def confidences(problem: Problem, names: list[str], reach: float = NEAR) -> list[Panel]:
        return [confidence_panel(n, problem.methods[n], problem.train, reach) for n in names]

    def denominator(places: Floats) -> Floats:
        return np.sqrt(1 + PROBIT_FACTOR * two.scorers["Laplace"](places).logit_std ** 2)

    posteriors, rivals = ["MAP", *_POSTERIORS], ["MAP", "MC dropout", "ACET", "Laplace"]
    figures = {
        "figure-1": [confidences(two, posteriors), confidences(two, posteriors, _ZOOMED_OUT)],
        "figure-3": [
            confidences(two, rivals),
            [entropy_panel(name, four.methods[name], four.train, NEAR) for name in rivals],
        ],
        "figure-4": [
            [
                *confidences(two, rivals, _ZOOMED_OUT),
                Panel("Laplace: denominator", denominator, two.train, _ZOOMED_OUT, "√(1 + πv/8)"),
            ]
        ],
        "overview": [
            [
                confidence_panel("The network alone", two.methods["MAP"], two.train, NEAR),
                confidence_panel("With the posterior", two.methods["Laplace"], two.train, NEAR),
                Panel("Flagged (red)", two.flag("Laplace"), two.train, NEAR),
            ]
        ],
    }
    for name, rows in figures.items():
        draw(rows, folder / f"{name}.png")
    return "\n\n".join([_report("Two classes", two), _report("Four classes", four)])


def _report(title: str, problem: Problem) -> str:
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    far = _FAR * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    view = np.random.default_rng(0).uniform(-NEAR, NEAR, (10_000, 2))
    own_labels = problem.methods["MAP"](view).argmax(axis=1)
    rows = []
    for name, predict in problem.methods.items():
        near, distant = predict(problem.test.places), predict(far).max(axis=1)
        accuracy = np.mean(near.argmax(axis=1) == problem.test.labels)
        changed = np.mean(predict(view).argmax(axis=1) != own_labels)
        figures = (near.max(axis=1).mean(), distant.mean(), distant.max())
        flagged = f"{problem.flag(name)(far).mean():.0%}" if name in problem.scorers else ""
        confidences = (f"{figure:.3f}" for figure in figures)
        rows.append([name, f"{accuracy:.1%}", f"{changed:.1%}", *confidences, flagged])
    header = ["Accuracy", "Labels changed", "Confidence", "Far: mean", "highest", "flagged"]
    return table([title, *header], rows)
