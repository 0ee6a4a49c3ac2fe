"""Class lists from a source's labels, with WordNet ids where the labels are ImageNet's."""

from collections import Counter
from collections.abc import Sequence

from ...models.base.extras import require
from ..data import ClassList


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


def _names_class(label: str, name: str, wordnet_id: str, aliases: Sequence[str]) -> bool:
    if name.endswith(f"({wordnet_id})") and label.startswith(aliases[0]):
        return True  # libraries tell namesakes apart in their own ways: "crane bird"
    return label.partition(",")[0].strip() in (name, wordnet_id, *aliases)
