"""A bare HTTP client. A full one would cost more than the server, and could not misbehave."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

PATIENCE = 90  # seconds; above the server's own deadline


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def post(path: str, body: bytes, **headers: str) -> list[bytes]:
    """The head and the body, kept apart so that a large body is not copied."""
    if "transfer_encoding" not in headers:
        headers["content_length"] = str(len(body))
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return [f"POST {path} HTTP/1.1\r\nhost: localhost\r\n{lines}\r\n".encode(), body]


class Client:
    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter, float]] = []

    async def get(self, path: str) -> Reply:
        return await self.send([f"GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n".encode()])

    async def send(
        self, request: list[bytes], pause: Callable[[], Awaitable[object]] | None = None
    ) -> Reply:
        """Never retries: a request that gets no reply raises OSError or EOFError.

        `pause` comes between the head and the body.
        """
        async with asyncio.timeout(PATIENCE):
            reader, writer = await self._connection()
            try:
                if pause:
                    writer.write(request[0])
                    await pause()
                    _check_open(writer)
                writer.writelines(request[1:] if pause else request)
                await writer.drain()
                reply = await _read_reply(reader)
            except BaseException:
                writer.transport.abort()
                raise
        if reply.headers.get("connection") == "close":
            writer.close()
        else:
            self._idle.append((reader, writer, asyncio.get_running_loop().time()))
        return reply

    async def leave(self, data: bytes, after: float) -> None:
        _, writer = await self._connection()
        writer.write(data)
        await asyncio.sleep(after)
        writer.transport.abort()

    def close(self) -> None:
        for _, writer, _ in self._idle:
            writer.close()

    async def _connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        while self._idle:
            reader, writer, since = self._idle.pop()
            is_fresh = asyncio.get_running_loop().time() - since < 30  # The server allows 75.
            if is_fresh and not (reader.at_eof() or writer.is_closing()):
                return reader, writer
            writer.close()
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        _check_open(writer)
        return reader, writer


def _check_open(writer: asyncio.StreamWriter) -> None:
    if writer.is_closing():  # uvloop would raise a RuntimeError at the next write.
        raise ConnectionResetError


async def _read_reply(reader: asyncio.StreamReader) -> Reply:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().lower().split("\r\n")
    headers = {name: value for name, _, value in (line.partition(": ") for line in lines)}
    body = b""
    if "content-length" in headers:
        body = await reader.readexactly(int(headers["content-length"]))
    else:
        while size := int(await reader.readuntil(b"\r\n"), 16):
            body += (await reader.readexactly(size + 2))[:-2]
        await reader.readexactly(2)
    return Reply(int(first.split()[1]), headers, body)
