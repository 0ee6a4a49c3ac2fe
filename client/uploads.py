"""Images as the files that are sent."""

import io
from typing import TYPE_CHECKING, NamedTuple

from ..models.base.errors import ImageError

if TYPE_CHECKING:
    from ..models.images.inputs import AnyImage


class Upload(NamedTuple):
    input: str | None
    content: bytes | ImageError


def read_upload(image: "AnyImage") -> Upload:
    """A file goes as it is, and pixels as PNG, which loses nothing at 8 bits."""
    # Late, since they import NumPy and Pillow.
    from ..models.images.decoding import decode_image
    from ..models.images.inputs import image_content, image_name

    name, content = image_name(image), image_content(image)
    if isinstance(content, bytes | ImageError):
        return Upload(name, content)
    file = io.BytesIO()
    try:
        decode_image(content).save(file, "PNG", compress_level=1)
    except ImageError as error:
        return Upload(name, error)
    return Upload(name, file.getvalue())


def sendable(name: str | None) -> str | None:
    """As valid UTF-8, and short enough for a header."""
    return name and name[-255:].encode(errors="replace").decode()
