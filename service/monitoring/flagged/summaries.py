"""What the store says of itself to pages, metrics and other monitors. None of it reads the disk."""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from . import sample
from .records import Entry, Selection
from .sample import SampleFigures, SourceSummary
from .store import Store

_RECENT = 8


class FlaggedSummary(BaseModel):
    total: int = Field(description="How many images match.")
    labelled: int = Field(description='Those of them with a label, "none of these" included.')
    correct: int = Field(description="Those whose label is the network's guess.")
    sample: SampleFigures = Field(description="Of that model, version, source and time.")


class StoreState(BaseModel):
    models: dict[str, list[str]] = Field(
        default={}, description="Their sources. Empty: images with none."
    )
    images: int = 0
    labelled: int = 0
    is_full: bool = Field(
        default=False, description="Labelled images fill it, or its disk is full."
    )
    write_error: str | None = Field(
        default=None, description="Why the last write failed, if it did."
    )
    label_retention: float | None = Field(
        default=None, description="Seconds. Null: labels stay for ever."
    )
    dropped: int = Field(
        default=0, description="Images that this replica did not keep, since its start."
    )
    dropped_by_cause: dict[str, int] = {}
    set_aside: int = Field(default=0, description="Images that cannot be read.")
    sample_rate: float = 0


class VersionSample(NamedTuple):
    images: int
    labelled: int
    fair_labels: int
    accuracy: float | None


def summary(store: Store, selection: Selection) -> FlaggedSummary:
    table = store.table
    with table.lock:
        found = table.images(selection)
        return FlaggedSummary(
            total=int(np.count_nonzero(found)),
            labelled=int(np.count_nonzero(found & table["labelled"])),
            correct=int(np.count_nonzero(found & table["right"])),
            sample=sample.figures(table, np.flatnonzero(table.matching(selection.whole_sample()))),
        )


def contents(store: Store) -> StoreState:
    models = defaultdict[str, list[str]](list)
    with store.table.lock:
        for model, source in sorted(store.table.sources):
            models[model].append(source)
        return StoreState(
            models=models,
            images=store.table.sources.total(),
            labelled=int(np.count_nonzero(store.table["labelled"])),
            is_full=store.is_full(),
            label_retention=store.limits.retention,
            set_aside=store.set_aside,
        )


def new_classes(store: Store, selection: Selection) -> set[tuple[str, str]]:
    """Each with its model."""
    with store.table.lock:
        entries = store.table.at(store.table.images(selection) & store.table["new_class"])
    return {(entry.model, entry.label.code) for entry in entries if entry.label}


def by_source(store: Store, model: str, since: float | datetime) -> dict[str, SourceSummary]:
    table, found = store.table, {}
    start = since.timestamp() if isinstance(since, datetime) else since
    with table.lock:
        waiting = ~(sample.answered(table) | table["outlived"])
        for rows in table.grouped(table.oldest_first(table["model"] == hash(model)), "source"):
            source = table.entries[rows[0]].source
            standing = store.standing(model, source)
            sampled = rows[table["sample"][rows]]
            sampled = sampled[
                table["time"][sampled] >= sample.last_change(table, sampled, standing)
            ]
            present = sampled[table["time"][sampled] >= start]
            if standing.head:
                present = present[table["head"][present] == hash(standing.head)]
            labelled = present[sample.fair(table)[present] & table["labelled"][present]]
            _, first, counts = np.unique(table["answer"][labelled], True, return_counts=True)
            pairs = [(e.label and e.label.name, e.guess) for e in table.at(labelled[first])]
            named = table.at(rows[table["new_class"][rows] & ~table["deleted"][rows]])
            found[source] = SourceSummary(
                new_classes={entry.label.code for entry in named if entry.label},
                recent_ids=[e.id for e in table.at(rows[~table["deleted"][rows]][::-1][:_RECENT])],
                unlabelled_sample=int(np.count_nonzero(waiting[sampled])),
                for_update=sample.for_update(table, sampled, standing)[1],
                sample=sample.figures(table, present),
                confusion=dict(zip(pairs, counts.tolist(), strict=True)),
            )
    return found


def by_version(store: Store) -> dict[tuple[str, ...], VersionSample]:
    table, found = store.table, {}
    with table.lock:
        for of_model in table.grouped(np.flatnonzero(table["sample"]), "model"):
            for rows in table.grouped(of_model, "version"):
                fair, labelled = sample.figures(table, rows), int(table["labelled"][rows].sum())
                plain = table["right"][rows].sum() / labelled if labelled else None
                entry, images = table.entries[rows[0]], int((~table["deleted"][rows]).sum())
                found[entry.model, entry.version] = VersionSample(
                    images,
                    labelled,
                    fair.labelled,
                    fair.accuracy["value"] if fair.accuracy else plain,
                )
    return found


def fair_sample(store: Store, model: str) -> list[Entry]:
    """The oldest first, with those that have no label."""
    table = store.table
    with table.lock:
        return table.at(table.oldest_first(sample.fair(table) & (table["model"] == hash(model))))


def certifying(store: Store, selection: Selection) -> set[str]:
    """The ids that an export of one model marks as `random_sample`."""
    if selection.picks or selection.feedback not in (None, "given"):
        return set()
    table, ids = store.table, set[str]()
    with table.lock:
        sampled = table.oldest_first(table.matching(selection.whole_sample()))
        for of_model in table.grouped(sampled, "model"):
            for rows in table.grouped(of_model, "source"):
                first = table.entries[rows[0]]
                rows, _ = sample.for_update(table, rows, store.standing(first.model, first.source))
                ids |= {entry.id for entry in table.at(rows)}
    return ids


def for_audit(store: Store) -> tuple[list[Entry], dict[str, bool]]:
    """The accepted images of the sample, and whether each label on one says "wrong".

    Deleted ones are among them, and stand as right. Those that have outlived their neighbours are
    not: they are there only because somebody chose to label them.
    """
    table = store.table
    with table.lock:
        accepted = table["sample"] & (table["decision"] == hash("accept"))
        labelled = accepted & table["labelled"]
        ids = [entry.id for entry in table.at(labelled)]
        wrong = dict(zip(ids, (~table["right"][labelled]).tolist(), strict=True))
        return table.at(accepted & ~table["outlived"]), wrong
