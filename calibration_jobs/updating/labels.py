"""The labelled images of an update: whose they are, and which of them are a random sample.

A server's export says both in its details.csv. Every label teaches, but only a random sample may
calibrate and certify.
"""

import copy
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from ...models.base.arguments import UNNAMED, checked_source
from ...models.base.backbone import Bools, Ints
from ...models.base.errors import DataError, SettingsError
from ...models.bundle.manifest import Manifest
from ..base.progress import log
from ..data.class_lists import ClassList
from ..data.dataset import Dataset
from ..data.files import SAMPLE_NOTE
from ..data.labels import ClassFinder, class_indices, gap_labels
from ..data.load import ExportDetails, text_at_top
from ..data.tables import whole_number
from ..fitting.settings import classes_of, greatest_need

_MIN_LABELLED_SHARE = 0.8
_LISTED = 20

_HARM = "The new version's confidence and rates hold only for images like these."
_NO_NOTE = (
    f"Nothing shows that these are a random sample of the traffic. {_HARM} If they were picked "
    "in any way, it is biased. Use the export of a server's random sample (serve --sample-rate)."
)
# Before exports had the column `random_sample`, this stood for all sources past the twentieth.
_MANY_SOURCES = "other"
_NO_HEAD = (
    f"The source {_MANY_SOURCES!r} cannot have a head: in a server's metrics, that name stands for "
    "all sources with no series of their own. Give this camera or client another name."
)


class TooFewLabelsError(DataError):
    pass


class _SampleNote(BaseModel):
    model: str
    sampled: Annotated[int, Field(gt=0)]
    none_of_these: Annotated[int, Field(ge=0)] = 0  # which the data leaves out


class Sampling(NamedTuple):
    """What a sample.json shows."""

    model: str | None  # whose traffic was sampled
    doubt: str | None  # why the images may not be a random sample


class Labelled(NamedTuple):
    """The arrays have a row for each image of `dataset`."""

    dataset: Dataset
    source: str  # whose head is to change; none for the bundle's own
    manifest: Manifest  # that head's, with the classes that it is to have
    labels: Ints  # -1 for an image with none, of no class, or of another source
    is_of_no_class: Bools
    is_sampled: Bools  # at random, from the traffic of that head
    doubt: str | None  # why those may not be a random sample after all
    is_export: bool

    @property
    def min_images(self) -> int:
        """Not that of --max-error: a head may well accept nothing yet."""
        return greatest_need(self.manifest.settings.model_copy(update={"max_error": None}))[1]

    def check_size(self, count: int, which: str) -> None:
        if count < self.min_images:
            raise TooFewLabelsError(
                f"For its false-flag rate and coverage, the bundle needs at least "
                f"{self.min_images} labelled images, and {self.dataset.path} has {count} that "
                f"{which}. Label more: some hundreds are best."
            )


def read_labels(
    dataset: Dataset,
    manifest: Manifest,
    bundle: Path,
    source: str | None,
    new_classes: Sequence[str],
    *,
    teaches: bool,
) -> Labelled:
    """Refuses all that it can before the long work. With no `source`, an export may name one."""
    details, all_classes = ExportDetails(dataset), _with_new_classes(manifest, new_classes)
    has_label = _has_label(dataset, all_classes)
    if not has_label.any():
        raise DataError(
            dataset.label_fault
            or f"{dataset.path} has no labelled image. Give a server's export in which images are "
            "labelled, class folders, a CSV with a label column, or an .npz with `labels`."
        )

    # Whose they are. Another source's labels are not read: its new class is no reason to refuse.
    name = _choose_source(dataset, details, has_label, source)
    is_own = details.sources == name if name and details.is_export else np.ones(len(dataset), bool)
    labels = _class_indices(dataset, all_classes, details, is_own & has_label, teaches=teaches)
    _check_all_are_labelled(new_classes, dataset, all_classes, labels)
    has_class = np.where(is_own, labels >= 0, has_label)
    is_of_no_class = details.marked("none_of_these") & ~has_class
    if unused := int(((labels < 0) & ~is_of_no_class).sum()):
        log.warning("Left out %d image(s) with no label, or of another source", unused)

    # Which are a random sample of the traffic that the head answers.
    is_labelled = has_class | is_of_no_class
    note = judge_sampling(dataset, int(is_labelled.sum()))
    model, doubt = note or (None, None)
    if details.is_export:
        answered = is_own if name else ~np.isin(details.sources, list(manifest.heads))
        # With neither marks nor a note, the images were kept for a reason.
        drawn = details.marked("random_sample") if details.marks_sample else note is not None
        is_sampled = answered & drawn
        if details.marks_sample and (count := int((is_sampled & is_labelled).sum())):
            affected = details.sources[answered & has_class]
            doubt = _export_bias(details.sources[is_sampled].tolist(), count, affected.tolist())
    else:
        is_sampled = is_own
        if note is None and not teaches:  # `update` takes such data for a random sample.
            doubt = _NO_NOTE
    _warn_of_another_model(model or details.model, manifest, bundle)

    head = manifest.for_source(name)
    count = max(len(head.classes), int(labels.max()) + 1, len(manifest.classes) * teaches)
    if count > len(head.classes) and not teaches:
        raise DataError(
            f"{dataset.path} has the class {all_classes.classes[count - 1]!r}, which this head has "
            "not learnt. Teach it with `laplace-serve update`."
        )
    first_added = len(head.classes) - len(head.added_classes)
    head = head.with_added_classes(all_classes.classes[first_added:count])
    is_export = details.is_export or bool(model)
    labelled = Labelled(dataset, name, head, labels, is_of_no_class, is_sampled, doubt, is_export)
    labelled.check_size(int((labels >= 0).sum()), "can be used")
    return labelled


