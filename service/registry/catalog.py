"""The models that are served, by name and version, and which of them answers a request."""

import asyncio
import logging
import random
import threading
from collections import OrderedDict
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
        self._pins = _Pins(settings.max_pinned_versions)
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

    def loaded(self) -> set[tuple[str, str]]:
        """The name and version of each predictor that serves, is a candidate or is pinned."""
        live = {(each.name, each.version) for each in (*self, *self.candidates())}
        return live | self._pins.keys()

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

    def examine_all(self) -> None:
        """Test the engine of each loaded version. Blocks."""
        for predictor in filter(None, [self.held(*key) for key in self.loaded()]):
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
        for predictor in (rollout.serving, rollout.candidate and rollout.candidate.predictor):
            if predictor and predictor.version == version:
                return predictor
        if predictor := self._pins.get(rollout.name, version):
            return predictor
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
        if predictor is not rollout.serving:
            self._pins.add(predictor)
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
        stored = {(each.name, version) for each in self.rollouts() for version in each.versions()}
        self._pins.keep_only(stored - {(each.name, each.version) for each in self})
        release_memory()


class _Pins:
    """The other versions that requests have named, of all models. The least recently used go."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._predictors = OrderedDict[tuple[str, str], Predictor]()

    def get(self, name: str, version: str) -> Predictor | None:
        with self._lock:
            if predictor := self._predictors.get((name, version)):
                self._predictors.move_to_end((name, version))
            return predictor

    def add(self, predictor: Predictor) -> None:
        with self._lock:
            self._predictors[predictor.name, predictor.version] = predictor
            is_over = len(self._predictors) > self._limit
            evicted = self._predictors.popitem(last=False) if is_over else None
        del evicted  # Freeing a model takes time, which the event loop must not wait for.

    def keep_only(self, keys: set[tuple[str, str]]) -> None:
        with self._lock:
            evicted = [self._predictors.pop(key) for key in self._predictors.keys() - keys]
        del evicted

    def keys(self) -> set[tuple[str, str]]:
        with self._lock:
            return set(self._predictors)
