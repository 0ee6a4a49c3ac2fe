"""A data set of Hugging Face's `datasets`, read as the files that it stores."""

import importlib
from functools import partial
from typing import Any

from ....models.base.errors import DataError
from .examples import Examples, OwnCode, only_label, pair, renumbered

_LABEL_COLUMNS = ("label", "labels")


def huggingface_examples(title: str, dataset: Any) -> Examples:
    datasets = importlib.import_module("datasets")
    features = dataset.features
    pictures = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
    if len(pictures) != 1:
        raise DataError(
            f"{title} needs one column of images, and has {len(pictures)} among "
            f"{', '.join(features)}. Mark one with cast_column(NAME, datasets.Image()), or drop "
            "the others with remove_columns()."
        )
    labelled = [name for name in _LABEL_COLUMNS if name in features] or [
        name for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)
    ]
    labelled = labelled or only_label(
        name for name, kind in features.items() if "int" in str(getattr(kind, "dtype", ""))
    )
    if len(labelled) > 1:
        raise DataError(
            f"{title} has labels in {' and '.join(labelled)}. Choose one with "
            f"select_columns([{pictures[0]!r}, {labelled[0]!r}])."
        )
    picture, label = pictures[0], labelled[0] if labelled else None
    decoded = dataset.with_format(None).select_columns([picture, *labelled])
    stored = decoded.cast_column(picture, datasets.Image(decode=False))

    def read(index: int) -> tuple[Any, Any]:
        row = stored[index]
        file = row[picture]
        return file and (file["bytes"] or file["path"]), row.get(label)

    names = tuple(getattr(features.get(label), "names", ())) or None
    if not (transform := dataset.format["format_kwargs"].get("transform")):
        return Examples(len(dataset), read, names)

    def image(index: int) -> Any:
        return read(index)[0]

    def after(index: int) -> Any:
        row = dataset[index]
        return pair(row, "pixel_values" if "pixel_values" in row else picture)[0]

    def own_label(index: int) -> Any:
        """The transform may renumber the labels too."""
        row = dataset[index]
        own = row[label] if label in row else pair({**row, "image": ""})[1]
        return read(index)[1] if own is None else own

    return Examples(
        len(dataset),
        lambda index: (image(index), partial(own_label, index)),
        names and renumbered(names, stored[label], own_label),
        own_code=(OwnCode([transform], len(dataset), image, image, after),),
    )
