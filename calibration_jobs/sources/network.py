"""The result of loading a source, and what all sources share: preprocessing, hints, class names."""

import ast
import difflib
import importlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...models.base.backbone import Backbone, LastLayer
from ...models.base.errors import DataError, ModelError, SettingsError, require
from ...models.images.preprocessing import Preprocessing, build_preprocessing
from ...models.networks import ARCHITECTURES
from ..data.class_lists import ClassList, classes_from_value
from ..data.tables import whole_number

_HOW_TO_NORMALISE = (
    "Mean and std apply to pixels scaled to 0–1: for ImageNet's, pass --mean 0.485,0.456,0.406 "
    "--std 0.229,0.224,0.225; for plain 0–1 pixels, --mean 0 --std 1; for 0–255 pixels, "
    "--mean 0 --std 0.00392156863 (that is 1/255)."
)
_SPELLINGS = {"timm": "timm", "torchvision": "torchvision", "tv": "torchvision"}
_SPELLINGS |= dict.fromkeys(("hf", "huggingface", "transformers"), "hf")
_IMAGENET_NETWORK = re.compile(r"resnet(18|34|50|101|152)|(densenet|resnext|wide_resnet)\d\w+")

if TYPE_CHECKING:
    import onnx

# Those that state each index come first: a list may be in any order.
_KEYS = (
    *("class_to_idx", "label2id", "idx_to_class", "id2label"),
    *("names", "classes", "class_names", "labels", "class_labels"),
)
# Where checkpoints keep what is not a weight.
_SECTIONS = ("meta", "metadata", "dataset_meta", "hyper_parameters", "config")


@dataclass(frozen=True)
class Network:
    backbone: Backbone
    last_layer: LastLayer
    preprocessing: Preprocessing
    classes: ClassList | None
    name: str  # the default model name
    provenance: dict[str, str]  # file names but no folders: a bundle gets passed around
    notes: tuple[str, ...]  # where settings came from, and each assumption
    output_is_guessed: bool = False  # Another of its outputs could be the logits too.


def model_name(text: str) -> str:
    """`text` as a name that is safe in a URL and as a folder."""
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text)[:64].strip("._-") or "model"


def usable_classes(
    title: str, classes: ClassList | None, last_layer: LastLayer
) -> tuple[ClassList | None, str]:
    """The source's classes if they suit its last layer, and a sentence that says so."""
    if classes is None:
        return None, f"{title} has no usable list of class names."
    if len(classes.names) != last_layer.class_count:
        return None, (
            f"{title} names {len(classes.names)} classes but has {last_layer.class_count}, "
            "so its names are not used."
        )
    return classes, f"Class names{' and WordNet ids' if classes.ids else ''}: from {title}."


def versions(*libraries: str) -> dict[str, str]:
    """The versions of the libraries that made a backbone."""
    return {
        library: str(importlib.import_module(library).__version__)
        for library in (*libraries, "onnx", "onnxruntime")
    }


def resolve_preprocessing(
    title: str, declared: dict[str, Any], given: dict[str, Any], channels: int | None = None
) -> tuple[Preprocessing, list[str]]:
    """Override `declared` with `given`, for a network that takes `channels`.

    Also returns sentences that say where each setting came from.
    """
    if channels not in (None, 1, 3):
        raise ModelError(f"{title} takes {channels} channels. Only grey and colour images work.")
    declared = _without_overridden_resize(declared, given)
    if channels == 1:
        declared.setdefault("channels", "gray")
    settings = declared | given
    if missing := [key for key in ("size", "mean", "std") if key not in settings]:
        flags = " and ".join(f"--{key}" for key in missing)
        raise SettingsError(
            f"{title} does not say how its images are prepared. Pass {flags} as in training, "
            "or a --preprocess file." + ("" if missing == ["size"] else f" {_HOW_TO_NORMALISE}")
        )
    preprocessing = build_preprocessing(settings)
    if channels not in (None, preprocessing.shape[0]):
        raise SettingsError(
            f"{title} takes {channels} channel(s), but channels is {preprocessing.channels}. "
            f"Set it to {'gray' if channels == 1 else 'rgb or bgr'} in the --preprocess file."
        )
    return preprocessing, _origins(title, declared, given, preprocessing)


def _without_overridden_resize(declared: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The declared settings, less a resize rule that belongs to another size or rule."""
    stale: set[str] = set()
    if "size" in given:
        stale = {"resize_to"} if "resize" in given else {"resize", "resize_to", "crop_rounding"}
    elif given.get("resize", "crop") != "crop":
        stale = {"resize_to"}
    return {key: value for key, value in declared.items() if key not in stale}


def _origins(
    title: str, declared: dict[str, Any], given: dict[str, Any], preprocessing: Preprocessing
) -> list[str]:
    taken = [key for key in Preprocessing.model_fields if key in declared and key not in given]
    origins = [
        f"{', '.join(keys)} from {origin}"
        for keys, origin in ((taken, title), (list(given), "your settings"))
        if keys
    ]
    notes = [f"Preprocessing: {'; '.join(origins)}."]
    defaults = {
        "resize": "images are stretched to size with no crop",
        "filter": f"the resize filter is {preprocessing.filter}",
        "channels": "the channel order is RGB",
    }
    assumed = [text for key, text in defaults.items() if key not in declared | given]
    if assumed:
        notes.append(f"By default, {'; '.join(assumed)}. If training differed, use --preprocess.")
    return notes


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    return _suggestion(prefix + match for match in difflib.get_close_matches(name, list(known)))


def similar_sources(source: str) -> str:
    """A sentence to append to an error, or nothing."""
    prefix, colon, name = source.partition(":")
    if colon:
        close = difflib.get_close_matches(prefix.lower(), _SPELLINGS, n=1) if name else []
        return _suggestion(f"{_SPELLINGS[spelling]}:{name}" for spelling in close)
    if _IMAGENET_NETWORK.fullmatch(source):
        return _suggestion([f"torchvision:{source}", f"timm:{source}"])
    path = Path(source)
    if re.fullmatch(r"[\w-]+/[\w-]+", source) and not path.parent.is_dir():
        return _suggestion([f"hf:{source}"])
    files = difflib.get_close_matches(path.name, [file.name for file in path.parent.glob("*")])
    return did_you_mean(source, ARCHITECTURES) or _suggestion(
        str(path.parent / file) for file in files
    )


def _suggestion(names: Iterable[str]) -> str:
    choice = " or ".join(names)
    return f" Did you mean {choice}?" if choice else ""


def exported_program(subject: str) -> str:
    return (
        f"{subject} an exported program (torch.export), whose mode and input sizes are fixed. "
        "Use the module that it was exported from. Or export it to ONNX and fit that file: "
        'pip install onnxscript, then torch.onnx.export(torch.export.load(FILE), f="model.onnx").'
    )


def declared_classes(model: "onnx.ModelProto") -> list[str] | None:
    """The class names in an ONNX model's metadata, in the order of its outputs."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return next(map(list, _lists_in(metadata)), None)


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
    labels = [str(label) for _, label in sorted(config.id2label.items())]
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
        bool(own & (other | set(map(_normalise, more))))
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
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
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
    return [set(map(_normalise, pair)) for pair in zip(classes.names, ids, strict=True)]


def _normalise(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()
