"""What changed from an older bundle to this one, on the same images."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...models.base.arrays import Bools, Ints
from ...models.base.errors import DataError
from ...models.bundle.manifest import Manifest
from ..data import Dataset, class_indices
from ..fit.classes import classes_of
from . import measures
from .records import Records, ScoredSet, in_common
from .sections import Section, bundle_section, detection_section

_EXAMPLES = 100


@dataclass(frozen=True)
class BundleAnswers:
    """All that one bundle answered."""

    manifest: Manifest
    data: ScoredSet
    ood: Mapping[str, ScoredSet]
    built_in: Mapping[str, Records]


def baseline_labels(dataset: Dataset, labels: Ints, new: Manifest, old: Manifest) -> Ints:
    """The labels in the old bundle's numbering, with -1 for a class that it does not have."""
    if old.classes == new.classes or (labels < 0).all():
        return labels
    known = {name: index for index, name in enumerate(old.classes)}
    if known.keys() & set(new.classes):
        # The last entry is the one that a missing label, -1, looks up.
        return np.array([*(known.get(name, -1) for name in new.classes), -1])[labels]
    try:
        return class_indices(dataset, classes_of(old))
    except DataError:
        return np.full(len(labels), -1)


def changes_section(old: BundleAnswers, new: BundleAnswers) -> Section:
    before, after = in_common(old.data.records, new.data.records)
    if not before.size:
        raise DataError(
            f"No image in {new.data.dataset.path} can be scored by both bundles. "
            "Give other data, or leave --baseline out."
        )
    # An old bundle that lacks an image's class is wrong on it, but has no probability to judge.
    judged, known = after.label >= 0, (before.label >= 0) & (after.label >= 0)
    was_right, is_right = before.predicted == before.label, after.predicted == after.label
    old_names = np.array(old.manifest.classes, object)[before.predicted]
    new_names = np.array(new.manifest.classes, object)[after.predicted]
    relabelled = np.flatnonzero(old_names != new_names)
    reflagged = np.flatnonzero(before.flagged != after.flagged)
    moves = Counter(zip(old_names[relabelled], new_names[relabelled], strict=True))
    inputs = new.data.dataset.names
    old_classes, new_classes = set(old.manifest.classes), set(new.manifest.classes)

    def examples(rows: Ints, was: np.ndarray, now: np.ndarray) -> list[Section]:
        rows = rows[:_EXAMPLES]
        columns = (after.position[rows].tolist(), was[rows].tolist(), now[rows].tolist())
        return [
            {"input": inputs[at], "old": a, "new": b} for at, a, b in zip(*columns, strict=True)
        ]

    decisions = None
    if old.manifest.settings.max_error and new.manifest.settings.max_error:
        redecided = np.flatnonzero(before.accepted != after.accepted)
        was, now = (np.where(each.accepted, "accept", "review") for each in (before, after))
        decisions = {
            "now_accepted": int((after.accepted & ~before.accepted).sum()),
            "now_reviewed": int((before.accepted & ~after.accepted).sum()),
            "examples": examples(redecided, was, now),
        }

    return {
        "bundle": bundle_section(old.manifest),
        "images": after.size,
        "labelled": int(judged.sum()),
        "old": _figures(old, before, judged, known),
        "new": _figures(new, after, judged, known),
        "labels": {
            "changed": len(relabelled),
            "now_right": int((judged & is_right & ~was_right).sum()),
            "now_wrong": int((judged & was_right & ~is_right).sum()),
            "moves": [{"old": a, "new": b, "images": n} for (a, b), n in moves.most_common(10)],
            "examples": examples(relabelled, old_names, new_names),
        },
        "flags": {
            "raised": int((after.flagged & ~before.flagged).sum()),
            "cleared": int((before.flagged & ~after.flagged).sum()),
            "examples": examples(reflagged, before.flagged, after.flagged),
        },
        "decisions": decisions,
        "classes": {
            "added": [name for name in new.manifest.classes if name not in old_classes],
            "removed": [name for name in old.manifest.classes if name not in new_classes],
        },
        "settings": _changed_settings(old.manifest, new.manifest),
    }


def _figures(run: BundleAnswers, records: Records, judged: Bools, known: Bools) -> Section:
    figures: Section = {
        "false_flag_rate": float(records.flagged.mean()),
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
        section = detection_section(records, unusual)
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
