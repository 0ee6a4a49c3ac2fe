"""Keeps the loaded models, and the versions of each, in step with the served folder.

One thread polls and pins, which block. The event loop reads the attributes, each of which is
replaced whole.
"""

import logging
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ...models.base.errors import BundleError, SettingsError, raise_if_out_of_resources
from ...models.bundle.bundle import read_manifest
from ...models.bundle.repository import (
    BundleFolder,
    ModelFolder,
    find_active,
    is_bundle,
    read_model_folder,
    read_repository,
)
from ...models.io.stores import url_of
from ...models.predictor import Predictor
from ..base.settings import Settings
from .loader import Loader, Opener, Source, StoreSource

logger = logging.getLogger(__name__)

# How many polls in a row must miss a model's folder, and find another's, before it is unloaded.
_POLLS_BEFORE_UNLOADING = 30


class Watcher:
    def __init__(self, settings: Settings, open: Opener) -> None:
        """Load each model. Raises if none can serve."""
        url = url_of(settings.bundle)
        self.source = StoreSource(url, settings.poll_interval) if url else Source(settings.bundle)
        self._root, self._open = self.source.root, open
        self._misses, self._is_short = Counter[str](), False
        try:
            self._only_name = read_manifest(self._root).name if is_bundle(self._root) else None
            self._start(settings.default_model)
        except (BundleError, SettingsError) as error:
            error.args = (self.source.named(str(error)),)
            raise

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

    def _start(self, default: str | None) -> None:
        root = self._root
        if root.is_dir() and not self._only_name and find_active(root):
            raise BundleError(
                f"{root} has an `active` file, so it is one model's folder. "
                f"Serve the repository that holds it, {root.absolute().parent}, "
                "or delete that file."
            )
        if not (root.is_dir() and (listings := _models_in(self._list()))):
            cause = "it holds no bundle" if root.is_dir() else "there is no such folder"
            raise BundleError(
                f"Cannot serve {root}: {cause}. Give a folder that `laplace-serve fit` "
                "wrote, or one that holds such folders as NAME or NAME/VERSION."
            )
        if default is not None and default not in listings:
            raise SettingsError(
                f"--default-model is {default!r}, but {root} has {', '.join(listings)}."
            )
        self.rollouts = {name: Rollout(name, self._open, self.source) for name in listings}
        for name, rollout in self.rollouts.items():
            rollout.start(listings[name])
        errors = [(name, error) for name, each in self.rollouts.items() for error in each.errors]
        if not any(each.serving for each in self.rollouts.values()):
            causes = " ".join(error for _, error in errors)
            raise BundleError(causes or f"{root} is still being written. Start again later.")
        for name, error in errors:
            logger.error("Model %s: %s", name, self.source.named(error))

    def _follow(self) -> None:
        try:
            listings = self._list()
        except OSError as error:
            raise_if_out_of_resources(error)
            listings = {}
        self._unload_removed(listings)
        for name in _models_in(listings):
            if name not in self.rollouts:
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

    def _list(self) -> dict[str, ModelFolder]:
        if self._only_name:
            return {self._only_name: read_model_folder(self._root)}
        return read_repository(self._root)

    def _unload_removed(self, listings: dict[str, ModelFolder]) -> None:
        # With no bundle at all, or with the model's folder left empty, a volume may be missing.
        is_mounted = any(listing.bundles for listing in listings.values())
        missing = self.rollouts.keys() - listings.keys() if is_mounted else ()
        self._misses = Counter({name: self._misses[name] + 1 for name in missing})
        for name in missing:
            if self._misses[name] >= _POLLS_BEFORE_UNLOADING or not self.rollouts[name].serving:
                self.rollouts = {key: each for key, each in self.rollouts.items() if key != name}
                logger.info("Model %s: dropped, because its folder is gone", name)


def _models_in(listings: dict[str, ModelFolder]) -> dict[str, ModelFolder]:
    return {name: each for name, each in listings.items() if each.bundles or each.fault}


class LoadedCandidate(NamedTuple):
    version: str | None  # None if even that is not known
    share: float
    predictor: Predictor | None
    error: str | None = None  # why there is no predictor


