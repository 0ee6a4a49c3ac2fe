"""An uploaded archive, from the request to a file on disk."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from pathlib import Path
from typing import IO

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from ....models.base.errors import quoted
from ....models.io.archive_entries import ArchiveTooLargeError
from ...base.errors import BodyTooLargeError, InvalidRequestError, SlowUploadError
from ...base.settings import Settings
from ...http.bodies import stream_body
from ...http.multipart import FormReader, Part, starts_as_a_form
from ...jobs.disk import check_room, full_disk_explained, sync_file

_WRITE_BYTES = 2**20
_HOW_TO_SEND = (
    'Send one archive, as the body or as the multipart field "file". Options go in the query.'
)


async def receive_archive(request: Request, settings: Settings, path: Path) -> str | None:
    """Write it to `path`, and return the file name that the client gave, if any."""
    size = int(request.headers.get("content-length", 0))
    if size > settings.max_archive_bytes:
        raise _too_large(settings)
    check_room(path.parent, size)
    content_type, parts = request.headers.get("content-type", ""), list[Part]()
    with full_disk_explained(), path.open("xb") as file:
        async with aclosing(_blocks(request, settings)) as blocks:
            async for block in _unwrapped(blocks, content_type, parts):
                await run_in_threadpool(_write, file, path.parent, block)
        await run_in_threadpool(sync_file, file)
    return parts[0].filename or None if parts else None


async def _blocks(request: Request, settings: Settings) -> AsyncGenerator[bytes, None]:
    block = bytearray()
    stream = stream_body(request, settings.max_archive_bytes, settings.archive_timeout)
    try:
        async with aclosing(stream):
            while True:
                # A stalled client must not hold a job's place for the whole archive timeout.
                async with asyncio.timeout(settings.upload_timeout):
                    piece = await anext(stream, None)
                if piece is None:
                    break
                block += piece
                if len(block) >= _WRITE_BYTES:
                    yield bytes(block)
                    block.clear()
    except BodyTooLargeError:
        raise _too_large(settings) from None
    except TimeoutError:
        raise SlowUploadError(
            f"The upload stood still for {settings.upload_timeout:g} s. Send it again."
        ) from None
    yield bytes(block)


def _write(file: IO[bytes], folder: Path, block: bytes) -> None:
    check_room(folder, len(block))
    file.write(block)


def _too_large(settings: Settings) -> ArchiveTooLargeError:
    return ArchiveTooLargeError(
        f"The archive is over the limit of {settings.max_archive_bytes} bytes. "
        "Split it, or raise --max-archive-bytes."
    )


async def _unwrapped(
    blocks: AsyncIterator[bytes], content_type: str, parts: list[Part]
) -> AsyncIterator[bytes]:
    """The archive without the form around it, if there is one. Its part is put into `parts`."""

    def accept(part: Part) -> None:
        if parts:
            raise InvalidRequestError(f"The form has more than one field. {_HOW_TO_SEND}")
        if part.name not in ("file", "files"):
            raise InvalidRequestError(f"The form has a field {quoted(part.name)}. {_HOW_TO_SEND}")
        parts.append(part)

    block = await anext(blocks)
    if not block:
        raise InvalidRequestError(f"The request holds no archive. {_HOW_TO_SEND}")
    if not (content_type.lower().startswith("multipart/") and starts_as_a_form(block)):
        yield block
        async for block in blocks:
            yield block
        return
    with FormReader(content_type, block, accept) as form:
        while block is not None:
            form.feed(block)
            for part in parts:
                yield b"".join(part.pieces)
                part.pieces.clear()
            block = await anext(blocks, None)
