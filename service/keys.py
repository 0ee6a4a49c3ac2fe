"""API keys, read from the environment and from a file. No message here repeats a key."""

import codecs
import re
from pathlib import Path

from ..models.errors import SettingsError

_MAX_FILE_BYTES = 2**20
_COMMENT = re.compile(r"(^|\s)#.*")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
# Refuses what suggests more than a key: a title, a name beside it, NAME=value, a ruler, a list.
_KEY = re.compile(r"""(?=.*[A-Za-z0-9])(?!.*(["',;]|=[^=]|:$))[!-~]+""")
_RULE = "A key is printable ASCII with no space, quote, comma or semicolon, and = only at its end."


def keys_in_list(text: str, source: str) -> list[str]:
    """Separated by commas or line breaks."""
    entries = [entry for entry in map(str.strip, re.split(r"[,\n]", _unquoted(text))) if entry]
    if not entries:
        raise SettingsError(f"{source} holds no key. Give it one, or unset it to serve with none.")
    return [
        _checked(entry, f"Entry {number} of {source} is not one key. Separate keys by commas.")
        for number, entry in enumerate(entries, 1)
    ]


def keys_in_file(path: Path) -> list[str]:
    """One a line, with comments after #."""
    keys = [
        _checked(entry, f"Line {number} of {path} is not one key. Put any remark after a #.")
        for number, line in enumerate(_read(path).splitlines(), 1)
        if (entry := _COMMENT.sub("", line).strip())
    ]
    if not keys:
        raise SettingsError(
            f"{path} holds no API key. Write one a line, "
            "or leave out --api-key-file to serve with none."
        )
    return keys


def _read(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(
            f"Cannot read the API keys in {path}: {error.strerror}. Check --api-key-file."
        ) from None
    if len(data) > _MAX_FILE_BYTES:
        raise SettingsError(f"{path} is over 1 MiB, too large for API keys. Check --api-key-file.")
    # PowerShell's > writes UTF-16. Keys are ASCII, so a legacy code page can only show in comments.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8", errors="replace")
    return text.replace("\ufeff", "")  # Files that were joined have a mark in the middle too.


def _checked(entry: str, complaint: str) -> str:
    key = _unquoted(entry)
    if not _KEY.fullmatch(key):
        raise SettingsError(f"{complaint} {_RULE}")
    return key


def _unquoted(text: str) -> str:
    """Docker's --env-file keeps the quotes that a shell would remove."""
    quoted = _QUOTED.fullmatch(text)
    return quoted[2] if quoted and quoted[1] not in quoted[2] else text
