"""True labels for earlier predictions: read, checked against their version, stored and counted."""

import asyncio
import itertools
import re
import unicodedata
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
import orjson
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...models.base.errors import BundleError, quoted
from ...models.bundle.bundle import read_manifest
from ...models.bundle.manifest import Manifest
from ...models.comparison import ECE_BINS, confidence_bins, ece_terms
from ...models.predictor import Predictor
from ...models.results import ID_LENGTH, Predicted, Prediction, Problem, read_id
from ..base.errors import (
    InvalidIdError,
    InvalidRequestError,
    MalformedBodyError,
    ServiceError,
    UnknownLabelError,
    UnknownModelError,
)
from ..inference.items import Scored
from ..registry.catalog import Models
from .candidates import CandidateMonitor
from .flagged.images import FlaggedImages
from .flagged.records import (
    NONE_OF_THESE,
    Change,
    GivenTime,
    Replaces,
    StoreUnavailableError,
    TrueLabel,
    Written,
    survives_a_table,
)
from .metrics import VERSION, SeriesByVersion, VersionKey, gauge, new_counter

MAX_ENTRIES = 1000
MAX_BODY_BYTES = 2**20
REMEMBERED_IDS = 100_000

_REMEMBERED_VERSIONS = 256
_LONGEST_NEW_NAME = 100
_TIMEOUT_SECONDS = 20
_WINDOW = 1000
_TAKEN_BACK = -1  # in place of a class, for a label that was counted and then removed
_COUNTERS = {
    "feedback": "Predictions that got a true label, by bin of confidence.",
    "feedback_correct": "Those of them that were right.",
    "feedback_confidence": "The sum of their confidences.",
}
_FORM = (
    'Send {"id": ID, "label": NAME}, {"id": ID, "class_index": NUMBER} or '
    '{"id": ID, "none_of_these": true}, or a list of them.'
)
_NAMES_A_CLASS: Any = [
    {"required": [name], "properties": {name: {"type": kind}}}
    for name, kind in (("label", "string"), ("class_index", "integer"))
] + [{"required": ["none_of_these"]}]

Status = Literal["counted", "repeated", "corrected"]
Labeller = Annotated[str, Field(max_length=100, pattern=r"^[^\x00-\x1f]*$")]
T = TypeVar("T")
_Recent = OrderedDict[str, tuple[float, bool]]  # confidence and correctness, by id


class Feedback(BaseModel):
    # A whole result that is sent back is refused: its `label` is only the network's guess.
    model_config = ConfigDict(
        extra="forbid", strict=True, json_schema_extra={"anyOf": _NAMES_A_CLASS}
    )

    id: str = Field(description="The `id` of a result.")
    label: str | None = Field(None, description="The name of the true class.")
    class_index: int | None = Field(None, ge=0, description="Its index, in place of `label`.")
    none_of_these: bool | None = Field(None, description="True for an image of no class.")
    new_class: bool | None = Field(None, description="True if the model may lack `label`.")
    labeller: Labeller | None = Field(None, description="Who gives the label.")
    replaces: GivenTime | None = Field(
        None, description="The `labelled_at` that you saw, or null. If it has changed, 409."
    )


class ReplacedLabel(BaseModel):
    label: str | None = Field(description='Null for "none of these".')
    labeller: str | None
    labelled_at: datetime | None


class Receipt(BaseModel):
    id: str
    status: Status = Field(description="`counted` unless the id is known to have had feedback.")
    label: str | None = Field(description='The true class, or null for "none of these".')
    class_index: int | None = Field(description="Null also for a class that the model lacks.")
    correct: bool = Field(description="Whether the prediction had this class.")
    model: str
    version: str
    stored: bool = Field(description="Whether the flagged store has the image, and now its label.")
    labelled_at: datetime | None = Field(description="Null unless it is stored.")
    replaced: ReplacedLabel | None = Field(description="Another label that the store had.")


class RefusedFeedback(BaseModel):
    id: str
    error: Problem


