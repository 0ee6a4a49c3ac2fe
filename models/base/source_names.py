"""The name that a request gives to its camera or client."""

import re

from .errors import SettingsError, quoted

MAX_SOURCE_LENGTH = 64
UNNAMED = ""

_NOT_TEXT = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def source_name(value: object) -> str:
    """Raises ValueError. A long name is not cut short, which could merge two sources."""
    name = str(value).strip()
    if type(value) not in (str, int) or len(name) > MAX_SOURCE_LENGTH or _NOT_TEXT.search(name):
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


def source_names(value: object) -> object:
    """For the settings: the names in a list with commas."""
    return tuple(filter(None, map(source_name, value.split(",")))) if type(value) is str else value
