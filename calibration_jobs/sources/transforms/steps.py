"""The steps of a transform, and which of them serving can repeat."""

from typing import Any

from ....models.base.errors import SettingsError

_CONVERSIONS = (
    *("ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToImage", "ToPureTensor"),
    *("ToPILImage", "ToDtype", "ConvertImageDtype", "RGB", "Identity"),
)
_REPEATABLE = (
    *("Resize", "CenterCrop", "Grayscale", "Normalize"),
    "ImageClassification",  # what torchvision's weights.transforms() gives
    *_CONVERSIONS,
)
_RANDOM_WORDS = ("Rand", "Augment", "AugMix", "Jitter", "Noise", "Elastic")
_LIBRARIES = ("torchvision.transforms.", "timm.data.", "torch.nn.")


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


def refuse_random(transform: Any, title: str, remedy: str) -> None:
    names = [type(step).__name__ for step in steps_of(transform)]
    if random := [name for name in names if any(word in name for word in _RANDOM_WORDS)]:
        raise SettingsError(
            f"{title} has the random step {' and '.join(random)}, and serving must give an image "
            f"the same answer each time. {remedy}"
        )


def refuse_unknown(transform: Any, title: str, remedy: str) -> None:
    if unknown := unknown_steps(transform):
        raise SettingsError(
            f"{title} uses {' and '.join(unknown)}, which serving cannot repeat. It can repeat "
            f"Resize, CenterCrop, Grayscale, conversion to a tensor and Normalize. {remedy}"
        )