class Receipts(BaseModel):
    results: list[Receipt | RefusedFeedback] = Field(description="In the order of the request.")


def read_feedback(body: bytes) -> Feedback | list[Feedback]:
    try:
        content = orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise MalformedBodyError(f"The body is not JSON ({error}). {_FORM}") from None
    if not isinstance(content, list):
        return _entry(content, "The feedback")
    if len(content) > MAX_ENTRIES:
        raise InvalidRequestError(
            f"The list has {len(content)} entries. Send at most {MAX_ENTRIES} in one request."
        )
    return [_entry(each, f"Entry {number}") for number, each in enumerate(content, 1)]


def _entry(content: Any, place: str) -> Feedback:
    if not isinstance(content, dict):
        raise InvalidRequestError(f"{place} is not a JSON object. {_FORM}")
    index = content.get("class_index")
    if isinstance(index, float) and index.is_integer():  # From a pandas column with a gap.
        content["class_index"] = int(index)
    if unknown := content.keys() - Feedback.model_fields.keys():
        raise InvalidRequestError(f"{place} has the unknown field {quoted(min(unknown))}. {_FORM}")
    try:
        feedback = Feedback.model_validate(content)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InvalidRequestError(f"{place}, {fault['loc'][0]}: {fault['msg']}. {_FORM}") from None
    names_a_class = feedback.label is not None or feedback.class_index is not None
    if names_a_class and feedback.none_of_these:
        raise InvalidRequestError(f"{place} names a class, and also none_of_these. {_FORM}")
    if feedback.new_class and (feedback.label is None or feedback.class_index is not None):
        raise InvalidRequestError(
            f"{place} has new_class, which takes a label and no class_index. "
            'Send {"id": ID, "label": NAME, "new_class": true}.'
        )
    if not (names_a_class or feedback.none_of_these):
        raise InvalidRequestError(f"{place} names no class. {_FORM}")
    return feedback


class FeedbackCounts(Collector):
    """Live accuracy and calibration. For the event loop only."""

    def __init__(self, loaded: Callable[[], Collection[VersionKey]]) -> None:
        self._loaded = loaded
        self._labels = OrderedDict[str, int | str | None]()  # by id, the oldest first
        self._counters = [new_counter(*each, (*VERSION, "bin")) for each in _COUNTERS.items()]
        self._series = SeriesByVersion[_Recent](self._counters, loaded)

    def record(
        self,
        key: VersionKey,
        id: str,
        predicted: Predicted,
        label: TrueLabel,
        in_store: Written | None = None,
    ) -> Status:
        """The store knows of other replicas, and of earlier runs."""
        is_new, earlier = id not in self._labels, self._labels.pop(id, None)
        is_repeat = earlier == label.identity
        if in_store and in_store.was_counted:
            is_new, is_repeat = False, in_store.is_repeat
            if in_store.stored and not (is_repeat or in_store.replaced):
                earlier = _TAKEN_BACK
        self._labels[id] = label.identity
        if len(self._labels) > REMEMBERED_IDS:
            self._labels.popitem(last=False)
        recent, correct = self._open(key), label.class_index == predicted.class_index
        # A counter cannot fall, and taking only the corrections that raise one would flatter.
        if is_new:
            amounts = 1, correct, predicted.confidence
            [at] = confidence_bins(np.array([predicted.confidence])).tolist()
            for counter, amount in zip(self._counters, amounts, strict=True):
                counter.labels(*key, at).inc(amount)
        if is_new or id in recent or earlier == _TAKEN_BACK:
            recent[id] = predicted.confidence, correct
            if len(recent) > _WINDOW:
                recent.popitem(last=False)
        return "counted" if is_new else "repeated" if is_repeat else "corrected"

    def take_back(self, id: str) -> None:
        if id in self._labels:
            self._labels[id] = _TAKEN_BACK
        for recent in self._series.kept.values():
            recent.pop(id, None)

    def collect(self) -> Iterator[Metric]:
        for key in self._loaded():
            self._open(key)
        yield from self._series.collect()
        accuracy, ece = {}, {}
        for key, recent in self._series.kept.items():
            if recent:
                confidence, correct = np.array(list(recent.values())).T
                accuracy[key], ece[key] = correct.mean(), ece_terms(confidence, correct).mean()
        last = f"this replica's last {_WINDOW} labels."
        yield gauge("feedback_accuracy", f"Accuracy on {last}", VERSION, accuracy)
        yield gauge("feedback_ece", f"Expected calibration error on {last}", VERSION, ece)

    def _open(self, key: VersionKey) -> _Recent:
        if key not in self._series.kept:  # From 0, or Prometheus would miss the first feedback.
            for counter, at in itertools.product(self._counters, range(ECE_BINS)):
                counter.labels(*key, at)
        return self._series.open(key, OrderedDict)


