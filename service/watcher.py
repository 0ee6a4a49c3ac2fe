"""Keeps the set of models in step with the served folder. For one thread only."""

import logging
from collections import Counter

from ..models.base.errors import BundleError, SettingsError, raise_if_out_of_resources
from ..models.bundle.active_file import find_active
from ..models.bundle.bundle import read_manifest
from ..models.bundle.repository import ModelFolder, is_bundle, read_model_folder, read_repository
from .rollout import Rollout
from .settings import Settings

logger = logging.getLogger(__name__)

# How many looks in a row must miss a model's folder, and find another's, before it is unloaded.
_LOOKS_BEFORE_UNLOADING = 30


class Watcher:
    def __init__(self, settings: Settings) -> None:
        """Load each model. Raises if none can serve."""
        self._settings, self._root = settings, settings.bundle
        self._only_name = read_manifest(self._root).name if is_bundle(self._root) else None
        self._misses = Counter[str]()
        self._is_short = False
        shelves = {name: shelf for name, shelf in self._first_look().items() if _is_model(shelf)}
        self._check(shelves)
        # Replaced whole, because the event loop reads it.
        self.rollouts = {name: Rollout(name, settings) for name in shelves}
        for name, rollout in self.rollouts.items():
            rollout.start(shelves[name])
        errors = [(name, error) for name, each in self.rollouts.items() for error in each.errors]
        if not any(each.serving for each in self.rollouts.values()):
            causes = " ".join(error for _, error in errors)
            raise BundleError(causes or f"{self._root} is still being written. Start again later.")
        for name, error in errors:
            logger.error("Model %s: %s", name, error)

    def poll(self) -> None:
        try:
            self._follow()
        except OSError as error:  # A shortage, which says nothing about the bundles.
            if not self._is_short:
                logger.warning("Not looking for new bundles for now: %s", error.strerror)
            self._is_short = True
        else:
            self._is_short = False

    def _follow(self) -> None:
        try:
            shelves = self._look()
        except OSError as error:
            raise_if_out_of_resources(error)
            shelves = {}
        self._unload_removed(shelves)
        for name, shelf in shelves.items():
            if name not in self.rollouts and _is_model(shelf):
                self.rollouts = self.rollouts | {name: Rollout(name, self._settings)}
        for name, rollout in self.rollouts.items():
            rollout.update(shelves.get(name) or ModelFolder(self._root / name))

    def _look(self) -> dict[str, ModelFolder]:
        if self._only_name:
            return {self._only_name: read_model_folder(self._root)}
        return read_repository(self._root)

    def _first_look(self) -> dict[str, ModelFolder]:
        if not self._root.is_dir():
            return {}
        if not self._only_name and find_active(self._root):
            raise BundleError(
                f"{self._root} has an `active` file, so it is one model's folder. "
                f"Serve the repository that holds it, {self._root.absolute().parent}, "
                "or delete that file."
            )
        return self._look()

    def _check(self, shelves: dict[str, ModelFolder]) -> None:
        if not shelves:
            cause = "it holds no bundle" if self._root.is_dir() else "there is no such folder"
            raise BundleError(
                f"Cannot serve {self._root}: {cause}. Give a folder that `laplace-serve fit` "
                "wrote, or one that holds such folders as NAME or NAME/VERSION."
            )
        default = self._settings.default_model
        if default is not None and default not in shelves:
            raise SettingsError(
                f"--default-model is {default!r}, but {self._root} has {', '.join(shelves)}."
            )

    def _unload_removed(self, shelves: dict[str, ModelFolder]) -> None:
        # With no bundle at all, or with the model's folder left empty, a volume may be missing.
        is_mounted = any(shelf.bundles for shelf in shelves.values())
        missing = self.rollouts.keys() - shelves.keys() if is_mounted else ()
        self._misses = Counter({name: self._misses[name] + 1 for name in missing})
        for name in missing:
            if self._misses[name] >= _LOOKS_BEFORE_UNLOADING or not self.rollouts[name].serving:
                self.rollouts = {key: each for key, each in self.rollouts.items() if key != name}
                logger.info("Model %s: dropped, because its folder is gone", name)


def _is_model(shelf: ModelFolder) -> bool:
    return bool(shelf.bundles or shelf.fault)