def sources_to_update(
    export: Dataset, manifest: Manifest, new_classes: Sequence[str]
) -> dict[str, list[str]]:
    """Each source that is to learn from its own labels, with those of `new_classes` among them."""
    details, all_classes = ExportDetails(export), _with_new_classes(manifest, new_classes)
    has_label = _has_label(export, all_classes)
    labels = _class_indices(export, all_classes, details, has_label, teaches=True)
    _check_all_are_labelled(new_classes, export, all_classes, labels)
    sources = set(details.sources[labels >= 0].tolist())
    if not sources:
        raise DataError(
            f'All the labels in {export.path} are "none of these", which teaches nothing. '
            "Label images with their classes, or name a new class."
        )
    if len(sources) > 1:
        log.info(
            "The labels are from %d sources. Each is updated by its own labels, and no other "
            "source's answers change",
            len(sources),
        )
        if UNNAMED in sources:
            log.warning(
                "The labels of images with no source are left out: they would change every source "
                "that has no head of its own. To do that, give --source ''."
            )
        if _MANY_SOURCES in sources:
            log.warning("%s", _NO_HEAD)
        sources -= {UNNAMED, _MANY_SOURCES}
    return {
        source: _those_labelled(new_classes, all_classes, labels[details.sources == source])
        for source in sorted(sources)
    }


def judge_sampling(dataset: Dataset, labelled: int) -> Sampling | None:
    """None with no sample.json. `labelled` counts the images of `dataset` that have a label."""
    try:
        if (text := text_at_top(dataset, SAMPLE_NOTE)) is None:
            return None
        note = _SampleNote.model_validate_json(text)
    except (DataError, ValidationError):
        # The labels are still good, so this costs only the claim that they are a fair sample.
        return Sampling(
            None,
            f"The {SAMPLE_NOTE} of the data is not as a server wrote it, so nothing shows that it "
            f"is a random sample. {_HARM} Export it again.",
        )
    if note.none_of_these:
        log.warning(
            "This export leaves out %d sampled image(s) of no class, so the error budget does not "
            "cover such images. The export with kept_for=any&feedback=given has them.",
            note.none_of_these,
        )
    return Sampling(note.model, _bias(labelled + note.none_of_these, note.sampled))


def _choose_source(
    dataset: Dataset, details: ExportDetails, has_label: Bools, source: str | None
) -> str:
    name, present = checked_source(source), sorted(set(details.sources[has_label].tolist()))
    is_pooled = present == [_MANY_SOURCES] and not details.marks_sample
    if source is None and len(present) == 1 and present[0] and not is_pooled:
        name = checked_source(present[0])
        log.info("All the labels are from the source %r, so only its answers change", name)
    if name and details.is_export and name not in present:
        raise DataError(
            f"{dataset.path} has no labelled image of the source {name!r}, only of "
            f"{', '.join(map(repr, present[:10]))}. Give one of those as --source, or label "
            "images of this one."
        )
    if name == _MANY_SOURCES:
        raise SettingsError(_NO_HEAD)
    return name


