"""What a user may have meant. Each function gives a sentence to append, or nothing."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

from ...models.networks import ARCHITECTURES

SPELLINGS = {
    "timm": "timm",
    "torchvision": "torchvision",
    "tv": "torchvision",
    "hf": "hf",
    "huggingface": "hf",
    "transformers": "hf",
}
IMAGENET_NETWORK = re.compile(r"resnet(18|34|50|101|152)|(densenet|resnext|wide_resnet)\d\w+")


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    return _offer(prefix + match for match in difflib.get_close_matches(name, list(known)))


def similar_sources(source: str) -> str:
    prefix, colon, name = source.partition(":")
    if colon:
        close = difflib.get_close_matches(prefix.lower(), SPELLINGS, n=1) if name else []
        return _offer(f"{SPELLINGS[spelling]}:{name}" for spelling in close)
    if IMAGENET_NETWORK.fullmatch(source):
        return _offer([f"torchvision:{source}", f"timm:{source}"])
    path = Path(source)
    if re.fullmatch(r"[\w-]+/[\w-]+", source) and not path.parent.is_dir():
        return _offer([f"hf:{source}"])
    files = difflib.get_close_matches(path.name, [file.name for file in path.parent.glob("*")])
    return did_you_mean(source, ARCHITECTURES) or _offer(str(path.parent / file) for file in files)


def _offer(names: Iterable[str]) -> str:
    choice = " or ".join(names)
    return f" Did you mean {choice}?" if choice else ""


def exported_program(subject: str) -> str:
    return (
        f"{subject} an exported program (torch.export), whose mode and input sizes are fixed. "
        "Use the module that it was exported from. Or export it to ONNX and fit that file: "
        'pip install onnxscript, then torch.onnx.export(torch.export.load(FILE), f="model.onnx").'
    )
