"""`update` and `recalibrate`: from a bundle and labelled images to a version with the same network.

Both list the images and settle whose they are (labels.py). `run` then has the steps:

1. Run the bundle's network on them, and deal them into folds.
2. Teach the last layer (teaching.py). `recalibrate` leaves this step out.
3. Calibrate as `fit` does, with each image judged by a layer that it has not taught.
4. Compare the two heads (comparison.py), and warn (report.py).
5. Write the bundle.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...models.base.backbone import Activations, Bools, Floats, Ints, concatenate, select
from ...models.base.errors import SettingsError
from ...models.bundle.bundle import Bundle, check_destination, read_bundle, write_bundle
from ...models.bundle.load_check import check_engine
from ...models.bundle.manifest import FitSettings, Manifest, Updated
from ...models.comparison import TrialResult
from ...models.engines import open_engine
from ...models.head.head import Head
from ...models.head.update import Model, Trial, same_pictures
from ..base.options import PathLike, public_job
from ..base.progress import Block, as_html, log
from ..base.rows import Folds, LabelledRows
from ..data.load import Data, open_data
from ..fitting.calibration import FittedHead, calibrate
from ..fitting.decision import Ranking
from ..fitting.features import FeatureExtractor, default_cache
from ..fitting.spoiled_copies import CopyPlan, run_spoiled
from ..fitting.statistics import FitSetStatistics, stored_statistics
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
from .labels import Labelled, TooFewLabelsError, read_labels
from .teaching import NO_FOLD, Examples, Lesson, Remembered, recall, remember, shows_gain, teach

_OFFSETS_BY_CHANCE = 0.05
# Bounds the spoiled copies, as the fit set's size does in a fit, so time follows the labels.
_FIT_IMAGES_A_LABEL = 5


@dataclass(frozen=True, repr=False)
class Recalibration:
    """What `recalibrate` wrote, and how that compares with the old version."""

    manifest: Manifest  # of the new version, for `source`; its `validation` has the warnings
    before: Figures
    after: Figures | None  # on held-out images; None if there are too few to hold any out
    source: str | None  # whose head changed; None for the bundle's own
    trial: Trial  # the answers behind `before` and `after`
    # Numbers of further labels, and about the share that each would let it accept.
    forecast: list[tuple[int, float]]
    verdict: TrialResult | None  # what is worse, if `after` is known

    def describe(self) -> list[Block]:
        """Before and after, as the command prints them.

        Returns:
            Sentences, and tables that have a `header` and `rows`.
        """
        blocks = list(
            report.describe(self.manifest, self.before, self.after, self.trial, self.verdict)
        )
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
    """What `update` wrote, and how that compares with the old version."""

    learnt: bool  # False if the labels showed no gain, and so only calibrated


class _Images(NamedTuple):
    """Labelled images that the network has run on."""

    positions: Ints  # in the data set
    examples: LabelledRows
    originals: Ints  # the same number for near copies
    folds: Ints
    is_new: Bools  # It has not taught the old head.
    # Sampled images that are of none of the classes. To accept one is an error.
    of_no_class: LabelledRows | None

    def select(self, rows: Bools) -> "_Images":
        positions, examples, originals, folds, is_new, of_no_class = self
        kept = positions[rows], examples.select(rows), originals[rows], folds[rows], is_new[rows]
        return _Images(*kept, of_no_class)

    def with_folds(self, models: list[Model] | None) -> "_Images":
        """With each image judged by its fold's model, or with None by the head's own."""
        folds = None if models is None else Folds(self.folds, models)
        return self._replace(examples=self.examples._replace(folds=folds))

    def answers(self, head: Head, false_flag_rate: float) -> Answers:
        """Those to the images of no class come last."""
        sets = filter(None, (self.examples, self.of_no_class))
        return concatenate([answers_of(head, each, false_flag_rate) for each in sets])


class _Taught(NamedTuple):
    lesson: Lesson | None  # None if it showed no gain
    remembered: Remembered  # for the next update of this head
    pixels: Floats  # of all that taught, with those of the bundle's own head


class _Calibrated(NamedTuple):
    result: FittedHead
    settings: FitSettings
    is_random: bool  # whether the images were a random sample, which alone can prove a threshold
    answers: Answers
    is_held_out: bool  # whether each of those was given without the image's own label


@public_job
def update(
    bundle: PathLike,
    labels: Data,
    *,
    out: PathLike,
    source: str | None = None,
    new_classes: Sequence[str] = (),
    device: str = "auto",
) -> Update:
    """Teach a bundle's last layer from labelled images, calibrate it, and write a new bundle.

    Args:
        bundle: The bundle's folder, which stays as it is.
        labels: A server's export, or any labelled data, which is then taken for a random sample.
        out: The new bundle's folder.
        source: The camera or client whose answers alone are to change. An export of one source
            names it.
        new_classes: The classes in `labels` that the model lacks.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        The new manifest, the figures before and after, and a verdict. A version that is worse, or
        can accept nothing yet, is written all the same.

    Raises:
        LaplaceServeError: An option, the bundle or the labels cannot be used, or there are too few.
    """
    whole, dataset = _open(Path(bundle), Path(out)), open_data(labels, "labels", export=True)
    names = [new_classes] if isinstance(new_classes, str) else list(map(str, new_classes))
    labelled = read_labels(dataset, whole.manifest, Path(bundle), source, names, teaches=True)
    return run(whole, labelled, open_extractor(whole, device), Path(out), teaches=True)


@public_job
def recalibrate(
    bundle: PathLike, val: Data, *, out: PathLike, source: str | None = None, device: str = "auto"
) -> Recalibration:
    """`update` with the last layer held still, so that every label stays as it is.

    Args:
        bundle: The bundle's folder, which stays as it is.
        val: A server's export, or labelled images that are a random sample of the traffic.
        out: The new bundle's folder.
        source: The camera or client whose answers alone are to change. An export of one source
            names it.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Returns:
        The new manifest, the figures before and after, and a verdict.

    Raises:
        LaplaceServeError: An option, the bundle or the labels cannot be used, or there are too few.
    """
    whole, dataset = _open(Path(bundle), Path(out)), open_data(val, "val", export=True)
    labelled = read_labels(dataset, whole.manifest, Path(bundle), source, [], teaches=False)
    return run(whole, labelled, open_extractor(whole, device), Path(out), teaches=False)


def run(
    whole: Bundle, labelled: Labelled, extractor: FeatureExtractor, out: Path, *, teaches: bool
) -> Update:
    """`whole` is the bundle with all its heads, of which that of `labelled.source` is replaced."""
    old = whole.for_source(labelled.source)  # with that head alone

    # 1. The activations, and the folds.
    images = _extract(extractor, labelled, old)

    # 2. The last layer. There is no lesson if it stays as it is.
    taught = _teach(whole, labelled, images) if teaches else None
    lesson = taught and taught.lesson

    # 3. The calibration.
    images, is_random = _choose_for_calibration(old, labelled, images, lesson)
    new = _calibrate(old, labelled, extractor, images, lesson, is_random)

    # 4. Before and after.
    before, after, is_fair = _compare(old, labelled, images, new)
    figures, trial = after.figures() if new.is_held_out else None, trial_of(before, after)
    warnings = (
        *report.label_warnings(labelled, before, images.examples.labels, is_random, is_fair),
        *report.lost_flag_warnings(old.manifest, before.flagged, after.flagged),
        *report.poor_calibration_warnings(figures),
        *report.head_warnings(new.result, old.manifest.settings, new.settings, is_random),
    )
    for warning in warnings:
        log.warning("%s", warning)

    # 5. The bundle.
    bundle = _new_bundle(whole, labelled, taught, new, figures and trial, warnings)
    manifest = write_bundle(bundle, out)
    of_source = manifest.for_source(labelled.source)
    return Update(
        manifest=of_source if labelled.source else manifest,
        before=before.figures(),
        after=figures,
        source=labelled.source or None,
        trial=trial,
        verdict=figures and judged(trial, before, old, of_source),
        forecast=report.forecast(new.result.held_out.ranking, new.settings.max_error),
        learnt=bool(lesson),
    )


def open_extractor(bundle: Bundle, device: str) -> FeatureExtractor:
    preprocessing = bundle.manifest.preprocessing
    engine = open_engine(bundle.backbone, device=device, threads=1)
    # The stored curvature is worth nothing beside features that come out differently here.
    check_engine(engine, bundle.reference_inputs, preprocessing.shape, preprocessing.normalisation)
    return FeatureExtractor.for_backbone(bundle.backbone, preprocessing, engine, default_cache())


def _open(bundle: Path, out: Path) -> Bundle:
    opened = read_bundle(bundle)
    if bundle.exists() and out.resolve().exists() and out.resolve().samefile(bundle):
        raise SettingsError(
            f"--out {out} is the bundle itself. The old version would be lost, and with it the "
            "way back. Give a new folder."
        )
    check_destination(out)
    return opened


def _extract(extractor: FeatureExtractor, labelled: Labelled, old: Bundle) -> _Images:
    check_own_transforms(old.manifest.preprocessing, [labelled.dataset])
    found, groups = extractor.extract(labelled.dataset), labelled.dataset.groups
    labels = labelled.labels[found.indices]
    positions = found.indices[labels >= 0]
    labelled.check_size(len(positions), "can be read")
    examples = found.examples(labels, labels >= 0)
    assert examples.pixels is not None
    pictures = thumbnails(labelled.dataset, positions, extractor.preprocessing)
    groups = groups and [groups[int(at)] for at in positions]
    originals = find_copies(examples.rows.load(), examples.labels, pictures, groups)
    if copies := len(originals) - len(np.unique(originals)):
        log.info("%d images are near copies of others or share their group", copies)
    is_new = np.ones(len(positions), bool)
    if old.head.taught is not None:
        is_new = same_pictures(examples.pixels, old.head.taught) < 0
    no_class = (labelled.is_of_no_class & labelled.is_sampled)[found.indices]
    of_no_class = found.examples(labels, no_class) if no_class.any() else None
    folds = draw_folds(originals, examples.labels)
    return _Images(positions, examples, originals, folds, is_new, of_no_class)


def _teach(whole: Bundle, labelled: Labelled, images: _Images) -> _Taught:
    if (count := len(np.unique(images.originals))) < FOLDS:
        raise TooFewLabelsError(
            f"{labelled.dataset.path} holds only {count} different picture(s) or group(s), so "
            "nothing could show what they teach. Label images from other moments or objects."
        )
    old, labels = whole.for_source(labelled.source), images.examples.labels
    activations, pixels = images.examples.rows.load(), images.examples.pixels
    assert pixels is not None
    own = Remembered(*activations, pixels, labels).merged_with(recall(whole, labelled.source))
    # A source's head also knows what the bundle's own has been taught.
    every = own.merged_with(recall(whole, "") if labelled.source else None)
    # An earlier example stays out of the layer that judges its near copy.
    originals = find_copies(Activations(every.features, every.stages), every.labels)[len(labels) :]
    earlier = np.append(images.folds, NO_FOLD)[np.minimum(originals, len(labels))]
    folds = np.append(images.folds, earlier)
    examples = Examples(every.features, every.stages, every.labels, folds)

    classes = len(labelled.manifest.classes)
    lesson = teach(old.head.fit, whole.manifest.network_temperature, examples, classes)
    if old.head.update is None and classes == len(old.manifest.classes):
        seen = answers_of(old.head, images.examples, old.manifest.settings.false_flag_rate)
        logits = old.head.layer.logits(activations.features), lesson.held_out_logits[: len(labels)]
        if not shows_gain(*logits, labels, images_changed=have_changed(old.head, seen)):
            log.info("The labels show no gain over the network's own layer, so it stays as it is")
            return _Taught(None, own, every.pixels)
    return _Taught(lesson, own, every.pixels)


def _choose_for_calibration(
    old: Bundle, labelled: Labelled, images: _Images, lesson: Lesson | None
) -> tuple[_Images, bool]:
    """The random sample if it is large enough, and whether it is."""
    if lesson:
        models = [each.applied_to(old.head.fit) for each in lesson.without_each_fold]
        images = images.with_folds(models)
    else:
        images = images.select(images.is_new)
        labelled.check_size(len(images.positions), "have not taught this head already")
    is_sampled = labelled.is_sampled[images.positions]
    if is_sampled.sum() < labelled.min_images:
        return images, False
    return images.select(is_sampled), True


def _calibrate(
    old: Bundle,
    labelled: Labelled,
    extractor: FeatureExtractor,
    images: _Images,
    lesson: Lesson | None,
    is_random: bool,
) -> _Calibrated:
    statistics, settings = _starting_point(old, images.examples, lesson)
    labels, spoiled = images.examples.labels, None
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

    # Only a random sample proves a threshold, and near copies are one draw of it.
    answers = images.answers(result.head, settings.false_flag_rate)
    originals = np.append(images.originals, -1 - np.arange(len(answers.labels) - len(labels)))
    draws = select(answers, np.unique(originals, return_index=True)[1] if is_random else slice(0))
    ranking = Ranking.of(draws.confidence, draws.correct, draws.flagged)
    result = result.certified_by(ranking, settings)
    answers = answers.as_held_out(crossed, result.head)
    return _Calibrated(result, settings, is_random, answers, bool(lesson or crossed))


def _starting_point(
    old: Bundle, examples: LabelledRows, lesson: Lesson | None
) -> tuple[FitSetStatistics, FitSettings]:
    """What stands in for the fit set, and the old settings as far as they suit the new head."""
    statistics, settings = stored_statistics(old), old.manifest.settings
    changes: dict[str, object] = {}
    if lesson:
        layer, posterior, signals = lesson.update.applied_to(old.head.fit)
        statistics = replace(statistics, layer=layer, posterior=posterior, signals=signals)
        changes = {"link": "shared", "prior": "nll", "class_offsets": False}
        if layer.class_count > 2:
            changes |= {"decision_threshold": None, "max_far_confidence": None}
    elif not settings.class_offsets:
        logits = statistics.layer.logits(statistics.layer.inputs(examples.rows.load()))
        gain = Likelihood(logits, examples.labels).offsets_gain(_OFFSETS_BY_CHANCE)
        changes = {"class_offsets": gain > 0}
    return statistics, settings.model_copy(update=changes)


def _compare(
    old: Bundle, labelled: Labelled, images: _Images, new: _Calibrated
) -> tuple[Answers, Answers, bool]:
    """Before, after, and whether that is fair. The old head has a lead on images that taught it."""
    before = images.with_folds(None).answers(old.head, new.settings.false_flag_rate)
    is_new = np.append(images.is_new, np.ones(len(before.labels) - len(images.is_new), bool))
    if is_new.sum() < labelled.min_images:
        return before, new.answers, False
    return select(before, is_new), select(new.answers, is_new), True


def _new_bundle(
    whole: Bundle,
    labelled: Labelled,
    taught: _Taught | None,
    new: _Calibrated,
    trial: Trial | None,
    warnings: tuple[str, ...],
) -> Bundle:
    old, result = whole.for_source(labelled.source), new.result
    head = replace(result.head, trial=trial, update=old.head.update, taught=old.head.taught)
    updated = old.manifest.updated
    if taught and taught.lesson:
        head = replace(head, update=taught.lesson.update, taught=taught.pixels)
        updated = Updated(
            labels=len(taught.pixels),
            temperature=whole.manifest.network_temperature,
            **taught.lesson.strength._asdict(),
        )
    head = replace(head, before_update=head.update and old.head.fit)
    fit_images, rate = old.manifest.validation.fit_images, new.settings.false_flag_rate
    changes = {
        "created": datetime.now(UTC),
        "provenance": _provenance(old.manifest, new.is_random and not labelled.doubt, taught),
        "settings": new.settings,
        "fitted": result.fitted,
        "validation": result.held_out.record(fit_images, rate, warnings),
        "accuracy_estimator": result.estimator,
        "updated": updated,
        "previous_head": old.manifest.version_of_head(),
    }
    bundle = whole.with_head(labelled.source, labelled.manifest.model_copy(update=changes), head)
    if taught is None:
        return bundle
    return replace(bundle, examples=remember(whole, labelled.source, taught.remembered))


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
