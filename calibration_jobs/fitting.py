"""The offline job: from a deployed network and images to a bundle."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..models.arrays import Ints
from ..models.bundle import Bundle, check_destination, read_manifest, write_bundle
from ..models.engines import open_engine
from ..models.errors import DataError
from ..models.manifest import FitSettings, Manifest, Validation
from ..models.ood.conformal import images_needed
from ..models.pipeline import Pace
from ..models.probes import Probes
from . import advice, holdout, options
from .cluster.connection import check_reachable, connect
from .data import (
    ClassList,
    Dataset,
    class_indices,
    open_dataset,
    read_expectations,
)
from .data.files import printable
from .data.stores import check_local
from .expect import check_expectations
from .features import Extracted, Extractor, default_cache
from .head_fit import FittedHead, calibrate, check_settings, check_validation_size, fit_statistics
from .metrics import false_flag_interval
from .options import PathLike, optional_path
from .progress import log
from .rows import Rows
from .sources import load_network


@dataclass(frozen=True)
class _Split:
    fit: Rows
    fit_labels: Ints  # -1 where unknown
    validation: Rows
    labels: Ints
    warnings: tuple[str, ...]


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
    classes: PathLike | Sequence[str] | None = None,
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
        os.fspath(model), weights=optional_path(weights), preprocessing=preprocessing
    )
    for note in network.notes:
        log.info("%s", note)
    layer = network.last_layer
    check_settings(chosen, layer)
    declared = network.classes
    if earlier is not None and len(earlier.classes) == layer.class_count:
        declared = options.classes_of(earlier)
    class_list = options.settle_classes(given_classes, declared, layer.class_count, datasets)
    labels = [class_indices(dataset, class_list) for dataset in datasets]
    expected = None if expect is None else read_expectations(Path(expect), class_list)

    cache = optional_path(cache) or default_cache()
    with connect(ray, device) as cluster:
        if cluster is None:
            opened = open_engine(network.backbone, engine=engine, device=device, threads=1)
            extractor = Extractor(
                opened,
                hashlib.sha256(network.backbone.onnx).hexdigest(),
                network.preprocessing,
                cache,
                Pace.for_one_thread(opened),
            )
        else:
            from .cluster.extraction import ClusterExtractor

            extractor = ClusterExtractor(
                cluster, network.backbone, engine, network.preprocessing, cache
            )
        if expected is not None:
            answers = extractor.extract(expected.dataset)
            check_expectations(expected, answers, layer, class_list, chosen.decision_threshold)
        split = _extract(extractor.extract, datasets, labels, chosen)
        statistics = fit_statistics(layer, split.fit, chosen)
        log.info("Calibrating on %d validation images", len(split.labels))
        result = calibrate(statistics, split.validation, split.labels, chosen)
        validation = _validation(result, split, chosen, class_list)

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
    )
    shape, normalise = network.preprocessing.shape, network.preprocessing.normalise
    probes = Probes.record(extractor.engine, shape, normalise)
    return write_bundle(Bundle(manifest, network.backbone, result.head, probes), Path(out))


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
        held = holdout.hold_out(known, groups, images_needed(settings.false_flag_rate))
        warning = holdout.SPLIT_WARNING.format(count=held.sum())
        fit_rows, validation = last.rows.select(~held), last.rows.select(held & known)
        return _Split(
            fit_rows, last_labels[~held], validation, last_labels[held & known], (warning,)
        )
    if not known.all():
        log.warning("Left out %d validation image(s) with no label", (~known).sum())
    check_validation_size(int(known.sum()), settings)
    first = extract(datasets[0])
    validation = last.rows.select(known)
    return _Split(first.rows, labels[0][first.indices], validation, last_labels[known], ())


def _validation(
    result: FittedHead, split: _Split, settings: FitSettings, classes: ClassList
) -> Validation:
    held_out = result.held_out
    warnings = (
        *split.warnings,
        *advice.training_image_warnings(
            result.head, split.fit, split.fit_labels, split.validation, held_out
        ),
        *advice.validation_warnings(held_out, settings, classes.names),
    )
    for warning in warnings:
        log.warning("%s", warning)
    return Validation(
        fit_images=len(split.fit),
        images=len(split.labels),
        before=held_out.before.quality(),
        after=held_out.after.quality(),
        false_flag_interval=false_flag_interval(len(split.labels), settings.false_flag_rate),
        warnings=warnings,
    )