class Version:
    """The classes of one version, and the ways to name them."""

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
    """Those in the repository, and those that this process has served. It loads no network."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._known = OrderedDict[VersionKey, Version]()  # the least recently used first
        self.loaded()

    def note(self, name: str, manifest: Manifest) -> Version:
        key = (name, manifest.version)
        self._known[key] = self._known.pop(key, None) or Version(name, manifest)
        if len(self._known) > _REMEMBERED_VERSIONS:
            self._known.popitem(last=False)
        return self._known[key]

    def loaded(self, model: str | None = None) -> list[Version]:
        """The serving ones, and then the candidates."""
        loaded = (*self._models, *self._models.candidates())
        return [self.note(e.name, e.manifest) for e in loaded if model in (None, e.name)]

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

    def substitute(self, result: Prediction) -> Version | None:
        """For a version that is gone: the serving one, if it numbers the result's classes alike."""
        for serving in self.loaded(result["model"])[:1]:
            classes = (result, *result["top"])
            if all(each["class_index"] in serving.named(each["label"]) for each in classes):
                return serving
        return None

    async def _read(self, name: str, version: str) -> Version | None:
        for stored in self._models.rollout(name).stored:
            if stored.version == version:
                with suppress(BundleError):
                    manifest = await asyncio.to_thread(read_manifest, stored.folder)
                    if manifest.version == version:
                        return self.note(name, manifest)
        return None


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()


def _spelling(text: str) -> str:
    """Without case, accents, what stands between words, and the format of a whole number."""
    bare = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", _plain(text)))
    if number := re.fullmatch(r"\+?0*(\d+)(\.0*)?", bare):
        return number[1]
    return re.sub(r"[\s_'\u2019]|(?<=\w)-(?=[^\W\d])", "", bare)


class _Checked(NamedTuple):
    id: str
    predicted: Predicted
    model: str
    label: TrueLabel
    replaces: Replaces


