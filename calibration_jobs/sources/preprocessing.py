"""Combine the preprocessing that a source declares with the settings that the user gives."""

from typing import Any

from ...models.base.errors import ModelError, SettingsError
from ...models.images.preprocessing import Preprocessing, build_preprocessing

HOW_TO_NORMALISE = (
    "Mean and std apply to pixels scaled to 0–1: for ImageNet's, pass --mean 0.485,0.456,0.406 "
    "--std 0.229,0.224,0.225; for plain 0–1 pixels, --mean 0 --std 1; for 0–255 pixels, "
    "--mean 0 --std 0.00392156863 (that is 1/255)."
)


def resolve_preprocessing(
    title: str, *, declared: dict[str, Any], given: dict[str, Any], channels: int | None
) -> tuple[Preprocessing, list[str]]:
    """Override `declared` with `given`, for a network that takes `channels`.

    Also returns sentences that say where each setting came from.
    """
    if channels not in (None, 1, 3):
        raise ModelError(f"{title} takes {channels} channels. Only grey and colour images work.")
    declared = _without_overridden_resize(declared, given)
    if channels == 1:
        declared.setdefault("channels", "gray")
    settings = declared | given
    if missing := [key for key in ("size", "mean", "std") if key not in settings]:
        flags = " and ".join(f"--{key}" for key in missing)
        raise SettingsError(
            f"{title} does not say how its images are prepared. Pass {flags} as in training, "
            "or a --preprocess file." + ("" if missing == ["size"] else f" {HOW_TO_NORMALISE}")
        )
    preprocessing = build_preprocessing(settings)
    if channels not in (None, preprocessing.shape[0]):
        raise SettingsError(
            f"{title} takes {channels} channel(s), but channels is {preprocessing.channels}. "
            f"Set it to {'gray' if channels == 1 else 'rgb or bgr'} in the --preprocess file."
        )
    return preprocessing, _origins(title, declared, given, preprocessing)


def _without_overridden_resize(declared: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The declared settings, less a resize rule that belongs to another size or rule."""
    stale: set[str] = set()
    if "size" in given:
        stale = {"resize_to"} if "resize" in given else {"resize", "resize_to", "crop_rounding"}
    elif given.get("resize", "crop") != "crop":
        stale = {"resize_to"}
    return {key: value for key, value in declared.items() if key not in stale}


def _origins(
    title: str, declared: dict[str, Any], given: dict[str, Any], preprocessing: Preprocessing
) -> list[str]:
    taken = [key for key in Preprocessing.model_fields if key in declared and key not in given]
    origins = [
        f"{', '.join(keys)} from {origin}"
        for keys, origin in ((taken, title), (list(given), "your settings"))
        if keys
    ]
    notes = [f"Preprocessing: {'; '.join(origins)}."]
    defaults = {
        "resize": "images are stretched to size with no crop",
        "filter": f"the resize filter is {preprocessing.filter}",
        "channels": "the channel order is RGB",
    }
    assumed = [text for key, text in defaults.items() if key not in declared | given]
    if assumed:
        notes.append(f"By default, {'; '.join(assumed)}. If training differed, use --preprocess.")
    return notes
