"""What decides the course of a training run, beside the network and the images.

What the training images decide, where neither the user nor the network does.
"""

import math
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ...models.base.choices import Augmentation, CoolingMode, Objective, Optimizer, Schedule
from ...models.base.errors import ImageError, SettingsError
from ...models.images.decoding import decode_image
from ..data.dataset import Dataset, Item
from ..data.npz import NpzDataset

DEFAULT_PERIOD = 10
_Count = Annotated[int, Field(ge=1)]
_USUAL_RATES = {"adam": 1e-3, "sgd": 1e-2}
# Each schedule takes the share of the steps after warm-up that are done.
_CURVES: dict[Schedule, Callable[[float], float]] = {
    "none": lambda _: 1.0,
    "piecewise": lambda done: 0.1 ** sum(done >= drop for drop in (0.5, 0.75, 0.95)),
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential-fast": lambda done: 1e-3**done,
    "exponential-slow": lambda done: 1e-2**done,
    "linear": lambda done: 1 - done,
}
_SAMPLED_FILES = 32
# The built-in networks are made for small images.
_SIDES = (16, 64)


class TrainSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    epochs: _Count
    batch_size: _Count = 64
    optimizer: Optimizer = "adam"
    learning_rate: Annotated[float, Field(gt=0, le=1e12)] = _USUAL_RATES["adam"]
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    schedule: Schedule = "cosine"
    warmup: Annotated[float, Field(ge=0)] = 0.0  # in epochs
    augment: Augmentation = "none"
    objective: Objective = "plain"
    cooling: Literal["none", CoolingMode] = "none"
    cooling_period: _Count = DEFAULT_PERIOD
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    def check(self) -> None:
        if self.warmup > self.epochs:
            raise SettingsError(
                f"--warmup counts epochs, and {self.warmup:g} is more than --epochs. Lower it."
            )
        if "cooling_period" in self.model_fields_set and self.cooling != "periodic":
            raise SettingsError("--cooling-period is for --cooling periodic. Leave it out.")

    def with_defaults(self, *, pretrained: bool) -> Self:
        """With the defaults that depend on other choices, where the user gave no value."""
        defaults = {"learning_rate": _USUAL_RATES[self.optimizer] / (10 if pretrained else 1)}
        if pretrained:
            defaults["batch_size"] = 32
        unset = {key: value for key, value in defaults.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)


def rate_share(schedule: Schedule, step: int, steps: int, warmup_steps: int) -> float:
    """The learning rate as a share of its peak, for the step with this index, counted from 0."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return _CURVES[schedule]((step - warmup_steps) / (steps - warmup_steps))


def infer_image_format(dataset: Dataset) -> dict[str, Any]:
    """The usual size of the images, within limits, and whether all of a sample are grey."""
    sizes, colour = [], False
    for item in _sample(dataset):
        try:
            if not isinstance(item, ImageError):
                image = decode_image(item)
                sizes.append(image.size[::-1])
                colour = colour or image.mode != "L"
        except ImageError:
            continue  # It is reported when all images are read.
    size = np.median(sizes, axis=0) if sizes else np.array(_SIDES[1:] * 2)
    size = np.maximum(size * min(1, _SIDES[1] / size.max()), _SIDES[0]).round().astype(int)
    return {"size": tuple(size.tolist()), "channels": "rgb" if colour or not sizes else "gray"}


def _sample(dataset: Dataset) -> Iterator[Item]:
    # All images of an .npz file have one form, and only the first is quick to reach.
    count = 1 if isinstance(dataset, NpzDataset) else min(len(dataset), _SAMPLED_FILES)
    return (dataset.item(int(index)) for index in np.linspace(0, len(dataset) - 1, count))
