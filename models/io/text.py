"""The one place where the bytes of a user's file become text."""

import re

from ..base.errors import LaplaceServeError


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
