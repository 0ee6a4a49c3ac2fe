"""API keys, read from the environment and from a file. No message here repeats a key."""

import re
from pathlib import Path

from ..models.errors import SettingsError
from ..models.io.text import decode_text

_MAX_FILE_BYTES = 2**20
_COMMENT = re.compile(r"(^|\s)#.*")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
# Refuses what suggests more than a key: a title, a name beside it, NAME=value, a ruler, a list.
_KEY = re.compile(r"""(?=.*[A-Za-z0-9])(?!.*(["',;]|=[^=]|:$))[!-~]+""")
_RULE = "A key is printable ASCII with no space, quote, comma or semicolon, and = only at its end."
# Each is so narrow that a random key hardly ever fits it.
_NOT_A_KEY = re.compile(
    r"""[\[<({*`]+ [$A-Za-z][\w.:-]* [\]>)}*`]+ | ```[a-z]* | (--+|__+) [A-Za-z]+ (--+|__+)
    | \$\{.*\} | \$\(\w+\) | \$[A-Z_]+ | %[A-Z_]+%  # a variable that was not filled in
    | ([A-Z]+(_[A-Z0-9]+)+ | [A-Z]{1,14} | [A-Za-z][a-z_.-]{0,13}
       | [A-Za-z_.-]*(key|Key|token|Token|secret|Secret)s?)=""",
    re.VERBOSE,
)
_WORD = r"(?:[A-Z]?[a-z]{1,15}+|[A-Z]{1,15}+)"
_HEADING = re.compile(
    rf"""\W* ( {_WORD} ([_./-]{_WORD} | ([A-Z][a-z]{{2,}}){{1,2}})?  # staging, web-team, WebTeam
    | [A-Z][a-z]+[_-]?\d{{1,4}} | [\w.+-]+@[\w-]+\.[a-z.]+ ) [^\w=]*  # Team2, an email address""",
    re.VERBOSE,
)
_LONG_KEY = 16


def keys_in_list(text: str, source: str) -> list[str]:
    """Separated by commas or line breaks."""
    entries = [entry for entry in map(str.strip, re.split(r"[,\n]", _unquoted(text))) if entry]
    if not entries:
        raise SettingsError(f"{source} holds no key. Give it one, or unset it to serve with none.")
    return [
        _checked(_unquoted(entry), f"Entry {number} of {source}", "Separate keys by commas.")
        for number, entry in enumerate(entries, 1)
    ]


def keys_in_file(path: Path) -> list[str]:
    """One a line, with comments after #. What is in quotes is never taken for a heading."""
    keys: list[str] = []
    heading, is_capital = 0, False
    for number, line in enumerate(_read(path).split("\n"), 1):
        if not (entry := _COMMENT.sub("", line).strip()):
            continue
        key = _unquoted(entry)
        where, is_quoted = f"Line {number} of {path}", key != entry
        keys.append(_checked(key, where, "Put any remark after a #.", is_meant=is_quoted))
        is_word, is_long = _HEADING.fullmatch(key) is not None, len(key) >= _LONG_KEY
        # A capital makes a heading likelier, so less is then asked of what stands below it.
        if heading and ((is_long or not is_word) if is_capital else (is_long and not is_word)):
            raise SettingsError(
                f"Line {heading} of {path} is a word above other keys, like a heading. "
                "Put a # before it, or quotation marks around it if it is a key."
            )
        if is_word and not is_quoted and not is_capital:
            heading, is_capital = number, key.istitle()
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
    return decode_text(data)


def _checked(key: str, where: str, remedy: str, *, is_meant: bool = False) -> str:
    if not _KEY.fullmatch(key):
        raise SettingsError(f"{where} is not one key. {remedy} {_RULE}")
    if not is_meant and _NOT_A_KEY.fullmatch(key):
        raise SettingsError(
            f"{where} holds no key, but a heading, a placeholder or a name with no value. Delete "
            "it, or write the key alone. In a key file, what is in quotation marks is a key."
        )
    return key


def _unquoted(text: str) -> str:
    """Docker's --env-file keeps the quotes that a shell would remove."""
    quoted = _QUOTED.fullmatch(text)
    return quoted[2] if quoted and quoted[1] not in quoted[2] else text
