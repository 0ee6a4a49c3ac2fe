"""The steps of a recalibration, from a bundle and labelled images to a new version.

1. Read the bundle and list the images. Judge how they were sampled (`sampling`).
2. Run the bundle's network on them, and on their spoiled copies.
3. Calibrate as `fit` does, on the fit set's statistics that the bundle holds.
4. Compare the two versions on held-out images (`comparison`), and warn (`advice`).
5. Write the bundle.
"""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from ...models.base.arguments import check_types
from ...models.base.errors import DataError, SettingsError
from ...models.bundle.bundle import Bundle, check_destination, read_bundle, write_bundle
from ...models.bundle.load_check import check_engine
from ...models.bundle.manifest import FitSettings, Manifest
from ...models.engines import open_engine
from ...models.head.ood.conformal import is_flagged
from ..base.notebook import shown_in_notebook
from ..base.options import PathLike
from ..base.progress import log
from ..base.threads import within_cpu_quota
from ..data import Dataset, class_indices
from ..data.argument import Data, open_data
from ..fit.advice import dependence_warnings, validation_warnings
from ..fit.calibration import calibrate
from ..fit.classes import classes_of
from ..fit.features import FeatureExtractor, default_cache
from ..fit.settings import greatest_need
from ..fit.spoiled_copies import CopyPlan, run_spoiled
from ..fit.statistics import stored_statistics
from ..sources.transforms.preprocessing import check_own_transforms
from . import advice
from .comparison import Figures, answers_of, cross_fit, draw_folds
from .sampling import Sampling, judge_sampling


@dataclass(frozen=True)
class Recalibration:
    manifest: Manifest  # of the new version; its `validation` has the warnings
    before: Figures
    after: Figures | None  # cross-fitted; None if there are too few images to hold any out


@check_types
@within_cpu_quota()
@shown_in_notebook()
def recalibrate(
    bundle: PathLike, val: Data, *, out: PathLike, device: str = "auto"
) -> Recalibration:
    """Calibrate `bundle` again on the labelled images `val`, and write the new version to `out`.

    Raises LaplaceServeError on bad input.
    """
    # 1. All that can be refused before the long work.
    old = read_bundle(Path(bundle))
    _check_out(Path(bundle), Path(out))
    settings, fit_images = old.manifest.settings, old.manifest.validation.fit_images
    dataset = open_data(val, "val", export=True)
    check_own_transforms(old.manifest.preprocessing, [dataset])
    labels = class_indices(dataset, classes_of(old.manifest))
    labelled = int((labels >= 0).sum())
    _check_size(dataset, labelled, settings)
    sampling = judge_sampling(dataset, labelled)
    _warn_of_another_model(sampling, old.manifest, Path(bundle))

    # 2. Features.
    extractor = _extractor(old, device)
    found = extractor.extract(dataset)
    known = labels[found.indices] >= 0
    if not known.all():
        log.warning("Left out %d image(s) with no label", (~known).sum())
    positions = found.indices[known]
    _check_size(dataset, len(positions), settings)
    examples = found.examples(labels[found.indices], known)
    rows, labels, pixels = examples
    assert pixels is not None
    spoiled = None
    if settings.shift_aware:
        plan = CopyPlan.draw(len(labels), fit_images)
        spoiled = run_spoiled(extractor, dataset, positions, labels, plan)

    # 3. The new version, on all images.
    log.info("Calibrating on %d images", len(labels))
    statistics = stored_statistics(old)
    result = calibrate(statistics, rows, labels, settings, pixels, spoiled)
    held_out, rate = result.held_out, settings.false_flag_rate

    # 4. Before and after.
    groups = dataset.groups and [dataset.groups[int(at)] for at in positions]
    before = answers_of(old.head, examples, rate)
    crossed = cross_fit(statistics, examples, spoiled, settings, draw_folds(pixels, groups))
    after = None if crossed is None else crossed.figures()
    new_flags = is_flagged(held_out.p_values, rate)
    warnings = (
        *advice.size_warnings(len(labels), rate),
        *advice.sampling_warnings(sampling, before.flagged),
        *advice.lost_flag_warnings(old.manifest, before.flagged, new_flags),
        *advice.poor_calibration_warnings(after),
        *validation_warnings(held_out, settings, old.manifest.classes, advice.NEAR_CHANCE_CAUSE),
        *(() if settings.max_error is None else dependence_warnings(groups, pixels)),
    )
    for warning in warnings:
        log.warning("%s", warning)

    # 5. The bundle.
    changes = {
        "created": datetime.now(UTC),
        "provenance": _provenance(old.manifest, sampling),
        "fitted": result.fitted,
        "validation": held_out.record(fit_images, rate, warnings),
        "accuracy_estimator": result.estimator,
    }
    new = replace(
        old,
        manifest=old.manifest.model_copy(update=changes),
        head=result.head,
    )
    manifest = write_bundle(new, Path(out))
    return Recalibration(manifest, before.figures(), after)


def _check_out(bundle: Path, out: Path) -> None:
    if bundle.exists() and out.resolve().exists() and out.resolve().samefile(bundle):
        raise SettingsError(
            f"--out {out} is the bundle itself. The old version would be lost, and with it the "
            "way back. Give a new folder."
        )
    check_destination(out)


def _check_size(dataset: Dataset, count: int, settings: FitSettings) -> None:
    if not count:
        raise DataError(
            f"{dataset.path} has no labelled image, and calibration needs some. Give --val as a "
            "server's export in which images are labelled, class folders, a CSV with a label "
            "column, or an .npz with `labels`."
        )
    option, needed = greatest_need(settings)
    if count < needed:
        raise DataError(
            f"The bundle's {option} needs at least {needed} labelled images, and {dataset.path} "
            f"has {count} that can be used. Label more: some hundreds are best."
        )


def _warn_of_another_model(sampling: Sampling, old: Manifest, bundle: Path) -> None:
    # In a repository, a model goes by the name of its folder.
    names = {old.name, *bundle.absolute().parts[-2:]}
    if sampling.model is not None and sampling.model not in names:
        log.warning(
            "The sample was drawn from the traffic of the model %r, and this bundle is named %r. "
            "Check that they belong together.",
            *(sampling.model, old.name),
        )


def _extractor(bundle: Bundle, device: str) -> FeatureExtractor:
    preprocessing = bundle.manifest.preprocessing
    engine = open_engine(bundle.backbone, device=device, threads=1)
    # The stored curvature is worth nothing beside features that come out differently here.
    check_engine(engine, bundle.reference_inputs, preprocessing.shape, preprocessing.normalisation)
    return FeatureExtractor.for_backbone(bundle.backbone, preprocessing, engine, default_cache())


def _provenance(old: Manifest, sampling: Sampling) -> dict[str, str]:
    """The server's verdict on a candidate reads `validation`, so it is never inherited."""
    provenance = {key: value for key, value in old.provenance.items() if key != "validation"}
    provenance |= {"laplace-serve": version("laplace-serve"), "recalibrated_from": old.version}
    return provenance if sampling.doubt else provenance | {"validation": "random sample"}
