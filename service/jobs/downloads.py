"""A job's results, streamed from disk."""

from collections.abc import Iterable, Iterator
from typing import IO, Literal

import orjson
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ...models.io.writers import csv_lines, jsonl_lines
from ..openapi import NDJSON
from ..stored_results import with_missing_fields
from .table import Job

Format = Literal["jsonl", "csv"]

_BLOCK_BYTES = 2**18


class Download(StreamingResponse):
    """Closes `file`. Since it is open already, deleting the job cannot cut the download short."""

    def __init__(self, job: Job, file: IO[bytes], format: Format) -> None:
        self._file = file
        lines = _lines(file, job.result_bytes)
        headers = {"Content-Disposition": f'attachment; filename="{job.id}.{format}"'}
        rows = map(with_missing_fields, map(orjson.loads, lines))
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


def _lacks_fields(file: IO[bytes]) -> bool:
    """Whether an older release began the job. If not, its lines are sent with no parsing."""
    first_scored = next((line for line in file if b'"ood":' in line), None)
    file.seek(0)
    return first_scored is not None and b'"ood_reasons":' not in first_scored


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
