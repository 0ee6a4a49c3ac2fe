"""A user's text files: how their bytes become text, and settings in JSON, TOML or YAML."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from ..base.errors import LaplaceServeError, SettingsError
from .files import expanded

_SYNTAX_OF_SUFFIX = {".json": "JSON", ".toml": "TOML", ".yaml": "YAML", ".yml": "YAML"}


def decode_text(content: bytes, where: object, error: type[LaplaceServeError]) -> str:
    """UTF-8, with a line feed for every line ending. The error never quotes the file."""
    try:
        # No text holds a NUL, but UTF-16 with no mark does, and would pass for UTF-8.
        text = content.replace(b"\0", b"\xff").decode("utf-8-sig")
    except UnicodeDecodeError as fault:
        line = len(fault.object[: fault.start + 1].splitlines())
        raise error(
            f"{where}, line {line}: this is not a text file in UTF-8. Save the file as UTF-8: in "
            "Excel as 'CSV UTF-8', and in PowerShell with `Set-Content -Encoding utf8`."
        ) from None
    # Files that were joined carry byte-order marks in the middle too, and DOS ends with Ctrl-Z.
    return re.sub(r"\r\r\n|\r\n?", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))


def read_settings_file(path: str | Path, *, keys: list[str]) -> dict[str, Any]:
    """The file's settings, under the spelling that `keys` gives their names."""
    path = expanded(path)
    try:
        text = decode_text(path.read_bytes(), path, SettingsError)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    text = text.replace("\N{NO-BREAK SPACE}", " ").expandtabs(4)
    # Notepad adds .txt to any name.
    syntax = _SYNTAX_OF_SUFFIX.get(Path(path.name.lower().removesuffix(".txt")).suffix)
    if syntax is None:
        raise SettingsError(
            f"The name {path} does not say how the file is written. "
            f"End it in one of {', '.join(_SYNTAX_OF_SUFFIX)}."
        )
    try:
        pairs = _parse(text, syntax)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        detail = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise SettingsError(f"{path} is not valid {syntax}: {detail}") from error
    if not pairs:
        raise SettingsError(
            f"{path} holds no settings. Give names, such as {keys[0]}, with their values."
        )
    settings = {}
    for name, value in pairs:
        key = re.sub(r"[-\s]+", "_", str(name).strip().lower())
        if key in settings:
            raise SettingsError(f"{path} sets {key} twice. Keep one of them.")
        settings[key] = value.strip().lower() if isinstance(value, str) else value
    check_keys(settings, keys, where=str(path))
    return settings


def check_keys(given: Iterable[str], keys: list[str], *, where: str) -> None:
    for name in given:
        if name not in keys:
            close = difflib.get_close_matches(str(name), keys, n=1)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            raise SettingsError(
                f"{where} has an unknown setting {name!r}. {hint}"
                f"The settings are {', '.join(keys)}."
            )


def _parse(text: str, syntax: str) -> list[tuple[Any, Any]]:
    """Pairs rather than a dict, in which a repeated name would win in silence."""
    if syntax == "TOML":
        return list(tomllib.loads(text).items())
    if syntax == "JSON":
        parsed = json.loads(text, object_pairs_hook=tuple)
        return list(parsed) if isinstance(parsed, tuple) else []
    loader = _Loader(text)
    root = loader.get_single_node()
    return loader.construct_pairs(root, deep=True) if isinstance(root, yaml.MappingNode) else []


class _Loader(yaml.SafeLoader):
    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """YAML would read 032 as 26, 0x10 as 16 and 24:32 as 1472."""
        try:
            return int(self.construct_scalar(node))
        except ValueError:
            return node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
