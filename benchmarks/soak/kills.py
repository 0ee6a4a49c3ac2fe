"""Kill the server's children, and say what harm that may do."""

import asyncio
import math
import os
import random
import signal
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ..process_table import ENGINE, FRONT_END, children, exists, role


@dataclass
class Outage:
    role: str
    start: float
    end: float = math.inf


class Kills:
    def __init__(self, server: int) -> None:
        self.outages: list[Outage] = []
        self._server, self._seen, self._random = server, set[int](), random.Random(2)

    def children(self, wanted: str) -> list[int]:
        pids = children(self._server)
        self._seen.update(pids)
        return [pid for pid in pids if role(pid) == wanted]

    def survivors(self) -> list[int]:
        """Of all the children ever seen."""
        return [pid for pid in self._seen if exists(pid)]

    @asynccontextmanager
    async def outage(self, of: str) -> AsyncIterator[int]:
        """Kill a child, and give its pid. The harm is allowed until the block ends."""
        victim = self._random.choice(self.children(of))
        self.outages.append(outage := Outage(of, time.monotonic()))
        os.kill(victim, signal.SIGKILL)
        try:
            yield victim
            await asyncio.sleep(0.05)  # for the clients to see which connections have closed
        finally:
            outage.end = time.monotonic()

    def excuse_a_loss(self, since: float) -> bool:
        """Of a request that began then, and has just ended."""
        return self._was_out(FRONT_END, since)

    def excuse_a_503(self, since: float) -> bool:
        return self._was_out(ENGINE, since)

    def _was_out(self, of: str, since: float) -> bool:
        return any(each.role == of and each.end >= since for each in self.outages)
