"""The classes of the version that made a prediction, found without loading a network."""

import asyncio
import re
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
from ..flagged.records import TrueLabel, survives_a_table

_REMEMBERED_VERSIONS = 256
_LONGEST_NEW_NAME = 100


class Version:
    def __init__(self, model: str, manifest: Manifest) -> None:
        manifest = manifest.with_all_classes()
        self.model, self.classes = model, manifest.classes
        self.ids = manifest.class_ids or ()
        self._added, self._aliases = manifest.added_classes, manifest.class_aliases or ()

    def label(self, index: int) -> TrueLabel:
        name, code = self.classes[index], self.ids[index] if self.ids else str(index)
        return TrueLabel(name, index, name_is_unique=len(self.named(name)) == 1, code=code)

    def check_new_class(self, name: str) -> None:
        """Refuses what `update` would take for another class, or for no label."""
        # Callers go on sending the same once the class is taught.
        if name in self.classes or _plain(name) in map(_plain, self._added):
            return
        name = name.strip()
        if len(name) > _LONGEST_NEW_NAME or name == "-1" or not survives_a_table(name):
            raise UnknownLabelError(
                f"{quoted(name)} cannot name a class: a table of labels would misread it. Give "
                f"a name of up to {_LONGEST_NEW_NAME} characters that starts with a letter."
            )
        for spelling in map(_spelling, (name, name.partition(",")[0])):
            if (index := self._spellings.get(spelling)) is not None:
                raise UnknownLabelError(
                    f"{quoted(name)} is no new class, but another way to write "
                    f"{quoted(self.classes[index])}. Give that, or a name that differs more."
                )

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
                "Give one of them, a class_index, or none_of_these for an image of no class. "
                'If it is a class that the model should learn, add "new_class": true.'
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

    @cached_property
    def _spellings(self) -> dict[str, int]:
        """All that may stand for a class in DATA. A name counts for more than an index."""
        ways = [(str(at), at) for at in range(len(self.classes))]
        ways += [(alias, at) for at, aliases in enumerate(self._aliases) for alias in aliases]
        ways += [(part, at) for at, name in enumerate(self.classes) for part in name.split(",")]
        ways += [(name, at) for names in (self.ids, self.classes) for at, name in enumerate(names)]
        return {_spelling(text): at for text, at in ways}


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

    def current(self, model: str) -> list[Version]:
        """The serving one, and then any candidate."""
        loaded = (*self._models, *self._models.candidates())
        return [self._keep(model, each.manifest) for each in loaded if each.name == model]

    def widened(self, version: Version) -> Version:
        """The serving one in its place, if that has only added classes to it."""
        for serving in self.current(version.model)[:1]:
            count = len(version.classes)
            if len(serving.classes) > count and serving.classes[:count] == version.classes:
                return serving
        return version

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


def _spelling(text: str) -> str:
    """Without case, accents, what stands between words, and the format of a whole number."""
    bare = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", _plain(text)))
    if number := re.fullmatch(r"\+?0*(\d+)(\.0*)?", bare):
        return number[1]
    return re.sub(r"[\s_'\u2019]|(?<=\w)-(?=[^\W\d])", "", bare)
