"""The models that are served, by name and version, and which of them answers a request."""

import asyncio
import heapq
import logging
import random
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from ...models.base.errors import BundleError, quoted
from ...models.head.flag import is_flagged
from ...models.predictor import Predictor
from ..base.errors import EngineDownError, ModelUnavailableError, UnknownModelError
from ..base.settings import Settings
from .health import Health
from .loader import Opener, release_memory
from .watcher import Rollout, Watcher

logger = logging.getLogger(__name__)

_REPAIR_SECONDS = 0.25
TRIAL_HEADER = "X-Laplace-Serve-Trial"  # The try-it page and /docs send it, for "trial" traffic.

# Only live traffic can start an alert. "pinned" names a version that is not the serving one.
Traffic = Literal["live", "pinned", "trial", "job", "shadow"]


class Route(NamedTuple):
    """Which version answers one request, and which scores it too, for comparison."""

    predictor: Predictor  # the one that answers
    traffic: Traffic = "live"
    shadow: Predictor | None = None
    is_canary: bool = False  # whether the candidate answers, and the serving version is the shadow

    @property
    def primary(self) -> Predictor:
        """The one that answers with no canary. A request is checked against it."""
        return self.shadow if self.is_canary and self.shadow else self.predictor

    def suited_to(
        self, false_flag_rate: float | None, source: str, *, has_pixels: bool = False
    ) -> "Route":
        """Without the candidate, if that would refuse the request or misread it."""
        if self.shadow is None:
            return self
        candidate = self.predictor if self.is_canary else self.shadow
        least_rate = candidate.for_source(source).head.flag.reference.smallest_rate
        refuses = false_flag_rate is not None and not is_flagged(least_rate, false_flag_rate)
        misreads = has_pixels and candidate.preprocessing != self.primary.preprocessing
        return Route(self.primary, self.traffic) if refuses or misreads else self


class Selection(NamedTuple):
    """What a model's name and a version stand for, until the repository changes."""

    predictor: Predictor
    is_pinned: bool = False
    candidate: Predictor | None = None
    share: float = 0

    def route(self, *, is_trial: bool = False) -> Route:
        """For one request."""
        if is_trial or self.is_pinned:
            return Route(self.predictor, "trial" if is_trial else "pinned")
        if self.candidate and random.random() < self.share:
            return Route(self.candidate, "live", self.predictor, is_canary=True)
        return Route(self.predictor, "live", self.candidate)


class ModelFinder(Protocol):
    """All that the routes which score images need of the registry."""

    async def select(self, name: str | None = None, version: str | None = None) -> Selection: ...


