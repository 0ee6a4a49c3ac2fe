"""Evaluate a bundle: score, measure, judge, write.

The data of an evaluation, with the model's class for each image.

Two files in a folder that may hold others.
"""

import json
import os
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import cast

from ...models.base.arguments import check_types, checked_source
from ...models.base.backbone import Ints
from ...models.base.errors import DataError, SettingsError
from ...models.engines import available_cpus
from ...models.predictor import Predictor
from ..base.metrics import estimate_accuracy
from ..base.options import PathLike, head_name, within_cpu_quota
from ..base.progress import log, shown_in_notebook
from ..data import ClassList, Dataset, class_indices
from ..data.load import Data, has_export_table, open_data
from ..fitting.checks import classes_of
from ..sources.transforms import check_own_transforms
from . import measures
from .baseline import BundleAnswers, Run, baseline_labels, changes_section, judge_changes
from .gates import apply_gates, check_limits, check_no_worse, no_worse_gate
from .measures import Evaluation, Section
from .records import confidence_by_scale, score_built_in, score_set
from .report import galleries, render_report
from .summary import data_warnings, summarise


def with_labels(data: Data, dataset: Dataset, classes: ClassList) -> tuple[Dataset, Ints]:
    """`dataset` is `data`, opened. An export whose labels are of no use is evaluated without."""
    if not isinstance(data, str | os.PathLike) or dataset.labels or dataset.label_fault:
        return dataset, class_indices(dataset, classes)
    try:
        if has_export_table(dataset):
            labelled = open_data(data, "data", export=True)
            if len(labelled) != len(dataset):
                raise DataError(
                    f"It lists {len(labelled)} images, and there are {len(dataset)}. To evaluate "
                    "those that it lists, give the table itself."
                )
            return labelled, class_indices(labelled, classes)
    except DataError as error:
        log.warning("The labels.csv of %s is not used. %s", dataset.path, error)
    return dataset, class_indices(dataset, classes)


METRICS = "metrics.json"
REPORT = "report.html"
# Stands near the start of both files, and tells them from a user's own of the same name.
GENERATOR = "laplace-serve evaluate"


