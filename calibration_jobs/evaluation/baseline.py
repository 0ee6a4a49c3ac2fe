"""What changed from an older bundle to this one, on the same images.

models/comparison.py marks each change as worse, better or within noise. This module gives it the
figures, and puts its verdicts into metrics.json and into words.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...models import comparison
from ...models.base.backbone import Bools, Ints
from ...models.base.errors import DataError
from ...models.bundle.manifest import Manifest
from ...models.comparison import FIGURES, WITHIN_NOISE, Change, Finding, Subject, of_means
from ...models.head.laplace import logarithms
from ..data.dataset import UNLABELLED, Dataset
from ..data.labels import class_indices
from ..data.load import ExportDetails
from ..fitting.settings import classes_of
from . import measures
from .measures import Section, bundle_section, detection_section
from .records import OF_NO_CLASS, Records, Run, in_common

_EXAMPLES = 100
_NAMED = 6
_UNCOVERED_BY_CHANCE = 0.001


class VerdictCells(NamedTuple):
    verdict: str
    figure: str
    old: str
    new: str
    change: str
    noise: str


def baseline_labels(dataset: Dataset, labels: Ints, new: Manifest, old: Manifest) -> Ints:
    """The labels in the old bundle's numbering, with -1 for a class that it does not have."""
    if set(old.classes) & set(new.classes) or (labels < 0).all():
        places = comparison.shared_classes(old.classes, new.classes)[1][labels]
        places[places >= len(old.classes)] = UNLABELLED
    else:
        try:
            places = class_indices(dataset, classes_of(old))
        except DataError:
            places = np.full(len(labels), UNLABELLED)
    return np.where(labels >= 0, places, labels)


def verdict_cells(row: Section) -> VerdictCells:
    found, form = _as_finding(row), FIGURES[row["figure"]].format
    if not found.images:
        return VerdictCells(found.verdict, found.title, "there", "gone", "", "")
    return VerdictCells(
        verdict=found.verdict.replace("_", " "),
        figure=found.title,
        old=format(found.old, form),
        new=format(found.new, form),
        change=format(found.new - found.old, f"+z{form}").replace("%", " pt"),
        noise=_noise(found),
    )


def verdict_sentences(baseline: Section) -> list[str]:
    """What got worse comes first."""
    rows = list(map(_as_finding, baseline["verdicts"]))
    old = "{name} {version}".format(**baseline["bundle"])
    worse, better, rest = ([r for r in rows if r.verdict == each] for each in comparison.VERDICTS)
    sentences = [f"Nothing is clearly worse than in {old}, of {len(rows)} figures compared."]
    if worse:
        sentences = [f"Worse than {old} in {len(worse)} of {len(rows)} figures: {_listed(worse)}."]
    if better:
        sentences.append(f"Better in {len(better)}: {_listed(better)}.")
    if rest:
        near = comparison.nearly_worse(rest)
        watch = f" Watch this one: {near.phrase}, where noise is {_noise(near)}." if near else ""
        sentences.append(f"{len(rest)} of {len(rows)} are within noise.{watch}")
    if not baseline["labelled"]:
        sentences.append(
            "Accuracy, calibration and set coverage are not compared: no image has a label."
        )
    if "accepted" in baseline["new"] and "accepted" not in baseline["old"]:
        sentences.append("Decisions are not compared: only the new bundle makes them.")
    if baseline["over_budget"]:
        sentences.append(
            "It accepts less where the baseline's errors are over budget, which is not worse."
        )
    if sources := baseline["heads_left_out"]:
        names = ", ".join(map(repr, sources[:_NAMED])) + ", …" * (len(sources) > _NAMED)
        sentences.append(
            f"The answers to {names} have changed and are not compared. Give a source's images "
            "with --source, or an export that has them."
        )
    return sentences


