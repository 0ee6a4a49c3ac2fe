"""Built-in architectures: by name, or recognised from a checkpoint."""

from pathlib import Path

from ...models.errors import ModelError, SettingsError
from ...models.networks import RESNETS
from ...models.networks.recipe import Architecture
from ...models.networks.weights import load_weights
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
    """The built-in ResNet whose tensors the file holds."""
    weights, notes = read_checkpoint(path)
    for name in RESNETS:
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
        f"{path.name} holds weights, but not those of a built-in ResNet. Name its network, "
        f"as in --model torchvision:resnet50 --weights {path}; timm:NAME and file.py:factory "
        "also take --weights."
    )
