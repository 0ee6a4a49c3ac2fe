"""The class names that a model file records, under the keys that training scripts use."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ...models.base.errors import DataError
from ..data import ClassList, classes_from_value

# Those that state each index come first: a list may be in any order.
_KEYS = (
    *("class_to_idx", "label2id", "idx_to_class", "id2label"),
    *("names", "classes", "class_names", "labels", "class_labels"),
)
# Where checkpoints keep what is not a weight.
_SECTIONS = ("meta", "metadata", "dataset_meta", "hyper_parameters", "config")


def recorded_classes(metadata: Mapping[str, str]) -> list[str] | None:
    """A graph's names, in the order of its outputs."""
    return next(map(list, _lists_in(metadata)), None)


def checkpoint_classes(record: Any) -> ClassList | None:
    """Stricter, since a checkpoint may keep anything under these keys, such as a batch's labels."""
    for names in _lists_in(record):
        # Distinct, but for a few namesakes in a long list, such as ImageNet's two cranes.
        if len(set(names)) > 0.99 * len(names) and not are_placeholders(names):
            return ClassList(names)
    return None


def are_placeholders(names: Sequence[str]) -> bool:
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
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    text = text.strip()
    if text.startswith(("{", "[")):
        return None
    names = [name.strip() for name in text.split("\n" if "\n" in text else ",")]
    return names if len(names) > 1 else None
