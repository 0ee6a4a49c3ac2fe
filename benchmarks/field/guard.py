"""The guard and the audit on real shifts: python -m benchmarks.field.guard DATA_FOLDER

Each image is scored once. The streams are then drawn from those answers, many times over.
"""

import argparse
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from laplace_serve.calibration_jobs.fitting.decision import rank_offsets
from laplace_serve.models import Predictor
from laplace_serve.models.base.backbone import Bools, Floats, Ints, concatenate
from laplace_serve.models.head.flag import Reference
from laplace_serve.models.head.guard import ChangeTest, Stream, is_over_budget

from ..markdown import table
from .networks import MAX_ERROR, NETWORKS, Task

_DRAWS, _CLEAN_IMAGES, _FEWEST_VALIDATION = 200, 1500, 200
_ORDERS = ("shuffled", "sorted by class", "one class × 5")


class Answers(NamedTuple):
    """Without the guard."""

    labels: Ints
    predicted: Ints
    scores: Floats
    accepted: Bools

    @classmethod
    def of(cls, predictor: Predictor, task: Task, part: str) -> Self:
        images, labels = task.read(part)
        results = predictor.stream((None, image) for image in images)
        rows = [(r["class_index"], r["ood_score"], r["decision"] == "accept") for r in results]
        return cls(labels, *map(np.array, zip(*rows, strict=True)))

    def take(self, rows: Ints) -> Self:
        return self._make(part[rows] for part in self)

    def drawn(self, rng: np.random.Generator, count: int) -> Self:
        return self.take(rng.integers(len(self.labels), size=count))

    def held(self, test: ChangeTest, stream: Stream) -> Bools:
        pairs = zip(self.predicted.tolist(), self.scores.tolist(), strict=True)
        return np.array([test.add(stream, *pair) for pair in pairs])


def change_row(test: ChangeTest, clean: Answers, changed: Answers) -> list[str]:
    """A hundred clean images, all the changed ones in a new order, and clean ones again."""
    rng, draws = np.random.default_rng(0), []
    for _ in range(_DRAWS):
        stream, images = Stream(), changed.take(rng.permutation(len(changed.labels)))
        clean.drawn(rng, 100).held(test, stream)
        held = images.held(test, stream)
        accepted = images.accepted & ~held
        wrong = (accepted & (images.predicted != images.labels)).sum()
        mended = np.append(clean.drawn(rng, 1000).held(test, stream), False).argmin()
        noticed = np.append(held, True).argmax() + 1
        draws.append((noticed, wrong, wrong - MAX_ERROR * accepted.sum(), mended))
    spans = np.quantile(draws, [0.5, 0.95], axis=0).T
    unguarded = (changed.predicted != changed.labels)[changed.accepted]
    return [f"{unguarded.sum()} of {len(unguarded)}", *(f"{a:.0f} ({b:.0f})" for a, b in spans)]


def fitted_on(images: Answers, classes: int) -> ChangeTest:
    labels, predicted, scores, _ = images
    reference = Reference.of(scores, predicted, np.zeros(classes, int))
    return ChangeTest(reference, rank_offsets(reference, scores, predicted, labels))


def clean_row(tests: Sequence[ChangeTest], clean: Answers) -> Iterator[str]:
    """A stream for each of `tests`."""
    rng, classes = np.random.default_rng(0), clean.labels.max() + 1
    for order in _ORDERS:
        held = []
        for draw, test in enumerate(tests):
            weights = 1 + 4 * (order == _ORDERS[2]) * (clean.labels == draw % classes)
            rows = rng.choice(len(weights), _CLEAN_IMAGES, p=weights / weights.sum())
            if order == _ORDERS[1]:
                rows = rows[np.argsort(clean.labels[rows], kind="stable")]
            held.append(clean.take(rows).held(test, Stream()).mean())
        yield f"{np.mean(held):.1%}"


def clean_rows(predictor: Predictor, validation: Answers, clean: Answers) -> Iterator[list[str]]:
    rng, pool = np.random.default_rng(0), concatenate([validation, clean])
    draws = (pool.drawn(rng, _FEWEST_VALIDATION) for _ in range(_DRAWS))
    tests = [fitted_on(each, len(predictor.classes)) for each in draws]
    yield [f"{_FEWEST_VALIDATION}, drawn anew", *clean_row(tests, pool)]
    yield ["The bundle's", *clean_row([predictor.head.change_test] * _DRAWS, clean)]
    with_no_classes = ChangeTest(replace(predictor.head.flag.reference, predicted=None))
    yield ["The same, as format 2", *clean_row([with_no_classes] * _DRAWS, clean)]


def audit_rows() -> Iterator[list[str]]:
    """Labels come in the order of time, as from a script, or of the server's draw."""
    rng, most, runs = np.random.default_rng(0), 10_000, 1000
    stops = partial(is_over_budget, budget=MAX_ERROR)

    def is_ever_stopped(wrong: Bools) -> bool:
        """With all labelled, and a look at the drawn order after every hundred images."""
        lots = rng.permutation(most)
        orders = (wrong[lots[lots < count][:1000]] for count in range(100, most + 1, 100))
        return stops(wrong) or any(stops(each, one_bet=True) for each in orders)

    def labels_until_stop(wrong: Bools, one_bet: bool) -> int:
        return bisect_left(range(most), True, key=lambda n: stops(wrong[:n], one_bet=one_bet))

    for rate in (MAX_ERROR, 0.1, 0.2, 0.5):
        draws = rng.random((runs, most)) < rate
        medians = (
            np.median([labels_until_stop(wrong, one_bet) for wrong in draws[: runs // 2]])
            for one_bet in (False, True)
            if rate > MAX_ERROR
        )
        labels = [f"{median:.0f}" for median in medians] or ["", ""]
        yield [f"{rate:.0%}", f"{np.mean(list(map(is_ever_stopped, draws))):.1%}", *labels]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.field.guard", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with field/")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--work", type=Path, default=Path("field-runs"), help="keeps the networks")
    arguments = parser.parse_args()
    changes, quiet = [], []
    for name in arguments.networks:
        task = Task(name, arguments.data, arguments.work)
        predictor = Predictor.load(task.bundle())
        validation, clean = (Answers.of(predictor, task, part) for part in ("val", "test"))
        for part in task.changes:
            changed = Answers.of(predictor, task, part)
            changes.append([name, part, *change_row(predictor.head.change_test, clean, changed)])
        quiet += ([name, *row] for row in clean_rows(predictor, validation, clean))
    columns = ["Wrong of accepted, with no guard", "Images until noticed", "Wrong answers accepted"]
    columns += ["Of those, over 5% of the accepted", "Images until trusted again"]
    print(f"The median of {_DRAWS} orders, and in brackets the 95th percentile.", end="\n\n")
    print(table(["Network", "Change", *columns], changes), end="\n\n")
    print(table(["Clean images held", "Validation images", *_ORDERS], quiet), end="\n\n")
    columns = ["Stopped within 10,000 labels", "Median labels, in time", "As drawn"]
    print(table(["Errors", *columns], audit_rows()))


if __name__ == "__main__":
    main()
