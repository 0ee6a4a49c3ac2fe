"""The models that are served, by name and version."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path

from ..models.predictor import Predictor
from .errors import UnknownModelError, quoted
from .settings import Settings


class Models:
    """A request looks its predictor up once and keeps it, whatever changes here meanwhile."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def __iter__(self) -> Iterator[Predictor]:
        """The serving version of each model."""
        yield self._predictor

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        yield

    async def find(self, name: str | None = None, version: str | None = None) -> Predictor:
        return self.get(name, version)

    def versions(self, name: str | None = None) -> list[str]:
        """The versions that a request may name, the serving one first."""
        return [self.get(name).version]

    def get(self, name: str | None = None, version: str | None = None) -> Predictor:
        """No name means the default model, and no version the one that is serving."""
        predictor = self._predictor
        if name not in (None, predictor.name):
            raise UnknownModelError(
                f"There is no model {quoted(name)}. This server has {predictor.name!r}."
            )
        if version not in (None, predictor.version):
            raise UnknownModelError(
                f"The model {predictor.name!r} has no version {quoted(version)} here. "
                f"It is at version {predictor.version}."
            )
        return predictor


def load_predictor(bundle: Path, settings: Settings) -> Predictor:
    """Checked and warmed, so that the first request is as quick as the rest."""
    predictor = Predictor.load(
        bundle, device=settings.device, engine=settings.engine, threads=settings.engine_threads
    )
    predictor.warm_up()
    return predictor
