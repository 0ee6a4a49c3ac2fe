"""A job's results, streamed from disk."""

import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal

import orjson
from starlette.responses import FileResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from ....models.base.errors import MissingExtraError
from ....models.io.writers import Row, csv_lines, jsonl_lines, write_results
from ...base.stored_results import with_missing_fields
from ...http.openapi import NDJSON
from ...jobs.disk import check_room, full_disk_explained, shortage_explained
from ...jobs.errors import FilesLostError, FormatUnavailableError
from ...jobs.table import Job

Format = Literal["jsonl", "csv", "parquet"]

PARQUET = "application/vnd.apache.parquet"

_BLOCK_BYTES = 2**18
_converting = threading.Lock()  # Each conversion holds thousands of rows in memory.


def accepted_format(accept: str) -> Format:
    accept = accept.lower()
    return "csv" if "text/csv" in accept else "parquet" if PARQUET in accept else "jsonl"


def open_results(job: Job, path: Path) -> IO[bytes]:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise FilesLostError from None
    if os.fstat(file.fileno()).st_size < job.result_bytes:
        file.close()
        raise FilesLostError
    return file


class ParquetDownload(FileResponse):
    """Closes `file`. Written to `scratch` first, so that a failure can still be told by status."""

    def __init__(self, job: Job, file: IO[bytes], scratch: Path) -> None:
        self._scratch, path = scratch, scratch / f"{job.id}.parquet"
        try:
            with file, _converting, shortage_explained(), full_disk_explained():
                check_room(scratch.parent, job.result_bytes)
                scratch.mkdir()
                write_results(_rows(_lines(file, job.result_bytes)), path)
        except BaseException as error:
            shutil.rmtree(scratch, ignore_errors=True)
            if isinstance(error, MissingExtraError):
                raise FormatUnavailableError(
                    "This server cannot write Parquet. Ask for jsonl or csv, "
                    "or install the server with the extra `parquet`."
                ) from None
            raise
        super().__init__(path, media_type=PARQUET, filename=path.name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)


class Download(StreamingResponse):
    """Closes `file`. Since it is open already, deleting the job cannot cut the download short."""

    def __init__(self, job: Job, file: IO[bytes], format: Format) -> None:
        self._file = file
        lines = _lines(file, job.result_bytes)
        headers = {"Content-Disposition": f'attachment; filename="{job.id}.{format}"'}
        rows = _rows(lines)
        if format == "csv":
            lines = csv_lines(rows)
        elif _lacks_fields(file):
            lines = jsonl_lines(rows)
        else:
            headers["Content-Length"] = str(job.result_bytes)
        media_type = "text/csv" if format == "csv" else NDJSON
        super().__init__(_blocks(lines), headers=headers, media_type=media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)


def _rows(lines: Iterable[bytes]) -> Iterator[Row]:
    return map(with_missing_fields, map(orjson.loads, lines))


def _lacks_fields(file: IO[bytes]) -> bool:
    """Whether an older release began the job. If not, its lines are sent with no parsing."""
    first_scored = next((line for line in file if b'"ood":' in line), None)
    file.seek(0)
    return first_scored is not None and b'"review_reason":' not in first_scored


def _lines(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        line = file.readline(size)
        if not line:
            raise OSError(f"{file.name} is shorter than the job store says")
        size -= len(line)
        yield line


def _blocks(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Each step costs a hand-over between threads, which is too much for one line."""
    block = bytearray()
    for line in lines:
        block += line
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    yield bytes(block)
