"""The one place where the bytes of a user's file become text."""

import codecs
import logging
import re

logger = logging.getLogger(__name__)

# Stands for bytes of an unknown encoding. They do no harm in a comment or an unused column, so
# each reader refuses it only in what it uses.
UNREADABLE = "\ufffd"

_WIDE_STARTS = {
    "utf-32": rb"\xff\xfe\0\0|\0\0\xfe\xff",
    "utf-16": rb"\xff\xfe|\xfe\xff",
    "utf-16-le": rb"[^\0]\0[^\0]\0",
    "utf-16-be": rb"\0[^\0]\0[^\0]",
}
_NOT_WESTERN = re.compile(
    rb"""[\x81\x8d\x8f\x90\x9d]  # Windows-1252 has no such characters.
    | [\xc2\xc3][\x80-\xbf] | \xe2\x80 | \xef\xbf\xbd  # A part of the file is UTF-8.
    | [\xc0-\xff]{4}  # These two are words in another alphabet.
    | (?<![a-zA-Z\x80-\xff]) (?=[\x80-\xbf]*[\x83\x8a\x8c\x8e\xc0-\xff])
      [\x80-\xff]{2,}+ (?![a-zA-Z])""",
    re.VERBOSE,
)


def decode_text(content: bytes, *, warn_of: object = None) -> str:
    """UTF-8, UTF-16, UTF-32 or Excel's Windows-1252, with a line feed for every line ending.

    A neighbouring code page can pass for the last, so a file named in `warn_of` gets a warning.
    """
    content = content.removeprefix(codecs.BOM_UTF8)
    wide = next((name for name, start in _WIDE_STARTS.items() if re.match(start, content)), None)
    text = content.decode(wide or "utf-8", "replace")
    if not wide and UNREADABLE in text and not _NOT_WESTERN.search(content):
        text = content.decode("cp1252")
        if warn_of and (word := re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)):
            message = "%s is read as Windows-1252. If %r is misspelt, save the file as UTF-8."
            logger.warning(message, warn_of, word[0])
    # Files that were joined carry byte-order marks in the middle too, and DOS ends with Ctrl-Z.
    return re.sub(r"\r\r\n|\r\n?", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))
