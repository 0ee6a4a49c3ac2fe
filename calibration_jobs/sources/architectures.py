"""Networks given by name: a built-in one, timm:NAME or torchvision:NAME[.WEIGHTS]."""

import math
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from ...models.base.errors import ModelError, SettingsError, require
from ...models.networks import RESNETS
from ...models.networks.recipe import PLAIN_NAME, Architecture
from .checkpoint import read_checkpoint, require_safe_torch, with_checkpoint
from .class_names import classes_from_labels, imagenet_classes
from .network import did_you_mean
from .torch_source import TorchSource, summary, suppress_warnings

# Their weights come with arguments that change the computation but leave no trace in a checkpoint.
NOT_REBUILDABLE = ("googlenet", "inception_v3")


def open_builtin(name: str, weights: Path | None) -> TorchSource:
    if weights is None:
        raise SettingsError(f"{name} has no pretrained weights. Pass yours with --weights FILE.")
    return with_checkpoint(_untrained(Architecture("builtin", name)), weights)


def open_checkpoint(path: Path) -> TorchSource:
    """The built-in ResNet whose tensors the file holds."""
    checkpoint = read_checkpoint(path)
    for name in RESNETS:
        recognised = f"{path.name} holds the tensors of the built-in {name}, which is assumed."
        try:
            source = _untrained(Architecture("builtin", name))
            return checkpoint.loaded_into(replace(source, notes=(recognised,)))
        except ModelError:
            continue
    raise ModelError(
        f"{path.name} holds weights, but not those of a built-in ResNet. Name its network, "
        f"as in --model torchvision:resnet50 --weights {path}; timm:NAME and file.py:factory "
        "also take --weights."
    )


def _untrained(architecture: Architecture) -> TorchSource:
    library, name = architecture.library, architecture.name
    return TorchSource(
        architecture.build(),
        title=name if library == "builtin" else f"{library}:{name}",
        name=name.partition(".")[0],
        architecture=architecture,
        libraries=() if library == "builtin" else (library,),
    )


def open_timm(name: str, weights: Path | None) -> TorchSource:
    timm = require("timm", extra="torch", purpose=f"The model timm:{name}")
    _check_timm_name(timm, name, pretrained=weights is None)
    if weights is not None:
        return with_checkpoint(_untrained(Architecture("timm", name)), weights)

    notes = ()
    if "." not in name and (tag := timm.models.get_pretrained_cfg(name).tag):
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
    return TorchSource(
        module,
        title=f"timm:{name}",
        name=name,
        libraries=("timm",),
        architecture=Architecture("timm", name),
        preprocessing=_timm_preprocessing(timm.data.resolve_model_data_config(module)),
        classes=imagenet_classes(subset) if subset else None,
        notes=notes,
    )


def _check_timm_name(timm: ModuleType, name: str, *, pretrained: bool) -> None:
    tagged = timm.list_pretrained()
    if not PLAIN_NAME.fullmatch(name) or not timm.is_model(name):
        known = tagged if "." in name else timm.list_models()
        raise ModelError(f"timm has no model {name!r}.{did_you_mean(name, known, 'timm:')}")
    base = name.partition(".")[0]
    offered = [other for other in tagged if other.partition(".")[0] == base]
    if name not in offered and (name != base or (pretrained and not offered)):
        choice = f"Choose one of {', '.join(offered)}, or pass" if offered else "Pass"
        raise ModelError(f"timm has no weights {name!r}. {choice} timm:{base} with --weights FILE.")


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


def open_torchvision(text: str, weights: Path | None) -> TorchSource:
    models = require("torchvision.models", extra="torch", purpose=f"The model torchvision:{text}")
    name, _, tag = text.partition(".")
    known = models.list_models(module=models)
    if name not in known:
        suggestion = did_you_mean(name, known, "torchvision:")
        raise ModelError(f"torchvision has no classifier {name!r}.{suggestion}")
    architecture = None if name in NOT_REBUILDABLE else Architecture("torchvision", name)
    if weights is not None:
        if architecture is None:
            raise ModelError(
                f"A checkpoint of {name} does not record its transform_input setting. "
                "Build the network in a function of your own and pass --model file.py:factory."
            )
        return with_checkpoint(_untrained(architecture), weights)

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
    return TorchSource(
        module,
        title=title,
        name=name,
        libraries=("torchvision",),
        architecture=architecture,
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
