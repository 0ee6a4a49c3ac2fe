"""Shares a job's images among the front ends, so that they are decoded on all cores."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from ....models.predictor import Predictor
from ...base.errors import ShuttingDownError
from ...inference.items import Outcome
from ...inference.options import Options
from ...inference.scorer import Image
from ...jobs.errors import CrashError
from ...registry.routing import Route
from .channel import PeerGoneError
from .front_end_link import FrontEndLink

_PART_IMAGES = 32
_LONE_TRIES = 2  # One death may be chance, or a live request's doing.


class SpreadScorer:
    def __init__(
        self, front_ends: int, next_front_end: Callable[[], Awaitable[FrontEndLink | None]]
    ) -> None:
        """`next_front_end` gives None once the server is stopping."""
        self._front_ends, self._next_front_end = front_ends, next_front_end
        self._one_suspect = asyncio.Lock()

    def chunk_size(self, predictor: Predictor) -> int:
        return min(_PART_IMAGES * self._front_ends, 512)

    async def score(self, images: list[Image], route: Route, options: Options) -> list[Outcome]:
        step = math.ceil(len(images) / self._front_ends)
        parts = (images[start : start + step] for start in range(0, len(images), step))
        outcomes = await asyncio.gather(
            *(self._part(part, route.predictor, options) for part in parts)
        )
        return [outcome for part in outcomes for outcome in part]

    async def _part(
        self, images: list[Image], predictor: Predictor, options: Options
    ) -> list[Outcome]:
        if outcomes := await self._try(images, predictor, options):
            return outcomes
        return [await self._alone(image, predictor, options) for image in images]

    async def _alone(self, image: Image, predictor: Predictor, options: Options) -> Outcome:
        async with self._one_suspect:
            for _ in range(_LONE_TRIES):
                if outcomes := await self._try([image], predictor, options):
                    return outcomes[0]
        return CrashError.of_image()

    async def _try(
        self, images: list[Image], predictor: Predictor, options: Options
    ) -> list[Outcome] | None:
        """None if the front end died."""
        if (link := await self._next_front_end()) is None:
            return [ShuttingDownError() for _ in images]
        try:
            return await link.channel.call("score", link.lease(predictor), images, options)
        except PeerGoneError:
            return None
