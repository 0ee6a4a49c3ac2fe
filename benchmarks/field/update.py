"""What a few labels repair: python -m benchmarks.field.update DATA_FOLDER

The network runs once on each image and on one spoiled copy of it. Each draw of labels then goes
through the code of `update` on those activations, and is judged on the images that it left out.
"""

import argparse
import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression

from laplace_serve.calibration_jobs.base.metrics import Outcomes
from laplace_serve.calibration_jobs.base.progress import log
from laplace_serve.calibration_jobs.base.rows import LabelledRows, Rows
from laplace_serve.calibration_jobs.data.dataset import Dataset, Item
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.calibration_jobs.evaluation.measures import risk_coverage
from laplace_serve.calibration_jobs.fitting.features import (
    DatasetFeatures,
    FeatureExtractor,
    ImageFeatures,
)
from laplace_serve.calibration_jobs.fitting.spoiled_copies import (
    KINDS,
    CopyPlan,
    SpoiledCopies,
    for_scaled_images,
)
from laplace_serve.calibration_jobs.updating.comparison import Answers, answers_of
from laplace_serve.calibration_jobs.updating.job import open_extractor, run
from laplace_serve.calibration_jobs.updating.labels import read_labels
from laplace_serve.models.base.backbone import Ints, concatenate, select
from laplace_serve.models.bundle.bundle import Bundle, read_bundle
from laplace_serve.models.head.guard import Stream

from ..markdown import table
from .networks import NETWORKS, Task

BUDGET, SOURCE = 0.1, "gate"
SIZES = (30, 100, 200)
NEW_CLASSES, _OF_A_NEW_CLASS, _OF_THE_OLD_CLASSES = ("textiles", "wood"), 40, 120
_MORE_DRAWS = 3  # times as many on a shift, with the fewest and the most labels
_STREAMS = 20

# By network and stream, then by what was done, then by measure: a value for each draw.
Results = dict[tuple[str, str], dict[str, dict[str, list[float]]]]


class Listed(Dataset):
    """Some images of a task's archives, each named `part/position`."""

    def __init__(
        self, parts: dict[str, Dataset], names: Sequence[str], labels: Sequence[str]
    ) -> None:
        self._parts, self.path, self.names, self.labels = parts, "the draw", names, labels

    @property
    def fingerprint(self) -> str:
        return ""

    def item(self, index: int) -> Item:
        part, position = self.names[index].split("/")
        return self._parts[part].item(int(position))


@dataclass(frozen=True)
class Replay(FeatureExtractor):
    """Gives stored activations. Of an image's spoiled copies, all but one count as unreadable."""

    rows: dict[str, int] = field(default_factory=dict)
    stored: Sequence[ImageFeatures] = ()  # of the images, and of their copies

    def extract(self, dataset: Dataset) -> DatasetFeatures:
        rows = np.array([self.rows[name] for name in dataset.names])
        indices = np.sort(np.unique(rows, return_index=True)[1])
        found = select(self.stored[isinstance(dataset, SpoiledCopies)], rows[indices])
        return DatasetFeatures(Rows.of(found.activations), indices, {}, lambda: [found.pixels])


def _measured(extractor: FeatureExtractor, dataset: Dataset) -> ImageFeatures:
    found = extractor.extract(dataset)
    assert not found.skipped
    return ImageFeatures(*found.rows.load(), np.concatenate(list(found.read_pixels())))


def _one_copy_each(extractor: FeatureExtractor, dataset: Dataset) -> ImageFeatures:
    count = len(dataset)
    steps = np.random.default_rng(0).permutation(count)
    plan = CopyPlan(np.arange(count), steps % len(KINDS), (steps + 0.5) / count)
    copies = SpoiledCopies(dataset, extractor.preprocessing, plan)
    return _measured(for_scaled_images(extractor), copies)


