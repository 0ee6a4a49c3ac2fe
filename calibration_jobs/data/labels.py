"""From the labels of a data set to the classes of a model."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence, Set

import numpy as np

from ...models.base.errors import DataError
from .class_lists import WORDNET_ID, ClassList
from .dataset import MINUS_ONE_FAULT, UNLABELLED, Dataset
from .tables import GAP_WORDS, whole_number

_LISTED_LABELS = 5
_MINUS_ONE = "-1"
# The commands that read a bundle take the classes from it.
_CLASSES_OPTION = "`fit --classes FILE` (or `train --classes FILE`)"
_LIST_THEM = (
    "list the classes as the data names them, in the order of the model's outputs, with "
    f"{_CLASSES_OPTION}"
)


class ClassFinder:
    """Looks a label up among the classes, from the strictest spelling to the loosest."""

    def __init__(self, classes: ClassList) -> None:
        aliases = classes.aliases or [()] * len(classes.names)
        self._names = _lookup([name] for name in classes.names)
        self._ids = _lookup([plain_name(identifier)] for identifier in classes.ids or ())
        self._plain_names = _lookup([plain_name(name)] for name in classes.names)
        self._first_synonyms = _lookup(_synonyms(name)[:1] for name in classes.names)
        self._synonyms = _lookup(
            [*map(plain_name, others), *_synonyms(name)]
            for name, others in zip(classes.names, aliases, strict=True)
        )

    def by_id(self, label: str) -> list[int]:
        wordnet = WORDNET_ID.match(label)  # Also the start of "n02085620-Chihuahua".
        found = self._ids.get(plain_name(label), [])
        return found or (self._ids.get(plain_name(wordnet[0]), []) if wordnet else [])

    def has_name(self, label: str) -> bool:
        return plain_name(label) in self._plain_names

    def find(self, label: str) -> list[int]:
        """Every class that fits equally well."""
        plain = plain_name(label)
        return (
            self._names.get(label)
            or self._plain_names.get(plain)
            or self.by_id(label)
            or self._first_synonyms.get(plain)
            or self._synonyms.get(plain, [])
        )


def class_indices(dataset: Dataset, classes: ClassList, remedy: str = _LIST_THEM) -> np.ndarray:
    """The model's class for each item, or -1 for an item with no label.

    `remedy` is what else to do about a label that names no class.
    """
    if dataset.label_fault:
        raise DataError(dataset.label_fault)
    if dataset.labels is None:
        return np.full(len(dataset), UNLABELLED, np.int64)
    gaps = gap_labels(dataset, classes)
    labels = [each for each in dict.fromkeys(dataset.labels) if each and each not in gaps]
    if _MINUS_ONE in gaps and labels == ["1"] and len(classes.names) == 2:
        raise DataError(f"{dataset.path} {MINUS_ONE_FAULT}")
    numbers = dataset.label_numbers
    is_named = numbers is not None and dataset.class_names is not None
    if numbers is not None and is_named and _shares_numbering(dataset, classes):
        return numbers.copy()
    if is_named or not _are_numbers(labels):
        found = _by_name(dataset, labels, classes, remedy)
    else:
        otherwise = _by_either if numbers is None else _by_index
        found = _by_id(labels, classes) or otherwise(dataset, labels, classes, remedy)
    return np.array([found.get(each or "", UNLABELLED) for each in dataset.labels], np.int64)


def classes_from_data(
    datasets: Sequence[Dataset], class_count: int
) -> tuple[ClassList, str] | None:
    """Classes for a model that names none, and a sentence that says what was assumed."""
    for dataset in datasets:
        if dataset.label_fault:
            raise DataError(dataset.label_fault)
        if dataset.class_names and len(dataset.class_names) == class_count:
            assumed = f"Class names are taken from 'classes' in {dataset.path}, in that order."
            return ClassList(dataset.class_names), assumed
    labels = _class_labels(datasets)
    if labels and set(labels) == set(_numbered(class_count - 1)):
        _refuse_gap_words(datasets, {_MINUS_ONE})
    if _are_numbers(labels) and all(0 <= _number(label) < class_count for label in labels):
        assumed = f"Labels are read as the model's output indices, 0 to {class_count - 1}."
        in_folders = any(not each.lines and each.label_numbers is None for each in datasets)
        if in_folders and labels != sorted(labels, key=_number):
            assumed += " If ImageFolder, which puts 10 before 2, numbered them, give --classes."
        return ClassList(_numbered(class_count)), assumed
    if len(labels) < class_count and not _are_numbers(labels):
        _refuse_gap_words(datasets, GAP_WORDS)
    if len(labels) != class_count:
        return None
    listed = _some([f"{at} = {label}" for at, label in enumerate(labels)])
    assumed = (
        f"The {class_count} labels are taken as the model's classes in sorted order, as "
        f"torchvision's ImageFolder numbers them ({listed}); give --classes for another order."
    )
    # As ids, numbers keep standing for these classes in a set that has only some of them.
    return ClassList(tuple(labels), tuple(labels) if _are_numbers(labels) else None), assumed


def infer_classes(dataset: Dataset) -> ClassList:
    """Classes for a network that is still to be trained."""
    labels = _class_labels([dataset])
    if not _are_numbers(labels):
        _refuse_gap_words([dataset], GAP_WORDS)
    count = len(dataset.class_names or labels)
    found = classes_from_data([dataset], count)
    if found is None or not count:
        raise DataError(f"The labels of {dataset.path} do not show its classes. Give --classes.")
    return found[0]


def gap_words(dataset: Dataset) -> set[str]:
    """The labels of a table, such as NA and -1, that may stand for no label."""
    return {_MINUS_ONE, *GAP_WORDS}.intersection(dataset.labels or ()) if dataset.lines else set()


def gap_labels(dataset: Dataset, classes: ClassList) -> set[str]:
    """Those that do, since no class is called so."""
    gaps = gap_words(dataset) - {*classes.names, *(classes.ids or ())}
    if _MINUS_ONE in gaps and ClassFinder(classes).find(_MINUS_ONE):  # such as "-1.0"
        gaps.remove(_MINUS_ONE)
    for word in sorted(gaps):
        if alike := [name for name in classes.names if name.casefold() == word.casefold()]:
            raise DataError(
                f"{_locate(dataset, word)}: it is unclear whether {word!r} is the class "
                f"{alike[0]!r} or stands for no label. Write {alike[0]!r}, or leave the cell empty."
            )
    return gaps


def _refuse_gap_words(datasets: Sequence[Dataset], words: Set[str]) -> None:
    """For where no classes are known, and one of `words` could well be a class."""
    for dataset in datasets:
        if word := min(gap_words(dataset) & words, default=None):
            raise DataError(
                f"{_locate(dataset, word)}: it is unclear whether {word!r} is a class or stands "
                f"for no label. List the classes with --classes FILE, with {word} if it is one."
            )


def _class_labels(datasets: Sequence[Dataset]) -> list[str]:
    """In sorted order. A table's -1 is among them on a scale with signs: -1, 1 or -2 to 2."""
    labels = {x for each in datasets for x in set(each.labels or ()) - gap_words(each) if x}
    has_signs = labels == {"1"} or min(map(_number, labels), default=0) < -1
    if has_signs and any(_MINUS_ONE in gap_words(each) for each in datasets):
        labels.add(_MINUS_ONE)
    return sorted(labels)


