"""The images in a request body: raw, multipart or JSON."""

import binascii
import codecs
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from ...models.base.errors import ImageError, quoted
from ...models.io.signatures import REFUSALS, file_kind
from ..base.errors import InvalidRequestError, MalformedBodyError, TooManyImagesError, closest
from ..inference.options import Options
from ..inference.scorer import Image
from .multipart import FormReader, Part

_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,256}\{")
_URL_START = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{0,20}://")
_DATA_URL_START = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_FILE_FIELDS = ("file", "files", "files[]")
_IMAGE_KEYS = ("image", "input", "id")
_SPARE_FIELDS = 64
_OPTION_BYTES = 1024  # More than any valid value has.

_HOW_TO_SEND_ONE = (
    'Send the image as the body, as the multipart field "file", or as JSON {"image": base64}.'
)
_HOW_TO_SEND_MANY = 'Send multipart fields named "files", or JSON {"images": [base64, …]}.'


class Contents(NamedTuple):
    images: list[Image]
    options: dict[str, Any]


def read_contents(body: bytes, content_type: str, *, batch: bool, max_images: int) -> Contents:
    """One image, or for a batch from one to `max_images`."""
    # The bytes count for more than their label: curl calls every body a form.
    media_type = content_type.partition(";")[0].strip().lower()
    if not body:
        contents = Contents([], {})
    elif media_type == "multipart/form-data" and (body.startswith(b"--") or not _is_image(body)):
        contents = _from_multipart(body, content_type, batch, max_images)
    elif _JSON_START.match(body) or (media_type.endswith("json") and not _is_image(body)):
        contents = _from_json(body, batch, max_images)
    elif batch:
        raise InvalidRequestError(f"The body is neither multipart nor JSON. {_HOW_TO_SEND_MANY}")
    else:
        contents = Contents([Image(None, body)], {})

    if not contents.images:
        raise InvalidRequestError(f"The request holds no image. {_how_to_send(batch)}")
    if len(contents.images) > 1 and not batch:
        raise InvalidRequestError("This route takes one image. Send several to …/predict/batch.")
    return contents


def _from_multipart(body: bytes, content_type: str, batch: bool, max_images: int) -> Contents:
    files: list[Part] = []
    fields: list[Part] = []

    def add(part: Part) -> None:
        if part.name not in (*_FILE_FIELDS, *Options._fields):
            raise InvalidRequestError(
                f"The form has an unknown field {quoted(part.name)}. {_how_to_send(batch)}"
            )
        (files if part.name in _FILE_FIELDS else fields).append(part)
        if len(files) > max_images or len(fields) > _SPARE_FIELDS:
            raise _too_many(max_images)

    with FormReader(content_type, body, add) as form:
        form.feed(body)
    uploads = [(part.filename or None, b"".join(part.pieces)) for part in files]
    options = {
        part.name: b"".join(part.pieces)[:_OPTION_BYTES].decode(errors="replace") for part in fields
    }
    # Such as `curl -F files=cat.jpg`: no file was sent, so there is no batch to answer.
    if uploads and all(name is None and file_kind(image) == "text" for name, image in uploads):
        raise ImageError(REFUSALS["text"])
    return Contents([Image(*each) for each in uploads], options)


def _from_json(body: bytes, batch: bool, max_images: int) -> Contents:
    # Millions of tiny values would take thirty times their size in memory once parsed.
    if body.count(b",") > 16 * max_images + _SPARE_FIELDS:
        raise _too_many(max_images)
    try:
        document = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise MalformedBodyError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise InvalidRequestError(f"The JSON body is not an object. {_how_to_send(batch)}")

    given = {name: document.pop(name, None) for name in Options._fields}
    options = {name: value for name, value in given.items() if value is not None}
    if fault := _unknown_key(document, ["images"] if batch else _IMAGE_KEYS):
        raise InvalidRequestError(f"{fault} {_how_to_send(batch)}")
    if not batch:
        return Contents([_from_json_entry(document)] if "image" in document else [], options)
    entries = document.get("images", [])
    if not isinstance(entries, list):
        raise InvalidRequestError(f'"images" is not a list. {_HOW_TO_SEND_MANY}')
    if len(entries) > max_images:
        raise _too_many(max_images)
    return Contents([_from_json_entry(entry) for entry in entries], options)


def _from_json_entry(entry: Any) -> Image:
    if not isinstance(entry, dict):
        return Image(None, from_base64(entry))
    name = entry.get("input", entry.get("id"))
    if name is not None and type(name) not in (str, int):
        return Image(None, ImageError('"input" must be text, such as a file name.'))
    fault = _unknown_key(entry, _IMAGE_KEYS)
    image = ImageError(fault) if fault else from_base64(entry.get("image"))
    return Image(None if name is None else str(name), image)


def from_base64(text: Any) -> bytes | ImageError:
    if not isinstance(text, str):
        return ImageError("An image in JSON must be text: the file's bytes in base64.")
    if _URL_START.match(text):
        return ImageError("The server fetches no URL. Send the file's bytes in base64.")
    if prefix := _DATA_URL_START.match(text):
        text = text[prefix.end() :]
    with suppress(ValueError):
        return binascii.a2b_base64(text, strict_mode=True)
    # Encoders also break lines, leave the padding out, or use the URL-safe alphabet.
    with suppress(ValueError):
        plain = text.encode("ascii").translate(_FROM_URL_SAFE, b" \t\r\n")
        return binascii.a2b_base64(plain + b"=" * (-len(plain) % 4), strict_mode=True)
    return ImageError("The image is not valid base64. Encode the file's bytes, not its path.")


def _unknown_key(fields: dict[str, Any], known: Collection[str]) -> str | None:
    for name in fields:
        if name not in known:
            meant = closest(name, [*known, *Options._fields])
            hint = f" Did you mean {meant!r}?" if meant and meant != name else ""
            return f"The JSON field {quoted(name)} is not known here.{hint}"
    return None


def _is_image(body: bytes) -> bool:
    return file_kind(body) not in REFUSALS


def _how_to_send(batch: bool) -> str:
    return _HOW_TO_SEND_MANY if batch else _HOW_TO_SEND_ONE


def _too_many(max_images: int) -> TooManyImagesError:
    return TooManyImagesError(
        f"The request holds more than the limit of {max_images} images. Split it, "
        "or raise the server's --max-batch-images."
    )
