"""The kinds of client. Each sends one request, and checks what comes back."""

import base64
import gzip
import io
import itertools
import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from typing import Any

from PIL import Image

from .kills import Kills
from .versions import Versions
from .wire import Client, Reply, post

BODY_LIMIT = 2**23
_BATCH_IMAGES = 4
_UNAVAILABLE = "model_unavailable"

Visit = Callable[[], Awaitable[None]]


class _UnavailableError(Exception):
    """A 503, or its like for one image of several."""


class Visitors:
    def __init__(
        self, client: Client, versions: Versions, images: list[bytes], kills: Kills
    ) -> None:
        self.replies = Counter[tuple[str, int | str]]()
        self.faults = Counter[str]()
        self.checked = Counter[str]()  # right answers, by version
        self.pinned_version: str | None = None
        # By kind, when the latest request began that has been scored.
        self.last_scored = defaultdict[str, float](float)
        self._kills = kills
        self._client, self._versions, self._images = client, versions, images
        self._random, self._numbers = random.Random(0), itertools.count()
        self._too_large = _oversized_requests()
        # Each kind's weight, and how many good images it waits for.
        self.mix: dict[Visit, tuple[int, int]] = {
            self.single: (70, 1),
            self.pinned: (6, 1),
            self.batch: (4, _BATCH_IMAGES),
            self.stream: (2, _BATCH_IMAGES),
            self.broken: (8, 0),
            self.oversized: (1, 0),
            self.leaving: (9, 0),
        }

    async def visit(self, kind: Visit) -> None:
        began, name = time.monotonic(), kind.__name__
        try:
            await kind()
        except (OSError, EOFError) as error:
            if isinstance(error, TimeoutError) or not self._kills.excuse_a_loss(began):
                self.faults[f"{name}: lost answer ({type(error).__name__})"] += 1
            self.replies[name, "lost"] += 1
        except _UnavailableError as error:
            if not self._kills.excuse_a_503(began):
                self.faults[f"{name}: unavailable with a working engine: {error}"] += 1
        except (ValueError, LookupError, TypeError) as error:
            self.faults[f"{name}: unreadable answer ({error!r})"] += 1

    async def interrupted(self, pause: Callable[[], Awaitable[object]]) -> None:
        """One whose upload waits for `pause`."""

        async def paused() -> None:
            await self._one("paused", None, pause)

        await self.visit(paused)

    async def single(self) -> None:
        await self._one("single", None)

    async def pinned(self) -> None:
        await self._one("pinned", self.pinned_version)

    async def batch(self) -> None:
        await self._several("batch", "application/json")

    async def stream(self) -> None:
        await self._several("stream", "application/x-ndjson")

    async def broken(self) -> None:
        image = self._random.choice(self._images)
        request = self._random.choice(
            [
                post("/v1/predict", image[:40]),
                post("/v1/predict", b'{"image": '),
                post("/v1/predict", image, content_encoding="gzip"),
                post("/v1/predict?top_k=many", image),
            ]
        )
        self._expect("broken", await self._client.send(request), 400, 422)

    async def oversized(self) -> None:
        self._expect(
            "oversized", await self._client.send(self._random.choice(self._too_large)), 413
        )

    async def leaving(self) -> None:
        """During the upload, or while the image waits."""
        data = b"".join(post("/v1/predict", self._random.choice(self._images)))
        await self._client.leave(
            self._random.choice([data, data[:-50]]), self._random.random() / 10
        )
        self.replies["leaving", "left"] += 1

    async def _one(
        self, kind: str, version: str | None, pause: Callable[[], Awaitable[object]] | None = None
    ) -> None:
        began, (image, name) = time.monotonic(), self._pick()
        path = f"/v1/predict?input={name}" + (f"&version={version}" if version else "")
        reply = await self._client.send(post(path, self._images[image]), pause)
        if self._expect(kind, reply, 200):
            result = json.loads(reply.body)
            self._check(kind, result, image, name, version or result["version"])
            self.last_scored[kind] = max(self.last_scored[kind], began)

    async def _several(self, kind: str, accept: str) -> None:
        picked = [self._pick() for _ in range(_BATCH_IMAGES)]
        entries = [
            {"image": base64.b64encode(self._images[image]).decode(), "input": name}
            for image, name in picked
        ]
        bad = self._random.randrange(len(entries))
        entries.insert(bad, {"image": "bm8gaW1hZ2U=", "input": "bad"})
        body = json.dumps({"images": entries}).encode()
        reply = await self._client.send(post("/v1/predict/batch", body, accept=accept))
        if not self._expect(kind, reply, 200):
            return
        lines = [json.loads(line) for line in reply.body.splitlines()]
        results = lines if kind == "stream" else lines[0]["results"]
        if results.pop(bad)["error"]["code"] != "invalid_image":
            self.faults[f"{kind}: wrong error for a bad image"] += 1
        scored = [each for each in results if each.get("error", {}).get("code") != _UNAVAILABLE]
        for result, (image, name) in zip(results, picked, strict=True):
            if result in scored:
                self._check(kind, result, image, name, scored[0]["version"])
        if len(scored) < len(results):
            raise _UnavailableError("some images of a batch")

    def _pick(self) -> tuple[int, str]:
        return self._random.randrange(len(self._images)), str(next(self._numbers))

    def _expect(self, kind: str, reply: Reply, *statuses: int) -> bool:
        """Any request may also be told to retry."""
        self.replies[kind, reply.status] += 1
        if reply.status == 503 and "retry-after" in reply.headers:
            raise _UnavailableError(json.loads(reply.body)["error"]["message"])
        is_refusal = reply.status == 429 and "retry-after" in reply.headers
        if reply.status not in statuses and not is_refusal:
            self.faults[f"{kind}: {reply.status} {reply.body[:200]!r}"] += 1
        return reply.status in statuses

    def _check(
        self, kind: str, result: dict[str, Any], image: int, name: str, version: str
    ) -> None:
        is_ours = (result["input"], result["version"]) == (name, version)
        if is_ours and self._versions.is_right(result, image):
            self.checked[version] += 1
        else:
            self.faults[f"{kind}: wrong answer"] += 1


def _oversized_requests() -> list[list[bytes]]:
    body, picture = bytes(BODY_LIMIT + 1), io.BytesIO()
    Image.new("1", (12_000, 12_000)).save(picture, "PNG")
    chunked = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    return [
        post("/v1/predict", body),
        post("/v1/predict", chunked, transfer_encoding="chunked"),
        post("/v1/predict", gzip.compress(body), content_encoding="gzip"),
        post("/v1/predict", picture.getvalue()),
        post("/v1/predict/batch", json.dumps({"images": [""] * 1000}).encode()),
    ]