def _export_bias(sampled: list[str], labelled: int, affected: list[str]) -> str | None:
    """`sampled` has each sampled image's source, and `affected` those that the head answers."""
    if left_out := set(affected) - set(sampled):
        return (
            f"The random sample has no label of the source {min(left_out)!r}, whose answers "
            f"change too. {_HARM} Give --source, or label the sample of all sources."
        )
    return _bias(labelled, len(sampled))


def _bias(labelled: int, sampled: int) -> str | None:
    if labelled > sampled:
        return (
            f"The data is no longer a random sample: {labelled} images are labelled, and its "
            f"{SAMPLE_NOTE} says that only {sampled} were drawn. {_HARM} Export it again."
        )
    if labelled / sampled < _MIN_LABELLED_SHARE:
        return (
            f"Only {labelled} of the {sampled} images of the random sample are here and labelled. "
            "People skip the hard ones, so these are probably biased and make the new version "
            f"too confident. Label at least {_MIN_LABELLED_SHARE:.0%}, and use the whole export."
        )
    return None


def _has_label(dataset: Dataset, all_classes: Manifest) -> Bools:
    gaps = {None, *gap_labels(dataset, classes_of(all_classes))}
    return np.array([each not in gaps for each in dataset.labels or [None] * len(dataset)], bool)


def _class_indices(
    dataset: Dataset,
    all_classes: Manifest,
    details: ExportDetails,
    is_wanted: Bools,
    *,
    teaches: bool,
) -> Ints:
    classes = classes_of(all_classes)
    pairs = zip(dataset.labels or [None] * len(dataset), is_wanted, strict=True)
    cells, finder = [cell if wanted else None for cell, wanted in pairs], ClassFinder(classes)
    found = {cell: finder.find(cell) for cell in set(cells) if cell is not None}
    unnamed = sorted(cell for cell, indices in found.items() if not indices)
    unknown = [cell for cell in unnamed if whole_number(cell) not in range(-1, len(classes.names))]
    options = shlex.join(word for each in unknown[:_LISTED] for word in ("--new-class", each))
    remedy = f"add {options or '--new-class NAME'}" if teaches else "use `laplace-serve update`"
    if details.is_export:
        if unknown:  # The server has checked them, so each was named on purpose.
            raise DataError(
                f"{dataset.path} has labels of {', '.join(map(repr, unknown[:_LISTED]))}, which "
                f"the model lacks. Correct those labels, or to teach them {remedy}"
            )
        if unnamed:  # An export that gives indices still names the classes that had none.
            first_added = len(classes.names) - len(all_classes.added_classes)
            added = {
                cell: str(at[-1]) for cell, at in found.items() if at and at[-1] >= first_added
            }
            cells = [cell and added.get(cell, cell) for cell in cells]
        dataset = copy.copy(dataset)
        dataset.labels = cells
    return class_indices(dataset, classes, f"to teach a new class {remedy}")


def _those_labelled(names: Sequence[str], all_classes: Manifest, labels: Ints) -> list[str]:
    finder = ClassFinder(classes_of(all_classes))
    return [name for name in names if np.isin(finder.find(name.strip()), labels).any()]


def _check_all_are_labelled(
    names: Sequence[str], dataset: Dataset, all_classes: Manifest, labels: Ints
) -> None:
    if missing := set(names) - set(_those_labelled(names, all_classes, labels)):
        raise DataError(
            f"No image in {dataset.path} is labelled {min(missing)!r}, so --new-class cannot teach "
            "it. Check its spelling, or label some images with it."
        )


def _with_new_classes(manifest: Manifest, names: Sequence[str]) -> Manifest:
    """Beside those of all heads. One that it has is left as it is, so a command can run again."""
    manifest = manifest.with_all_classes()
    for name in map(str.strip, names):
        if not (name and name.isprintable()):
            raise SettingsError(
                f"--new-class {name!r} is no name. Give the one that the labels use."
            )
        if not ClassFinder(ClassList(manifest.classes)).has_name(name):
            manifest = manifest.with_added_classes((*manifest.added_classes, name))
    return manifest


def _warn_of_another_model(model: str | None, manifest: Manifest, bundle: Path) -> None:
    # In a repository, a model goes by the name of its folder.
    if model and model not in {manifest.name, *bundle.absolute().parts[-2:]}:
        log.warning(
            "The images are from the traffic of the model %r, and this bundle is named %r. "
            "Check that they belong together.",
            *(model, manifest.name),
        )
