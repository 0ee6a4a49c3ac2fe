"""timm:NAME"""

import math
from pathlib import Path
from types import ModuleType
from typing import Any

from ...models.base.errors import ModelError
from ...models.base.extras import require
from ...models.networks.recipe import PLAIN_NAME, Architecture
from ..data import ClassList
from .checkpoint import with_checkpoint
from .imagenet import imagenet_classes
from .quiet import quiet
from .suggestions import did_you_mean
from .torch_source import TorchSource, summary


def open_timm(name: str, weights: Path | None) -> TorchSource:
    timm = require("timm", extra="torch", purpose=f"The model timm:{name}")
    _check_name(timm, name, pretrained=weights is None)
    if weights is not None:
        architecture = Architecture("timm", name)
        source = TorchSource(
            architecture.build(),
            title=f"timm:{name}",
            name=name.partition(".")[0],
            libraries=("timm",),
            architecture=architecture,
        )
        return with_checkpoint(source, weights)

    notes = ()
    if "." not in name and (tag := timm.models.get_pretrained_cfg(name).tag):
        name = f"{name}.{tag}"
        notes = (f"No weights were named, so these are timm's default: {name}.",)
    try:
        with quiet():
            module = timm.create_model(name, pretrained=True)
    except Exception as error:  # each layer of the download has exceptions of its own
        raise ModelError(
            f"The weights of timm:{name} could not be fetched ({summary(error)}). Check the "
            "connection to huggingface.co, or download them elsewhere and pass --weights FILE."
        ) from error
    if not module.num_classes:
        raise ModelError(f"timm:{name} has no classifier. Pass a fine-tuned one with --weights.")
    return TorchSource(
        module,
        title=f"timm:{name}",
        name=name,
        libraries=("timm",),
        architecture=Architecture("timm", name),
        preprocessing=_preprocessing(timm.data.resolve_model_data_config(module)),
        classes=_classes(timm, module),
        notes=notes,
    )


def _check_name(timm: ModuleType, name: str, *, pretrained: bool) -> None:
    tagged = timm.list_pretrained()
    if not PLAIN_NAME.fullmatch(name) or not timm.is_model(name):
        known = tagged if "." in name else timm.list_models()
        raise ModelError(f"timm has no model {name!r}.{did_you_mean(name, known, 'timm:')}")
    base = name.partition(".")[0]
    offered = [other for other in tagged if other.partition(".")[0] == base]
    if name not in offered and (name != base or (pretrained and not offered)):
        choice = f"Choose one of {', '.join(offered)}, or pass" if offered else "Pass"
        raise ModelError(f"timm has no weights {name!r}. {choice} timm:{base} with --weights FILE.")


def _preprocessing(config: dict[str, Any]) -> dict[str, Any]:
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


def _classes(timm: ModuleType, module: Any) -> ClassList | None:
    subset = timm.data.infer_imagenet_subset(module)
    return imagenet_classes(subset) if subset else None
