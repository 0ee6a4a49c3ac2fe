"""An uploaded archive, from the request to a checked file on disk."""

import asyncio
import re
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, closing
from pathlib import Path
from typing import IO, NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from ...models.io.archive_entries import ArchiveError, ArchiveTooLargeError, Limits
from ...models.io.archives import is_image, read_entries
from ..bodies import stream_body
from ..errors import (
    BodyTooLargeError,
    InvalidRequestError,
    MalformedBodyError,
    SlowUploadError,
    quoted,
)
from ..multipart import read_parts
from ..settings import Settings
from .disk import check_room, full_disk_explained, sync_file

_WRITE_BYTES = 2**20
_FORM_START = re.compile(rb"\s{0,8}(--[ -~]{1,200})\r\n.{0,8192}?\r\n\r\n", re.DOTALL)
_HOW_TO_SEND = (
    'Send one archive, as the body or as the multipart field "file". Options go in the query.'
)


class Census(NamedTuple):
    images: int
    skipped: int


async def receive_archive(request: Request, path: Path, settings: Settings) -> str | None:
    """Write it to `path`, and return the file name that the client gave, if any."""
    size = int(request.headers.get("content-length", 0))
    if size > settings.max_archive_bytes:
        raise _too_large(settings)
    check_room(path.parent, size)
    form = _Form(request.headers.get("content-type", ""))
    with full_disk_explained(), path.open("xb") as file:
        async with aclosing(_blocks(request, settings)) as blocks:
            async for block in form.content(blocks):
                await run_in_threadpool(_write, file, path.parent, block)
        await run_in_threadpool(sync_file, file)
    return form.filename


def take_census(path: Path, limits: Limits, abandoned: threading.Event) -> Census | None:
    """Read to the end, so that only a whole archive is accepted. None if abandoned."""
    images, skipped, example = 0, 0, ""
    with closing(read_entries(path, limits)) as entries:
        for entry in entries:
            if abandoned.is_set():
                return None
            if is_image(entry):
                images += 1
            elif not entry.is_folder:
                skipped += 1
                example = example or f", only other or hidden files such as {quoted(entry.name)}"
    if not images:
        raise ArchiveError(f"The archive holds no image{example}. Pack the image files themselves.")
    return Census(images, skipped)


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


class _Form:
    """Takes the multipart wrapping, if there is any, off a body as it streams by."""

    def __init__(self, content_type: str) -> None:
        self._is_declared = content_type.lower().startswith("multipart/")
        self.filename: str | None = None

    async def content(self, blocks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        pending = await anext(blocks)
        if not pending:
            raise InvalidRequestError(f"The request holds no archive. {_HOW_TO_SEND}")
        start = _FORM_START.match(pending) if self._is_declared else None
        if start is None:
            yield pending
            async for block in blocks:
                yield block
            return

        delimiter = b"\r\n" + start[1]
        self._read_headers(start[0] + delimiter + b"--", start[1][2:].decode())
        pending = pending[start.end() :]
        held_back = len(delimiter) + 2
        while (end := pending.find(delimiter, 0, len(pending) - 2)) < 0:
            yield pending[:-held_back]
            if (block := await anext(blocks, None)) is None:
                raise MalformedBodyError("The multipart body is cut short. Send it again.")
            pending = pending[-held_back:] + block
        if not pending.startswith(b"--", end + len(delimiter)):
            raise InvalidRequestError(f"The form has more than one field. {_HOW_TO_SEND}")
        yield pending[:end]

    def _read_headers(self, empty_form: bytes, boundary: str) -> None:
        name, filename, _ = next(
            read_parts(empty_form, f'; boundary="{boundary}"'), ("", None, b"")
        )
        if name not in ("file", "files"):
            raise InvalidRequestError(f"The form has a field {quoted(name)}. {_HOW_TO_SEND}")
        self.filename = filename or None