class Models:
    """A request looks its predictor up once and keeps it, whatever changes here meanwhile."""

    def __init__(self, settings: Settings, open: Opener) -> None:
        """Blocks until each model is loaded."""
        self._settings, self._open = settings, open
        self._watcher = Watcher(settings, open)
        self.health = Health()
        # When a request last named each. Only the loader's thread adds or drops, in a new dict.
        self._pins: dict[Predictor, float] = {}
        # One load at a time bounds the memory and the processors that loading takes.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="loader")
        # Settled now, so that adding a second model does not break the clients of the first.
        first, *others = self._watcher.rollouts
        self.default_name = settings.default_model or (None if others else first)
        release_memory()

    def __iter__(self) -> Iterator[Predictor]:
        """The serving version of each model."""
        return filter(None, [rollout.serving for rollout in self.rollouts()])

    def rollouts(self) -> list[Rollout]:
        """Every model, also those with no version that loads."""
        return list(self._watcher.rollouts.values())

    def predictors(self) -> list[Predictor]:
        """Each that serves, is a candidate or is pinned."""
        return [*self, *self.candidates(), *self._pins]

    def loaded(self) -> set[tuple[str, str]]:
        return {(each.name, each.version) for each in self.predictors()}

    def candidates(self) -> list[Predictor]:
        on_trial = filter(None, [rollout.candidate for rollout in self.rollouts()])
        return [each.predictor for each in on_trial if each.predictor]

    def errors(self, rollout: Rollout) -> list[str]:
        """Why what should serve does not."""
        serving = rollout.serving
        down = [str(EngineDownError(serving))] if serving and self.health.is_down(serving) else []
        faults = dict.fromkeys(filter(None, [*rollout.errors, self._watcher.source.fault]))
        return [*map(self.public, faults), *down]

    def can_score(self, predictor: Predictor | None) -> bool:
        return not (predictor is None or self.health.is_down(predictor) or self.health.is_hung())

    def any_can_score(self) -> bool:
        return any(map(self.can_score, self))

    def all_can_score(self) -> bool:
        return all(self.can_score(rollout.serving) for rollout in self.rollouts())

    def examine_all(self) -> None:
        """Test the engine of each loaded version. Blocks."""
        for predictor in self.predictors():
            self.health.examine(predictor)

    def is_beyond_repair(self) -> bool:
        """Whether only a restart can help. One model's fault must not take the others with it."""
        lost = [self.health.is_lost(predictor) for predictor in self]
        return self.health.is_hung() or (bool(lost) and all(lost))

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        polling = asyncio.create_task(self._keep_polling())
        repairing = asyncio.create_task(self._keep_repairing())
        try:
            with self._watcher.source.following():
                yield
        finally:
            polling.cancel()
            repairing.cancel()

    async def find(self, name: str | None = None, version: str | None = None) -> Predictor:
        """No version means the serving one. Loads a stored one that is not in memory."""
        if version is None:
            return self.get(name)
        rollout = self.rollout(name)
        held, pins = rollout.loader.in_memory(version), self._pins
        if held and held in self.predictors():
            if held in pins:
                pins[held] = time.monotonic()
            return held
        if version not in (versions := self.versions(name)):
            raise UnknownModelError(
                f"The model {rollout.name!r} has no version {quoted(version)} here. "
                f"It has {', '.join(versions[:20]) or 'none'}."
            )
        loading = asyncio.wrap_future(self._thread.submit(self._pin, rollout, version))
        try:
            return await asyncio.wait_for(loading, self._settings.request_timeout)
        except TimeoutError:
            cause = "It is still loading. Retry in a moment."
        except OSError as error:
            cause = f"{error.strerror}. Retry in a moment."
        except BundleError as error:
            cause = self.public(str(error))
        raise ModelUnavailableError(f"Version {version} of {rollout.name!r} is not loaded. {cause}")

    async def select(self, name: str | None = None, version: str | None = None) -> Selection:
        predictor, rollout = await self.find(name, version), self.rollout(name)
        if version is not None and predictor is not rollout.serving:
            return Selection(predictor, is_pinned=True)
        candidate = rollout.candidate
        if not (candidate and candidate.predictor) or self.health.is_down(candidate.predictor):
            return Selection(predictor)
        # Whoever names the serving version gets that one.
        return Selection(predictor, False, candidate.predictor, 0 if version else candidate.share)

    def versions(self, name: str | None = None) -> list[str]:
        """The versions that a request may name, the serving one first."""
        rollout = self.rollout(name)
        if self._settings.max_pinned_versions:
            return rollout.versions()
        return [serving.version] if (serving := rollout.serving) else []

    def get(self, name: str | None = None) -> Predictor:
        """The serving version. No name means the default model."""
        rollout = self.rollout(name)
        if predictor := rollout.serving:
            return predictor
        cause = self.public(" ".join(rollout.errors)) or "It is still loading. Retry in a moment."
        raise ModelUnavailableError(f"The model {rollout.name!r} is not loaded. {cause}")

    def held(self, name: str, version: str) -> Predictor | None:
        """Serving, pinned or still in use. For any thread."""
        rollout = self._watcher.rollouts.get(name)
        return rollout.loader.in_memory(version) if rollout else None

    def load_copy(self, name: str, folder: Path) -> Predictor:
        """A bundle from outside the repository, such as a job's copy. Blocks while it loads."""
        predictor = self._thread.submit(self._open, folder).result()
        predictor.name = name  # In a repository, the folder names the model.
        return predictor

    def rollout(self, name: str | None = None) -> Rollout:
        rollouts = self._watcher.rollouts
        name = self.default_name if name is None else name
        if name is not None and name in rollouts:
            return rollouts[name]
        known = f"This server has {', '.join(map(repr, list(rollouts)[:20]))}."
        if name is None:
            raise UnknownModelError(
                f"There is no default model. {known} Name one, as in /v1/models/NAME/predict, "
                "or start the server with --default-model."
            )
        raise UnknownModelError(f"There is no model {quoted(name)}. {known}")

    def folder(self, name: str) -> str:
        return self._watcher.folder(name)

    def public(self, message: str) -> str:
        """For clients: with paths that start at the served folder, and as valid Unicode."""
        root = self._settings.bundle
        if root.name:
            message = message.replace(str(root), root.name)
        message = self._watcher.source.named(message)
        return message.encode(errors="backslashreplace").decode()

    def _pin(self, rollout: Rollout, version: str) -> Predictor:
        predictor = rollout.pin(version)
        self._keep_pins(self._pins | {predictor: time.monotonic()})
        release_memory()
        return predictor

    async def _keep_polling(self) -> None:
        while self._settings.poll_interval:
            await asyncio.sleep(self._settings.poll_interval)
            try:
                await asyncio.wrap_future(self._thread.submit(self._poll))
            except Exception:
                logger.exception("Looking for new bundles failed")

    async def _keep_repairing(self) -> None:
        while True:
            await asyncio.sleep(_REPAIR_SECONDS)
            self.health.is_hung()  # Its clock must run while no probe asks.
            if self.health.due():
                repair = self._thread.submit(self.health.repair, list(self), self._open)
                await asyncio.wrap_future(repair)

    def _poll(self) -> None:
        self._watcher.poll()
        self._keep_pins(self._pins)
        release_memory()

    def _keep_pins(self, pins: dict[Predictor, float]) -> None:
        """The latest few of those that are still stored, and do not serve."""
        others = {(each.name, version) for each in self.rollouts() for version in each.versions()}
        others -= {(each.name, each.version) for each in self}
        wanted = [pin for pin in pins if (pin.name, pin.version) in others]
        latest = heapq.nlargest(self._settings.max_pinned_versions, wanted, key=pins.__getitem__)
        self._pins = {pin: pins[pin] for pin in latest}