def _shares_numbering(dataset: Dataset, classes: ClassList) -> bool:
    """Whether positions among the data's own `classes` are also the model's indices."""
    names, count = dataset.class_names or (), len(classes.names)
    if classes.names != _numbered(count):
        finder = ClassFinder(classes)
        return len(names) == count and all(at in finder.find(x) for at, x in enumerate(names))
    if names != classes.names and set(names) == set(classes.names):
        raise DataError(
            f"{dataset.path} has the model's classes, 0 to {count - 1}, in another order: "
            f"{_some(names)}. If its outputs have that order, list them so with {_CLASSES_OPTION}. "
            "If not, give the labels as the names, with no `classes`."
        )
    return len(names) == count  # Of fewer, a missing one may have shifted the rest.


def _by_name(
    dataset: Dataset, labels: Sequence[str], classes: ClassList, remedy: str = _LIST_THEM
) -> dict[str, int]:
    finder = ClassFinder(classes)
    matches = {label: finder.find(label) for label in labels}
    if unknown := [label for label, found in matches.items() if not found]:
        # Among indices, the few labels that are not numbers are the ones to mend.
        unknown.sort(key=lambda label: whole_number(label) is not None)
        # One more than is shown, so that the list is seen to go on.
        listed = [_with_suggestion(label, classes) for label in unknown[: _LISTED_LABELS + 1]]
        raise DataError(
            f"{_locate(dataset, unknown[0])}: {len(unknown)} of {len(labels)} labels name none of "
            f"the model's classes: {_some(listed)}. Its classes are "
            f"{_some(list(map(repr, classes.names)))}. Mend the labels, or {remedy}."
        )
    for label, found in matches.items():
        if len(found) > 1:
            options = [f"{at} ({classes.ids[at]})" if classes.ids else str(at) for at in found]
            raise DataError(
                f"{_locate(dataset, label)}: the label {label!r} fits the classes "
                f"{' and '.join(options)}. Label the images by index or id, or give these "
                f"classes different names with {_CLASSES_OPTION}."
            )
    return {label: found[0] for label, found in matches.items()}


