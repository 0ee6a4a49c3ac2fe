"""The offline job: from a deployed network and images to a bundle."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ...models.base.arguments import check_types
from ...models.base.arrays import Ints
from ...models.base.backbone import LastLayer
from ...models.base.errors import DataError, ModelError
from ...models.bundle.bundle import Bundle, check_destination, read_manifest, write_bundle
from ...models.bundle.load_check import ReferenceInputs
from ...models.bundle.manifest import FitSettings, Manifest, Validation
from ...models.engines import Engine, open_engine
from ...models.engines.pipeline import Batching
from ...models.head.links import class_logits
from ..base import options
from ..base.metrics import false_flag_interval
from ..base.options import PathLike, optional_path
from ..base.progress import log
from ..base.rows import Examples, Rows
from ..base.threads import within_cpu_quota
from ..cluster.connection import check_reachable, connect
from ..data import ClassList, Dataset, class_indices, open_dataset, read_expectations
from ..data.files import printable
from ..data.object_store import check_local
from ..sources import Network, load_network
from . import advice, holdout
from .expect import check_expectations
from .features import Extracted, Extractor, default_cache
from .head import (
    FittedHead,
    calibrate,
    check_settings,
    check_validation_size,
    fit_statistics,
    greatest_need,
)
from .spoiled_copies import Plan, run_spoiled


@dataclass(frozen=True)
class _Split:
    fit: Rows
    fit_labels: Ints  # -1 where unknown
    validation: Examples
    positions: Ints  # of the validation images, in the last data set
    warnings: tuple[str, ...]


@check_types
@within_cpu_quota()
def fit(
    model: PathLike,
    data: PathLike,
    val: PathLike | None = None,
    *,
    out: PathLike,
    weights: PathLike | None = None,
    size: int | tuple[int, int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    preprocess: PathLike | None = None,
    reduced_jpeg: bool | None = None,
    classes: options.Classes | None = None,
    name: str | None = None,
    expect: PathLike | None = None,
    like: PathLike | None = None,
    device: str = "auto",
    engine: str = "auto",
    cache: PathLike | None = None,
    ray: str | None = None,
    **settings: Any,
) -> Manifest:
    """Fit a posterior and a flag for `model`, write the bundle to `out`, and return its manifest.

    The arguments are the options of `laplace-serve fit`, with `structure`, `link`, `prior`,
    `false_flag_rate` and their like among `settings`. Raises LaplaceServeError on bad input.
    """
    earlier = None if like is None else read_manifest(Path(like))
    chosen = options.fit_settings(settings, earlier)
    flags = {"size": size, "mean": mean, "std": std, "reduced_jpeg": reduced_jpeg}
    preprocessing = options.preprocessing_settings(flags, optional_path(preprocess), earlier)
    if name is not None:
        options.check_name(name)
    check_local(out, "--out")
    check_destination(Path(out))
    check_reachable(ray)
    given_classes = options.class_list(classes)
    paths = [Path(path) for path in (data, val) if path is not None]
    datasets = [open_dataset(path, stores=ray is not None) for path in paths]
    if val is not None:
        holdout.check_groups_apart(*datasets)
        check_validation_size(len(datasets[1]), chosen)

    log.info("Loading %s", model)
    network = load_network(
        os.fspath(model),
        weights=optional_path(weights),
        preprocessing=preprocessing,
        class_count=options.known_class_count(given_classes, earlier),
        at_least=options.least_class_count(datasets),
    )
    for note in network.notes:
        log.info("%s", note)
    layer = network.last_layer
    check_settings(chosen, layer)
    class_list = options.settle_classes(
        given_classes, earlier, network.classes, layer.class_count, datasets
    )
    labels = [class_indices(dataset, class_list) for dataset in datasets]
    expected = None if expect is None else read_expectations(Path(expect), class_list)

    cache = optional_path(cache) or default_cache()
    with connect(ray, device) as cluster:
        if cluster is None:
            opened = open_engine(network.backbone, engine=engine, device=device, threads=1)
            extractor = _local_extractor(opened, network, cache)
        else:
            from ..cluster.extraction import ClusterExtractor

            extractor = ClusterExtractor(
                cluster, network.backbone, engine, network.preprocessing, cache
            )
        if expected is not None:
            answers = extractor.extract(expected.dataset)
            check_expectations(expected, answers, layer, class_list, chosen.decision_threshold)
        split = _extract(extractor.extract, datasets, labels, chosen)
        if network.output_is_guessed:
            is_named = bool(given_classes or earlier or network.classes)
            _check_output(layer, split.validation, is_named)
        statistics = fit_statistics(layer, split.fit, chosen)
        rows, truth, pixels = split.validation
        spoiled = None
        if chosen.shift_aware:
            # There are few enough of them for one machine, so a cluster's driver runs them.
            local = _local_extractor(extractor.engine, network, cache)
            plan = Plan.draw(len(truth), len(split.fit))
            spoiled = run_spoiled(local, datasets[-1], split.positions, truth, plan)
        log.info("Calibrating on %d validation images", len(truth))
        result = calibrate(statistics, rows, truth, chosen, pixels, spoiled)
        validation = _validation(result, split, chosen, class_list, datasets[-1].groups)

    provenance = {key: printable(value) for key, value in network.provenance.items()}
    manifest = Manifest(
        name=name or (earlier.name if earlier else network.name),
        created=datetime.now(UTC),
        provenance=provenance | {"laplace-serve": version("laplace-serve")},
        classes=class_list.names,
        class_ids=class_list.ids,
        class_aliases=class_list.aliases,
        preprocessing=network.preprocessing,
        settings=chosen,
        fitted=result.fitted,
        validation=validation,
        accuracy_estimator=result.estimator,
    )
    shape, normalise = network.preprocessing.shape, network.preprocessing.normalise
    reference_inputs = ReferenceInputs.record(extractor.engine, shape, normalise)
    budgets = result.held_out.ranking.budgets(chosen.max_error)
    return write_bundle(
        Bundle(manifest, network.backbone, result.head, reference_inputs, budgets), Path(out)
    )


def _local_extractor(engine: Engine, network: Network, cache: Path) -> Extractor:
    digest = hashlib.sha256(network.backbone.onnx).hexdigest()
    return Extractor(engine, digest, network.preprocessing, cache, Batching.for_one_thread(engine))


def _extract(
    extract: Callable[[Dataset], Extracted],
    datasets: list[Dataset],
    labels: list[Ints],
    settings: FitSettings,
) -> _Split:
    if not (labels[-1] >= 0).any():
        raise DataError(
            f"{datasets[-1].path} has no labels, and calibration needs some. Give --val as class "
            "folders, a CSV with a label column, or an .npz with `labels`."
        )
    # Validation first: it is the smaller set, so its faults show early.
    last = extract(datasets[-1])
    last_labels = labels[-1][last.indices]
    known = last_labels >= 0
    if len(datasets) == 1:
        groups = datasets[0].groups and [datasets[0].groups[int(i)] for i in last.indices]
        held = holdout.hold_out(known, groups, greatest_need(settings)[1])
        warning = holdout.SPLIT_WARNING.format(count=held.sum())
        fit_rows, kept = last.rows.select(~held), held & known
        validation = last.examples(last_labels, kept)
        return _Split(fit_rows, last_labels[~held], validation, last.indices[kept], (warning,))
    if not known.all():
        log.warning("Left out %d validation image(s) with no label", (~known).sum())
    check_validation_size(int(known.sum()), settings)
    first = extract(datasets[0])
    validation = last.examples(last_labels, known)
    return _Split(first.rows, labels[0][first.indices], validation, last.indices[known], ())


def _check_output(layer: LastLayer, validation: Examples, is_named: bool) -> None:
    """Hold the guess at which output is the logits to the labels."""
    rows, truth, _ = validation
    logits = (class_logits(layer.logits(batch.features)) for batch in rows.batches())
    answers = np.concatenate([each.argmax(axis=1) for each in logits])
    accuracy = np.mean(answers == truth)
    # What the same answers would score in any order, however unequal the classes are.
    shares = np.bincount(truth, minlength=layer.class_count)[answers] / len(truth)
    chance = shares.mean()
    if not is_named and np.mean(shares == 0) > 0.5:  # An embedding may hit one class by luck.
        fault = "mostly answers with classes that no validation image has"
    elif accuracy - chance < 0.2 * min(2 * chance + 0.1, 1 - chance):
        fault = f"is right for {accuracy:.1%} of the images, near chance ({chance:.1%}) or below it"
    else:
        return
    raise ModelError(
        f"The network returns several tensors, and the one taken as its logits {fault}. "
        'Return only the logits, or a dict with them under "logits"; if the tensors differ in '
        "width, --classes tells them apart. If it is the right one, check --size, --mean, --std "
        "and the order of the classes."
    )


def _validation(
    result: FittedHead,
    split: _Split,
    settings: FitSettings,
    classes: ClassList,
    groups: Sequence[str] | None,
) -> Validation:
    held_out = result.held_out
    warnings = (
        *split.warnings,
        *advice.training_image_warnings(
            result.head, split.fit, split.fit_labels, split.validation.rows, held_out
        ),
        *advice.validation_warnings(held_out, settings, classes.names),
    )
    if settings.max_error is not None:
        kept = groups and [groups[int(position)] for position in split.positions]
        warnings += (*advice.dependence_warnings(kept, split.validation.pixels),)
    for warning in warnings:
        log.warning("%s", warning)
    return Validation(
        fit_images=len(split.fit),
        images=len(held_out.labels),
        before=held_out.before.quality(),
        after=held_out.after.quality(),
        false_flag_interval=false_flag_interval(len(held_out.labels), settings.false_flag_rate),
        warnings=warnings,
    )