class FeedbackRecorder:
    """Takes true labels in. For the event loop only."""

    def __init__(
        self, models: Models, flagged: FlaggedImages, candidates: CandidateMonitor
    ) -> None:
        self._versions, self.counts = Versions(models), FeedbackCounts(models.loaded)
        self._flagged, self._candidates = flagged, candidates

    def observe(self, predictor: Predictor, _: Sequence[Scored]) -> None:
        """A bundle may be overwritten or deleted before the feedback on its answers arrives."""
        self._versions.note(predictor.name, predictor.manifest)

    async def record(self, given: Sequence[Feedback]) -> list[Receipt | ServiceError]:
        self._versions.loaded()
        checked = [await self._check(feedback) for feedback in given]
        # The store outlasts a version, such as a withdrawn canary or one refitted in place.
        orphans = {
            at: _parse_id(given[at].id)[0]
            for at, each in enumerate(checked)
            if isinstance(each, UnknownModelError)
        }
        results = await self._flagged.results(list(orphans.values())) if orphans else {}
        for at, id in orphans.items():
            # A bare index may mean another class in another version.
            is_named = given[at].label is not None or given[at].none_of_these
            if is_named and id in results and (other := self._versions.substitute(results[id])):
                checked[at] = await self._check(given[at], other)
        return await _in_time(self._store_and_count(checked))

    async def take_back(self, given_id: str, replaces: Replaces) -> None:
        async def take_back(id: str) -> None:
            [outcome] = await self._flagged.set_labels([Change(id, None, replaces)])
            if isinstance(outcome, ServiceError):
                raise outcome
            self.counts.take_back(id)
            self._candidates.unlabel(id)

        await _in_time(take_back(_parse_id(given_id)[0]))

    async def _check(
        self, feedback: Feedback, version: Version | None = None
    ) -> _Checked | ServiceError:
        try:
            id, predicted = _parse_id(feedback.id)
            version = version or await self._versions.find(predicted)
            label = _true_label(feedback, version, self._versions.loaded(version.model))
        except ServiceError as error:
            return error.with_traceback(None)
        label = replace(label, labeller=feedback.labeller or None)
        replaces = feedback.replaces if "replaces" in feedback.model_fields_set else "any"
        return _Checked(id, predicted, version.model, label, replaces)

    async def _store_and_count(
        self, checked: Sequence[_Checked | ServiceError]
    ) -> list[Receipt | ServiceError]:
        # Stored first, since only the store knows whether a label was counted before a restart.
        changes = [Change(e.id, e.label, e.replaces) for e in checked if isinstance(e, _Checked)]
        written = iter(await self._flagged.set_labels(changes))
        return [self._count(e, next(written)) if isinstance(e, _Checked) else e for e in checked]

    def _count(self, checked: _Checked, in_store: Written | ServiceError) -> Receipt | ServiceError:
        if isinstance(in_store, ServiceError):
            return in_store
        (id, predicted, model, label, _), old = checked, in_store.replaced
        self._candidates.label(id, label.class_index, label.name)
        return Receipt(
            id=id,
            status=self.counts.record((model, predicted.version), id, predicted, label, in_store),
            label=label.name,
            class_index=label.class_index,
            correct=label.class_index == predicted.class_index,
            model=model,
            version=predicted.version,
            stored=in_store.stored is not None,
            labelled_at=in_store.stored and in_store.stored.time,
            replaced=old
            and ReplacedLabel(label=old.name, labeller=old.labeller, labelled_at=old.time),
        )


def _true_label(feedback: Feedback, version: Version, loaded: Sequence[Version]) -> TrueLabel:
    """`version` answered. Of its model, the first of `loaded` serves."""
    if feedback.none_of_these:
        return NONE_OF_THESE
    name, known = feedback.label, version.classes
    if loaded and len(loaded[0].classes) > len(known) and loaded[0].classes[: len(known)] == known:
        version = loaded[0]  # It has only added classes.
    if name is not None and feedback.class_index is None:
        for each in (version, *loaded) if feedback.new_class else ():
            each.check_new_class(name)
        if not version.named(name):
            # A candidate may be withdrawn, so its classes have no index yet.
            taught = [each.classes[at] for each in loaded for at in each.named(name)]
            if taught or feedback.new_class:
                return TrueLabel.of_new_class(taught[0] if taught else name.strip())
    return version.label(version.true_class(name, feedback.class_index))


async def _in_time(work: Coroutine[Any, Any, T]) -> T:
    """The work outlasts the request, so that what a slow disk stores is also counted."""
    try:
        return await asyncio.wait_for(asyncio.shield(work), _TIMEOUT_SECONDS)
    except TimeoutError:
        raise StoreUnavailableError(
            "The flagged store is slow, so the feedback may not be in it yet. Check the "
            "store's volume, and send it again: it counts only once."
        ) from None


def _parse_id(given_id: str) -> tuple[str, Predicted]:
    id = given_id.strip().lower()
    predicted = read_id(id)
    if predicted is None:
        raise InvalidIdError(
            f"{quoted(given_id)} is not the id of a prediction: it is mistyped, cut short "
            f"or something else. Copy all {ID_LENGTH} characters of a result's `id`."
        )
    return id, predicted
