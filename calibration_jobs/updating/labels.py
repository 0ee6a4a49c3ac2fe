"""The labelled images of an update: whose they are, and which of them are a random sample.

A server's export says both in its details.csv. Every label teaches, but only a random sample may
calibrate and certify.
"""

import copy
import shlex
from collections.abc import Sequence
from pathlib import Path, PurePath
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
from ..data.load import export_details, text_at_top
from ..data.tables import whole_number
from ..fitting.settings import classes_of, greatest_need

_MIN_LABELLED_SHARE = 0.8
_LISTED = 20

_HARM = "The new version's confidence and rates hold only for images like these."
_EXPORT = "Use the export of a server's random sample (serve --sample-rate)."
# Before exports had the column `random_sample`, this stood for all sources past the twentieth.
_MANY_SOURCES = "other"


class TooFewLabelsError(DataError):
    pass


class _SampleNote(BaseModel):
    model: str
    sampled: Annotated[int, Field(gt=0)]
    labelled: Annotated[int, Field(ge=0)]  # when it was exported, with the next
    none_of_these: Annotated[int, Field(ge=0)] = 0  # which the data leaves out


class Sampling(NamedTuple):
    model: str | None  # whose traffic was sampled, where a note says so
    doubt: str | None  # why the images may not be a random sample