class Images(NamedTuple):
    """All of a task's but those of `train`. The other functions take rows of these."""

    bundle: Bundle
    parts: dict[str, Dataset]
    classes: list[str]
    labels: Ints
    replay: Replay

    @classmethod
    def of(cls, task: Task) -> Self:
        bundle = read_bundle(task.bundle())
        extractor, classes = open_extractor(bundle, "cpu"), [*task.classes, *NEW_CLASSES]
        parts = {part: open_dataset(task.archive(part)) for part in (*task.changes, "test", "val")}
        names = [f"{part}/{at}" for part, each in parts.items() for at in range(len(each))]
        labels = [classes.index(str(x)) for each in parts.values() for x in each.labels or ()]
        plain = concatenate([_measured(extractor, each) for each in parts.values()])
        # No label is drawn from the last part.
        copies = concatenate([_one_copy_each(extractor, each) for each in [*parts.values()][:-1]])
        rows = {name: row for row, name in enumerate(names)}
        replay = Replay(**vars(extractor), rows=rows, stored=(plain, copies))
        return cls(bundle, parts, classes, np.array(labels), replay)

    def rows_of(self, *parts: str) -> Ints:
        return np.flatnonzero([name.split("/")[0] in parts for name in self.replay.rows])

    def listed(self, rows: Ints, labels: Ints) -> Listed:
        names = list(self.replay.rows)
        return Listed(self.parts, [names[at] for at in rows], [self.classes[at] for at in labels])

    def updated(self, rows: Ints, labels: Ints, start: Bundle | None = None) -> Bundle:
        start = start or self.bundle
        new = NEW_CLASSES if labels.max() >= len(self.bundle.manifest.classes) else ()
        with tempfile.TemporaryDirectory() as folder:
            out, dataset = Path(folder, "new"), self.listed(rows, labels)
            labelled = read_labels(dataset, start.manifest, out, SOURCE, new, teaches=True)
            run(start, labelled, self.replay, out, teaches=True)
            return read_bundle(out)

    def answers(self, bundle: Bundle, rows: Ints) -> Answers:
        found, own = select(self.replay.stored[0], rows), bundle.for_source(SOURCE)
        examples = LabelledRows(Rows.of(found.activations), self.labels[rows], found.pixels)
        return answers_of(own.head, examples, own.manifest.settings.false_flag_rate)

    def judged(self, bundle: Bundle, rows: Ints) -> dict[str, float]:
        head, answers = bundle.for_source(SOURCE).head, self.answers(bundle, rows)
        assert head.budgets is not None
        threshold = head.budgets.thresholds[np.isclose(head.budgets.errors, BUDGET)].item()
        accepted, figures = ~answers.flagged & (answers.confidence >= threshold), answers.figures()
        test, rng = head.change_test, np.random.default_rng(0)
        pairs = list(zip(answers.predicted.tolist(), answers.ood_score.tolist(), strict=True))
        streams = [(Stream(), rng.permutation(len(pairs))) for _ in range(_STREAMS)]
        held = [test.add(one, *pairs[at]) for one, order in streams for at in order]
        return {
            "accuracy": figures.accuracy,
            "gain": figures.accuracy - float(self.answers(self.bundle, rows).correct.mean()),
            "ece": figures.ece,
            "aurc": risk_coverage(Outcomes(*answers[:4]))["area"],
            "flagged": figures.flagged,
            "holds": float((~answers.correct[accepted]).sum() <= BUDGET * accepted.sum()),
            "accepted": float(accepted.mean()),
            "none": float(not accepted.any()),
            "held": float(np.mean(held)),
            "learnt": float(head.update is not None),
        }

    def regression(self, taught: Ints, rest: Ints) -> float:
        features = self.replay.stored[0].features
        model = LogisticRegression(max_iter=1000).fit(features[taught], self.labels[taught])
        return float(model.score(features[rest], self.labels[rest]))

    def with_a_tenth_wrong(self, rows: Ints, rng: np.random.Generator) -> Ints:
        labels, count = self.labels[rows], len(self.bundle.manifest.classes)
        labels[::10] = (labels[::10] + rng.integers(1, count, len(labels[::10]))) % count
        return labels


def draws_of(images: Images, part: str, draws: int) -> Iterator[tuple[str, dict[str, float]]]:
    """Within a draw, the smaller sets of labels are part of the largest, and share its judges."""
    is_shift, most = part != "test", SIZES[-1]
    for draw in range(draws * (_MORE_DRAWS if is_shift else 1)):
        rng = np.random.default_rng(draw)
        order = rng.permutation(images.rows_of(part))
        # The validation images have taught no layer, so they can judge its accuracy too.
        rest = order[most:] if is_shift else np.append(order[most:], images.rows_of("val"))
        bundles = {}
        for size in SIZES if is_shift and draw < draws else SIZES[::2]:
            rows = order[:size]
            bundles[size] = images.updated(rows, images.labels[rows])
            found = images.judged(bundles[size], rest)
            yield str(size), found | {"regression": images.regression(rows, rest)}
            if draw < draws and size in SIZES[::2]:
                misled = images.updated(rows, images.with_a_tenth_wrong(rows, rng))
                yield f"{size}, a tenth wrong", images.judged(misled, rest)
        if (half := SIZES[1]) in bundles:
            twice = images.updated(order[half:most], images.labels[order[half:most]], bundles[half])
            found, once = (images.judged(each, rest) for each in (twice, bundles[most]))
            yield "100, then 100", found | {"against once": found["accuracy"] - once["accuracy"]}


def new_class_draws(images: Images, draws: int) -> Iterator[tuple[str, dict[str, float]]]:
    new, usual = images.rows_of("new-classes"), images.rows_of("test", "val")
    kinds = np.unique(images.labels[new])
    for draw in range(draws):
        rng = np.random.default_rng(draw)
        orders = [rng.permutation(new[images.labels[new] == kind]) for kind in kinds]
        old = rng.permutation(images.rows_of("test"))[:_OF_THE_OLD_CLASSES]
        alone = np.concatenate([order[:_OF_A_NEW_CLASS] for order in orders])
        for title, rows in (("alone", alone), (f"with {len(old)} others", np.append(alone, old))):
            bundle = images.updated(rows, images.labels[rows])
            found = {"gain": images.judged(bundle, np.setdiff1d(usual, old))["gain"]}
            for name, order in zip(NEW_CLASSES, orders, strict=True):
                found[name] = images.answers(bundle, order[_OF_A_NEW_CLASS:]).correct.mean()
            yield title, found


