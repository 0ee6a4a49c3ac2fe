"""Torch networks that need none of the user's code: built-in, trained, timm, torchvision and hf.

Code in a Hugging Face repository is never run.
"""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from ...models.base.errors import ModelError, SettingsError, require
from ...models.images.preprocessing import build_preprocessing
from ...models.io.files import expanded
from ...models.networks import DESCRIPTION_FILE, RESNETS
from ...models.networks.recipe import WEIGHTS_FILE, Architecture, Description, read_description
from ..data.class_lists import ClassList
from .checkpoint import read_checkpoint, require_safe_torch
from .class_names import classes_from_labels, configured_classes, imagenet_classes
from .network import did_you_mean
from .torch_source import TorchSource, summary, suppress_warnings

# Their weights come with arguments that change the computation but leave no trace in a checkpoint.
_NOT_REBUILDABLE = (("torchvision", "googlenet"), ("torchvision", "inception_v3"))


def _open_builtin(name: str, weights: Path | None) -> TorchSource:
    if weights is None:
        raise SettingsError(f"{name} has no pretrained weights. Pass yours with --weights FILE.")
    return read_checkpoint(weights).loaded_into(_source("builtin", name))


def _open_checkpoint(file: str, _: Path | None) -> TorchSource:
    """The built-in ResNet whose tensors the file holds."""
    checkpoint = read_checkpoint(path := Path(file))
    for name in RESNETS:
        recognised = f"{path.name} holds the tensors of the built-in {name}, which is assumed."
        with suppress(ModelError):
            return checkpoint.loaded_into(replace(_source("builtin", name), notes=(recognised,)))
    raise ModelError(
        f"{path.name} holds weights, but not those of a built-in ResNet. Name its network, "
        f"as in --model torchvision:resnet50 --weights {path}; timm:NAME and file.py:factory "
        "also take --weights."
    )


def _open_trained(folder: str, _: Path | None) -> TorchSource:
    """The folder that `train` wrote."""
    weights, name = Path(folder, WEIGHTS_FILE), Path(folder).resolve().name
    if (architecture := read_description(Path(folder)).architecture) is None:
        raise ModelError(
            f"{folder} does not hold the code of its network. Give --model what it was trained "
            f"from, and --weights {weights}."
        )
    source = read_checkpoint(weights).loaded_into(_source(*architecture))
    return described_by_folder(replace(source, title=name, name=name, notes=()))


def described_by_folder(source: TorchSource) -> TorchSource:
    """If its --weights lie in a trained folder, the source with that folder's settings."""
    weights = source.checkpoint
    if weights and weights.name == WEIGHTS_FILE and weights.with_name(DESCRIPTION_FILE).exists():
        saved = read_description(weights.parent)
        return replace(source, preprocessing=saved.preprocessing, classes=saved_classes(saved))
    return source


def saved_classes(saved: Description) -> ClassList:
    return ClassList(saved.classes, saved.class_ids, saved.class_aliases)


def _source(library: str, name: str, published: Any = None) -> TorchSource:
    """Without the `published` module, its weights are untrained."""
    architecture = Architecture(library, name)
    return TorchSource(
        architecture.build() if published is None else published,
        title=name if library == "builtin" else f"{library}:{name}",
        name=name.partition(".")[0] if published is None else name,
        architecture=None if architecture in _NOT_REBUILDABLE else architecture,
        libraries=() if library == "builtin" else (library,),
    )


def _open_timm(name: str, weights: Path | None) -> TorchSource:
    timm = require("timm", extra="torch", purpose=f"The model timm:{name}")
    known = timm.list_pretrained() if "." in name else timm.list_models()
    if name not in known and ("." in name or not timm.is_model(name)):  # Old names are unlisted.
        raise ModelError(f"timm has no model {name!r}.{did_you_mean(name, known, 'timm:')}")
    if weights is not None:
        return read_checkpoint(weights).loaded_into(_source("timm", name))

    notes = ()
    if "." not in name and (tag := getattr(timm.models.get_pretrained_cfg(name), "tag", None)):
        name = f"{name}.{tag}"
        notes = (f"No weights were named, so these are timm's default: {name}.",)
    try:
        with suppress_warnings():
            module = timm.create_model(name, pretrained=True)
    except Exception as error:  # each layer of the download has exceptions of its own
        raise ModelError(
            f"The weights of timm:{name} could not be fetched ({summary(error)}). Check the "
            "connection to huggingface.co, or download them elsewhere and pass --weights FILE."
        ) from error
    if not module.num_classes:
        raise ModelError(f"timm:{name} has no classifier. Pass a fine-tuned one with --weights.")
    subset = timm.data.infer_imagenet_subset(module)
    return replace(
        _source("timm", name, module),
        preprocessing=_timm_preprocessing(timm.data.resolve_model_data_config(module)),
        classes=imagenet_classes(subset) if subset else None,
        notes=notes,
    )


