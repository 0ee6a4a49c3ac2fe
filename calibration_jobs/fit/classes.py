"""Which class each of the model's outputs stands for."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ...models.base.errors import DataError, SettingsError
from ...models.bundle.manifest import Manifest
from ..base.options import PathLike
from ..base.progress import log
from ..data import ClassList, Dataset, classes_from_data, classes_from_value, read_class_list
from ..data.labels import gap_words
from ..sources.class_order import check_same_order, matched_by_id

Classes = PathLike | Sequence[str] | Mapping[str, int] | Mapping[int, str]


def class_list(classes: Classes | None) -> ClassList | None:
    if classes is None:
        return None
    if isinstance(classes, str | os.PathLike):
        return read_class_list(Path(classes))
    if isinstance(classes, Mapping):
        return classes_from_value("classes", classes)
    if isinstance(classes, Iterable) and not isinstance(classes, set | frozenset | bytes):
        names = list(classes)
        if not any(isinstance(name, list | tuple | dict | None) for name in names):
            return classes_from_value("classes", list(map(str, names)))
    raise SettingsError(
        f"classes={type(classes).__name__}(…) does not give a name for each output. Give a list "
        'of names in the model\'s order, a dict such as {"cat": 0, "dog": 1}, or a file\'s path.'
    )


def classes_of(manifest: Manifest) -> ClassList:
    return ClassList(manifest.classes, manifest.class_ids, manifest.class_aliases)


def resolve_classes(
    given: ClassList | None,
    like: Manifest | None,
    declared: ClassList | None,
    count: int,
    datasets: Sequence[Dataset],
) -> ClassList:
    """The user's list, else an earlier bundle's, the model's own, or what the data imply."""
    if given is not None:
        if len(given.names) != count:
            raise DataError(
                f"The class list has {len(given.names)} classes, and the model has {count}. "
                "Give --classes a file with one name for each output, in the model's order."
            )
        return _in_place_of(declared, given, "--classes", "Correct the list, or leave it out.")
    if like is not None and len(like.classes) == count:
        remedy = "Give --classes in the new model's order."
        return _in_place_of(declared, classes_of(like), "The bundle of --like", remedy)
    if declared is not None:
        return declared
    implied = classes_from_data(datasets, count)
    if implied is None:
        raise DataError(
            f"The model does not name its {count} classes, and the data do not show which is "
            "which. Give --classes a file with one name a line, in the order of its outputs."
        )
    log.info("%s", implied[1])
    return implied[0]


def known_class_count(given: ClassList | None, like: Manifest | None) -> int | None:
    if given is not None:
        return len(given.names)
    return len(like.classes) if like else None


def least_class_count(datasets: Sequence[Dataset]) -> int | None:
    """Only a lower bound, since data may hold only some of the classes."""
    named = (set(each.labels or ()) - {None, "-1"} - gap_words(each) for each in datasets)
    return max(map(len, named)) or None


def _in_place_of(
    declared: ClassList | None, classes: ClassList, origin: str, remedy: str
) -> ClassList:
    if declared is not None and declared.names != classes.names:
        if matched := matched_by_id(classes, declared, origin):
            classes = matched
        else:
            check_same_order(classes, declared, origin, remedy)
        pairs = [
            pair for pair in zip(declared.names, classes.names, strict=True) if len(set(pair)) > 1
        ]
        shown = ", ".join(f"{old!r} becomes {new!r}" for old, new in pairs[:3])
        log.info("%s renames %d of the model's classes: %s.", origin, len(pairs), shown)
    return classes
