"""The steps of a transform, and which of them serving can repeat."""

from typing import Any

import numpy as np

_CONVERSIONS = (
    *("ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToImage", "ToPureTensor"),
    *("ToPILImage", "ToDtype", "ConvertImageDtype", "RGB", "Identity", "ToTensorV2", "ToFloat"),
)
_REPEATABLE = (
    *("Resize", "CenterCrop", "Grayscale", "Normalize", "SmallestMaxSize"),
    "ImageClassification",  # what torchvision's weights.transforms() gives
    *_CONVERSIONS,
)
_RANDOM_WORDS = ("Rand", "Augment", "AugMix", "Jitter", "Noise", "Elastic")
_LIBRARIES = ("torchvision.transforms.", "timm.data.", "torch.nn.", "albumentations.")


def steps_of(transform: Any) -> list[Any]:
    if isinstance(transform, list | tuple) or kind_of(transform) == "Sequential":
        return [step for part in transform for step in steps_of(part)]
    return steps_of(transform.transforms) if kind_of(transform) == "Compose" else [transform]


def kind_of(step: Any) -> str | None:
    """The name of a library's class. A user's own may do anything, whatever it is called."""
    return type(step).__name__ if type(step).__module__.startswith(_LIBRARIES) else None


def name_of(step: Any) -> str:
    if hasattr(step, "__name__"):
        return f"the function {step.__name__}"
    kind = type(step)
    return kind.__name__ if kind_of(step) else f"{kind.__module__}.{kind.__name__}"


def unknown_steps(transform: Any) -> list[str]:
    return [name_of(step) for step in steps_of(transform) if kind_of(step) not in _REPEATABLE]


def random_steps(transform: Any) -> list[str]:
    return [
        name
        for step in steps_of(transform)
        for name in [type(step).__name__]
        if any(word in name for word in _RANDOM_WORDS) or (is_albumentation(step) and step.p < 1)
    ]


def is_albumentation(step: Any) -> bool:
    return type(step).__module__.startswith("albumentations.")


def applied(step: Any, image: Any) -> Any:
    return step(image=np.asarray(image))["image"] if is_albumentation(step) else step(image)
