"""multipart/form-data, parsed as it arrives.

Starlette's own reader spools large files to disk through a thread, with no limit on their size.
"""

import logging
import re
from collections.abc import Callable
from typing import NamedTuple, Self
from urllib.parse import unquote

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError

from ..base.errors import MalformedBodyError

_FIRST_BOUNDARY = re.compile(rb"\s{0,8}--([ -~]{1,200})\r\n")
_PARAMETER = re.compile(r';\s*([\w*-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^;]*))')
# Older clients escape with a backslash, and browsers and curl with a percent sign.
_ESCAPE = re.compile(r'\\([\\"])|%(22|0A|0D)')

# A broken form is told to its client, who must not be able to fill the log.
logging.getLogger("python_multipart").setLevel(logging.ERROR)


class Part(NamedTuple):
    name: str
    filename: str | None
    pieces: list[bytes]  # of its content, added as they arrive


def starts_as_a_form(body: bytes) -> bool:
    return _FIRST_BOUNDARY.match(body) is not None


class FormReader:
    def __init__(self, content_type: str, start: bytes, on_part: Callable[[Part], None]) -> None:
        """`start` is the body's first block. `on_part` gets each part, and may refuse it."""
        self._on_part = on_part
        self._headers = bytearray()
        self._pieces: list[bytes] = []
        self._is_whole = False
        try:
            self._parser = MultipartParser(
                _boundary(content_type, start),
                {
                    "on_header_field": self._add_to_headers,
                    "on_header_value": self._add_to_headers,
                    "on_header_end": lambda: self._headers.extend(b"\n"),
                    "on_headers_finished": self._begin_part,
                    "on_part_data": lambda data, start, end: self._pieces.append(data[start:end]),
                    "on_end": self._end,
                },
            )
        except FormParserError:
            raise _broken() from None

    def feed(self, block: bytes) -> None:
        try:
            self._parser.write(block)
        except FormParserError:
            raise _broken() from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        del self._parser  # Its callbacks close a cycle that would keep the upload in memory.
        if error is None and not self._is_whole:
            raise _broken()

    def _add_to_headers(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]

    def _begin_part(self) -> None:
        lines = self._headers.decode(errors="replace").split("\n")
        found = (line for line in lines if line.lower().startswith("content-disposition"))
        parameters = _parameters(next(found, ""))
        self._headers.clear()
        self._pieces = []
        self._on_part(Part(parameters.get("name", ""), _filename(parameters), self._pieces))

    def _end(self) -> None:
        self._is_whole = True


def _boundary(content_type: str, start: bytes) -> bytes:
    if boundary := _parameters(content_type).get("boundary"):
        return boundary.encode("latin-1", errors="replace")
    # Callers who set Content-Type themselves lose the boundary that their library chose.
    if first_line := _FIRST_BOUNDARY.match(start):
        return first_line[1]
    raise MalformedBodyError(
        "The multipart body has no boundary. Let the HTTP client set Content-Type itself."
    )


def _parameters(header: str) -> dict[str, str]:
    """By hand: python-multipart cuts the folders off a Windows path and knows no `filename*`, and
    the standard library's `email` takes quadratic time (180 ms for a header of 16 kB).
    """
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


def _broken() -> MalformedBodyError:
    return MalformedBodyError(
        "The multipart body is cut short, or does not use the boundary in its Content-Type."
    )
