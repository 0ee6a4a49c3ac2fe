"""`update` and `recalibrate`: from a bundle and labelled images to a version with the same network.

Both list the images and settle whose they are (labels.py). `run` then has the steps:

1. Run the bundle's network on them, and deal them into folds (comparison.py).
2. Teach the last layer (teaching.py). `recalibrate` leaves this step out.
3. Calibrate as `fit` does, with each image judged by a layer that it has not taught. Do that again
   without each fold, for answers that have not seen their own label (`cross_fit`).
4. Compare the two heads (comparison.py), and warn (report.py).
5. Write the bundle.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...models.base.backbone import Activations, Bools, Ints, concatenate, select
from ...models.base.errors import SettingsError
from ...models.bundle.bundle import Bundle, check_destination, read_bundle, write_bundle
from ...models.bundle.load_check import check_engine
from ...models.bundle.manifest import FitSettings, Manifest, Updated
from ...models.comparison import judge_trial
from ...models.engines import open_engine
from ...models.head.head import Head
from ...models.head.update import Model, same_pictures
from ...models.io.files import expanded
from ..base.options import PathLike, public_job
from ..base.progress import log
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
    answers_of,
    cross_fit,
    draw_folds,
    find_copies,
    have_changed,
    thumbnails,
    trial_of,
)
from .labels import Labelled, TooFewLabelsError, read_labels
from .report import Recalibration, Update
from .teaching import NO_FOLD, Examples, Lesson, Remembered, recall, remember, shows_gain, teach

_OFFSETS_BY_CHANCE = 0.05
# Bounds the spoiled copies, as the fit set's size does in a fit, so time follows the labels.
_FIT_IMAGES_A_LABEL = 5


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

    def new_among(self, answers: Answers) -> Answers:
        """With as large a share of the images of no class, which would else outweigh the rest."""
        others = len(answers.labels) - len(self.is_new)
        is_kept = np.arange(others) < round(others * self.is_new.mean())
        return select(answers, np.append(self.is_new, is_kept))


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
    names = [new_classes] if isinstance(new_classes, str) else list(map(str, new_classes))
    whole, dataset = _open(bundle, out), open_data(labels, "labels", export=True)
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
    whole, dataset = _open(bundle, out), open_data(val, "val", export=True)
    labelled = read_labels(dataset, whole.manifest, Path(bundle), source, [], teaches=False)
    return run(whole, labelled, open_extractor(whole, device), Path(out), teaches=False)


def run(
    whole: Bundle, labelled: Labelled, extractor: FeatureExtractor, out: Path, *, teaches: bool
) -> Update:
    """`whole` is the bundle with all its heads, of which that of `labelled.source` is replaced."""
    old = whole.for_source(labelled.source)  # with that head alone

    # 1. The activations, and the folds.
    images = _extract(extractor, labelled, old)

    # 2. The last layer. There is no lesson if it stays as it is, but `whole` remembers the labels.
    whole, lesson, taught = _teach(whole, labelled, images) if teaches else (whole, None, None)

    # 3. The calibration. Only a random sample proves a threshold, so it is used if large enough.
    if lesson:
        models = [each.applied_to(old.head.fit) for each in lesson.without_each_fold]
        images = images.with_folds(models)
    else:
        images = images.select(images.is_new)
        labelled.check_size(len(images.positions), "have not taught this head already")
    is_sampled = labelled.is_sampled[images.positions]
    if is_random := bool(is_sampled.sum() >= labelled.min_images):
        images = images.select(is_sampled)
    new, after, is_held_out = _calibrate(old, labelled, extractor, images, lesson, is_random)

    # 4. Before and after. The old head has a lead on images that taught it, so those are left out.
    before = images.with_folds(None).answers(old.head, new.settings.false_flag_rate)
    if is_fair := bool(images.is_new.sum() >= labelled.min_images):
        before, after = images.new_among(before), images.new_among(after)
    figures, trial = after.figures() if is_held_out else None, trial_of(before, after)
    warnings = (
        *report.label_warnings(labelled, before, images.examples.labels, is_random, is_fair),
        *report.lost_flag_warnings(old.manifest, before.usual().flagged, after.usual().flagged),
        *report.poor_calibration_warnings(figures),
        *report.head_warnings(new, old.manifest.settings, is_random),
    )
    for warning in warnings:
        log.warning("%s", warning)

    # 5. The bundle. With no lesson, the head keeps what earlier ones taught it.
    provenance = _provenance(old.manifest, teaches, bool(lesson), is_random and not labelled.doubt)
    fields = new.manifest_fields(provenance, old.manifest.validation.fit_images, warnings)
    fields["previous_head"] = old.manifest.version_of_head()
    head = replace(
        new.head, trial=figures and trial, update=old.head.update, taught=old.head.taught
    )
    if lesson and taught:
        head = replace(head, update=lesson.update, taught=taught.pixels)
        temperature, strength = whole.manifest.network_temperature, lesson.strength._asdict()
        fields["updated"] = Updated(labels=len(taught.labels), temperature=temperature, **strength)
    head = replace(head, before_update=head.update and old.head.fit)
    bundle = whole.with_head(labelled.source, labelled.manifest.model_copy(update=fields), head)
    manifest = write_bundle(bundle, out)
    of_source = manifest.for_source(labelled.source)
    verdict = None
    if figures:
        held = have_changed(old.head, before)  # as on a server whose traffic is like these images
        verdict = judge_trial(trial, old.manifest, of_source, has_changed=held, is_stopped=held)
    return Update(
        manifest=of_source if labelled.source else manifest,
        before=before.figures(),
        after=figures,
        source=labelled.source or None,
        trial=trial,
        verdict=verdict,
        forecast=report.forecast(new.ranking, new.settings.max_error),
        learnt=bool(lesson),
    )


def open_extractor(bundle: Bundle, device: str) -> FeatureExtractor:
    preprocessing = bundle.manifest.preprocessing
    engine = open_engine(bundle.backbone, device=device, threads=1)
    # The stored curvature is worth nothing beside features that come out differently here.
    check_engine(engine, bundle.reference_inputs, preprocessing.shape, preprocessing.normalisation)
    return FeatureExtractor.for_backbone(bundle.backbone, preprocessing, engine, default_cache())


def _open(bundle: PathLike, out: PathLike) -> Bundle:
    bundle, out = expanded(bundle), expanded(out)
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


def _teach(
    whole: Bundle, labelled: Labelled, images: _Images
) -> tuple[Bundle, Lesson | None, Remembered]:
    """The bundle that remembers these images, the lesson if it gains, and all that taught it."""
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
            lesson = None
    return replace(whole, examples=remember(whole, labelled.source, own)), lesson, every


def _calibrate(
    old: Bundle,
    labelled: Labelled,
    extractor: FeatureExtractor,
    images: _Images,
    lesson: Lesson | None,
    is_random: bool,
) -> tuple[FittedHead, Answers, bool]:
    """The new head, its answers, and whether each was given without the image's own label."""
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

    # Near copies are one draw of the random sample.
    answers = images.answers(result.head, settings.false_flag_rate)
    originals = np.append(images.originals, -1 - np.arange(len(answers.labels) - len(labels)))
    draws = select(answers, np.unique(originals, return_index=True)[1] if is_random else slice(0))
    ranking = Ranking.of(draws.confidence, draws.correct, draws.flagged)
    result = result.certified_by(ranking, settings)
    return result, answers.as_held_out(crossed, result.head), bool(lesson or crossed)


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


def _provenance(old: Manifest, teaches: bool, has_learnt: bool, is_random: bool) -> dict[str, str]:
    """The server's verdict on a candidate reads `validation`, so it is never inherited."""
    outdated = ("validation", "update", "recalibrated_from", "updated_from")
    provenance = {key: value for key, value in old.provenance.items() if key not in outdated}
    provenance["updated_from" if has_learnt else "recalibrated_from"] = old.version
    if teaches and not has_learnt:
        provenance["update"] = "no gain"
    return provenance | ({"validation": "random sample"} if is_random else {})
