"""Checks of a caller's arguments: their types, and the name of a source (a camera or client)."""

import difflib
import inspect
import os
import re
from collections.abc import Callable, Mapping
from functools import wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, get_args, get_origin

from .errors import SettingsError, quoted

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

MAX_SOURCE_LENGTH = 64
UNNAMED = ""

_NOT_TEXT = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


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
        if name := min(keywords.keys() - signature.parameters.keys(), default=None):
            (close,) = difflib.get_close_matches(name, signature.parameters, n=1, cutoff=0)
            raise SettingsError(
                f"{function.__name__}() has no argument {name!r}. Did you mean {close!r}?"
            )
        for name, value in signature.bind(*arguments, **keywords).arguments.items():
            if name in expected and not isinstance(value, tuple(expected[name])):
                raise SettingsError(
                    f"{function.__name__}() got {name}={type(value).__name__}(…). "
                    f"Give {' or '.join(expected[name].values())}."
                )
        return function(*arguments, **keywords)

    return checked


def source_name(value: object) -> str:
    """Raises ValueError. A long name is not cut short, which could merge two sources."""
    text = str(value) if type(value) is int else value
    # Also for NumPy's text and an enum's, of which str() would give the member's name.
    name = str.strip(text) if isinstance(text, str) else None
    if name is None or len(name) > MAX_SOURCE_LENGTH or _NOT_TEXT.search(name):
        raise ValueError(
            f"source is {quoted(value)}, but must be a name of at most {MAX_SOURCE_LENGTH} "
            "characters, with no control characters"
        )
    return name


def checked_source(source: str | None) -> str:
    """For a Python argument or a command's option. Raises SettingsError."""
    try:
        return UNNAMED if source is None else source_name(source)
    except ValueError as error:
        raise SettingsError(f"The {error}.") from None


def _kinds(annotation: Any) -> dict[type, str] | None:
    members = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
    origins = [get_origin(member) or member for member in members]
    return dict(map(_KINDS.__getitem__, origins)) if set(origins) <= _KINDS.keys() else None
