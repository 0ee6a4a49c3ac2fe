"""Turn the options of `fit` and `train` into checked settings."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ...models.base.errors import DataError, SettingsError
from ...models.bundle.manifest import NAME_PATTERN, FitSettings, Manifest
from ...models.images.preprocessing import read_preprocessing_file
from ..data import ClassList, Dataset, classes_from_data, classes_from_value, read_class_list
from ..sources.class_order import check_same_order, matched_by_id
from .progress import log

PathLike = str | os.PathLike[str]
Classes = PathLike | Sequence[str] | Mapping[str, int] | Mapping[int, str]
Settings = TypeVar("Settings", bound=BaseModel)


def fit_settings(given: Mapping[str, Any], like: Manifest | None) -> FitSettings:
    inherited = {} if like is None else like.settings.model_dump()
    settings = checked("fit", FitSettings, inherited | _without_none(given))
    if given.get("shift_aware") is not None:
        return settings
    # Another link or prior asks for the paper's method, which must then be what is served.
    by_default = settings.tunes_temperature
    if like is None or (not by_default and (given.get("link") or given.get("prior"))):
        return settings.model_copy(update={"shift_aware": by_default})
    if by_default and not settings.shift_aware:
        log.info("The bundle of --like is not shift-aware. For this one to be, add --shift-aware.")
    return settings


def checked(command: str, kind: type[Settings], given: Mapping[str, Any]) -> Settings:
    """Settings from a command's options, of which None stands for the default."""
    try:
        return kind(**_without_none(given))
    except ValidationError as error:
        faults = error.errors()
        name = str(faults[0]["loc"][0])
        if name not in kind.model_fields:
            (close,) = difflib.get_close_matches(name, kind.model_fields, n=1, cutoff=0)
            raise SettingsError(
                f"{command} has no option {name!r}. Did you mean {close!r}?"
            ) from None
        rules = [fault["msg"] for fault in faults if fault["loc"][0] == name]
        wanted = ", or ".join(rule.removeprefix("Input should be ") for rule in rules)
        raise SettingsError(f"{flag(name)} is {given[name]!r}, and must be {wanted}.") from None


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def optional_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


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


def preprocessing_settings(
    flags: Mapping[str, Any], file: Path | None, like: Manifest | None
) -> dict[str, Any]:
    """Flags overrule the file, and the file takes the place of an earlier bundle's settings."""
    if file is not None:
        return read_preprocessing_file(file) | _without_none(flags)
    inherited = {} if like is None else like.preprocessing.model_dump()
    if flags["size"] is not None:
        for tied_to_size in ("resize", "resize_to"):
            inherited.pop(tied_to_size, None)
    return _without_none(inherited) | _without_none(flags)


def check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise SettingsError(
            f"--name {name!r} cannot stand in a URL. Use up to 100 letters, digits, '.', '_' and "
            "'-', starting with a letter or digit."
        )


def classes_of(manifest: Manifest) -> ClassList:
    return ClassList(manifest.classes, manifest.class_ids, manifest.class_aliases)


def settle_classes(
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
    return max(len(set(dataset.labels or ()) - {None, "-1"}) for dataset in datasets) or None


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


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