_NO_NOTE = Sampling(
    None,
    f"Nothing shows that these are a random sample of the traffic. {_HARM} If they were picked "
    f"in any way, it is biased. {_EXPORT}",
)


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
        return self._need[1]

    @property
    def _need(self) -> tuple[str, int]:
        """Not that of --max-error: a head may well accept nothing yet."""
        return greatest_need(self.manifest.settings.model_copy(update={"max_error": None}))

    def check_size(self, count: int, which: str) -> None:
        if count < self.min_images:
            option, _, value = self._need[0].partition(" ")
            setting = f"{option.removeprefix('--').replace('-rate', ' rate')} of {value}"
            raise TooFewLabelsError(
                f"The bundle's {setting} needs at least {self.min_images} labelled images, and "
                f"{self.dataset.path} has {count} that {which}. Label more: some hundreds are best."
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
    all_classes = _with_new_classes(manifest.with_all_classes(), new_classes)
    table, name = export_details(dataset), checked_source(source)
    rows = [table.get(PurePath(each).name, {}) for each in dataset.names]
    sources = np.array([row.get("source", "") for row in rows])
    # Another source's new class is no reason to refuse.
    is_wanted = (sources == name) | (not (name and table))
    labels = _class_indices(dataset, all_classes, is_wanted, is_export=bool(table), teaches=teaches)
    has_class = (labels >= 0) | (~is_wanted & _has_label(dataset, all_classes))
    if not has_class.any():
        raise DataError(
            f"{dataset.path} has no labelled image. Give a server's export in which images are "
            "labelled, class folders, a CSV with a label column, or an .npz with `labels`."
        )
    first = next(iter(table.values()), {})
    is_of_no_class = _marked(rows, "none_of_these") & ~has_class
    is_labelled = has_class | is_of_no_class
    sampling = judge_sampling(dataset, int(is_labelled.sum()))
    # With no note, an export is of images that were kept for a reason.
    is_sampled = np.full(len(dataset), not (table and sampling == _NO_NOTE))
    doubt = None if sampling == _NO_NOTE and (teaches or table) else sampling.doubt
    if table:
        present, marks_sample = sorted(set(sources[has_class].tolist())), "random_sample" in first
        if source is None and (marks_sample or present != [_MANY_SOURCES]):
            name = _only_source(present)
        if name and name not in present:
            raise DataError(
                f"{dataset.path} has no labelled image of the source {name!r}, only of "
                f"{', '.join(map(repr, present[:10]))}. Give one of those as --source, or label "
                "images of this one."
            )
        labels = np.where((sources == name) | (not name), labels, -1)
        is_sampled = _marked(rows, "random_sample") if marks_sample else is_sampled
        is_sampled &= (sources == name) if name else ~np.isin(sources, list(manifest.heads))
        if marks_sample and (count := int((is_sampled & is_labelled).sum())):
            affected = set() if name else {*present} - {*manifest.heads}
            doubt = _export_bias(sources[is_sampled].tolist(), count, affected)
    if name == _MANY_SOURCES:
        raise SettingsError(
            f"The source {name!r} cannot have a head: in a server's metrics, that name stands for "
            "all sources with no series of their own. Give this camera or client another name."
        )
    if unused := int((labels < 0).sum() - is_of_no_class.sum()):
        log.warning("Left out %d image(s) with no label, or of another source", unused)
    _warn_of_another_model(sampling.model or first.get("model"), manifest, bundle)

    _check_all_are_labelled(new_classes, dataset, all_classes, labels)
    head = manifest.for_source(name)
    count = max(len(head.classes), int(labels.max()) + 1, len(manifest.classes) * teaches)
    if count > len(head.classes) and not teaches:
        raise DataError(
            f"{dataset.path} has the class {all_classes.classes[count - 1]!r}, which this head has "
            "not learnt. Teach it with `laplace-serve update`."
        )
    first_added = len(head.classes) - len(head.added_classes)
    is_export = bool(table or sampling.model)
    head = head.with_added_classes(all_classes.classes[first_added:count])
    labelled = Labelled(dataset, name, head, labels, is_of_no_class, is_sampled, doubt, is_export)
    labelled.check_size(int((labels >= 0).sum()), "can be used")
    return labelled


def labelled_sources(
    export: Dataset, manifest: Manifest, new_classes: Sequence[str]
) -> dict[str, list[str]]:
    """Each source that has labels, with those of `new_classes` that they name."""
    all_classes = _with_new_classes(manifest.with_all_classes(), new_classes)
    has_label = _has_label(export, all_classes)
    labels = _class_indices(export, all_classes, has_label, is_export=True, teaches=True)
    _check_all_are_labelled(new_classes, export, all_classes, labels)
    table = export_details(export)
    sources = np.array([table[name]["source"] for name in export.names])
    return {
        source: _those_labelled(new_classes, all_classes, labels[sources == source])
        for source in sorted(set(sources[labels >= 0].tolist()))
    }


def judge_sampling(dataset: Dataset, labelled: int) -> Sampling:
    """`labelled` counts the images of `dataset` that have a label."""
    try:
        text = text_at_top(dataset, SAMPLE_NOTE)
        note = None if text is None else _SampleNote.model_validate_json(text)
    except (DataError, ValidationError) as error:
        # The labels are still good, so this costs only the claim that they are a fair sample.
        return Sampling(None, _unreadable_note(error))
    if note and note.none_of_these:
        log.warning(
            "This export leaves out %d sampled image(s) of no class, so the error budget does not "
            "cover such images. The export with kept_for=any&feedback=given has them.",
            note.none_of_these,
        )
    return _NO_NOTE if note is None else Sampling(note.model, _bias(note, labelled))


def _export_bias(sampled: list[str], labelled: int, affected: set[str]) -> str | None:
    """`sampled` has each sampled image's source, and `affected` those that the head answers."""
    if left_out := affected - {*sampled}:
        return (
            f"The random sample has no label of the source {min(left_out)!r}, whose answers "
            f"change too. {_HARM} Give --source, or label the sample of all sources."
        )
    return _bias(_SampleNote(model="", sampled=len(sampled), labelled=labelled), labelled)


def _bias(note: _SampleNote, labelled: int) -> str | None:
    labelled += note.none_of_these
    if labelled > note.sampled:
        return (
            f"The data is no longer a random sample: {labelled} images are labelled, and its "
            f"{SAMPLE_NOTE} says that only {note.sampled} were drawn. {_HARM} Export it again."
        )
    if labelled / note.sampled >= _MIN_LABELLED_SHARE:
        return None
    if labelled < note.labelled:
        return (
            f"The data is no longer a random sample: {note.labelled - labelled} of its labelled "
            f"images were taken out after the export. {_HARM} Use the whole export."
        )
    return (
        f"Only {labelled} of the {note.sampled} images of the random sample are labelled. "
        "People skip the hard ones, so these are probably biased and make the new version "
        f"too confident. Label at least {_MIN_LABELLED_SHARE:.0%}, and export again."
    )


def _unreadable_note(error: DataError | ValidationError) -> str:
    cause = "it is no readable text"
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
    return (
        f"The {SAMPLE_NOTE} of the data cannot be used ({cause}), so nothing shows that it is a "
        f"random sample. {_HARM} Export it again."
    )


def _has_label(dataset: Dataset, all_classes: Manifest) -> Bools:
    gaps = {None, *gap_labels(dataset, classes_of(all_classes))}
    return np.array([each not in gaps for each in dataset.labels or [None] * len(dataset)], bool)


def _class_indices(
    dataset: Dataset, all_classes: Manifest, is_wanted: Bools, *, is_export: bool, teaches: bool
) -> Ints:
    classes = classes_of(all_classes)
    finder, cells = ClassFinder(classes), list(dataset.labels or ())
    if is_export and cells:
        is_wanted = is_wanted & _has_label(dataset, all_classes)
        cells = [cell if wanted else None for cell, wanted in zip(cells, is_wanted, strict=True)]
    named = set(cells) - gap_labels(dataset, classes)
    unnamed = sorted(cell for cell in named if cell is not None and not finder.find(cell))
    numbers = range(-1, len(classes.names))
    unknown = [cell for cell in unnamed if whole_number(cell) not in numbers]
    options = shlex.join(word for each in unknown[:_LISTED] for word in ("--new-class", each))
    remedy = f"add {options or '--new-class NAME'}" if teaches else "use `laplace-serve update`"
    if is_export and cells:
        if unknown:  # The server has checked them, so each was named on purpose.
            raise DataError(
                f"{dataset.path} has labels of {', '.join(map(repr, unknown[:_LISTED]))}, which "
                f"the model lacks. Correct those labels, or to teach them {remedy}"
            )
        if unnamed:  # An export that gives indices still names the classes that had none.
            added = {cell: at for cell in set(cells) if cell for at in finder.find(cell)}
            first_added = len(classes.names) - len(all_classes.added_classes)
            cells = [str(added[c]) if c in added and added[c] >= first_added else c for c in cells]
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
    """One that it has already is left as it is, so that a command can be run again."""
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


def _marked(rows: list[dict[str, str]], column: str) -> Bools:
    return np.array([row.get(column, "").lower() == "true" for row in rows])


def _only_source(present: list[str]) -> str:
    if len(present) > 1 or not present[0]:
        return UNNAMED
    name = checked_source(present[0])
    log.info("All the labels are from the source %r, so only its answers change", name)
    return name