def baseline_section(old: Run, new: Run, source: str) -> Section:
    """For metrics.json. `source` is the one that was asked for."""
    before, after = in_common(old.data.records, new.data.records)
    if not before.size:
        raise DataError(
            f"No image in {new.data.dataset.path} can be scored by both bundles. "
            "Give other data, or leave --baseline out."
        )
    # An old bundle that lacks an image's class is wrong on it, but has no probability to judge.
    judged, known = after.label != UNLABELLED, (before.label >= 0) & (after.label >= 0)
    was_right, is_right = before.predicted == before.label, after.predicted == after.label
    old_names = np.array(old.manifest.classes, object)[before.predicted]
    new_names = np.array(new.manifest.classes, object)[after.predicted]
    relabelled = old_names != new_names
    moves = Counter(zip(old_names[relabelled], new_names[relabelled], strict=True))
    old_classes, new_classes = set(old.manifest.classes), set(new.manifest.classes)

    def examples(was: np.ndarray, now: np.ndarray) -> list[Section]:
        rows, inputs = np.flatnonzero(was != now)[:_EXAMPLES], new.data.dataset.names
        found = zip(*(each[rows].tolist() for each in (after.position, was, now)), strict=True)
        return [{"input": inputs[at], "old": a, "new": b} for at, a, b in found]

    decisions = None
    if old.manifest.settings.max_error and new.manifest.settings.max_error:
        decisions = {
            "now_accepted": int((after.accepted & ~before.accepted).sum()),
            "now_reviewed": int((before.accepted & ~after.accepted).sum()),
            "examples": examples(*np.where([before.accepted, after.accepted], "accept", "review")),
        }
    return {
        "bundle": bundle_section(old.manifest),
        "images": after.size,
        "labelled": int(judged.sum()),
        "old": _figures(old, before, judged, known),
        "new": _figures(new, after, judged, known),
        "labels": {
            "changed": moves.total(),
            "now_right": int((judged & is_right & ~was_right).sum()),
            "now_wrong": int((judged & was_right & ~is_right).sum()),
            "moves": [{"old": a, "new": b, "images": n} for (a, b), n in moves.most_common(10)],
            "examples": examples(old_names, new_names),
        },
        "flags": {
            "raised": int((after.flagged & ~before.flagged).sum()),
            "cleared": int((before.flagged & ~after.flagged).sum()),
            "examples": examples(before.flagged, after.flagged),
        },
        "decisions": decisions,
        "classes": {
            "added": [name for name in new.manifest.classes if name not in old_classes],
            "removed": [name for name in old.manifest.classes if name not in new_classes],
        },
        "settings": _changed_settings(old.manifest, new.manifest),
    } | _judge_changes(old, new, source)


def _figures(run: Run, records: Records, judged: Bools, known: Bools) -> Section:
    ordinary = records.ordinary()
    figures: Section = {
        "false_flag_rate": float(ordinary.flagged.sum() / max(ordinary.size, 1)),
        "mean_set_size": float(records.set_size.mean()),
    }
    if known.any():
        figures |= measures.calibration(records.select(known).outcomes("bundle"))
        figures["coverage"] = float(records.covered[known].mean())
    if judged.any():
        of_all = measures.calibration(records.select(judged).outcomes("bundle"))
        figures |= {name: of_all[name] for name in ("accuracy", "mean_confidence", "ece")}
    if run.manifest.settings.max_error is not None:
        figures["accepted"] = float(records.accepted.mean())
    if len(wrong := (records.predicted != records.label)[judged & records.accepted]):
        figures["accepted_errors"] = float(wrong.mean())

    def detection(unusual: Records) -> Section | None:
        section = detection_section(ordinary, unusual)
        if not unusual.size:
            return None
        return section["methods"]["bundle"] | {"flagged": section["flagged"]["value"]}

    return figures | {
        "ood": {name: detection(each.records) for name, each in run.ood.items()},
        "built_in": {name: detection(each) for name, each in run.built_in.items()},
    }


