"""The phases of a soak: measure the capacity, overload, and judge."""

import asyncio
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from prometheus_client.parser import text_string_to_metric_families

from laplace_serve.models.bundle.active_file import clear_active, write_active

from .versions import MODEL, Versions
from .visitors import Visitors
from .wire import PATIENCE, Client

QUEUE_IMAGES = 128
_OVERLOAD = 3
_MOST_CONNECTIONS = 4000
_MOST_GROWTH = 0.05


class Soak:
    def __init__(self, port: int, versions: Versions, images: list[bytes], seconds: float) -> None:
        self._client, self._versions, self._seconds = Client(port), versions, seconds
        self._visitors = Visitors(self._client, versions, images)
        self._faults = self._visitors.faults
        self._swaps = Counter[str]()
        self._memory: list[float] = []
        self._at_rest: list[float] = []
        self._slowest_probe = 0.0
        self._end = 0.0

    async def run(self, first_folder: str, first_version: str) -> Counter[str]:
        """Prints the figures, and gives the faults."""
        capacity = await self._measure_capacity()
        print(f"Capacity: {capacity:.0f} images/s", flush=True)
        self._visitors.replies.clear()
        self._visitors.checked.clear()
        self._end = time.monotonic() + self._seconds
        offered, *_ = await asyncio.gather(
            self._offer(_OVERLOAD * capacity),
            self._keep_swapping(first_folder, first_version),
            self._keep_probing(),
        )
        await self._until("an empty queue", self._queue_is_empty)
        self._client.close()
        self._judge(offered / self._seconds / capacity)
        return self._faults

    async def _measure_capacity(self) -> float:
        """With as many waiting clients as keep the batches full and are never refused."""
        visitors, start = self._visitors, time.monotonic()

        async def keep_sending() -> None:
            while time.monotonic() < start + min(10, self._seconds / 4):
                await visitors.visit(visitors.single)

        await asyncio.gather(*(keep_sending() for _ in range(QUEUE_IMAGES // 2)))
        return max(visitors.checked.total(), 1) / (time.monotonic() - start)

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

    async def _note_memory_at_rest(self, pinned_version: str) -> None:
        """Always with one version serving and one pinned, so that the readings compare."""
        await self._client.get(f"/v1/models/{MODEL}?version={pinned_version}")
        readings = []
        for _ in range(5):
            await asyncio.sleep(0.15)
            readings.append(await self._resident_mebibytes())
        self._at_rest.append(min(readings))

    async def _resident_mebibytes(self) -> float:
        return (await self._metrics())["process_resident_memory_bytes"] / 2**20

    async def _step(self, name: str, version: str, *, failing: bool = False) -> None:
        async def has_happened() -> bool:
            model = json.loads((await self._client.get(f"/v1/models/{MODEL}")).body)
            return (model["version"], bool(model["load_errors"])) == (version, failing)

        await self._until(f"the swap '{name}'", has_happened)
        if time.monotonic() < self._end:
            self._swaps[name] += 1
            await asyncio.sleep(min(3, self._seconds / 200))

    async def _keep_probing(self) -> None:
        while (start := time.monotonic()) < self._end:
            if (status := (await self._client.get("/readyz")).status) != 200:
                self._faults[f"/readyz answered {status}"] += 1
            self._slowest_probe = max(self._slowest_probe, time.monotonic() - start)
            self._memory.append(await self._resident_mebibytes())
            if len(self._memory) % 100 == 0:
                left, right = self._end - start, self._visitors.checked.total()
                state = f"{self._faults.total()} faults, {self._memory[-1]:.0f} MiB"
                print(f"{left:4.0f} s left: {right} right answers, {state}", flush=True)
            await asyncio.sleep(0.2)

    async def _metrics(self) -> dict[str, float]:
        families = text_string_to_metric_families(
            (await self._client.get("/metrics")).body.decode()
        )
        return {sample.name: sample.value for family in families for sample in family.samples}

    async def _queue_is_empty(self) -> bool:
        metrics = await self._metrics()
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
        print(f"Slowest probe: {self._slowest_probe:.2f} s")
        print("Memory after each round of swaps, MiB:", *(f"{each:.0f}" for each in rests))
        print(f"  {growth:+.1%} from the second quarter to the last; peak {max(self._memory):.0f}")
        requirements = {
            f"memory grew by {growth:.0%}": growth <= _MOST_GROWTH,
            "the load fell short of its target": overload >= 0.97 * _OVERLOAD,
            "the queue never filled": replies["single", 429] > 0,
            "fewer than four rounds of swaps: run for longer": len(rests) >= 4,
            "no answers from a second version": len(checked) > 1,
        }
        self._faults.update(fault for fault, is_met in requirements.items() if not is_met)
