"""The settings of a fit, and the checks that they allow before any image is read."""

import re
from collections.abc import Mapping
from typing import Any

from ...models.base.backbone import LastLayer
from ...models.base.choices import Structure
from ...models.base.errors import DataError, SettingsError
from ...models.bundle.manifest import NAME_PATTERN, FitSettings, Manifest
from ...models.head.flag import images_needed
from ...models.head.posteriors import choose_structure
from ..base.options import option_name, parse_settings, without_none
from ..base.progress import log
from .decision import images_for_promise


def fit_settings(given: Mapping[str, Any], like: Manifest | None) -> FitSettings:
    inherited = {} if like is None else like.settings.model_dump()
    settings = parse_settings("fit", FitSettings, inherited | without_none(given))
    if given.get("shift_aware") is not None:
        return settings
    # Another link or prior asks for the paper's method, which must then be what is served.
    by_default = settings.tunes_temperature
    if like is None or (not by_default and (given.get("link") or given.get("prior"))):
        return settings.model_copy(update={"shift_aware": by_default})
    if by_default and not settings.shift_aware:
        log.info("The bundle of --like is not shift-aware. For this one to be, add --shift-aware.")
    return settings


def check_name(name: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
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
