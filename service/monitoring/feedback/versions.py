"""The classes of the version that made a prediction, found without loading a network."""

import asyncio
import unicodedata
from collections import OrderedDict, defaultdict
from contextlib import suppress
from functools import cached_property

from ....models.base.errors import BundleError, quoted
from ....models.bundle.bundle import read_manifest
from ....models.bundle.manifest import Manifest
from ....models.prediction_ids import Predicted
from ....models.predictor import Predictor
from ....models.results import Prediction
from ...base.errors import UnknownLabelError, UnknownModelError
from ...registry.catalog import Models

_REMEMBERED_VERSIONS = 256


class Version:
    def __init__(self, model: str, manifest: Manifest) -> None:
        manifest = manifest.with_all_classes()
        self.model, self.classes = model, manifest.classes
        self.ids = manifest.class_ids or ()

    def true_class(self, label: str | None, index: int | None) -> int:
        """The one class that fits all that is given."""
        if index is not None and index >= len(self.classes):
            raise UnknownLabelError(
                f"{self.model!r} has no class {index}. Give 0 to {len(self.classes) - 1}."
            )
        if label is None:
            assert index is not None
            return index
        found = self.named(label)
        if not found:
            listed = ", ".join(map(quoted, self.classes[:10])) + ", …" * (len(self.classes) > 10)
            raise UnknownLabelError(
                f"{self.model!r} has no class {quoted(label)}. Its classes are {listed}. "
                "Give one of them, a class_index, or none_of_these for an image of no class."
            )
        if index is None and len(found) == 1:
            return found[0]
        if index is not None and index in found:
            return index
        which = " and ".join(map(str, found[:10]))
        if index is None:
            raise UnknownLabelError(f"{quoted(label)} names the classes {which}. Give class_index.")
        raise UnknownLabelError(
            f"{quoted(label)} is class {which}, but class_index is {index}. Give one of the two."
        )

    def named(self, label: str) -> list[int]:
        exact, loose, ids = self._lookups
        return exact.get(label) or loose.get(_plain(label)) or ids.get(_plain(label), [])

    @cached_property
    def _lookups(self) -> list[dict[str, list[int]]]:
        lookups = []
        for names in (self.classes, map(_plain, self.classes), map(_plain, self.ids)):
            lookups.append(defaultdict(list))
            for index, name in enumerate(names):
                lookups[-1][name].append(index)
        return lookups


class Versions:
    """Those in the repository, and those that this process has served. For the event loop only."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._known = OrderedDict[tuple[str, str], Version]()  # the least recently used first
        self.follow_models()

    def follow_models(self) -> None:
        for predictor in (*self._models, *self._models.candidates()):
            self.note(predictor)

    def note(self, predictor: Predictor) -> None:
        """A bundle may be overwritten or deleted before the feedback on its answers arrives."""
        self._keep(predictor.name, predictor.manifest)

    async def find(self, predicted: Predicted) -> Version:
        version = predicted.version
        names = [name for name, known in self._known if known == version]
        names += [each.name for each in self._models.rollouts() if version in each.versions()]
        # Under another name too: `score` answers with the bundle's own, and folders get renamed.
        for name in sorted(set(names), key=lambda name: (not predicted.is_from(name), name)):
            if found := self._known.get((name, version)) or await self._read(name, version):
                return found
        raise UnknownModelError(
            f"The prediction was made by version {version}, which no model of this server has. "
            "Send the feedback to the server that answered, or put that bundle back in the "
            "repository."
        )

    def stand_in(self, result: Prediction) -> Version | None:
        """For a version that is gone: the serving one, if it numbers the result's classes alike."""
        serving = next((each for each in self._models if each.name == result["model"]), None)
        if serving is None:
            return None
        found = self._keep(serving.name, serving.manifest)
        named = [(each["class_index"], each["label"]) for each in (result, *result["top"])]
        return found if all(index in found.named(label) for index, label in named) else None

    async def _read(self, name: str, version: str) -> Version | None:
        for stored in self._models.rollout(name).stored:
            if stored.version == version:
                with suppress(BundleError):
                    manifest = await asyncio.to_thread(read_manifest, stored.folder)
                    if manifest.version == version:
                        return self._keep(name, manifest)
        return None

    def _keep(self, name: str, manifest: Manifest) -> Version:
        key = (name, manifest.version)
        if key not in self._known:
            self._known[key] = Version(name, manifest)
            if len(self._known) > _REMEMBERED_VERSIONS:
                self._known.popitem(last=False)
        self._known.move_to_end(key)
        return self._known[key]


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()