def _by_id(labels: Sequence[str], classes: ClassList) -> dict[str, int] | None:
    found = dict(zip(labels, map(ClassFinder(classes).by_id, labels), strict=True))
    is_clear = all(len(each) == 1 for each in found.values())
    return {label: each[0] for label, each in found.items()} if is_clear else None


def _by_either(
    dataset: Dataset, labels: Sequence[str], classes: ClassList, remedy: str
) -> dict[str, int]:
    """Whole numbers may be names or indices. All labels of a set are read the same way."""
    if not all(map(ClassFinder(classes).find, labels)):
        return _by_index(dataset, labels, classes, remedy)
    named = _by_name(dataset, labels, classes)
    if all(0 <= _number(label) < len(classes.names) for label in labels):
        for label, index in named.items():
            if index != _number(label):
                raise DataError(
                    f"{_locate(dataset, label)}: the label {label!r} is the name of class {index}, "
                    f"but also the index of the class named {classes.names[_number(label)]!r}. "
                    f"Settle it with {_CLASSES_OPTION}: a CSV file with the columns index, id "
                    "and name, where id is the label as the data writes it."
                )
    return named


def _by_index(
    dataset: Dataset, labels: Sequence[str], classes: ClassList, remedy: str
) -> dict[str, int]:
    for label in labels:
        if not 0 <= _number(label) < len(classes.names):
            raise DataError(
                f"{_locate(dataset, label)}: the label {label} is not among the model's class "
                f"indices, 0 to {len(classes.names) - 1}. Check that the data belongs to this "
                f"model. If the labels count from 1, subtract 1 from each, or {remedy}."
            )
    return {label: _number(label) for label in labels}


def plain_name(text: str) -> str:
    """Text without the differences of case, spacing, Unicode form and number format."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").strip()
    number = whole_number(text)
    # Only between letters is a hyphen a space: "A-" and "A" are different grades.
    spaced = re.sub(r"[\s_]+|(?<=\w)-(?=[^\W\d])", " ", text).strip()
    return (spaced or text) if number is None else str(number)


def _synonyms(name: str) -> list[str]:
    return [plain_name(part) for part in re.split(r",(?!\d)", name)]


def _lookup(spellings: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    lookup: dict[str, list[int]] = {}
    for index, keys in enumerate(spellings):
        for key in set(keys) - {""}:
            lookup.setdefault(key, []).append(index)
    return lookup


def _with_suggestion(label: str, classes: ClassList) -> str:
    names = {_synonyms(name)[0]: name for name in classes.names}
    close = difflib.get_close_matches(plain_name(label), names, n=1)
    return f"{label!r} (did you mean {names[close[0]]!r}?)" if close else repr(label)


def _locate(dataset: Dataset, label: str) -> str:
    return dataset.locate((dataset.labels or ()).index(label))


def _number(label: str) -> int:
    return whole_number(label) or 0


def _numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _are_numbers(labels: Sequence[str]) -> bool:
    return bool(labels) and None not in map(whole_number, labels)


def _some(texts: Sequence[str]) -> str:
    return ", ".join(texts[:_LISTED_LABELS]) + ", …" * (len(texts) > _LISTED_LABELS)
