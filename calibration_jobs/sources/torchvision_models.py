"""torchvision:NAME[.WEIGHTS]"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from ...models.base.errors import ModelError
from ...models.base.extras import require
from ...models.networks.recipe import Architecture
from .checkpoint import require_safe_torch, with_checkpoint
from .imagenet import classes_from_labels
from .quiet import quiet
from .suggestions import did_you_mean
from .torch_source import TorchSource, summary

# Their weights come with arguments that change the computation but leave no trace in a checkpoint.
NOT_REBUILDABLE = ("googlenet", "inception_v3")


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
        source = TorchSource(
            architecture.build(),
            title=f"torchvision:{name}",
            name=name,
            libraries=("torchvision",),
            architecture=architecture,
        )
        return with_checkpoint(source, weights)

    published = _published_weights(models, name, tag)
    title = f"torchvision:{name}.{published.name}"
    require_safe_torch()
    try:
        with quiet(), redirect_stdout(sys.stderr):  # torch announces a download on stdout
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
        preprocessing=_preprocessing(published.transforms()),
        classes=classes_from_labels(published.meta["categories"]),
        notes=() if tag else (default,),
    )


def _published_weights(models: ModuleType, name: str, tag: str) -> Any:
    offered = models.get_model_weights(name).__members__
    published = offered.get(tag.upper() or "DEFAULT")
    if published is None:
        raise ModelError(
            f"torchvision's {name} has no weights {tag!r}. Choose one of {', '.join(offered)}."
        )
    return published


def _preprocessing(transform: Any) -> dict[str, Any]:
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
