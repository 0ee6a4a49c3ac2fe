"""Keeps the set of models in step with the served folder. For one thread only."""

import logging
from collections import Counter

from ...models.base.errors import BundleError, SettingsError, raise_if_out_of_resources
from ...models.bundle.active_file import find_active
from ...models.bundle.bundle import read_manifest
from ...models.bundle.repository import ModelFolder, is_bundle, read_model_folder, read_repository
from ..base.settings import Settings
from .loader import Opener
from .rollout import Rollout
from .source import open_source

logger = logging.getLogger(__name__)

# How many looks in a row must miss a model's folder, and find another's, before it is unloaded.
_LOOKS_BEFORE_UNLOADING = 30


class Watcher:
    def __init__(self, settings: Settings, open: Opener) -> None:
        """Load each model. Raises if none can serve."""
        self.source = open_source(settings)
        self._settings, self._root, self._open = settings, self.source.root, open
        try:
            self._start()
        except (BundleError, SettingsError) as error:
            error.args = (self.source.named(str(error)),)
            raise

    def _start(self) -> None:
        self._only_name = read_manifest(self._root).name if is_bundle(self._root) else None
        self._misses = Counter[str]()
        self._is_short = False
        listings = {
            name: listing for name, listing in self._first_look().items() if _is_model(listing)
        }
        self._check(listings)
        # Replaced whole, because the event loop reads it.
        self.rollouts = {name: Rollout(name, self._open, self.source) for name in listings}
        for name, rollout in self.rollouts.items():
            rollout.start(listings[name])
        errors = [(name, error) for name, each in self.rollouts.items() for error in each.errors]
        if not any(each.serving for each in self.rollouts.values()):
            causes = " ".join(error for _, error in errors)
            raise BundleError(causes or f"{self._root} is still being written. Start again later.")
        for name, error in errors:
            logger.error("Model %s: %s", name, self.source.named(error))

    def folder(self, name: str) -> str:
        """A model's, as a command takes it."""
        root = self._root.absolute()
        return self.source.named(str(root if self._only_name else root / name))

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
            listings = self._look()
        except OSError as error:
            raise_if_out_of_resources(error)
            listings = {}
        self._unload_removed(listings)
        for name, listing in listings.items():
            if name not in self.rollouts and _is_model(listing):
                self.rollouts = self.rollouts | {name: Rollout(name, self._open, self.source)}
        for name, rollout in self.rollouts.items():
            rollout.update(listings.get(name) or ModelFolder(self._root / name))
        self.source.tidy(
            {
                stored.folder
                for rollout in self.rollouts.values()
                for stored in rollout.stored
                if rollout.loader.in_memory(stored.version or "")
            }
        )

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

    def _check(self, listings: dict[str, ModelFolder]) -> None:
        if not listings:
            cause = "it holds no bundle" if self._root.is_dir() else "there is no such folder"
            raise BundleError(
                f"Cannot serve {self._root}: {cause}. Give a folder that `laplace-serve fit` "
                "wrote, or one that holds such folders as NAME or NAME/VERSION."
            )
        default = self._settings.default_model
        if default is not None and default not in listings:
            raise SettingsError(
                f"--default-model is {default!r}, but {self._root} has {', '.join(listings)}."
            )

    def _unload_removed(self, listings: dict[str, ModelFolder]) -> None:
        # With no bundle at all, or with the model's folder left empty, a volume may be missing.
        is_mounted = any(listing.bundles for listing in listings.values())
        missing = self.rollouts.keys() - listings.keys() if is_mounted else ()
        self._misses = Counter({name: self._misses[name] + 1 for name in missing})
        for name in missing:
            if self._misses[name] >= _LOOKS_BEFORE_UNLOADING or not self.rollouts[name].serving:
                self.rollouts = {key: each for key, each in self.rollouts.items() if key != name}
                logger.info("Model %s: dropped, because its folder is gone", name)


def _is_model(listing: ModelFolder) -> bool:
    return bool(listing.bundles or listing.fault)
