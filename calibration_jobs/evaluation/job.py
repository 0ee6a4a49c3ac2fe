"""Evaluate a bundle: score, measure, judge, write."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import cast

from ...models.base.arguments import check_types
from ...models.base.arrays import Ints
from ...models.base.errors import SettingsError
from ...models.base.source_names import checked_source
from ...models.engines import available_cpus
from ...models.predictor import Predictor
from ..base.metrics import estimate_accuracy
from ..base.notebook import shown_in_notebook
from ..base.options import PathLike, head_name
from ..base.progress import log
from ..base.threads import within_cpu_quota
from ..data import Dataset
from ..data.argument import Data, open_data
from ..fit.classes import classes_of
from ..sources.transforms.preprocessing import check_own_transforms
from . import sections
from .changes import BundleAnswers, baseline_labels, changes_section
from .destination import GENERATOR, METRICS, REPORT, check_destination, write_files
from .gates import apply_gates, check_limits, check_no_worse, no_worse_gate
from .labelled_data import with_labels
from .metrics_type import Evaluation
from .records import score_set
from .report import render_report
from .sections import Section
from .summary import data_warnings, summarise
from .synthetic import confidence_by_scale, score_built_in
from .thumbnails import galleries
from .verdicts import Run, judge_changes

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
    unusual_set = partial(sections.unusual_set_section, records, manifest=manifest)
    log.info("Computing figures and intervals on %d images", records.size)
    return {
        "bundle": sections.bundle_section(manifest),
        "data": sections.source_section(run.data) | {"labelled": labelled.size},
        "methods": sections.methods_section(labelled),
        "estimated_accuracy": estimate_accuracy(
            manifest.accuracy_estimator, confidence, records.predicted
        ),
        "decision": sections.decision_section(records, manifest),
        "stops": run.data.stops,
        "flag": sections.flag_section(records, manifest),
        "sets": sections.sets_section(records, manifest),
        "classes": sections.classes_section(records, manifest.classes, rate),
        "ood": {
            name: sections.source_section(each) | unusual_set(each.records)
            for name, each in run.ood.items()
        },
        "built_in": {name: unusual_set(each) for name, each in run.built_in.items()},
    }