class Rollout:
    """Which version of one model serves, and which is its candidate."""

    def __init__(self, name: str, open: Opener, source: Source) -> None:
        self.name, self._source = name, source
        self.loader = Loader(name, open, source)
        self.serving: Predictor | None = None
        self.candidate: LoadedCandidate | None = None
        self.errors: tuple[str, ...] = ()  # why what should serve does not
        self.stored: tuple[BundleFolder, ...] = ()  # as of the last poll that found any
        self._before: ModelFolder | None = None
        self._fault: str | None = None

    def versions(self) -> list[str]:
        """The serving one, then the others from the newest."""
        serving = self.serving
        found = [serving and serving.version, *(each.version for each in self.stored)]
        return [version for version in dict.fromkeys(found) if version]

    def folders(self, version: str) -> list[Path]:
        """Those whose manifest claims this version."""
        return [each.folder for each in self.stored if each.version == version]

    def start(self, listing: ModelFolder) -> None:
        """Load at once and log nothing: the caller decides whether errors stop the server."""
        self._before, self.loader.is_quiet = listing, True
        self.update(listing)
        self.loader.is_quiet = False

    def update(self, listing: ModelFolder) -> None:
        """Acts only on what two polls in a row agree on: a copy or an edit may be under way."""
        before, self._before = self._before, listing
        self._follow_choice(before, listing)
        self._follow_candidate(before, listing)

    def pin(self, version: str) -> Predictor:
        """Load a version from any folder that has it whole. Raises BundleError."""
        cause = "Its folder is being written or removed. Retry in a moment."
        for stored in self.stored:
            try:
                if stored.version == version and (predictor := self.loader.load(stored)):
                    return predictor
            except BundleError as error:
                cause = str(error)
        raise BundleError(cause)

    def _follow_candidate(self, before: ModelFolder | None, listing: ModelFolder) -> None:
        wanted, stored, was = listing.candidate, listing.candidate_bundle, self.candidate
        serving = self.serving and self.serving.version
        if not wanted and before and before.candidate and was and was.version != serving:
            # It answers no more, but stays loaded for one poll: it may be about to serve.
            self.candidate = was._replace(share=0)
            return
        if self.serving is None or wanted is None or wanted.version == self.serving.version:
            fault = listing.candidate_fault
            self.candidate = LoadedCandidate(None, 0, None, fault) if fault else None
        elif before and before.candidate_bundle == stored:
            try:
                if stored is None:
                    raise BundleError(f"{listing.folder} has lost its bundle. Release it again.")
                if predictor := self.loader.load(stored):
                    self.candidate = LoadedCandidate(wanted.version, wanted.share, predictor)
            except BundleError as error:
                self.candidate = LoadedCandidate(wanted.version, wanted.share, None, str(error))
        elif not was or was.version != wanted.version:
            self.candidate = LoadedCandidate(wanted.version, wanted.share, None)
        if (now := self.candidate) != was and now and now.predictor and not self.loader.is_quiet:
            role = f"a canary for {now.share:.0%} of requests" if now.share else "a shadow"
            logger.info("Model %s: %s is %s", self.name, now.version, role)

    def _follow_choice(self, before: ModelFolder | None, listing: ModelFolder) -> None:
        if before is None or (before.active, before.fault) != (listing.active, listing.fault):
            return
        if {each.folder for each in before.bundles} - {each.folder for each in listing.bundles}:
            return
        self.stored = listing.bundles or self.stored
        self.loader.forget_changed(listing)
        try:
            choices = listing.choices()
            if not choices:
                raise BundleError(f"{listing.folder} has no bundle. Check its volume.")
        except BundleError as error:
            if str(error) != self._fault:
                self.loader.report(str(error))
            self._fault, self.errors = str(error), (str(error),)
        else:
            self._fault = None
            self._choose(choices, settled=before.bundles)

    def _choose(self, choices: list[BundleFolder], settled: tuple[BundleFolder, ...]) -> None:
        """Serve the first that loads, but never fall back behind what is in memory."""
        errors, serving, is_behind = dict[BundleFolder, str](), self.serving, False
        for stored in choices:
            is_copy = serving and stored.version == serving.version
            if is_behind and not is_copy:
                continue
            try:
                if stored in settled and (predictor := self.loader.load(stored)):
                    self._serve(predictor, stored)
                    # One whole copy of a version is all that a restart needs.
                    errors = {
                        each: errors[each] for each in errors if each.version != stored.version
                    }
                    break
            except BundleError as error:
                errors[stored] = str(error)
            is_behind = is_copy or (serving and stored.folder == serving.folder)
        self.errors = tuple(errors.values())

    def _serve(self, predictor: Predictor, stored: BundleFolder) -> None:
        predictor.folder = stored.folder  # It may have been renamed.
        before, self.serving = self.serving, predictor
        if predictor is not before and not self.loader.is_quiet:
            place = self._source.named(str(stored.folder))
            logger.info("Model %s: serving %s from %s", self.name, predictor.version, place)
