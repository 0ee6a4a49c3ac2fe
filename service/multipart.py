"""multipart/form-data that is already in memory.

Starlette's parser spools large files to disk through a thread and puts no limit on their size.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from .errors import MalformedBodyError

_MAX_HEADER_BYTES = 8192
_PARAMETER = re.compile(r';\s*([\w*-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^;]*))')
_DISPOSITION = re.compile(r"^content-disposition\s*:(.*)$", re.IGNORECASE | re.MULTILINE)
_FIRST_BOUNDARY = re.compile(rb"--([!-~]{1,200})\r\n")
# Older clients escape with a backslash, and browsers and curl with a percent sign.
_ESCAPE = re.compile(r'\\([\\"])|%(22|0A|0D)')


class Part(NamedTuple):
    name: str
    filename: str | None
    content: bytes


def read_parts(body: bytes, content_type: str) -> Iterator[Part]:
    opening = b"--" + _boundary(body, content_type)
    delimiter = b"\r\n" + opening
    position = _find(body, opening, 0, len(body)) + len(opening)
    while not body.startswith(b"--", position):
        headers_end = _find(body, b"\r\n\r\n", position, position + _MAX_HEADER_BYTES)
        end = _find(body, delimiter, headers_end + 2, len(body))
        disposition = _DISPOSITION.search(body[position:headers_end].decode(errors="replace"))
        parameters = _parameters(disposition[1] if disposition else "")
        yield Part(parameters.get("name", ""), _filename(parameters), body[headers_end + 4 : end])
        position = end + len(delimiter)


def _boundary(body: bytes, content_type: str) -> bytes:
    if boundary := _parameters(content_type).get("boundary"):
        return boundary.encode("latin-1")
    # Callers who set Content-Type themselves lose the boundary that their library chose.
    if first_line := _FIRST_BOUNDARY.match(body):
        return first_line[1]
    raise MalformedBodyError(
        "The multipart body has no boundary. Let the HTTP client set Content-Type itself."
    )


def _find(body: bytes, mark: bytes, start: int, stop: int) -> int:
    position = body.find(mark, start, stop)
    if position < 0:
        raise MalformedBodyError(
            "The multipart body is cut short, or does not use the boundary in its Content-Type."
        )
    return position


def _parameters(header: str) -> dict[str, str]:
    return {
        name.lower(): _ESCAPE.sub(_unescape, in_quotes) or bare.strip()
        for name, in_quotes, bare in _PARAMETER.findall(header)
    }


def _unescape(escape: re.Match[str]) -> str:
    return escape[1] or chr(int(escape[2], 16))


def _filename(parameters: dict[str, str]) -> str | None:
    extended = parameters.get("filename*", "")
    if extended.lower().startswith("utf-8'"):
        return unquote(extended.split("'", 2)[-1])
    return parameters.get("filename")
