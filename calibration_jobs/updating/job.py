"""The steps from a bundle and labelled images to a new version with the same network.

1. List the images, and settle whose they are and which are a random sample (`labels`).
2. Run the bundle's network on them.
3. Teach the last layer (`teaching`), also from the labels of earlier updates (`remembered`).
   `recalibrate` leaves this step out.
4. Calibrate as `fit` does, with each image judged by a layer that it has not taught.
5. Compare the two heads (`comparison`), warn (`advice`), and write the bundle.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...models.base.arguments import check_types
from ...models.base.backbone import Activations, Bools, Floats, Ints
from ...models.base.errors import SettingsError
from ...models.bundle.bundle import Bundle, check_destination, read_bundle, write_bundle
from ...models.bundle.load_check import check_engine
from ...models.bundle.manifest import FitSettings, Manifest, Updated
from ...models.comparison import TrialResult
from ...models.engines import open_engine
from ...models.head.update import Trial, same_pictures
from ..base.options import PathLike, within_cpu_quota
from ..base.progress import log, shown_in_notebook
from ..base.rows import Folds, LabelledRows, concatenate
from ..data.load import Data, open_data
from ..fitting.calibration import FittedHead, calibrate
from ..fitting.decision import Ranking
from ..fitting.features import FeatureExtractor, default_cache
from ..fitting.spoiled_copies import CopyPlan, run_spoiled
from ..fitting.statistics import stored_statistics
from ..fitting.tuning import Likelihood
from ..sources.transforms import check_own_transforms
from . import report
from .comparison import (
    FOLDS,
    Answers,
    Figures,
    answers_of,
    cross_fit,
    draw_folds,
    find_copies,
    have_changed,
    judged,
    thumbnails,
    trial_of,
)
from .labels import Labelled, Remembered, TooFewLabelsError, read_labels, recall, remember
from .report import Table, as_html, describe
from .teaching import NO_FOLD, Examples, Lesson, shows_gain, teach

_OFFSETS_BY_CHANCE = 0.05
# In place of the fit set's size, so that the time of an update follows its labels.
_FIT_IMAGES_A_LABEL = 5


@dataclass(frozen=True, repr=False)
class Recalibration:
    manifest: Manifest  # of the new version, for `source`; its `validation` has the warnings
    before: Figures
    after: Figures | None  # on held-out images; None if there are too few to hold any out
    source: str | None  # whose head changed; None for the bundle's own
    trial: Trial  # the answers behind `before` and `after`
    # Numbers of further labels, and about the share that each would let it accept.
    forecast: list[tuple[int, float]]
    verdict: TrialResult | None  # what is worse, if `after` is known

    def describe(self) -> list[Table | str]:
        """Before and after, as the command prints them."""
        blocks = list(describe(self.manifest, self.before, self.after, self.trial, self.verdict))
        forecast = "\n".join(
            f"With {more} more labels of the random sample, it would accept about {share:.0%}."
            for more, share in self.forecast
        )
        return [*blocks, forecast] if forecast else blocks

    def __repr__(self) -> str:
        after = f"{self.after.accuracy:.1%}" if self.after else "unknown"
        source = f" for {self.source!r}" if self.source else ""
        return (
            f"<{type(self).__name__} {self.manifest.name} {self.manifest.version}{source}: "
            f"accuracy {self.before.accuracy:.1%} before, {after} after>"
        )

    def _repr_html_(self) -> str:
        return as_html([repr(self)[1:-1], *self.describe()])


@dataclass(frozen=True, repr=False)
class Update(Recalibration):
    learnt: bool  # False if the labels showed no gain, and so only calibrated


@check_types
@within_cpu_quota()
@shown_in_notebook()
def update(
    bundle: PathLike,
    labels: Data,
    *,
    out: PathLike,
    source: str | None = None,
    new_classes: Sequence[str] = (),
    device: str = "auto",
) -> Update:
    """Teach `bundle`'s last layer from the labelled images `labels`, and write the result to `out`.

    With `source`, or an export of one source, only that source's answers change. `new_classes`
    names the classes in `labels` that the model lacks. Raises LaplaceServeError on bad input.
    """
    whole, dataset = _open(Path(bundle), Path(out)), open_data(labels, "labels", export=True)
    names = [new_classes] if isinstance(new_classes, str) else list(map(str, new_classes))
    labelled = read_labels(dataset, whole.manifest, Path(bundle), source, names, teaches=True)
    return run(whole, labelled, open_extractor(whole, device), Path(out), teaches=True)


@check_types
@within_cpu_quota()
@shown_in_notebook()
def recalibrate(
    bundle: PathLike, val: Data, *, out: PathLike, source: str | None = None, device: str = "auto"
) -> Recalibration:
    """`update` with the last layer held still, so that every label stays as it is.

    Raises LaplaceServeError on bad input.
    """
    whole, dataset = _open(Path(bundle), Path(out)), open_data(val, "val", export=True)
    labelled = read_labels(dataset, whole.manifest, Path(bundle), source, [], teaches=False)
    return run(whole, labelled, open_extractor(whole, device), Path(out), teaches=False)


class _Images(NamedTuple):
    """Labelled images that the network has run on."""

    positions: Ints  # in the data set
    examples: LabelledRows
    firsts: Ints  # the same number for near copies
    folds: Ints
    is_new: Bools  # It has not taught the old head.

    @property
    def pixels(self) -> Floats:
        assert self.examples.pixels is not None
        return self.examples.pixels

    def select(self, rows: Bools) -> "_Images":
        positions, examples, firsts, folds, is_new = self
        return _Images(
            positions[rows], examples.select(rows), firsts[rows], folds[rows], is_new[rows]
        )


class _Taught(NamedTuple):
    lesson: Lesson | None  # None if it showed no gain
    remembered: Remembered  # for the next update of this head
    pixels: Floats  # of all that taught, with those of the bundle's own head


def run(
    whole: Bundle, labelled: Labelled, extractor: FeatureExtractor, out: Path, *, teaches: bool
) -> Update:
    # 2. Features.
    old = whole.for_source(labelled.source)
    check_own_transforms(old.manifest.preprocessing, [labelled.dataset])
    images, of_no_class = _extract(extractor, labelled, old)

    # 3. The layer.
    taught = _teach(whole, labelled, images) if teaches else None
    lesson = taught and taught.lesson
    if lesson:
        models = [each.applied_to(old.head.fit) for each in lesson.without_each_fold]
        images = images._replace(
            examples=images.examples._replace(folds=Folds(images.folds, models))
        )
    else:
        images = images.select(images.is_new)
        labelled.check_size(len(images.positions), "have not taught this head already")

    # 4. The calibration.
    is_drawn = labelled.is_drawn[images.positions]
    is_random = bool(is_drawn.sum() >= labelled.fewest)
    images = images.select(is_drawn | (not is_random))
    result, settings, crossed = _calibrate(old, labelled, extractor, images, lesson)
    rate, sets = settings.false_flag_rate, [images.examples, *of_no_class]
    after = concatenate([answers_of(result.head, each, rate) for each in sets])
    # Near copies are one draw, and an image of no class is an error if it is accepted.
    firsts = np.append(images.firsts, -1 - np.arange(len(after.labels) - len(images.firsts)))
    draws = after.select(np.unique(firsts, return_index=True)[1][: None if is_random else 0])
    ranking = Ranking.of(draws.confidence, draws.correct, draws.flagged)
    result = result.certified_by(ranking, settings)

    # 5. Before and after. The old head has an unfair lead on images that taught it.
    before = concatenate([answers_of(old.head, each._replace(folds=None), rate) for each in sets])
    after = after.as_held_out(crossed, result.head)
    is_new = np.append(images.is_new, np.ones(len(firsts) - len(images.firsts), bool))
    is_fair = bool(is_new.sum() >= labelled.fewest)
    before, after = (each.select(is_new | (not is_fair)) for each in (before, after))
    figures = after.figures() if lesson or crossed else None
    warnings = (
        *report.label_warnings(labelled, before, images.examples.labels, is_random, is_fair),
        *report.lost_flag_warnings(old.manifest, before.flagged, after.flagged),
        *report.poor_calibration_warnings(figures),
        *report.head_warnings(result, old.manifest.settings, settings, is_random),
    )
    for warning in warnings:
        log.warning("%s", warning)

    trial, updated = trial_of(before, after), old.manifest.updated
    head = replace(
        result.head, trial=figures and trial, update=old.head.update, taught=old.head.taught
    )
    if taught and lesson:
        head = replace(head, update=lesson.update, taught=taught.pixels)
        updated = Updated(
            labels=len(taught.pixels),
            temperature=whole.manifest.network_temperature,
            **lesson.strength._asdict(),
        )
    head = replace(head, before_update=head.update and old.head.fit)
    changes = {
        "created": datetime.now(UTC),
        "provenance": _provenance(old.manifest, is_random and not labelled.doubt, taught),
        "settings": settings,
        "fitted": result.fitted,
        "validation": result.held_out.record(old.manifest.validation.fit_images, rate, warnings),
        "accuracy_estimator": result.estimator,
        "updated": updated,
        "previous_head": old.manifest.version_of_head(),
    }
    new = whole.with_head(labelled.source, labelled.manifest.model_copy(update=changes), head)
    if taught:
        new = replace(new, examples=remember(whole, labelled.source, taught.remembered))
    manifest = write_bundle(new, out)
    return Update(
        manifest=manifest.for_source(labelled.source) if labelled.source else manifest,
        before=before.figures(),
        after=figures,
        source=labelled.source or None,
        trial=trial,
        verdict=figures and judged(trial, before, old, manifest.for_source(labelled.source)),
        forecast=report.forecast(ranking, settings.max_error),
        learnt=bool(lesson),
    )


def _open(bundle: Path, out: Path) -> Bundle:
    opened = read_bundle(bundle)
    if bundle.exists() and out.resolve().exists() and out.resolve().samefile(bundle):
        raise SettingsError(
            f"--out {out} is the bundle itself. The old version would be lost, and with it the "
            "way back. Give a new folder."
        )
    check_destination(out)
    return opened


def open_extractor(bundle: Bundle, device: str) -> FeatureExtractor:
    preprocessing = bundle.manifest.preprocessing
    engine = open_engine(bundle.backbone, device=device, threads=1)
    # The stored curvature is worth nothing beside features that come out differently here.
    check_engine(engine, bundle.reference_inputs, preprocessing.shape, preprocessing.normalisation)
    return FeatureExtractor.for_backbone(bundle.backbone, preprocessing, engine, default_cache())


def _extract(
    extractor: FeatureExtractor, labelled: Labelled, old: Bundle
) -> tuple[_Images, list[LabelledRows]]:
    """The images with a class, and if there are any, the sampled ones that are of none."""
    found, groups = extractor.extract(labelled.dataset), labelled.dataset.groups
    labels = labelled.labels[found.indices]
    positions = found.indices[labels >= 0]
    labelled.check_size(len(positions), "can be read")
    examples = found.examples(labels, labels >= 0)
    assert examples.pixels is not None
    pictures = thumbnails(labelled.dataset, positions, extractor.preprocessing)
    groups = groups and [groups[int(at)] for at in positions]
    firsts = find_copies(examples.rows.load(), examples.labels, pictures, groups)
    if copies := len(firsts) - len(np.unique(firsts)):
        log.info("%d images are near copies of others or share their group", copies)
    is_new = np.ones(len(positions), bool)
    if old.head.taught is not None:
        is_new = same_pictures(examples.pixels, old.head.taught) < 0
    images = _Images(positions, examples, firsts, draw_folds(firsts, examples.labels), is_new)
    of_no_class = (labelled.is_of_no_class & labelled.is_drawn)[found.indices]
    return images, [found.examples(labels, of_no_class)] if of_no_class.any() else []


def _teach(whole: Bundle, labelled: Labelled, images: _Images) -> _Taught:
    if (count := len(np.unique(images.firsts))) < FOLDS:
        raise TooFewLabelsError(
            f"{labelled.dataset.path} holds only {count} different picture(s) or group(s), so "
            "nothing could show what they teach. Label images from other moments or objects."
        )
    old, labels = whole.for_source(labelled.source), images.examples.labels
    activations = images.examples.rows.load()
    own = Remembered(*activations, images.pixels, labels).and_those_of(
        recall(whole, labelled.source)
    )
    # A source's head also knows what the bundle's own has been taught.
    every = own.and_those_of(recall(whole, "") if labelled.source else None)
    # An earlier example stays out of the layer that judges its near copy.
    firsts = find_copies(Activations(every.features, every.stages), every.labels)[len(labels) :]
    earlier = np.append(images.folds, NO_FOLD)[np.minimum(firsts, len(labels))]
    examples = Examples(
        every.features, every.stages, every.labels, np.append(images.folds, earlier)
    )

    classes = len(labelled.manifest.classes)
    lesson = teach(old.head.fit, whole.manifest.network_temperature, examples, classes)
    if old.head.update is None and classes == len(old.manifest.classes):
        seen = answers_of(old.head, images.examples, old.manifest.settings.false_flag_rate)
        logits = old.head.layer.logits(activations.features), lesson.held_out_logits[: len(labels)]
        if not shows_gain(*logits, labels, images_changed=have_changed(old.head, seen)):
            log.info("The labels show no gain over the network's own layer, so it stays as it is")
            return _Taught(None, own, every.pixels)
    return _Taught(lesson, own, every.pixels)


def _calibrate(
    old: Bundle,
    labelled: Labelled,
    extractor: FeatureExtractor,
    images: _Images,
    lesson: Lesson | None,
) -> tuple[FittedHead, FitSettings, Answers | None]:
    """A head with no threshold yet, its settings, and its answers by cross-fitting."""
    statistics, settings = stored_statistics(old), old.manifest.settings
    rows, labels, *_ = images.examples
    changes: dict[str, object] = {}
    if lesson:
        layer, posterior, signals = lesson.update.applied_to(old.head.fit)
        statistics = replace(statistics, layer=layer, posterior=posterior, signals=signals)
        changes = {"link": "shared", "prior": "nll", "class_offsets": False}
        if layer.class_count > 2:
            changes |= {"decision_threshold": None, "max_far_confidence": None}
    elif not settings.class_offsets:
        logits = statistics.layer.logits(statistics.layer.inputs(rows.load()))
        changes = {"class_offsets": Likelihood(logits, labels).offsets_gain(_OFFSETS_BY_CHANCE) > 0}
    settings = settings.model_copy(update=changes)
    spoiled = None
    if settings.shift_aware:
        others = min(old.manifest.validation.fit_images, _FIT_IMAGES_A_LABEL * len(labels))
        plan = CopyPlan.draw(len(labels), others)
        spoiled = run_spoiled(extractor, labelled.dataset, images.positions, labels, plan)
    undecided = settings.model_copy(update={"max_error": None})

    def calibrated_on(kept: Bools) -> FittedHead:
        rows, labels, pixels, folds = images.examples.select(kept)
        copies = spoiled and spoiled.of_originals(kept)
        return calibrate(statistics, rows, labels, undecided, pixels, copies, folds)

    log.info("Calibrating on %d images", len(labels))
    result = calibrated_on(np.ones(len(labels), bool))
    crossed = cross_fit(
        lambda kept: calibrated_on(kept).head, images.examples, images.folds, undecided
    )
    return result, settings, crossed


def _provenance(old: Manifest, is_random_sample: bool, taught: _Taught | None) -> dict[str, str]:
    """The server's verdict on a candidate reads `validation`, so it is never inherited."""
    has_learnt = bool(taught and taught.lesson)
    outdated = ("validation", "update", "recalibrated_from", "updated_from")
    provenance = {key: value for key, value in old.provenance.items() if key not in outdated}
    provenance["laplace-serve"] = version("laplace-serve")
    provenance["updated_from" if has_learnt else "recalibrated_from"] = old.version
    if taught and not has_learnt:
        provenance["update"] = "no gain"
    return provenance | ({"validation": "random sample"} if is_random_sample else {})
