"""A network of the user's own code: built by file.py:factory, or a module that the caller holds."""

import copy
import importlib
import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ...models.base.errors import ModelError
from ...models.io.files import expanded
from .checkpoint import read_checkpoint
from .network import EXPORTED_PROGRAM, did_you_mean, probably_meant
from .torch_source import TorchSource, located, summary

# Stands in as the package of a file that is in none, so that its relative imports work.
_LOOSE_FILES = "_laplace_serve_factory"
_BY_FACTORY = 'or save its weights, and give model="file.py:factory" with weights='


@contextmanager
def open_factory(source: str, weights: Path | None) -> Iterator[TorchSource]:
    """The user's code can be imported until the block ends, since forward() may import too."""
    place, _, attribute = source.rpartition(":")
    if place.endswith(".py"):
        file = expanded(place).absolute()
        if not file.is_file():
            raise ModelError(f"There is no file {place}. Pass --model path/to/file.py:factory.")
        module_name, folders = _locate(file)
        package = module_name.partition(".")[0]
        # Python would hand back the package that it already has, and so another network.
        if package in sys.modules and not _is_imported_from(package, folders[:1]):
            raise ModelError(
                f"The factory lies in {folders[0] / package}, but another package named {package} "
                "is already imported. Rename the folder, or move the factory out of it."
            )
        title, name = f"{file.name}:{attribute}", file.stem
    else:
        module_name, folders = place, [Path.cwd()]
        title, name = source, attribute
    with _importable(folders):
        opened = TorchSource(_build(title, _find(module_name, attribute)), title, name)
        if weights is None:
            note = f"No --weights were given, so the weights are those that {title} loads."
            yield replace(opened, notes=(note,))
        else:
            yield read_checkpoint(weights).loaded_into(opened)


@contextmanager
def open_module(module: nn.Module) -> Iterator[TorchSource]:
    """All work is done on a copy."""
    title = type(inner := _unwrapped(module)).__name__
    copied = _in_eval_mode(title, _copy_on_cpu(title, inner))
    with _never_called(title, module):
        yield TorchSource(copied, title, title.lower())


def _locate(file: Path) -> tuple[str, list[Path]]:
    """The file's module name, and the folders in which its imports may start."""
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    parts = file.relative_to(root).with_suffix("").parts
    if root == file.parent:
        parts = (_LOOSE_FILES, *parts)
    return ".".join(parts).removesuffix(".__init__"), [root, file.parent, Path.cwd()]


@contextmanager
def _importable(folders: list[Path]) -> Iterator[None]:
    """Put `folders` on the import path, and afterwards forget what was imported from them."""
    path_before, modules_before = list(sys.path), set(sys.modules)
    sys.path[:0] = map(str, folders)
    package = ModuleSpec(_LOOSE_FILES, None, is_package=True)
    package.submodule_search_locations = [str(folders[0])]
    sys.modules[_LOOSE_FILES] = module_from_spec(package)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        imported = set(sys.modules) - modules_before
        own = {name for name in imported if "." not in name and _is_imported_from(name, folders)}
        for name in imported:
            if name.partition(".")[0] in own | {_LOOSE_FILES}:
                del sys.modules[name]
        sys.path[:] = path_before


def _is_imported_from(name: str, folders: list[Path]) -> bool:
    spec = getattr(sys.modules[name], "__spec__", None)
    places = (spec.submodule_search_locations or [spec.origin]) if spec else []
    return any(place and Path(place).parent in folders for place in places)


def _find(module_name: str, attribute: str) -> Any:
    shown = module_name.removeprefix(f"{_LOOSE_FILES}.")
    try:
        found = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        remedy = ""
        if isinstance(error, SystemExit):
            remedy = ' Put its script part under if __name__ == "__main__".'
        elif isinstance(error, ImportError) and f"{module_name}.".startswith(f"{error.name}."):
            hint = probably_meant(f"{shown}:{attribute}")
            remedy = f" Run from the folder that holds it, or correct the name. {hint}"
        raise ModelError(f"Importing {shown} failed with {located(error)}.{remedy}") from error
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise ModelError(f"{shown} has no {part!r}.{did_you_mean(part, dir(found))}")
        found = getattr(found, part)
    return found


def _build(title: str, network: Any) -> nn.Module:
    if callable(network) and not isinstance(network, nn.Module | ExportedProgram):
        try:
            network = network()
        except (Exception, SystemExit) as error:
            raise ModelError(
                f"{title} failed with {located(error)}. Give a function that runs without "
                "arguments, and returns the network."
            ) from error
    if isinstance(network, ExportedProgram):
        raise ModelError(f"{title} gives {EXPORTED_PROGRAM}")
    if not isinstance(network, nn.Module):
        raise ModelError(f"{title} gives a {type(network).__name__}. Return a torch.nn.Module.")
    return _in_eval_mode(title, _unwrapped(network))


def _unwrapped(network: nn.Module) -> nn.Module:
    """Neither torch.compile's wrapper nor DataParallel can be exported."""
    network = getattr(network, "_orig_mod", network)
    is_parallel = isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return _unwrapped(network.module) if is_parallel else network


def _in_eval_mode(title: str, network: nn.Module) -> nn.Module:
    try:
        network.eval()
    except NotImplementedError as error:  # as such a program's module() does, at any depth
        raise ModelError(f"{title} gives {EXPORTED_PROGRAM}") from error
    except Exception as error:
        raise ModelError(f"eval() of {title} failed with {located(error)}.") from error
    return network


def _copy_on_cpu(title: str, module: nn.Module) -> nn.Module:
    try:
        # Made here, so that a GPU needs no room for a second network.
        memo = {
            id(each): nn.Parameter(each.detach().to("cpu", copy=True), requires_grad=False)
            for each in module.parameters()
        }
        with _DetachedCopies(), torch.no_grad():
            copied = copy.deepcopy(module, memo)
            # After `net.forward = torch.compile(net.forward)`, a copy would run the original.
            for layer in copied.modules():
                for name, value in list(vars(layer).items()):
                    if _is_torch_wrapper(value):
                        bare = inspect.unwrap(value, stop=lambda f: not _is_torch_wrapper(f))
                        vars(layer)[name] = copy.deepcopy(bare, memo)
        return copied
    except Exception as error:  # It may hold any object.
        raise ModelError(
            f"{title} cannot be copied ({summary(error)}), and your own is never changed. Give "
            f"the bare network, with its weights loaded, {_BY_FACTORY}."
        ) from error


def _is_torch_wrapper(value: Any) -> bool:
    """A function from torch.compile or autocast, neither of which an export keeps."""
    is_wrapper = inspect.isfunction(value) and hasattr(value, "__wrapped__")
    return is_wrapper and value.__globals__["__name__"].startswith(("torch._dynamo.", "torch.amp."))


class _DetachedCopies(TorchFunctionMode):
    """deepcopy refuses a tensor that is part of a graph, such as an activation kept by a hook."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **(kwargs or {}))


@contextmanager
def _never_called(title: str, original: nn.Module) -> Iterator[None]:
    """A copy shares its functions. One that closes over the original would train its batch norm."""
    layers, thread = set(map(id, original.modules())), threading.get_ident()

    def refuse(layer: nn.Module, _: Any) -> None:
        if id(layer) in layers and threading.get_ident() == thread:
            raise ModelError(
                f"A copy of {title} still calls the original's {type(layer).__name__}, through a "
                f"lambda, a hook or a global name. Reach its layers through self, {_BY_FACTORY}."
            )

    with register_module_forward_pre_hook(refuse):
        yield