def _timm_preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    """What timm.data.create_transform does for evaluation."""
    _, height, width = config["input_size"]
    scaled = tuple(math.floor(side / config["crop_pct"]) for side in (height, width))
    pixels = {"mean": config["mean"], "std": config["std"], "filter": config["interpolation"]}
    pixels |= {"channels": "rgb"} if config["input_size"][0] == 3 else {}
    if config["crop_mode"] == "squash":
        resize_to = scaled
    elif config["crop_mode"] == "center" and height == width:
        resize_to = scaled[0]
    else:
        return pixels  # a rule with no equal here, so the user is asked for the size
    return pixels | {"size": (height, width), "resize": "crop", "resize_to": resize_to}


def _open_torchvision(text: str, weights: Path | None) -> TorchSource:
    models = require("torchvision.models", extra="torch", purpose=f"The model torchvision:{text}")
    name, _, tag = text.partition(".")
    known = models.list_models(module=models)
    if name not in known:
        suggestion = did_you_mean(name, known, "torchvision:")
        raise ModelError(f"torchvision has no classifier {name!r}.{suggestion}")
    if weights is not None:
        if ("torchvision", name) in _NOT_REBUILDABLE:
            raise ModelError(
                f"A checkpoint of {name} does not record its transform_input setting. "
                "Build the network in a function of your own and pass --model file.py:factory."
            )
        return read_checkpoint(weights).loaded_into(_source("torchvision", name))

    offered = models.get_model_weights(name).__members__
    if (published := offered.get(tag.upper() or "DEFAULT")) is None:
        raise ModelError(
            f"torchvision's {name} has no weights {tag!r}. Choose one of {', '.join(offered)}."
        )
    title = f"torchvision:{name}.{published.name}"
    require_safe_torch()
    try:
        # torch announces a download on stdout.
        with suppress_warnings(), redirect_stdout(sys.stderr):
            module = models.get_model(name, weights=published)
    except Exception as error:  # a download fails in many ways
        raise ModelError(
            f"The weights of {title} could not be fetched ({summary(error)}). Download "
            f"{published.url} elsewhere and put it in $TORCH_HOME/hub/checkpoints "
            "(by default ~/.cache/torch/hub/checkpoints), or pass your own with --weights FILE."
        ) from error
    default = f"No weights were named, so these are torchvision's default: {title}."
    return replace(
        _source("torchvision", name, module),
        title=title,
        preprocessing=_torchvision_preprocessing(published.transforms()),
        classes=classes_from_labels(published.meta["categories"]),
        notes=() if tag else (default,),
    )


def _torchvision_preprocessing(transform: Any) -> dict[str, Any]:
    (side,), (shorter_side,) = transform.crop_size, transform.resize_size
    return {
        "size": (side, side),
        "resize": "crop",
        "resize_to": shorter_side,
        "filter": transform.interpolation.value,
        "channels": "rgb",
        "mean": transform.mean,
        "std": transform.std,
    }


def _open_huggingface(place: str, weights: Path | None) -> TorchSource:
    transformers = require("transformers", extra="hf", purpose=f"The model hf:{place}")
    folder = expanded(place)
    if folder.is_dir():
        place, name = str(folder), folder.resolve().name
        title = f"hf:{name}"
    elif folder.is_absolute() or place.startswith("."):
        raise ModelError(f"There is no folder {place}. Name the one that save_pretrained wrote.")
    else:
        title, name = f"hf:{place}", place.rpartition("/")[2]
    with suppress_warnings(), ExitStack() as stack:
        if transformers.utils.logging.is_progress_bar_enabled():
            transformers.utils.logging.disable_progress_bar()
            stack.callback(transformers.utils.logging.enable_progress_bar)
        module = _huggingface_model(transformers, place, pretrained=weights is None)
        source = TorchSource(module, title=title, name=name, libraries=("transformers",))
        classes = configured_classes(module, title)
        if weights is not None:
            return read_checkpoint(weights).loaded_into(source)
        preprocessing = _processor_settings(transformers, place)
        return replace(source, preprocessing=preprocessing, classes=classes)


def _huggingface_model(transformers: ModuleType, place: str, *, pretrained: bool) -> Any:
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


def _processor_settings(transformers: ModuleType, place: str) -> dict[str, Any]:
    """The image processor as settings. Without one that they reproduce, the user is asked."""
    with suppress(OSError, KeyError, TypeError, ValueError, SettingsError):
        processor = transformers.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
        settings = _geometry(processor.to_dict()) | _pixel_values(processor.to_dict())
        if _reproduces(processor, settings):
            return settings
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
    given = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else (0, 1)
    mean, std = ((np.atleast_1d(each) / white).tolist() for each in given)
    channels = "bgr" if config.get("do_flip_channel_order") else "rgb"
    return {"mean": mean, "std": std, "channels": channels}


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


OPENERS: dict[str, Callable[[str, Path | None], TorchSource]] = {
    "builtin": _open_builtin,
    "checkpoint": _open_checkpoint,
    "folder": _open_trained,
    "timm": _open_timm,
    "torchvision": _open_torchvision,
    "hf": _open_huggingface,
}