def measure(task: Task, draws: int, epochs: int) -> Results:
    images = Images.of(task)
    results: Results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for part in (*task.changes, "test"):
        print(task.name, part, flush=True)
        is_new = part == "new-classes"
        found = new_class_draws(images, draws) if is_new else draws_of(images, part, draws)
        for title, values in found:
            for name, value in values.items():
                results[task.name, part][title][name].append(float(value))
        if epochs and part.startswith("shift"):
            from .fine_tuning import fine_tuned_accuracy

            taught, rest = np.split(
                np.random.default_rng(0).permutation(images.rows_of(part)), SIZES[-1:]
            )
            data, test = (images.listed(rows, images.labels[rows]) for rows in (taught, rest))
            results[task.name, part]["200"]["train"] = [
                fine_tuned_accuracy(task, data, test, epochs)
            ]
    return results


_COLUMNS = {
    "accuracy": ("Accuracy", ".3f"),
    "gain": ("Against no update", "+.3f"),
    "regression": ("Logistic regression", ".3f"),
    "train": ("`train`", ".3f"),
    "against once": ("Against 200 at once", "+.3f"),
    "learnt": ("Layer changed", ".0%"),
    "ece": ("ECE", ".3f"),
    "aurc": ("AURC", ".3f"),
    "flagged": ("Flagged", ".1%"),
    "holds": ("Budget holds", ".0%"),
    "accepted": ("Accepted", ".0%"),
    "none": ("Accepts none", ".0%"),
    "held": ("Held by the guard", ".2%"),
} | {name: (f"Recall of {name}", ".3f") for name in NEW_CLASSES}


def markdown(streams: Results) -> str:
    """A row for each stream and set of labels, and then their means."""
    rows = [(" ".join(key), *each) for key, done in streams.items() for each in done.items()]
    pooled = defaultdict(lambda: defaultdict(list))
    for _, title, found in rows * (len(streams) > 1):
        for name, values in found.items():
            pooled[title][name] += values
    rows += [("**Mean**", *each) for each in pooled.items()]
    names = [name for name in _COLUMNS if any(name in found for *_, found in rows)]
    cells = (
        [stream, title, str(len(found["gain"])), f"{min(found['gain']):+.3f}"]
        + [f"{np.mean(found[x]):{_COLUMNS[x][1]}}" if x in found else "" for x in names]
        for stream, title, found in rows
    )
    header = ["Stream", "Labels", "Draws", "Worst against no update"]
    return table(header + [_COLUMNS[name][0] for name in names], cells)


def plot(shifts: Results, path: Path) -> None:
    figure = Figure(figsize=(2.6 * len(shifts), 3.3), layout="constrained")
    panels = figure.subplots(1, len(shifts), sharey=True, squeeze=False)[0]
    for axes, ((network, part), done) in zip(panels, shifts.items(), strict=True):
        most = done["200"]
        start = float(np.mean(most["accuracy"]) - np.mean(most["gain"]))
        ours, theirs = (
            [np.mean(done[str(size)][name]) for size in SIZES]
            for name in ("accuracy", "regression")
        )
        axes.axhline(start, color="grey", linestyle=":", label="no update")
        axes.plot([0, *SIZES], [start, *ours], "o-", label="update")
        axes.plot(SIZES, theirs, "s--", label="logistic regression on the features")
        if "train" in most:
            axes.plot(SIZES[-1:], most["train"], "k^", label="fine-tuning with train (one draw)")
        title = f"{network.split('-')[0]}, {part.removeprefix('shift-')}"
        axes.set(title=title, xlabel="Labels", xticks=[0, *SIZES])
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Accuracy on the other images")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)


def report(results: Results, picture: Path) -> None:
    for prefix in ("shift", "test", "new-classes"):
        if streams := {key: done for key, done in results.items() if key[1].startswith(prefix)}:
            print(f"\n{markdown(streams)}")
            if prefix == "shift":
                plot(streams, picture)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.field.update", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with field/")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS[:3])
    parser.add_argument("--work", type=Path, default=Path("field-runs"), help="gets update.png")
    parser.add_argument("--draws", type=int, default=3, help="of each set of labels")
    parser.add_argument("--epochs", type=int, default=4, help="of fine-tuning; 0 leaves it out")
    arguments = parser.parse_args()
    log.setLevel(logging.ERROR)  # The warnings about few labels are expected.
    results: Results = {}
    for name in arguments.networks:
        task = Task(name, arguments.data, arguments.work)
        results |= measure(task, arguments.draws, arguments.epochs)
    report(results, arguments.work / "update.png")


if __name__ == "__main__":
    main()
