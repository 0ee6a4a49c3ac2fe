"""Single images to a server on loopback, for as little processor time as Python allows.

Every reply must name its own image's class. Only a paced load may be refused.
"""

import math
import re
import select
import socket
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

_PATIENCE = 90  # seconds for the last replies; above the server's own deadline
_PACE_SECONDS = 0.002
_HEAD = b"POST /v1/predict HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
_LENGTH = re.compile(rb"content-length: (\d+)")
_CLASS = re.compile(rb'"class_index": ?(\d+)')


class WrongReplyError(Exception):
    """Or none at all."""


class Plan(NamedTuple):
    port: int
    images: Sequence[tuple[bytes, int]]  # each with its class
    connections: int  # at most
    seconds: float  # after a warm-up of up to one
    rate: float | None = None  # requests a second; with none, each reply brings the next request


@dataclass
class Tally:
    """Of the time after the warm-up."""

    offered: int = 0
    latencies: list[float] = field(default_factory=list)  # one for each right answer


@dataclass(slots=True, eq=False)
class _Line:
    socket: socket.socket
    label: int | None = None  # None while it is idle
    sent_at: float = 0
    received: bytes = b""


def send_load(plan: Plan) -> Tally:
    """Returns once every request is answered, so the server is left idle."""
    sender = _Sender(plan)
    try:
        return sender.run()
    except OSError as error:
        raise WrongReplyError(f"A connection broke: {error}") from None
    finally:
        sender.close()


class _Sender:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._tally, self._poll = plan, Tally(), select.epoll()
        self._requests = cycle([(_HEAD % len(data) + data, label) for data, label in plan.images])
        self._lines: dict[int, _Line] = {}
        self._idle: list[_Line] = []
        self._began = time.monotonic()
        self._start = self._began + min(plan.seconds, 1)
        self._end = self._start + plan.seconds

    def run(self) -> Tally:
        plan, sent = self._plan, 0
        while (now := time.monotonic()) < self._end:
            due = plan.rate * (now - self._began) if plan.rate else math.inf
            while sent < due and (self._idle or len(self._lines) < plan.connections):
                self._send(self._idle.pop() if self._idle else self._connect())
                self._tally.offered += now >= self._start
                sent += 1
            if plan.rate:  # Waking for each reply would cost more than reading it.
                time.sleep(_PACE_SECONDS)
            self._read_replies(0 if plan.rate else self._end - now)
        while len(self._idle) < len(self._lines):
            if time.monotonic() > self._end + _PATIENCE:
                raise WrongReplyError("Some requests were never answered.")
            self._read_replies(1)
        return self._tally

    def close(self) -> None:
        for line in self._lines.values():
            line.socket.close()
        self._poll.close()

    def _connect(self) -> _Line:
        line = _Line(socket.socket())
        self._lines[line.socket.fileno()] = line
        # Python's own timeout would add a system call to each send.
        line.socket.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _PATIENCE, 0)
        )
        line.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        line.socket.connect(("127.0.0.1", self._plan.port))
        self._poll.register(line.socket, select.EPOLLIN)
        return line

    def _send(self, line: _Line) -> None:
        request, line.label = next(self._requests)
        line.sent_at = time.monotonic()
        line.socket.sendall(request)

    def _read_replies(self, patience: float) -> None:
        for file, _ in self._poll.poll(patience):
            line = self._lines[file]
            if not (data := line.socket.recv(65536)):
                raise WrongReplyError("The server closed a connection.")
            line.received += data
            head, found, body = line.received.partition(b"\r\n\r\n")
            length = _LENGTH.search(head)
            if found and len(body) >= (int(length[1]) if length else 0):
                self._judge(line, head[9:12], body)
                line.received, line.label = b"", None
                self._idle.append(line)

    def _judge(self, line: _Line, status: bytes, body: bytes) -> None:
        if status == b"429" and self._plan.rate:
            return
        named = _CLASS.search(body)
        if status != b"200" or not named or int(named[1]) != line.label:
            raise WrongReplyError(
                f"A reply was wrong: expected class {line.label}, and got {status.decode()} "
                f"{body[:300].decode(errors='replace')}"
            )
        if self._start <= (now := time.monotonic()) < self._end:
            self._tally.latencies.append(now - line.sent_at)
