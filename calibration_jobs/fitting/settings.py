"""What a fit is asked for: its settings, and the class that each of the network's outputs is.

All of it is checked before any image is read.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...models.base.backbone import LastLayer
from ...models.base.choices import Structure
from ...models.base.errors import DataError, SettingsError
from ...models.bundle.manifest import NAME_PATTERN, FitSettings, Manifest
from ...models.head.flag import images_needed
from ...models.head.sums import choose_structure
from ..base.options import PathLike, option_name, parse_settings, without_none
from ..base.progress import log
from ..data.class_lists import ClassList, classes_from_value, read_class_list
from ..data.dataset import Dataset
from ..data.labels import classes_from_data, gap_words
from ..sources.class_names import check_same_order, matched_by_id
from .decision import images_for_promise

Classes = PathLike | Sequence[str] | Mapping[str, int] | Mapping[int, str]


def fit_settings(given: Mapping[str, Any], like: Manifest | None) -> FitSettings:
    inherited = {} if like is None else like.settings.model_dump()
    settings = parse_settings(FitSettings, inherited | without_none(given))
    if given.get("shift_aware") is not None:
        return settings
    # Another link or prior asks for the paper's method, which must then be what is served.
    by_default = settings.tunes_temperature
    if like is None or (not by_default and (given.get("link") or given.get("prior"))):
        return settings.model_copy(update={"shift_aware": by_default})
    if by_default and not settings.shift_aware:
        log.info("The bundle of --like is not shift-aware. For this one to be, add --shift-aware.")
    return settings


def check_name(name: str | None) -> None:
    if name is not None and not re.fullmatch(NAME_PATTERN, name):
        raise SettingsError(
            f"--name {name!r} cannot stand in a URL. Use up to 100 letters, digits, '.', '_' and "
            "'-', starting with a letter or digit."
        )


def check_settings(settings: FitSettings, layer: LastLayer) -> Structure:
    """Refuse what cannot work before any image is read, and settle the structure."""
    for option in ("decision_threshold", "max_far_confidence"):
        if getattr(settings, option) is not None and layer.class_count != 2:
            raise SettingsError(
                f"{option_name(option)} is for binary models, and this one has "
                f"{layer.class_count} classes. Leave it out."
            )
    if settings.max_far_confidence is not None and settings.link != "shared":
        raise SettingsError("The bound of --max-far-confidence holds for --link shared only.")
    if settings.prior == "marglik" and settings.structure == "isotropic":
        raise SettingsError(
            "--prior marglik has no optimum for --structure isotropic, which ignores the data. "
            "Use --prior nll."
        )
    wanted = None if settings.structure == "auto" else settings.structure
    return choose_structure(wanted, settings.damping, layer)


def greatest_need(settings: FitSettings) -> tuple[str, int]:
    """The option that takes the most validation images, and how many."""
    rate = settings.false_flag_rate
    needs = {
        f"--false-flag-rate {rate:g}": images_needed(rate),
        f"--coverage {settings.coverage:g}": images_for_coverage(settings),
    }
    if (max_error := settings.max_error) is not None:
        needs[f"--max-error {max_error:g}"] = images_for_promise(max_error, rate)
    return max(needs.items(), key=lambda need: need[1])


def check_validation_size(count: int, settings: FitSettings) -> None:
    option, needed = greatest_need(settings)
    if count < needed:
        raise DataError(
            f"{option} needs at least {needed} labelled validation images, and there are "
            f"{count}. Add some (more are better), or fit with that option relaxed."
        )


def images_for_coverage(settings: FitSettings) -> int:
    return images_needed(1 - settings.coverage + 1e-12)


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
    if like is not None and len(like.classes) != count:
        like = like.with_added_classes(())  # The network may still lack what `update` has taught.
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
