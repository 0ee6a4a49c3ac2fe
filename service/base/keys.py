"""Reads the API keys from a variable or a file. No message here repeats a key."""

import re
from pathlib import Path

from ...models.base.errors import SettingsError
from ...models.io.files import expanded
from ...models.io.text import decode_text

# A heading or a placeholder that passed for an API key would be one that anybody can guess, so what
# looks like one stops the start. The patterns are narrow so as to spare real keys: taking letters
# with digits after them for a word would refuse 7% of random keys of 16 letters and digits.
_MAX_KEY_FILE_BYTES = 2**20
_COMMENT = re.compile(r"(^|\s)#.*")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
# Refuses what suggests more than a key: a title, a name beside it, NAME=value, a ruler, a list.
_KEY = re.compile(r"""(?=.*[A-Za-z0-9])(?!.*(["',;]|=[^=]|:$))[!-~]+""")
_KEY_RULE = (
    "A key is printable ASCII with no space, quote, comma or semicolon, and = only at its end."
)
_NOT_A_KEY = re.compile(
    r"""(?!\{[-\da-fA-F]{36}\}) \$? (\[.*\] | <.*> | \(.*\) | \{.*\})  # in brackets, unless a GUID
    | (?P<mark>[*`]+ | --+ | __+) [A-Za-z][\w.-]{0,40} (?P=mark) | ```[a-z]*  # Markdown
    | \$[A-Z_]+ | %[A-Z_]+%  # a variable that was not filled in""",
    re.VERBOSE,
)
# staging, QA, WebTeam, iOS or team1. Each is so narrow that a random key hardly ever fits it.
_WORD = r"""(?: [A-Z]{1,15}+ | (?:(?:API)?[A-Z]?[a-z]{2,15}+ | [a-z])
    (?:[A-Z][a-z]{2,15}+ | API | [A-Z]{2,3}(?![A-Za-z])){0,3} ) (?:20\d\d | \d\d?)?"""
_WORDS = re.compile(
    rf"""(?!(?i:.*[b-df-hj-np-tv-xz]{{6}})) \W* {_WORD} ([_./-] ({_WORD} | \d{{1,4}})){{0,5}} \W*
    | \W* \d{{1,4}} ([_./-] \d{{1,4}}){{0,2}} \W*  # a date, a year or an item's number
    | [\w.+-]+@[\w-]+\.[a-z.]+  # an email address""",
    re.VERBOSE,
)
_LONGEST_HEADING = 20  # unless it is only two words: a passphrase has more
_LONG_KEY = 16


def keys_in_list(text: str, source: str) -> list[str]:
    """Separated by commas or line breaks."""
    entries = [entry for entry in map(str.strip, re.split(r"[,\n]", _unquoted(text))) if entry]
    if not entries:
        raise SettingsError(f"{source} holds no key. Give it one, or unset it to serve with none.")
    return [
        _checked_key(_unquoted(entry), f"Entry {number} of {source}", "Separate keys by commas.")
        for number, entry in enumerate(entries, 1)
    ]


def keys_in_file(path: Path) -> list[str]:
    """One a line, with comments after #. What is in quotes is never taken for a heading."""
    keys: list[str] = []
    heading, is_short = 0, False
    for number, line in enumerate(_read_key_file(path).split("\n"), 1):
        if not (entry := _COMMENT.sub("", line).strip()):
            continue
        key = _unquoted(entry)
        where, is_quoted = f"Line {number} of {path}", key != entry
        keys.append(_checked_key(key, where, "Put any remark after a #.", is_meant=is_quoted))
        is_word = _is_heading_like(key)
        if heading and len(key) >= _LONG_KEY and (is_short or not is_word):
            raise SettingsError(
                f"Line {heading} of {path} is a word above a long key, like a heading. "
                "Put a # before it, or quotation marks around it if it is a key."
            )
        if is_word and not is_quoted and not is_short:
            heading, is_short = number, len(key) < _LONG_KEY
    if not keys:
        raise SettingsError(
            f"{path} holds no API key. Write one a line, "
            "or leave out --api-key-file to serve with none."
        )
    return keys


def _read_key_file(path: Path) -> str:
    try:
        with expanded(path).open("rb") as file:
            data = file.read(_MAX_KEY_FILE_BYTES + 1)
    except OSError as error:
        raise SettingsError(
            f"Cannot read the API keys in {path}: {error.strerror}. Check that path."
        ) from None
    if len(data) > _MAX_KEY_FILE_BYTES:
        raise SettingsError(f"{path} is over 1 MiB, too large for API keys. Check that path.")
    return decode_text(data, path, SettingsError)


def _checked_key(key: str, where: str, remedy: str, *, is_meant: bool = False) -> str:
    if not _KEY.fullmatch(key):
        raise SettingsError(f"{where} is not one key. {remedy} {_KEY_RULE}")
    if not is_meant and (_NOT_A_KEY.fullmatch(key) or _is_empty_assignment(key)):
        raise SettingsError(
            f"{where} holds no key, but a heading, a placeholder or a name with no value. Delete "
            "it, or write the key alone. In a key file, what is in quotation marks is a key."
        )
    return key


def _is_heading_like(key: str) -> bool:
    is_brief = len(key) <= _LONGEST_HEADING or len(re.findall("[_/-]", key)) < 2
    return is_brief and not key.endswith("=") and _WORDS.fullmatch(key) is not None


def _is_empty_assignment(key: str) -> bool:
    """NAME=, as against base64, which is random and is padded to a multiple of four."""
    if not re.fullmatch(r"[A-Za-z_][\w.-]*=", key):
        return False
    is_snake_case = "_" in key and (key.isupper() or key.islower())
    is_badly_padded = len(key) < _LONG_KEY and len(key) % 4 != 0
    return is_snake_case or is_badly_padded or _WORDS.fullmatch(key) is not None


def _unquoted(text: str) -> str:
    """Docker's --env-file keeps the quotes that a shell would remove."""
    quoted = _QUOTED.fullmatch(text)
    return quoted[2] if quoted and quoted[1] not in quoted[2] else text
