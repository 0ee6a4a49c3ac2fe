"""The class names that a model keeps, and how a list of the user's is held to them."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...models.base.errors import DataError, ModelError, require
from ..data.class_lists import ClassList, classes_from_value
from ..data.labels import plain_name
from ..data.tables import whole_number

# Those that state each index come first: a list may be in any order.
_KEYS = (
    *("class_to_idx", "label2id", "idx_to_class", "id2label"),
    *("names", "classes", "class_names", "labels", "class_labels"),
)
# Where checkpoints keep what is not a weight.
_SECTIONS = ("meta", "metadata", "dataset_meta", "hyper_parameters", "config")


def metadata_classes(metadata: dict[str, str]) -> ClassList | None:
    """Those in an ONNX model's metadata, in the order of its outputs."""
    return next(map(ClassList, _lists_in(metadata)), None)


def checkpoint_classes(record: Any) -> ClassList | None:
    """Stricter, since a checkpoint may keep anything under these keys, such as a batch's labels."""
    for names in _lists_in(record):
        # Distinct, but for a few duplicates in a long list, such as ImageNet's two cranes.
        if len(set(names)) > 0.99 * len(names) and not _are_placeholders(names):
            return ClassList(names)
    return None


def configured_classes(module: Any, title: str) -> ClassList | None:
    """The `id2label` of a Hugging Face model, also inside a wrapper."""
    configs = (getattr(part, "config", None) for part in module.modules())
    config: Any = next((each for each in configs if getattr(each, "id2label", None)), None)
    if config is None:
        return None
    # The indices may be text, in which 10 would come before 2.
    labels = [str(config.id2label[index]) for index in sorted(config.id2label, key=int)]
    if getattr(config, "problem_type", None) == "multi_label_classification" and len(labels) > 1:
        raise ModelError(f"{title} is multi-label. Only models that choose one class work.")
    placeholders = [f"LABEL_{index}" for index in range(len(labels))]
    return None if labels == placeholders else classes_from_labels(labels)


def imagenet_classes(subset: str = "imagenet-1k") -> ClassList:
    """Each class under its first synonym, with the others as aliases."""
    info = require("timm.data", extra="torch", purpose="ImageNet's class list").ImageNetInfo(subset)
    ids = tuple(info.label_names())
    descriptions: list[str] = info.label_descriptions()
    synonyms = [[word.strip() for word in text.split(",")] for text in descriptions]
    # A label must name one class, and "crane" is both a bird and a machine.
    uses = Counter(words[0] for words in synonyms)
    names = tuple(
        words[0] if uses[words[0]] == 1 else f"{words[0]} ({wordnet_id})"
        for words, wordnet_id in zip(synonyms, ids, strict=True)
    )
    aliases = tuple(
        tuple(word for word in dict.fromkeys([*words, text]) if word != name)
        for name, words, text in zip(names, synonyms, descriptions, strict=True)
    )
    return ClassList(names, ids, aliases)


def classes_from_labels(labels: Sequence[str]) -> ClassList:
    """ImageNet's classes if `labels` are those, in its order; else the labels as they are."""
    if len(labels) == 1000:
        imagenet = imagenet_classes()
        known = zip(imagenet.names, imagenet.ids or (), imagenet.aliases or (), strict=True)
        if all(_names_class(label, *each) for label, each in zip(labels, known, strict=True)):
            return imagenet
    return ClassList(tuple(labels))


def matched_by_id(given: ClassList, recorded: ClassList, origin: str) -> ClassList | None:
    """The list in the model's order, if the model's names are numbers and those are its ids."""
    wanted = list(map(whole_number, recorded.names))
    if None in wanted or len(set(wanted)) < len(wanted) or _are_placeholders(recorded.names):
        return None
    if given.ids is None:
        counted = list(range(len(wanted)))
        if given.is_numbered and wanted != counted and set(wanted) == set(counted):
            raise DataError(
                f"The model's classes are named by numbers, in another order than its outputs, so "
                f"the numbers in {origin} may mean either. Give a CSV file with the columns index "
                "(the output), id (the model's name for it) and name."
            )
        return None
    places = {whole_number(identifier): at for at, identifier in enumerate(given.ids)}
    if places.keys() != set(wanted):
        return None
    order = [places[number] for number in wanted]
    return ClassList(
        tuple(given.names[at] for at in order),
        tuple(given.ids[at] for at in order),
        given.aliases and tuple(given.aliases[at] for at in order),
    )


def check_same_order(given: ClassList, recorded: ClassList, origin: str, remedy: str) -> None:
    """Other names may replace the model's, but none of its own may move to another output."""
    if _are_placeholders(recorded.names) and set(given.names) != set(recorded.names):
        return  # They say nothing of a list such as 1 to 5.
    ours, theirs = _spellings(given), _spellings(recorded)
    aliases = recorded.aliases or [()] * len(theirs)
    agrees = [
        bool(own & (other | set(map(plain_name, more))))
        for own, other, more in zip(ours, theirs, aliases, strict=True)
    ]
    # A name that is also in its right place is a duplicate, and has not moved.
    places = {name: at for at, names in enumerate(theirs) if not agrees[at] for name in names}
    for at, names in enumerate(ours):
        if not agrees[at] and (moved := sorted(names & places.keys())):
            raise DataError(
                f"{origin} has {given.names[at]!r} as output {at}, but the model's own list has it "
                f"as output {places[moved[0]]}, and {recorded.names[at]!r} as {at}. {remedy} "
                "If the model's list is the wrong one, save the model without it."
            )


def _are_placeholders(names: Sequence[str]) -> bool:
    """Whether the names only count the outputs: 0, LABEL_0 or class0, and so on."""
    bare = [re.sub(r"(?i)^(label|class)[ _-]?|\.0$", "", name) for name in names]
    return bare == list(map(str, range(len(names))))


def _lists_in(record: Any) -> Iterator[tuple[str, ...]]:
    if not isinstance(record, Mapping):
        return
    entries = {str(key).lower(): value for key, value in record.items()}
    for key in filter(entries.__contains__, _KEYS):
        value = _parse(entries[key]) if isinstance(entries[key], str) else entries[key]
        with suppress(DataError):
            if names := classes_from_value(key, value, key).names:
                yield names
    for key in _SECTIONS:
        yield from _lists_in(entries.get(key))


def _parse(text: str) -> Any:
    # Ultralytics writes a Python dict; others write JSON, lines or a comma-separated list.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    text = text.strip()
    if text.startswith(("{", "[")):
        return None
    names = [name.strip() for name in text.split("\n" if "\n" in text else ",")]
    return names if len(names) > 1 else None


def _names_class(label: str, name: str, wordnet_id: str, aliases: Sequence[str]) -> bool:
    if name.endswith(f"({wordnet_id})") and label.startswith(aliases[0]):
        return True  # libraries tell duplicate names apart in their own ways: "crane bird"
    return label.partition(",")[0].strip() in (name, wordnet_id, *aliases)


def _spellings(classes: ClassList) -> list[set[str]]:
    line_numbers = tuple(str(at + 1) for at in range(len(classes.names)))
    ids = classes.ids if classes.ids and classes.ids != line_numbers else classes.names
    return [set(map(plain_name, pair)) for pair in zip(classes.names, ids, strict=True)]