def check_destination(folder: Path) -> None:
    nearest = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
    if not nearest.is_dir():
        raise SettingsError(f"--out must be a folder, and {nearest} is not. Give another name.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise SettingsError(f"Cannot write {folder}: {nearest} is read-only. Give another --out.")
    for path in (folder / METRICS, folder / REPORT):
        if os.path.lexists(path) and not _is_ours(path):
            raise SettingsError(
                f"{path} was not written by evaluate, and would be lost. "
                "Move it, or give another --out."
            )


def write_files(folder: Path, texts: Mapping[str, str]) -> None:
    """Both are written in full before either replaces an older one."""
    partials = {name: folder / f".{secrets.token_hex(6)}.partial" for name in texts}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            for name, text in texts.items():
                partials[name].write_bytes(text.encode("utf-8", "backslashreplace"))
            for name, written in partials.items():
                written.replace(folder / name)
        finally:
            for written in partials.values():
                written.unlink(missing_ok=True)
    except OSError as error:
        raise SettingsError(
            f"Cannot write to {folder}: {error.strerror}. Free some space or give another --out."
        ) from None


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{GENERATOR}"'.encode() in file.read(300)


FORMAT_VERSION = 1


@check_types
@within_cpu_quota()
@shown_in_notebook()
def evaluate(
    bundle: PathLike,
    data: Data,
    *,
    out: PathLike,
    ood: Mapping[str, Data] | None = None,
    baseline: PathLike | None = None,
    no_worse: bool = False,
    source: str | None = None,
    device: str = "auto",
    engine: str = "auto",
    **gates: float | None,
) -> Evaluation:
    """Write metrics.json and report.html into the folder `out`, and return the metrics.

    Gates are keywords such as `max_ece=0.03`, and `no_worse=True` with a `baseline`. A missed one
    raises nothing: see `["passed"]`.
    """
    out = Path(out)
    check_destination(out)
    if no_worse:
        check_no_worse(has_baseline=baseline is not None)
    if "" in (ood or {}):
        raise SettingsError("An --ood set has no name. Write NAME=DATA.")
    dataset = open_data(data, "data")
    ood_sets = {name: open_data(each, name, labels=False) for name, each in (ood or {}).items()}
    load = partial(Predictor.load, device=device, engine=engine, threads=available_cpus())
    whole = load(bundle)
    predictor = whole.for_source(head_name(whole.manifest, source))
    check_own_transforms(predictor.preprocessing, [dataset, *ood_sets.values()])
    dataset, labels = with_labels(data, dataset, classes_of(predictor.manifest))
    limits = {name: limit for name, limit in gates.items() if limit is not None}
    check_limits(
        limits,
        has_labels=bool((labels >= 0).any()),
        has_ood=bool(ood_sets),
        has_decision=predictor.manifest.settings.max_error is not None,
    )
    old = None if baseline is None else load(baseline)

    run = _run(predictor, dataset, labels, ood_sets)
    metrics = _measure(run)
    metrics["scale"] = confidence_by_scale(predictor, run.data)
    metrics["baseline"] = None
    if old is not None:
        old_head = old.for_source(name := checked_source(source))
        old_labels = baseline_labels(dataset, labels, predictor.manifest, old_head.manifest)
        old_run = _run(old_head, dataset, old_labels, ood_sets)
        metrics["baseline"] = changes_section(old_run, run) | judge_changes(
            Run(old, old_run, old_labels), Run(whole, run, labels), name
        )
    judged = apply_gates(limits, metrics)
    if no_worse:
        judged.insert(0, no_worse_gate(metrics))
    metrics = {
        "generator": GENERATOR,
        "format_version": FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "passed": all(gate["passed"] for gate in judged),
        "gates": judged,
        "summary": summarise(metrics, predictor.manifest.validation.after.accuracy),
        "warnings": data_warnings(metrics),
    } | metrics

    report = render_report(metrics, galleries(predictor, run))
    text = json.dumps(metrics, indent=1, allow_nan=False) + "\n"
    write_files(out, {METRICS: text, REPORT: report})
    for warning in (*metrics["bundle"]["warnings"], *metrics["warnings"]):
        log.warning("%s", warning)
    return cast(Evaluation, metrics)


def _run(
    predictor: Predictor, dataset: Dataset, labels: Ints, ood: Mapping[str, Dataset]
) -> BundleAnswers:
    data = score_set(predictor, dataset, labels).guarded(predictor)
    # Outliers come one by one among usual images, where the guard would not see them.
    scored = {name: score_set(predictor, each) for name, each in ood.items()}
    return BundleAnswers(predictor.manifest, data, scored, score_built_in(predictor, data))


def _measure(run: BundleAnswers) -> Section:
    records, manifest = run.data.records, run.manifest
    labelled = records.labelled()
    rate, confidence = manifest.settings.false_flag_rate, records.outcomes("bundle").confidence
    unusual_set = partial(measures.unusual_set_section, records, manifest=manifest)
    log.info("Computing figures and intervals on %d images", records.size)
    return {
        "bundle": measures.bundle_section(manifest),
        "data": measures.source_section(run.data) | {"labelled": labelled.size},
        "methods": measures.methods_section(labelled),
        "estimated_accuracy": estimate_accuracy(
            manifest.accuracy_estimator, confidence, records.predicted
        ),
        "decision": measures.decision_section(records, manifest),
        "stops": run.data.stops,
        "flag": measures.flag_section(records, manifest),
        "sets": measures.sets_section(records, manifest),
        "classes": measures.classes_section(records, manifest.classes, rate),
        "ood": {
            name: measures.source_section(each) | unusual_set(each.records)
            for name, each in run.ood.items()
        },
        "built_in": {name: unusual_set(each) for name, each in run.built_in.items()},
    }
