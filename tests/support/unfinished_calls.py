"""gRPC calls that stop part-way through their message, which no gRPC client can be made to send."""

import socket
import struct
from collections import defaultdict

from .server import PATIENCE

DATA, HEADERS, RESET, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8


class UnfinishedCalls:
    """One HTTP/2 connection, which keeps to the server's flow control."""

    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self._socket = socket.create_connection((host, int(port)), PATIENCE)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self._socket.makefile("rb")
        self._socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._send(SETTINGS, 0, 0)
        self._first_window, self._granted = 65535, defaultdict(int)
        self._sizes, self.sent, self.ended = {}, {}, set()

    def close(self):
        self._file.close()
        self._socket.close()

    def begin(self, path, size, metadata=()):
        headers = [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", "a")]
        headers += [("te", "trailers"), ("content-type", "application/grpc"), *metadata]
        block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in headers)
        stream = 2 * len(self.sent) + 1
        self._send(HEADERS, 4, stream, block.encode())
        self._send(DATA, 0, stream, struct.pack(">BI", 0, size))
        self._granted[0] -= 5
        self._sizes[stream], self.sent[stream] = size + 4, 5  # all but the last byte

    def push(self):
        """Send what the server allows. Gives the bytes sent in the calls that it has not ended."""
        for stream in self.sent.keys() - self.ended:
            most = min(self._sizes[stream], self._first_window + self._granted[stream])
            while (size := min(most - self.sent[stream], 65535 + self._granted[0], 2**14)) > 0:
                self._send(DATA, 0, stream, bytes(size))
                self.sent[stream] += size
                self._granted[0] -= size
        self._catch_up()
        return sum(size for stream, size in self.sent.items() if stream not in self.ended)

    def _catch_up(self):
        # Unlike pings, a server answers any number of these.
        self._send(SETTINGS, 0, 0)
        while True:
            head = self._file.read(9)
            kind, flags, stream = struct.unpack(">BBI", head[3:])
            body = self._file.read(int.from_bytes(head[:3]))
            if kind == SETTINGS and flags:
                return
            if kind == SETTINGS:
                self._first_window = dict(struct.iter_unpack(">HI", body)).get(
                    4, self._first_window
                )
                self._send(SETTINGS, 1, 0)
            elif kind == PING:
                self._send(PING, 1, 0, body)
            elif kind == WINDOW_UPDATE:
                self._granted[stream] += int.from_bytes(body)
            elif kind == RESET or (kind == HEADERS and flags & 1):
                self.ended.add(stream)

    def _send(self, kind, flags, stream, body=b""):
        self._socket.sendall(
            len(body).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + body
        )
