"""A torch module that the caller holds. All work is done on a copy."""

import copy
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ...models.base.errors import ModelError
from .factory import ready_for_export
from .torch_source import TorchSource, summary

_BY_FACTORY = 'or save its weights, and give model="file.py:factory" with weights='


@contextmanager
def open_module(module: nn.Module) -> Iterator[TorchSource]:
    inner = getattr(module, "_orig_mod", module)
    if isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner = getattr(inner.module, "_orig_mod", inner.module)
    title = type(inner).__name__
    copied = ready_for_export(title, _copy_on_cpu(title, inner))
    with _never_called(title, module):
        yield TorchSource(copied, title=title, name=title.lower())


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
