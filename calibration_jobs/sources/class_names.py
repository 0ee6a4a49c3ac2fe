"""The class names that a model file records, under the keys that training scripts use."""

import ast
import json
from collections.abc import Mapping
from typing import Any

# Those that state each index come first: a list may be in any order.
_KEYS = (
    *("class_to_idx", "label2id", "idx_to_class", "id2label"),
    *("names", "classes", "class_names", "labels", "class_labels"),
)
_NAMES_FIRST = ("class_to_idx", "label2id")
# Where checkpoints keep what is not a weight.
_SECTIONS = ("meta", "metadata", "dataset_meta", "hyper_parameters", "config")


def recorded_classes(record: Any) -> list[str] | None:
    """In the order of the outputs. `record` is a checkpoint's content, or a file's metadata."""
    if not isinstance(record, Mapping):
        return None
    entries = {str(key).lower(): value for key, value in record.items()}
    own = (_in_order(entries[key], key in _NAMES_FIRST) for key in _KEYS if key in entries)
    nested = (recorded_classes(entries[key]) for key in _SECTIONS if key in entries)
    return next(filter(None, own), None) or next(filter(None, nested), None)


def _in_order(value: Any, names_first: bool) -> list[str] | None:
    if isinstance(value, str):
        value = _parse(value)
    if isinstance(value, Mapping):
        if names_first or not all(str(key).isdecimal() for key in value):
            by_index = {str(index): name for name, index in value.items()}
        else:
            by_index = {str(index): name for index, name in value.items()}
        value = [by_index.get(str(index)) for index in range(len(value))]
    if isinstance(value, list | tuple) and all(isinstance(name, str | int) for name in value):
        return [str(name) for name in value]
    return None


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
