"""The steps of a fit, from a deployed network and images to a bundle.

1. Check the options (`settings`), and list the images.
2. Load the network, and name its outputs (`classes`).
3. Run it on the images (`features`), as a fit set and a validation set (`split`), and
   hold its answers to the user's own code, to what they expect and to the labels (`checks`).
   With --int8, quantise it first (`int8`).
4. Take sums over the fit set (`statistics`).
5. Run it on spoiled copies of the validation set (`spoiled_copies`, `spoiling`). Tune and set
   thresholds (`calibration`; `shift` and `moderation` for the copies). Warn (`advice`, `leakage`).
6. Write the bundle, and show its `report` in a notebook.

What a fit has found, as sentences and tables for a terminal or a notebook.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...models.base.arguments import check_types
from ...models.bundle.bundle import Bundle, check_destination, read_manifest, write_bundle
from ...models.bundle.load_check import ReferenceInputs
from ...models.bundle.manifest import INT8_FILE, FitSettings, Manifest, Validation
from ...models.engines import open_engine
from ...models.head.head import NEVER
from ..base.options import (
    PathLike,
    optional_path,
    preprocessing_settings,
    within_cpu_quota,
    without_none,
)
from ..base.progress import Block, Table, log, show_report, shown_in_notebook
from ..cluster.connection import check_reachable, connect
from ..data import ClassList, class_indices, read_expectations
from ..data.files import printable
from ..data.load import Data, open_data
from ..sources import load_network
from ..sources.load import as_source
from ..sources.transforms import read_transforms
from . import advice
from .advice import training_image_warnings
from .calibration import FittedHead, calibrate
from .checks import (
    Classes,
    check_accuracy,
    check_expectations,
    check_guessed_output,
    class_list,
    known_class_count,
    least_class_count,
    resolve_classes,
)
from .features import FeatureExtractor, Split, check_groups_apart, default_cache, extract_split
from .int8 import device_for_int8, with_int8
from .settings import check_name, check_settings, check_validation_size, fit_settings
from .spoiled_copies import CopyPlan, run_spoiled
from .statistics import fit_statistics

if TYPE_CHECKING:
    from torch import nn


def report(bundle: Bundle) -> list[Block]:
    return [*validation_report(bundle.manifest), *_budgets(bundle)]


def validation_report(manifest: Manifest) -> Iterator[Block]:
    validation, settings = manifest.validation, manifest.settings
    figures = {"before (softmax)": validation.before, "after": validation.after}
    yield Table(
        [f"{validation.images} validation images", "accuracy", "confidence", "ECE", "NLL"],
        [
            [title, f"{q.accuracy:.1%}", f"{q.mean_confidence:.1%}", f"{q.ece:.3f}", f"{q.nll:.3f}"]
            for title, q in figures.items()
        ],
    )
    low, high = validation.false_flag_interval
    yield (
        f"The flag fires on {100 * settings.false_flag_rate:g}% of in-distribution images "
        f"(95% interval {low:.2%} to {high:.2%})."
    )


def _budgets(bundle: Bundle) -> Iterator[Block]:
    budgets, chosen = bundle.head.budgets, bundle.manifest.settings.max_error
    if budgets is None:
        yield "This bundle is older than --max-error: fit it again to see what it could accept."
        return
    rows = [
        [
            f"{error:g}",
            "none can be proven" if threshold == NEVER else f"{threshold:.4f}",
            f"{share:.1%}",
        ]
        for error, threshold, share in zip(
            budgets.errors, budgets.thresholds, budgets.shares, strict=True
        )
    ]
    yield Table(["--max-error", "confidence threshold", "accepted"], rows)
    if chosen is None and not budgets.shares.any():
        yield "To decide `accept` or `review`, add validation images, or allow more errors."
    elif chosen is None:
        yield "Fit with one of these for each result to say `accept` or `review`."
    elif share := budgets.shares[budgets.errors == chosen].sum():
        yield (
            f"This bundle accepts {share:.1%} of images like the validation set. With 90% "
            f"certainty, at most {100 * chosen:g}% of those are wrong."
        )
    else:
        yield f"With `fit --max-error {chosen:g}`, this bundle accepts no image."


@check_types
@within_cpu_quota()
@shown_in_notebook()
def fit(
    model: "PathLike | nn.Module",
    data: Data,
    val: Data | None = None,
    *,
    out: PathLike,
    weights: PathLike | None = None,
    size: int | tuple[int, int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    preprocess: PathLike | Callable[..., Any] | None = None,
    reduced_jpeg: bool | None = None,
    classes: Classes | None = None,
    name: str | None = None,
    expect: PathLike | None = None,
    like: PathLike | None = None,
    int8: bool | None = None,
    device: str = "auto",
    engine: str = "auto",
    cache: PathLike | None = None,
    ray: str | None = None,
    **settings: Any,
) -> Manifest:
    """Fit a posterior and a flag for `model`, write the bundle to `out`, and return its manifest.

    The arguments are the options of `laplace-serve fit`, with `structure`, `link`, `prior`,
    `false_flag_rate` and their like among `settings`. Raises LaplaceServeError on bad input.

    `model` may be a torch module, which is left as it is. `data` and `val` may be torch or Hugging
    Face data sets, or `(images, labels)`. `preprocess` may be a torchvision, timm or albumentations
    transform, and is by default that of the data sets.
    """
    # 1. Options and image lists, before any long work.
    previous = None if like is None else read_manifest(Path(like))
    chosen = fit_settings(settings, previous)
    if int8 is None:
        int8 = previous is not None and INT8_FILE in previous.files
    if int8:
        device = device_for_int8(device, engine)
    given = {"size": size, "mean": mean, "std": std, "reduced_jpeg": reduced_jpeg}
    source = as_source(model)
    file = preprocess if isinstance(preprocess, str | os.PathLike) else None
    preprocessing = preprocessing_settings(given, file, previous)
    if name is not None:
        check_name(name)
    check_destination(Path(out))
    check_reachable(ray)
    given_classes = class_list(classes)
    # Only the validation set needs labels, so only there are those of an export looked for.
    datasets = [open_data(data, "data", export=val is None, ray=ray is not None)]
    if val is not None:
        datasets.append(open_data(val, "val", export=True, ray=ray is not None))
        check_groups_apart(*datasets)
        check_validation_size(len(datasets[1]), chosen)
    transforms = read_transforms(preprocess, datasets, without_none(given))
    if "size" in transforms.settings:
        preprocessing = transforms.settings | without_none(given)
    else:
        preprocessing |= transforms.settings

    # 2. The network and its classes.
    log.info("Loading %s", source if isinstance(source, str) else type(source).__name__)
    network = load_network(
        source,
        weights=optional_path(weights),
        preprocessing=preprocessing,
        class_count=known_class_count(given_classes, previous),
        at_least=least_class_count(datasets),
    )
    for note in network.notes:
        log.info("%s", note)
    transforms.check(network.preprocessing)
    layer = network.last_layer
    check_settings(chosen, layer)
    model_classes = resolve_classes(
        given_classes, previous, network.classes, layer.class_count, datasets
    )
    labels = [class_indices(dataset, model_classes) for dataset in datasets]
    expected = None if expect is None else read_expectations(Path(expect), model_classes)

    # 3. Features.
    cache = optional_path(cache) or default_cache()
    with connect(ray, device) as cluster:
        # A cluster's driver runs only the reference inputs and the spoiled copies, which are few.
        engine_name, local_device = ("onnxruntime", "cpu") if cluster else (engine, device)
        local_engine = open_engine(
            network.backbone, engine=engine_name, device=local_device, threads=1
        )
        reference_inputs = ReferenceInputs.record(
            local_engine, network.preprocessing.shape, network.preprocessing.normalise
        )
        if not isinstance(source, str):
            transforms.check_module(source, network, local_engine, datasets[-1])
        local_extractor = FeatureExtractor.for_network(network, local_engine, cache)
        if expected is not None:
            answers = local_extractor.extract(expected.dataset)
            check_expectations(expected, answers, layer, model_classes, chosen.decision_threshold)
        if int8:  # From here on, all is computed as it will be served.
            network = with_int8(network, datasets[0], datasets[-1], chosen.decision_threshold)
            local_engine = open_engine(
                network.backbone, engine="onnxruntime", device="cpu", threads=1
            )
            local_extractor = FeatureExtractor.for_network(network, local_engine, cache)
        extractor = local_extractor
        if cluster is not None:
            from .cluster_features import ClusterExtractor

            extractor = ClusterExtractor(cluster, network, engine, reference_inputs, cache)
        split = extract_split(extractor.extract, datasets, labels, chosen)
        if network.output_is_guessed and not (given_classes or previous or network.classes):
            check_guessed_output(layer, split.validation)
        check_accuracy(network, local_engine, datasets[-1], split, model_classes, chosen)

        # 4. From the fit set.
        statistics = fit_statistics(layer, split.fit, chosen)

        # 5. From the validation set.
        rows, val_labels, pixels, _ = split.validation
        spoiled = None
        if chosen.shift_aware:
            plan = CopyPlan.draw(len(val_labels), len(split.fit))
            spoiled = run_spoiled(local_extractor, datasets[-1], split.positions, val_labels, plan)
        log.info("Calibrating on %d validation images", len(val_labels))
        result = calibrate(statistics, rows, val_labels, chosen, pixels, spoiled)
        validation = _validation_record(result, split, chosen, model_classes, datasets[-1].groups)

    # 6. The bundle.
    provenance = {key: printable(value) for key, value in network.provenance.items()}
    manifest = Manifest(
        name=name or (previous.name if previous else network.name),
        created=datetime.now(UTC),
        provenance=provenance | {"laplace-serve": version("laplace-serve")},
        classes=model_classes.names,
        class_ids=model_classes.ids,
        class_aliases=model_classes.aliases,
        preprocessing=network.preprocessing,
        settings=chosen,
        fitted=result.fitted,
        validation=validation,
        accuracy_estimator=result.estimator,
    )
    bundle = Bundle(manifest, network.backbone, result.head, reference_inputs)
    manifest = write_bundle(bundle, Path(out))
    show_report(
        [*report(bundle), f"Wrote {out} (model {manifest.name}, version {manifest.version})."]
    )
    return manifest


def _validation_record(
    result: FittedHead,
    split: Split,
    settings: FitSettings,
    classes: ClassList,
    groups: Sequence[str] | None,
) -> Validation:
    held_out = result.held_out
    warnings = (
        *split.warnings,
        *training_image_warnings(
            result.head, split.fit, split.fit_labels, split.validation.rows, held_out
        ),
        *advice.validation_warnings(held_out, settings, classes.names),
    )
    if settings.max_error is not None:
        kept = groups and [groups[int(position)] for position in split.positions]
        warnings += (*advice.dependence_warnings(kept, split.validation.pixels),)
    for warning in warnings:
        log.warning("%s", warning)
    return held_out.record(len(split.fit), settings.false_flag_rate, warnings)
