"""`fit`: from a deployed network and images to a bundle.

1. Check the options (settings.py), and list the images.
2. Load the network, and name its outputs (settings.py).
3. Hold it to the user's own code and to what they expect (checks.py). With --int8, quantise it.
4. Run it on the images (features.py), and hold its answers to the labels (checks.py).
5. Take sums over the fit set (statistics.py).
6. Calibrate on the validation set (calibration.py), and on its copies (spoiled_copies.py).
7. Warn (report.py), and write the bundle.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ...models.base.choices import Damping, Link, OodScore, PriorRule, Structure
from ...models.bundle.bundle import Bundle, check_destination, read_manifest, write_bundle
from ...models.bundle.load_check import ReferenceInputs
from ...models.bundle.manifest import INT8_FILE, FitSettings, Manifest
from ...models.engines import open_engine
from ...models.io.files import expanded
from ...models.io.stores import check_local
from ..base.options import PathLike, optional_path, preprocessing_settings, public_job, without_none
from ..base.progress import log, show_report
from ..cluster.connection import check_reachable, connect
from ..data.dataset import Dataset
from ..data.files import printable
from ..data.labels import class_indices
from ..data.load import Data, open_data
from ..sources.load import as_source, load_network
from ..sources.network import Network
from ..sources.transforms import Transforms, read_transforms
from .calibration import calibrate
from .checks import (
    check_accuracy,
    check_budget_has_val,
    check_expectations,
    check_guessed_output,
    check_not_memorised,
    read_expectations,
)
from .features import FeatureExtractor, check_groups_apart, default_cache, extract_split, is_one_set
from .int8 import device_for_int8, with_int8
from .report import fit_warnings, report
from .settings import (
    Classes,
    check_name,
    check_settings,
    check_validation_size,
    class_list,
    fit_settings,
    known_class_count,
    least_class_count,
    resolve_classes,
)
from .spoiled_copies import CopyPlan, run_spoiled
from .statistics import fit_statistics

if TYPE_CHECKING:
    from torch import nn

_ON_CPU = ("onnxruntime", "cpu")  # an engine and a device


@public_job
def fit(
    model: "PathLike | nn.Module",
    data: Data,
    val: Data | None = None,
    *,
    out: PathLike,
    weights: PathLike | None = None,
    classes: Classes | None = None,
    max_error: float | None = None,
    int8: bool | None = None,
    size: int | tuple[int, int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    preprocess: PathLike | Callable[..., Any] | None = None,
    reduced_jpeg: bool | None = None,
    name: str | None = None,
    expect: PathLike | None = None,
    like: PathLike | None = None,
    device: str = "auto",
    engine: str = "auto",
    cache: PathLike | None = None,
    ray: str | None = None,
    false_flag_rate: float | None = None,
    coverage: float | None = None,
    per_class: bool | None = None,
    class_offsets: bool | None = None,
    decision_threshold: float | None = None,
    max_far_confidence: float | None = None,
    shift_aware: bool | None = None,
    structure: Literal["auto", Structure] | None = None,
    damping: Damping | None = None,
    link: Link | None = None,
    prior: PriorRule | float | None = None,
    ood_score: OodScore | None = None,
) -> Manifest:
    """Fit a posterior and a flag for a deployed network, and write a bundle.

    None stands for the setting of the bundle `like`, or else for the default in brackets.

    Args:
        model: An ONNX file, "timm:NAME", "torchvision:NAME", "hf:REPOSITORY", a built-in
            architecture, "file.py:factory", a trained network's folder, or a torch module, which
            is left as it is.
        data: The training images: a path, a torch or Hugging Face data set, or `(images, labels)`.
        val: Labelled images that the network was not trained on. If they are `data` itself, or
            None, a part of `data` is held out. None is refused with `max_error`, and where the
            network seems to have been trained on `data`.
        out: The bundle's folder, which may be in an object store.
        weights: A checkpoint for a torch model.
        classes: The class names in the model's order, as a file, a list or a dict.
        max_error: Decide `accept` or `review`, with at most this share of accepted images wrong.
        int8: Run in int8 on a CPU, and close answers again in float (False).
        size: The input's side, or its height and width, in pixels.
        mean: Subtracted from pixels that run from 0 to 1: one number, or one a channel.
        std: What they are then divided by.
        preprocess: A settings file, or a torchvision, timm or albumentations transform (that of
            the data sets).
        reduced_jpeg: Decode large JPEGs at a smaller size, which is faster.
        name: The model's name in URLs and metrics.
        expect: A CSV of paths with production's labels or logits, which must be reproduced.
        like: A bundle to take the name, classes, preprocessing and settings from.
        device: "auto", "cpu", "cuda" or "cuda:N".
        engine: "auto", "onnxruntime" or "torch".
        cache: The folder that keeps activations between fits (under ~/.cache/laplace-serve).
        ray: The address of a Ray cluster to run the network on.
        false_flag_rate: The share of ordinary images to flag (0.05).
        coverage: How often the prediction set holds the true class (0.9).
        per_class: Hold those two for each class (False).
        class_offsets: Correct for class weights in training (False).
        decision_threshold: For a binary model, say class 1 above this plain probability.
        max_far_confidence: For a binary model, the cap on confidence far from the data.
        shift_aware: Lower the confidence in unusual images (True with the default link and prior).
        structure: The form of the covariance ("auto").
        damping: How Kronecker factors add the prior ("exact").
        link: The way from logits to probabilities ("shared").
        prior: The prior precision, or the rule that chooses it ("nll").
        ood_score: One signal of the flag alone, or all of them ("fused").

    Returns:
        The bundle's manifest. Its `validation` has the figures and the warnings.

    Raises:
        LaplaceServeError: An option, the network or the data cannot be used, or the network does
            not answer as `expect` or the labels say. No bundle is written.
    """
    arguments = dict(locals())

    # 1. Options and image lists, so that a slip shows before any long work.
    previous = None if like is None else read_manifest(Path(like))
    settings = fit_settings({key: arguments[key] for key in FitSettings.model_fields}, previous)
    if int8 is None:
        int8 = previous is not None and INT8_FILE in previous.files
    if int8:
        device = device_for_int8(device, engine)
    source, given_classes = as_source(model), class_list(classes)
    if val is None:
        check_budget_has_val(settings)
    check_name(name)
    check_destination(Path(out))
    check_reachable(ray)
    datasets = _open_datasets(data, val, settings, on_cluster=ray is not None)
    overrides = {"size": size, "mean": mean, "std": std, "reduced_jpeg": reduced_jpeg}
    preprocessing, transforms = _choose_preprocessing(preprocess, overrides, previous, datasets)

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
    layer, threshold = network.last_layer, settings.decision_threshold
    check_settings(settings, layer)
    outputs = resolve_classes(given_classes, previous, network.classes, layer.class_count, datasets)
    labels = [class_indices(dataset, outputs) for dataset in datasets]
    expected = None if expect is None else read_expectations(Path(expect), outputs)

    cache = optional_path(cache) or default_cache()
    check_local(cache, "--cache")
    with connect(ray, device) as cluster:
        # 3. Checks on a few images. A cluster's driver runs only those and the spoiled copies.
        local = _extractor(network, cache, *(_ON_CPU if cluster else (engine, device)))
        shape, normalise = network.preprocessing.shape, network.preprocessing.normalise
        reference_inputs = ReferenceInputs.record(local.engine, shape, normalise)
        if not isinstance(source, str):
            transforms.check_module(source, network, local.engine, datasets[-1])
        if expected is not None:
            check_expectations(expected, local.extract(expected.dataset), layer, outputs, threshold)
        if int8:  # From here on, all is computed as it will be served.
            network = with_int8(network, datasets[0], datasets[-1], threshold)
            local = _extractor(network, cache, *_ON_CPU)

        # 4. The activations of all images.
        extractor = local
        if cluster is not None:
            from .cluster_features import ClusterExtractor

            extractor = ClusterExtractor(cluster, network, engine, reference_inputs, cache)
        split = extract_split(extractor.extract, datasets, labels, settings)
        if network.output_is_guessed and not (given_classes or previous or network.classes):
            check_guessed_output(layer, split.validation)
        check_accuracy(network, local.engine, datasets[-1], split, outputs, settings)
        if val is None:
            check_not_memorised(layer, split.validation, threshold)

        # 5 and 6. The head.
        statistics = fit_statistics(layer, split.fit, settings)
        (rows, truth, pixels, _), spoiled = split.validation, None
        if settings.shift_aware:
            plan = CopyPlan.draw(len(truth), len(split.fit))
            spoiled = run_spoiled(local, datasets[-1], split.positions, truth, plan)
        log.info("Calibrating on %d validation images", len(truth))
        result = calibrate(statistics, rows, truth, settings, pixels, spoiled)
        warnings = tuple(fit_warnings(result, split, outputs.names, datasets[-1].groups))

    # 7. The bundle.
    for warning in warnings:
        log.warning("%s", warning)
    provenance = {key: printable(value) for key, value in network.provenance.items()}
    manifest = Manifest(
        name=name or (previous.name if previous else network.name),
        classes=outputs.names,
        class_ids=outputs.ids,
        class_aliases=outputs.aliases,
        preprocessing=network.preprocessing,
        **result.manifest_fields(provenance, len(split.fit), warnings),
    )
    bundle = Bundle(manifest, network.backbone, result.head, reference_inputs)
    manifest = write_bundle(bundle, Path(out))
    written = f"Wrote {out} (model {manifest.name}, version {manifest.version})."
    show_report([*report(bundle), written])
    return manifest


def _open_datasets(
    data: Data, val: Data | None, settings: FitSettings, *, on_cluster: bool
) -> list[Dataset]:
    """`data`, and `val` if there is one. So the validation images are always in the last."""
    paths = [os.path.realpath(expanded(x)) for x in (data, val) if isinstance(x, str | os.PathLike)]
    if len(paths) == 2 and paths[0] == paths[1]:
        val = None  # An export's folder and its table list the images in different orders.
    # Only the validation set needs labels, so only there are those of an export looked for.
    datasets = [open_data(data, "data", export=val is None, ray=on_cluster)]
    if val is not None:
        datasets.append(open_data(val, "val", export=True, ray=on_cluster))
        if not is_one_set(datasets):
            check_groups_apart(*datasets)
        check_validation_size(len(datasets[1]), settings)
    return datasets


def _choose_preprocessing(
    preprocess: PathLike | Callable[..., Any] | None,
    overrides: dict[str, Any],
    previous: Manifest | None,
    datasets: list[Dataset],
) -> tuple[dict[str, Any], Transforms]:
    """The settings, and the user's own transforms, which they must then reproduce."""
    file = preprocess if isinstance(preprocess, str | os.PathLike) else None
    stated = preprocessing_settings(overrides, file, previous)
    transforms = read_transforms(preprocess, datasets, without_none(overrides))
    if "size" in transforms.settings:
        return transforms.settings | without_none(overrides), transforms
    return stated | transforms.settings, transforms


def _extractor(network: Network, cache: Path, engine: str, device: str) -> FeatureExtractor:
    opened = open_engine(network.backbone, engine=engine, device=device, threads=1)
    return FeatureExtractor.for_backbone(network.backbone, network.preprocessing, opened, cache)
