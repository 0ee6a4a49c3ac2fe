"""Each change from the baseline, marked as worse, better or within noise."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from ...models.base.arrays import Ints
from ...models.comparison import paired
from ...models.comparison.findings import (
    WITHIN_NOISE,
    Change,
    Finding,
    Subject,
    refit_variance,
    worst_first,
)
from ...models.comparison.paired import Difference
from ...models.comparison.versions import (
    UNLABELLED,
    Answers,
    Sample,
    changed_heads,
    compare,
    losses,
    shared_classes,
)
from ...models.predictor import Predictor
from ..data.exports import export_details
from .changes import BundleAnswers
from .records import Records, in_common, score_set
from .sections import Section

_Pair = tuple[Records, Records]  # the old and the new answers to the same images
_Differences = Iterator[tuple[str, Difference]]


class Run(NamedTuple):
    """A bundle with all its heads, and what the one that was asked for answered."""

    predictor: Predictor
    answers: BundleAnswers
    labels: Ints  # in its own numbering

    def of_source(self, source: str, positions: Ints) -> Records:
        data = self.answers.data
        rows = np.isin(data.records.position, positions)
        if source not in self.predictor.source_heads or not rows.any():
            return data.records.select(rows)
        head = self.predictor.for_source(source)
        return score_set(head, data.dataset, self.labels, positions).guarded(head).records


def judge_changes(old: Run, new: Run, source: str) -> Section:
    """The part of metrics.json that says what is worse. `source` is the one that was asked for."""
    manifests = old.predictor.manifest, new.predictor.manifest
    classes, of_old = _classes(old, new)
    samples = list(_samples(old, new, source, of_old))
    heads = changed_heads(*manifests)
    if source:
        heads = {"": (old.answers.manifest, new.answers.manifest)}
    lost = [each for key, pair in heads.items() for each in losses(key or None, *pair)]
    if set(classes).isdisjoint(manifests[0].classes):
        lost = [each for each in lost if each.figure != "has_class"]  # They were only renamed.
    more = _more_changes(old.answers, new.answers)
    findings = worst_first([*lost, *compare(samples, classes, more)])
    # There may be a thousand classes.
    listed = [f for f in findings if f.subject.class_name is None or f.verdict != WITHIN_NOISE]
    seen = {"", *(each.source for each in samples)}
    return {
        "verdicts": list(map(_row, listed)),
        "over_budget": any(each.may_accept_less for each in samples),
        "heads_left_out": [key for key in heads if key not in seen],
    }


def _classes(old: Run, new: Run) -> tuple[list[str], Ints]:
    before, after = (each.predictor.manifest.with_all_classes().classes for each in (old, new))
    classes, of_old = shared_classes(after, before)
    if not set(before) & set(after) and (both := (old.labels >= 0) & (new.labels >= 0)).any():
        # The data names each class in a way that both know, such as by its index.
        if len(before) == len(after):
            classes, of_old = list(after), np.arange(len(after))
        of_old[old.labels[both]] = new.labels[both]
    return classes, of_old


def _samples(old: Run, new: Run, source: str, of_old: Ints) -> Iterator[Sample]:
    """One for each source that an export names, as each bundle's head for it answers."""

    def answers(records: Records, predicted: Ints) -> Answers:
        confidence = records.outcomes("bundle").confidence
        return Answers(predicted, confidence, records.flagged, records.accepted)

    def sample(name: str | None, before: Records, after: Records) -> Sample:
        before, after = in_common(before, after)
        return Sample(
            name,
            old.predictor.manifest.for_source(name or source),
            new.predictor.manifest.for_source(name or source),
            answers(before, of_old[before.predicted]),
            answers(after, after.predicted),
            np.where(after.label >= 0, after.label, UNLABELLED),
        )

    dataset = new.answers.data.dataset
    if source or not (table := export_details(dataset)):
        yield sample(None, old.answers.data.records, new.answers.data.records)
        return
    positions = defaultdict[str, list[int]](list)
    for at, name in enumerate(dataset.names):
        positions[table.get(PurePath(name).name, {}).get("source", "")].append(at)
    for name, rows in positions.items():
        yield sample(name, *(each.of_source(name, np.array(rows)) for each in (old, new)))


def _more_changes(old: BundleAnswers, new: BundleAnswers) -> Iterator[Change]:
    decide = all(each.manifest.settings.max_error is not None for each in (old, new))
    data = in_common(old.data.records, new.data.records)
    refit = refit_variance(old.manifest, new.manifest)
    yield from (Change(*each, refit) for each in _of_probabilities(data))
    sets = [(name, False, old.ood[name].records, each.records) for name, each in new.ood.items()]
    sets += [(name, True, old.built_in[name], each) for name, each in new.built_in.items()]
    for name, built_in, before, after in sets:
        for each in _on_unusual_set(data, in_common(before, after), decide):
            yield Change(*each, refit, Subject(set=name, built_in=built_in))


def as_finding(row: Section) -> Finding:
    source, class_name = row["source"], row["class"]
    name = row["set"] if source is None and class_name is None else None
    subject = Subject(source, class_name, name, row["built_in"])
    return Finding(row["figure"], subject, *(row[key] for key in Finding._fields[2:]))


def _row(finding: Finding) -> Section:
    source, class_name, name, built_in = finding.subject
    # `figure` and `set` tell the rows apart, and no `set` means all of --data.
    parts = {"source": source, "class": class_name}
    part = ", ".join(f"{key} {value}" for key, value in parts.items() if value is not None)
    where = {"figure": finding.figure, "set": name or part or None, "built_in": built_in}
    return where | parts | {key: getattr(finding, key) for key in Finding._fields[2:]}


def _of_probabilities(data: _Pair) -> _Differences:
    """What a server's answers do not show. A bundle gives no probability to a class it lacks."""
    old, new = data
    yield "mean_set_size", paired.of_means(old.set_size, new.set_size)
    if (judged := (old.label >= 0) & (new.label >= 0)).any():
        old, new = old.select(judged), new.select(judged)
        before, after = old.outcomes("bundle"), new.outcomes("bundle")
        yield "nll", paired.of_nll(before.true_probability, after.true_probability)
        yield "brier", paired.of_means(before.brier, after.brier)
        yield "coverage", paired.of_means(old.covered, new.covered)


def _on_unusual_set(data: _Pair, unusual: _Pair, decide: bool) -> _Differences:
    old, new = unusual
    if not old.size:
        return
    yield "flagged", paired.of_means(old.flagged, new.flagged)
    usual_scores = data[0].ood_score, data[1].ood_score
    yield "auroc", paired.of_auroc(usual_scores, (old.ood_score, new.ood_score))
    yield "mmc", paired.of_means(old.top_probability[:, -1], new.top_probability[:, -1])
    if decide:
        yield "unusual_accepted", paired.of_means(old.accepted, new.accepted)
