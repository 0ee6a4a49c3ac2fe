"""Built-in architectures: by name, recognised from a checkpoint, or from a trained folder."""

from pathlib import Path

from ...models.errors import ModelError, SettingsError
from ...models.networks import ARCHITECTURES
from ...models.networks.folder import WEIGHTS_FILE, read_description
from ...models.networks.recipe import Architecture
from ...models.networks.weights import load_weights
from ..data import ClassList
from .checkpoint import align_keys, load_checkpoint, read_checkpoint
from .torch_source import TorchSource


def open_builtin(name: str, weights: Path | None) -> TorchSource:
    if weights is None:
        raise SettingsError(f"{name} has no pretrained weights. Pass yours with --weights FILE.")
    architecture = Architecture("builtin", name)
    module = architecture.build()
    notes = load_checkpoint(module, weights)
    return TorchSource(
        module, title=name, name=name, checkpoint=weights, architecture=architecture, notes=notes
    )


def open_checkpoint(path: Path) -> TorchSource:
    """The built-in network whose tensors the file holds."""
    weights, notes = read_checkpoint(path)
    for name in ARCHITECTURES:
        architecture = Architecture("builtin", name)
        module = architecture.build()
        try:
            assumptions = load_weights(module, align_keys(weights, module.state_dict().keys()))
        except ModelError:
            continue
        recognised = f"{path.name} holds the tensors of the built-in {name}, which is assumed."
        return TorchSource(
            module,
            title=name,
            name=name,
            checkpoint=path,
            architecture=architecture,
            notes=(recognised, *notes, *assumptions),
        )
    raise ModelError(
        f"{path.name} holds weights, but not those of a built-in architecture. Name its network, "
        f"as in --model torchvision:resnet50 --weights {path}; timm:NAME and file.py:factory "
        "also take --weights."
    )


def open_folder(folder: Path) -> TorchSource:
    description = read_description(folder)
    architecture = Architecture("builtin", description.architecture)
    module = architecture.build()
    load_checkpoint(module, folder / WEIGHTS_FILE)
    name = folder.resolve().name
    return TorchSource(
        module,
        title=name,
        name=name,
        checkpoint=folder / WEIGHTS_FILE,
        architecture=architecture,
        preprocessing=description.preprocessing,
        classes=ClassList(description.classes),
    )
