"""hf:REPOSITORY_OR_FOLDER. Code in a repository is never run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from ...models.base.errors import ModelError, SettingsError, require
from ...models.images.preprocessing import build_preprocessing
from .checkpoint import with_checkpoint
from .class_names import configured_classes
from .torch_source import TorchSource, summary, suppress_warnings


def open_huggingface(place: str, weights: Path | None) -> TorchSource:
    transformers = require("transformers", extra="hf", purpose=f"The model hf:{place}")
    folder = Path(place).expanduser()
    if folder.is_dir():
        place, name = str(folder), folder.resolve().name
        title = f"hf:{name}"
    elif folder.is_absolute() or place.startswith("."):
        raise ModelError(f"There is no folder {place}. Name the one that save_pretrained wrote.")
    else:
        title, name = f"hf:{place}", place.rpartition("/")[2]
    with suppress_warnings(), _no_progress_bars(transformers):
        module = _load_model(transformers, place, pretrained=weights is None)
        source = TorchSource(module, title=title, name=name, libraries=("transformers",))
        classes = configured_classes(module, title)
        if weights is not None:
            return with_checkpoint(source, weights)
        preprocessing = _preprocessing(transformers, place)
        return replace(source, preprocessing=preprocessing, classes=classes)


@contextmanager
def _no_progress_bars(transformers: ModuleType) -> Iterator[None]:
    logging = transformers.utils.logging
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _load_model(transformers: ModuleType, place: str, *, pretrained: bool) -> Any:
    classifier = transformers.AutoModelForImageClassification
    try:
        if not pretrained:
            config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
            return classifier.from_config(config, trust_remote_code=False)
        module, report = classifier.from_pretrained(
            place, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # the hub, the configuration and the weights each have their own
        raise ModelError(
            f"hf:{place} cannot be loaded as an image classifier ({summary(error)}). Check the "
            "name, the connection to huggingface.co and, for a private model, HF_TOKEN. "
            "A model with code of its own needs --model file.py:factory."
        ) from error
    # transformers fills what a checkpoint lacks with random numbers, and only logs it.
    if missing := sorted(key for key in report["missing_keys"] if "num_batches" not in key):
        raise ModelError(
            f"hf:{place} has no weights for {', '.join(missing[:3])}. It may be a backbone that "
            "was never trained to classify: pass a fine-tuned model."
        )
    return module


def _preprocessing(transformers: ModuleType, place: str) -> dict[str, Any]:
    """The image processor as settings. Without one that they reproduce, the user is asked."""
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
    except (OSError, ValueError):
        return {}
    try:
        settings = _geometry(processor.to_dict()) | _pixel_values(processor.to_dict())
        return settings if _reproduces(processor, settings) else {}
    except (KeyError, TypeError, ValueError, SettingsError):
        return {}


def _geometry(config: dict[str, Any]) -> dict[str, Any]:
    size = config["size"]
    resize_to = size.get("shortest_edge") or (size["height"], size["width"])
    settings = {"filter": Image.Resampling(config["resample"]).name.lower()}
    crop = {"resize": "crop", "crop_rounding": "floor"}
    if config.get("crop_pct") and isinstance(resize_to, int):
        # ConvNeXt's processor, which the ResNets use too, crops only below 384 pixels.
        if resize_to < 384:
            side = int(resize_to / config["crop_pct"])
            return settings | crop | {"size": resize_to, "resize_to": side}
    elif config.get("do_center_crop"):
        window = (config["crop_size"]["height"], config["crop_size"]["width"])
        return settings | crop | {"size": window, "resize_to": resize_to}
    return settings | {"size": resize_to, "resize": "stretch"}


def _pixel_values(config: dict[str, Any]) -> dict[str, Any]:
    white = 255 * (config["rescale_factor"] if config.get("do_rescale") else 1)
    mean, std = (
        (config["image_mean"], config["image_std"]) if config.get("do_normalize") else (0, 1)
    )
    settings = {
        "mean": (np.atleast_1d(mean) / white).tolist(),
        "std": (np.atleast_1d(std) / white).tolist(),
    }
    return settings | {"channels": "bgr" if config.get("do_flip_channel_order") else "rgb"}


def _reproduces(processor: Any, settings: dict[str, Any]) -> bool:
    """Processors are code, and some have steps that their configuration does not show."""
    ours = build_preprocessing(settings)
    # Noise shows a shift of one pixel. Its contrast is low, so that no filter overshoots.
    noise = np.random.default_rng(0).integers(80, 176, (301, 437, 3), dtype=np.uint8)
    image = Image.fromarray(noise)
    theirs = np.asarray(processor(images=image)["pixel_values"][0])
    if theirs.shape != ours.shape:
        return False
    grey_levels = 255 * np.abs(ours.prepare(image) - theirs) * np.reshape(ours.std, (-1, 1, 1))
    return bool(grey_levels.mean() < 0.5)  # torch and Pillow round a few pixels differently
