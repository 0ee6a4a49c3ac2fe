"""The phases of a soak: overload amid swaps and kills, judge, and drain."""

import asyncio
import itertools
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from laplace_serve.models.bundle.repository import clear_active, write_active

from ..process_table import ENGINE, FRONT_END, exists
from .capacity import OVERLOAD
from .counters import Scrape
from .kills import Kills
from .versions import MODEL, Versions
from .visitors import Visitors
from .wire import PATIENCE, Client, Reply

_MOST_CONNECTIONS = 4000
_MOST_GROWTH = 0.05
_UPLOADS_IN_THE_DRAIN = 16


class Soak:
    def __init__(
        self, port: int, versions: Versions, images: list[bytes], seconds: float, kills: Kills
    ) -> None:
        self._client, self._versions, self._seconds = Client(port), versions, seconds
        self._visitors = Visitors(self._client, versions, images, kills)
        self._kills, self._is_whole = kills, asyncio.Lock()  # held while a child is missing
        self._faults = self._visitors.faults
        self._swaps = Counter[str]()
        self._memory: list[float] = []
        self._at_rest: list[float] = []
        self._slowest_probe = 0.0
        self._end = 0.0

    async def run(
        self, capacity: float, first: tuple[str, str], kill_every: float, stop: Callable[[], None]
    ) -> Counter[str]:
        """Prints the figures, and gives the faults. `first` is a folder and its version."""
        self._end = time.monotonic() + self._seconds
        offered, *_ = await asyncio.gather(
            self._offer(OVERLOAD * capacity),
            self._keep_swapping(*first),
            self._keep_killing(kill_every),
            self._keep_probing(),
        )
        await self._until("an empty queue", self._queue_is_empty)
        await self._drain(stop)
        self._client.close()
        self._judge(offered / self._seconds / capacity)
        return self._faults

    async def _offer(self, rate: float) -> int:
        """Good images at `rate`, however slow the replies are. The bad clients come on top."""
        mix, chance = self._visitors.mix, random.Random(1)
        kinds, weights = list(mix), [weight for weight, _ in mix.values()]
        offered, start, visits = 0, time.monotonic(), set[asyncio.Task[None]]()
        while (now := time.monotonic()) < self._end:
            while offered < rate * (now - start) and len(visits) < _MOST_CONNECTIONS:
                [kind] = chance.choices(kinds, weights)
                offered += mix[kind][1]
                visit = asyncio.create_task(self._visitors.visit(kind))
                visits.add(visit)
                visit.add_done_callback(visits.discard)
            await asyncio.sleep(0.005)
        await asyncio.gather(*visits)
        return offered

    async def _keep_swapping(self, folder: str, version: str) -> None:
        versions = self._versions
        while time.monotonic() < self._end:
            new_folder, new_version = await asyncio.to_thread(versions.publish)
            await self._step("new", new_version)
            self._visitors.pinned_version = version
            write_active(versions.folder, folder)
            await self._step("rolled back", version)
            clear_active(versions.folder)
            await self._step("rolled forward", new_version)
            await asyncio.to_thread(versions.publish, damaged=True)
            await self._step("damaged", new_version, failing=True)
            await self._note_memory_at_rest(version)
            folder, version = new_folder.name, new_version

    async def _keep_killing(self, every: float) -> None:
        for role in itertools.cycle((FRONT_END, ENGINE)):
            if not 0 < every < self._end - time.monotonic():
                return
            await asyncio.sleep(every)
            async with self._is_whole:
                await self._kill(role)

    async def _kill(self, role: str) -> None:
        kills, visitors = self._kills, self._visitors
        count = len(kills.children(role))

        async def is_dead() -> bool:
            return not exists(victim)

        async def scores_again() -> bool:
            """A new engine is given one version after another, the serving one first."""
            kinds = (visitors.single, visitors.pinned)
            for kind in kinds:  # The overload may have ended.
                await visitors.visit(kind)
            has_scored = all(visitors.last_scored[kind.__name__] > died for kind in kinds)
            return has_scored and (await self._get("/readyz")).status == 200

        async def is_replaced() -> bool:
            return len(kills.children(role)) == count

        async with kills.outage(role) as victim:
            await self._until(f"the end of a killed {role}", is_dead)
            died = time.monotonic()
            if role == ENGINE:
                await self._until("a working engine", scores_again)
        await self._until(f"another {role}", is_replaced)

    async def _drain(self, stop: Callable[[], None]) -> None:
        """Uploads that have begun when the server is told to stop must still be scored."""
        self._kills.children(FRONT_END)  # to look for them all afterwards
        go_on = asyncio.Event()
        uploads = [self._visitors.interrupted(go_on.wait) for _ in range(_UPLOADS_IN_THE_DRAIN)]
        answered = asyncio.gather(*uploads)
        await asyncio.sleep(0.5)
        stop()
        await asyncio.sleep(0.5)
        go_on.set()
        await answered

    async def _note_memory_at_rest(self, pinned_version: str) -> None:
        """Always with one version serving, one pinned and every child, so that readings compare."""
        async with self._is_whole:
            await self._get(f"/v1/models/{MODEL}?version={pinned_version}")
            readings = []
            for _ in range(5):
                await asyncio.sleep(0.15)
                readings.append(_resident_mebibytes(await self._metrics()))
        self._at_rest.append(min(readings))

    async def _step(self, name: str, version: str, *, failing: bool = False) -> None:
        async def has_happened() -> bool:
            model = json.loads((await self._get(f"/v1/models/{MODEL}")).body)
            return (model["version"], bool(model["load_errors"])) == (version, failing)

        await self._until(f"the swap '{name}'", has_happened)
        if time.monotonic() < self._end:
            self._swaps[name] += 1
            await asyncio.sleep(min(3, self._seconds / 200))

    async def _keep_probing(self) -> None:
        last = await self._metrics()
        while (start := time.monotonic()) < self._end:
            status = (await self._get("/readyz")).status
            if status != 200 and not (status == 503 and self._kills.excuse_a_503(start)):
                self._faults[f"/readyz answered {status}"] += 1
            self._slowest_probe = max(self._slowest_probe, time.monotonic() - start)
            earlier, last = last, await self._metrics()
            self._faults.update(f"{name} fell" for name in last.fallen_since(earlier))
            self._memory.append(_resident_mebibytes(last))
            if len(self._memory) % 100 == 0:
                left, right = self._end - start, self._visitors.checked.total()
                state = f"{self._faults.total()} faults, {self._memory[-1]:.0f} MiB"
                print(f"{left:4.0f} s left: {right} right answers, {state}", flush=True)
            await asyncio.sleep(0.2)

    async def _get(self, path: str) -> Reply:
        while True:
            began = time.monotonic()
            try:
                return await self._client.get(path)
            except (ConnectionError, EOFError):
                if not self._kills.excuse_a_loss(began):
                    raise

    async def _metrics(self) -> Scrape:
        return Scrape((await self._get("/metrics")).body)

    async def _queue_is_empty(self) -> bool:
        metrics = (await self._metrics()).values
        return metrics["laplace_serve_queue_images"] == metrics["laplace_serve_queue_bytes"] == 0

    async def _until(self, what: str, condition: Callable[[], Awaitable[bool]]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not await condition():
            if time.monotonic() > deadline:
                self._faults[f"waited in vain for {what}"] += 1
                return
            await asyncio.sleep(0.1)

    def _judge(self, overload: float) -> None:
        checked, replies, rests = self._visitors.checked, self._visitors.replies, self._at_rest
        # Not the first quarter, in which buffers and arenas grow to their working size.
        quarter = max(len(rests) // 4, 1)
        early, late = rests[quarter : 2 * quarter] or rests, rests[-quarter:]
        growth = statistics.median(late) / statistics.median(early) - 1
        print(f"Offered: {overload:.2f} times capacity for {self._seconds:g} s")
        print(f"Right answers: {checked.total()}, from {len(checked)} versions")
        for (kind, status), number in sorted(replies.items(), key=str):
            print(f"  {kind:10} {status:>4} {number:8}")
        print("Swaps:", ", ".join(f"{number} {name}" for name, number in self._swaps.items()))
        if outages := self._kills.outages:
            print("Kills:", ", ".join(f"{o.role} ({o.end - o.start:.1f} s)" for o in outages))
        print(f"Slowest probe: {self._slowest_probe:.2f} s")
        print("Memory after each round of swaps, MiB:", *(f"{each:.0f}" for each in rests))
        print(f"  {growth:+.1%} from the second quarter to the last; peak {max(self._memory):.0f}")
        requirements = {
            f"memory grew by {growth:.0%}": growth <= _MOST_GROWTH,
            "the load fell short of its target": overload >= 0.97 * OVERLOAD,
            "the queue never filled": replies["single", 429] > 0,
            "fewer than four rounds of swaps: run for longer": len(rests) >= 4,
            "no answers from a second version": len(checked) > 1,
        }
        self._faults.update(fault for fault, is_met in requirements.items() if not is_met)


def _resident_mebibytes(scrape: Scrape) -> float:
    return scrape.values["process_resident_memory_bytes"] / 2**20
