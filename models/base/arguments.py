"""Clear errors for arguments of the wrong type in the public Python functions."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, get_args, get_origin

from .errors import SettingsError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# For each annotation: what passes for it, NumPy's numbers too, and its name in a message.
_KINDS: dict[Any, tuple[type, str]] = {
    os.PathLike: (os.PathLike, "a path"),
    str: (str, "text"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    Mapping: (Mapping, "a dict"),
    NoneType: (NoneType, "None"),
}


def check_types(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Checks each argument that is annotated with plain types alone. The others are left to it."""
    signature = inspect.signature(function)
    expected = {
        name: kinds
        for name, parameter in signature.parameters.items()
        if parameter.kind != parameter.VAR_KEYWORD and (kinds := _kinds(parameter.annotation))
    }

    @wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            if name in expected and not isinstance(value, tuple(expected[name])):
                raise SettingsError(
                    f"{function.__name__}() got {name}={type(value).__name__}(…). "
                    f"Give {' or '.join(expected[name].values())}."
                )
        return function(*arguments, **keywords)

    return checked


def _kinds(annotation: Any) -> dict[type, str] | None:
    members = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    origins = [get_origin(member) or member for member in members]
    return dict(map(_KINDS.__getitem__, origins)) if set(origins) <= _KINDS.keys() else None