def _changed_settings(old: Manifest, new: Manifest) -> list[Section]:
    before, after = _settings(old), _settings(new)
    return [
        {"name": name, "old": before.get(name), "new": after.get(name)}
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def _settings(manifest: Manifest) -> dict[str, Any]:
    section = bundle_section(manifest)
    flat = {name: section[name] for name in ("classes", "preprocessing", "validation_images")}
    for group in ("settings", "fitted", "provenance"):
        flat |= {f"{group}.{name}": value for name, value in section[group].items()}
    return flat


def _judge_changes(old: Run, new: Run, source: str) -> Section:
    manifests = old.predictor.manifest, new.predictor.manifest
    classes, of_old = _classes(old, new)
    samples = list(_samples(old, new, source, of_old))
    heads = comparison.changed_heads(*manifests)
    if source:
        heads = {"": (old.manifest, new.manifest)}
    lost = [each for key, pair in heads.items() for each in comparison.losses(key or None, *pair)]
    if set(classes).isdisjoint(manifests[0].classes):
        lost = [each for each in lost if each.figure != "has_class"]  # They were only renamed.
    more = _more_changes(old, new)
    findings = comparison.worst_first([*lost, *comparison.compare(samples, classes, more)])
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
    classes, of_old = comparison.shared_classes(after, before)
    if not set(before) & set(after) and (both := (old.labels >= 0) & (new.labels >= 0)).any():
        # The data names each class in a way that both know, such as by its index.
        if len(before) == len(after):
            classes, of_old = list(after), np.arange(len(after))
        of_old[old.labels[both]] = new.labels[both]
    return classes, of_old


def _samples(old: Run, new: Run, source: str, of_old: Ints) -> Iterator[comparison.Sample]:
    """One for each source that an export names, as each bundle's head for it answers."""

    def answers(records: Records, predicted: Ints) -> comparison.Answers:
        confidence = records.outcomes("bundle").confidence
        return comparison.Answers(predicted, confidence, records.flagged, records.accepted)

    def sample(name: str | None, before: Records, after: Records) -> comparison.Sample:
        before, after = in_common(before, after)
        return comparison.Sample(
            name,
            old.predictor.manifest.for_source(name or source),
            new.predictor.manifest.for_source(name or source),
            answers(before, of_old[before.predicted]),
            answers(after, after.predicted),
            labels[after.position],
        )

    labels = np.where(new.labels >= 0, new.labels, comparison.UNLABELLED)
    labels[new.labels == OF_NO_CLASS] = comparison.NO_CLASS
    if source or not (details := ExportDetails(new.data.dataset)).is_export:
        yield sample(None, old.data.records, new.data.records)
        return
    for name in dict.fromkeys(details.sources.tolist()):
        rows = np.flatnonzero(details.sources == name)
        yield sample(name, *(each.of_source(name, rows) for each in (old, new)))


def _more_changes(old: Run, new: Run) -> Iterator[Change]:
    """What a server's answers do not show: probabilities, prediction sets and the unusual sets."""
    change = partial(Change, refit=comparison.refit_variance(old.manifest, new.manifest))
    was, now = in_common(old.data.records, new.data.records)
    inliers = was.ordinary().ood_score, now.ordinary().ood_score
    # A bundle gives no probability to a class that it lacks.
    judged = (was.label >= 0) & (now.label >= 0)
    # Sets that miss the true class too often have no right to their size.
    misses, allowed = ~was.covered[judged], 1 - old.manifest.settings.coverage
    if not comparison.is_too_many(int(misses.sum()), len(misses), allowed, _UNCOVERED_BY_CHANCE):
        yield change("mean_set_size", of_means(was.set_size, now.set_size))
    if judged.any():
        both = [each.select(judged).outcomes("bundle") for each in (was, now)]
        yield change("nll", of_means(*(-logarithms(each.true_probability) for each in both)))
        yield change("brier", of_means(*(each.brier for each in both)))
        yield change("coverage", of_means(was.covered[judged], now.covered[judged]))

    sets = [(name, False, old.ood[name].records, each.records) for name, each in new.ood.items()]
    sets += [(name, True, old.built_in[name], each) for name, each in new.built_in.items()]
    for name, built_in, *both in sets:
        was, now = in_common(*both)
        if not was.size:
            continue
        of_set = partial(change, subject=Subject(set=name, built_in=built_in))
        yield of_set("flagged", of_means(was.flagged, now.flagged))
        yield of_set("auroc", comparison.of_auroc(inliers, (was.ood_score, now.ood_score)))
        yield of_set("mmc", of_means(was.top_probability[:, -1], now.top_probability[:, -1]))
        if old.manifest.settings.max_error and new.manifest.settings.max_error:
            yield of_set("unusual_accepted", of_means(was.accepted, now.accepted))


def _as_finding(row: Section) -> Finding:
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


def _noise(found: Finding) -> str:
    return "±" + format(found.noise, FIGURES[found.figure].format).replace("%", " pt")


def _listed(rows: list[Finding]) -> str:
    more = f"; and {len(rows) - _NAMED} more" if len(rows) > _NAMED else ""
    return "; ".join(row.phrase for row in rows[:_NAMED]) + more
