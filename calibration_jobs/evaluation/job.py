"""`evaluate`: from a bundle and new data to metrics.json and report.html.

Score the images (records.py), measure (measures.py), compare with an older bundle (baseline.py),
apply the gates (gates.py), and describe (report.py).
"""

import json
import os
import tempfile
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import cast

from ...models.base.backbone import Ints
from ...models.base.errors import DataError, SettingsError
from ...models.base.machine import available_cpus
from ...models.io.files import check_writable, expanded, write_file
from ...models.io.stores import check_local
from ...models.predictor import Predictor
from ..base.options import PathLike, head_name, public_job, without_none
from ..base.progress import log
from ..data.class_lists import ClassList
from ..data.dataset import Dataset
from ..data.labels import class_indices
from ..data.load import Data, ExportDetails, has_export_table, open_data
from ..fitting.settings import classes_of
from ..sources.transforms import check_own_transforms
from .baseline import baseline_labels, baseline_section
from .gates import GATES, apply_gates, check_limits
from .measures import Evaluation, sections
from .records import OF_NO_CLASS, Run, confidence_by_scale
from .report import data_warnings, galleries, render_report, summarise

_METRICS = "metrics.json"
_REPORT = "report.html"
# Stands near the start of both files, and tells them from a user's own of the same name.
_GENERATOR = "laplace-serve evaluate"

_FORMAT_VERSION = 1


@public_job
def evaluate(
    bundle: PathLike,
    data: Data,
    *,
    out: PathLike,
    ood: Mapping[str, Data] | None = None,
    baseline: PathLike | None = None,
    source: str | None = None,
    no_worse: bool = False,
    min_accuracy: float | None = None,
    max_ece: float | None = None,
    max_nll: float | None = None,
    max_brier: float | None = None,
    min_coverage: float | None = None,
    max_error: float | None = None,
    max_false_flag_rate: float | None = None,
    min_auroc: float | None = None,
    max_far_confidence: float | None = None,
    device: str = "auto",
    engine: str = "auto",
) -> Evaluation:
    """Measure a bundle on new data, and write metrics.json and report.html.

    `no_worse` and the limits are gates. One that is missed raises nothing: see `["passed"]`.

    Args:
        bundle: The bundle's folder.
        data: Images that the fit did not use, with labels or without.
        out: The folder for the two files. It may hold others.
        ood: Sets of images that should be flagged, by name.
        baseline: An older bundle to compare with.
        source: The camera or client whose head answers, if it has one.
        no_worse: No figure may be worse than the baseline's, beyond noise.
        min_accuracy: The lowest accuracy, from 0 to 1.
        max_ece: The highest expected calibration error.
        max_nll: The highest negative log-likelihood.
        max_brier: The highest Brier score.
        min_coverage: The lowest coverage of the prediction sets.
        max_error: The highest share of errors among accepted images.
        max_false_flag_rate: The highest share of `data` that is flagged.
        min_auroc: The lowest AUROC on each set of `ood`.
        max_far_confidence: The highest mean confidence on noise × 2000.
        device: "auto", "cpu", "cuda" or "cuda:N".
        engine: "auto", "onnxruntime" or "torch".

    Returns:
        The content of metrics.json.

    Raises:
        LaplaceServeError: An option, a bundle or the data cannot be used, or a gate cannot be
            judged on this data.
    """
    arguments = dict(locals())
    limits = without_none({name: arguments[name] for name in GATES})
    out = expanded(out)
    _check_destination(out)
    if no_worse and baseline is None:
        raise SettingsError(
            "--no-worse compares with an older bundle, and none was given. "
            "Add --baseline BUNDLE, or leave this gate out."
        )
    if "" in (ood or {}):
        raise SettingsError("An --ood set has no name. Write NAME=DATA.")
    dataset = open_data(data, "data")
    ood_sets = {name: open_data(each, name, labels=False) for name, each in (ood or {}).items()}
    load = partial(Predictor.load, device=device, engine=engine, threads=available_cpus())
    predictor = load(bundle)
    source = head_name(predictor.manifest, source)
    head = predictor.for_source(source)
    check_own_transforms(head.preprocessing, [dataset, *ood_sets.values()])
    # A comparison gives each source of an export to its own head, which may have more classes.
    by_source = baseline and not source and ExportDetails(dataset).is_export
    known = predictor.manifest.with_all_classes() if by_source else head.manifest
    dataset, labels = _with_labels(data, dataset, classes_of(known))
    if dataset.labels and (has_none := labels < 0).any():
        labels[has_none & ExportDetails(dataset).marked("none_of_these")] = OF_NO_CLASS
    check_limits(
        limits,
        has_labels=bool((labels >= 0).any()),
        has_ood=bool(ood_sets),
        has_decision=head.manifest.settings.max_error is not None,
    )
    old = None if baseline is None else load(baseline)

    run = Run.of(predictor, source, dataset, labels, ood_sets)
    metrics = sections(run) | {"scale": confidence_by_scale(head, run.data), "baseline": None}
    if old is not None:
        old_labels = baseline_labels(dataset, labels, known, old.manifest.for_source(source))
        old_run = Run.of(old, source, dataset, old_labels, ood_sets)
        metrics["baseline"] = baseline_section(old_run, run, source)
    judged = apply_gates(limits, no_worse, metrics)
    metrics = {
        "generator": _GENERATOR,
        "format_version": _FORMAT_VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "passed": all(gate["passed"] for gate in judged),
        "gates": judged,
        "summary": summarise(metrics, head.manifest.validation.after.accuracy),
        "warnings": list(data_warnings(metrics)),
    } | metrics

    report = render_report(metrics, galleries(head, run))
    text = json.dumps(metrics, indent=1, allow_nan=False) + "\n"
    _write_files(out, {_REPORT: report, _METRICS: text})
    for warning in metrics["bundle"]["warnings"]:  # Their "these images" are not this data.
        log.warning("From the fit: %s", warning)
    for warning in metrics["warnings"]:
        log.warning("%s", warning)
    return cast(Evaluation, metrics)


def _with_labels(data: Data, dataset: Dataset, classes: ClassList) -> tuple[Dataset, Ints]:
    """`dataset` is `data`, opened. An export whose labels are of no use is evaluated without."""
    is_bare = isinstance(data, str | os.PathLike) and not (dataset.labels or dataset.label_fault)
    try:
        if is_bare and has_export_table(dataset):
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


def _check_destination(folder: Path) -> None:
    check_local(folder, "--out")
    for path in (folder / _METRICS, folder / _REPORT):
        if os.path.lexists(path) and not _is_ours(path):
            raise SettingsError(
                f"{path} was not written by evaluate, and would be lost. "
                "Move it, or give another --out."
            )
        check_writable(path)


def _write_files(folder: Path, texts: Mapping[str, str]) -> None:
    """A full disk leaves the old pair. A kill may leave a report alone, but never a mixed pair."""
    try:
        folder.resolve().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
            for name, text in texts.items():
                write_file(Path(staging, name), text.encode("utf-8", "backslashreplace"))
            (folder / _METRICS).unlink(missing_ok=True)
            for name in (_REPORT, _METRICS):
                Path(staging, name).replace(folder / name)
    except OSError as error:
        raise SettingsError(
            f"Cannot write to {folder}: {error.strerror}. Free some space or give another --out."
        ) from None


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{_GENERATOR}"'.encode() in file.read(300)
