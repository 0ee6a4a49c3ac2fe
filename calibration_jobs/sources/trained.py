"""The folder that `train` wrote."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...models.base.errors import ModelError
from ...models.networks import DESCRIPTION_FILE
from ...models.networks.weights import GRAPH_FILE, WEIGHTS_FILE, Description, read_description
from ..data.class_lists import ClassList
from .checkpoint import read_checkpoint
from .convert import convert
from .network import Network, model_name, resolve_preprocessing, usable_classes
from .onnx_file import load_onnx
from .torch_source import TorchSource


def load_trained(folder: Path, given: dict[str, Any]) -> Network:
    description = read_description(folder)
    if description.architecture is not None:
        return convert(open_trained(folder), given)
    name = folder.resolve().name
    preprocessing, notes = resolve_preprocessing(
        name, declared=description.preprocessing, given=given, channels=None
    )
    network = load_onnx(folder / GRAPH_FILE, preprocessing.model_dump())
    classes, note = usable_classes(name, _classes(description), network.last_layer)
    return replace(network, classes=classes, name=model_name(name), notes=(*notes, note))


def open_trained(folder: Path) -> TorchSource:
    description = read_description(folder)
    if description.architecture is None:
        raise ModelError(
            f"{folder} does not hold the code of its network. Give --model what it was trained "
            f"from, and --weights {folder / WEIGHTS_FILE}."
        )
    module = description.architecture.build()
    read_checkpoint(folder / WEIGHTS_FILE).load(module)
    name, library = folder.resolve().name, description.architecture.library
    return TorchSource(
        module,
        title=name,
        name=name,
        libraries=() if library == "builtin" else (library,),
        checkpoint=folder / WEIGHTS_FILE,
        architecture=description.architecture,
        preprocessing=description.preprocessing,
        classes=_classes(description),
    )


def described_by_folder(source: TorchSource) -> TorchSource:
    """If its --weights lie in a trained folder, the source with that folder's settings."""
    weights = source.checkpoint
    if (
        weights is None
        or weights.name != WEIGHTS_FILE
        or not weights.with_name(DESCRIPTION_FILE).exists()
    ):
        return source
    description = read_description(weights.parent)
    return replace(source, preprocessing=description.preprocessing, classes=_classes(description))


def _classes(description: Description) -> ClassList:
    return ClassList(description.classes, description.class_ids, description.class_aliases)
