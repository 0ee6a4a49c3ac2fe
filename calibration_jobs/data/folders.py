"""A folder of class folders, or a flat folder of unlabelled images."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...models.base.errors import DataError
from ...models.io.signatures import has_image_suffix, is_clutter
from .files import FileDataset, printable, starts_like_image
from .lazy_strings import LazyStrings, PackedStrings

# What a server's export of its random sample says about itself.
SAMPLE_NOTE = "sample.json"
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}


def open_folder(path: Path) -> FileDataset:
    root = path.resolve()
    above = frozenset(_identity(folder) for folder in root.parents)
    packed, ignored, start = PackedStrings(), [], str(root).rstrip(os.sep) + os.sep
    for name in _walk(root, "", above):
        if has_image_suffix(name) or starts_like_image(start + name):
            packed.append(name)
        else:
            ignored.append(printable(name))
    found = packed.strings()
    names = LazyStrings(len(found), lambda at: printable(found.string_at(at)))
    files = LazyStrings(len(found), lambda at: start + found.string_at(at))
    return folder_dataset(path, names, files, ignored)


def folder_dataset(
    path: Path | str, names: Sequence[str], files: Sequence[str], ignored: Sequence[str]
) -> FileDataset:
    """The images at the relative paths `names`, labelled by their top folders."""
    if not names:
        others = f" (only other files, such as {ignored[0]})" if ignored else ""
        raise DataError(
            f"{path} holds no images{others}. Give a folder of images, a CSV file or an .npz file."
        )
    labels = [sys.intern(name.partition("/")[0]) if "/" in name else None for name in names]
    if not any(labels):
        return FileDataset(path, names, files, ignored=ignored)
    fault = _label_fault(path, names, labels)
    return FileDataset(path, names, files, labels, ignored=ignored, label_fault=fault)


def _walk(folder: Path, prefix: str, above: frozenset[tuple[int, int]]) -> Iterator[str]:
    """The relative name of every file but hidden and system files, in sorted order."""
    names = []
    try:
        identity = _identity(folder)
        if identity in above:  # A link that leads back up.
            return
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name + "/" if _is_folder(entry) else entry.name
                if not is_system_file(name):
                    names.append(name)
    except OSError as error:
        raise DataError(
            f"Cannot list {printable(str(folder))}: {error.strerror}. "
            "Make it readable, or move it out of the data."
        ) from error
    for name in sorted(names):
        if name.endswith("/"):
            yield from _walk(folder / name, prefix + name, above | {identity})
        else:
            yield prefix + name


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False


def is_system_file(relative_path: str) -> bool:
    return is_clutter(relative_path) or relative_path.rpartition("/")[2].lower() == SAMPLE_NOTE


def _label_fault(
    path: Path | str, names: Sequence[str], labels: Sequence[str | None]
) -> str | None:
    """Why the top folders cannot be taken as classes, if there is a reason."""
    folders = {label for label in labels if label}
    splits = sorted(folder for folder in folders if folder.lower() in _SPLIT_NAMES)
    # One such name among others is a class: CIFAR-100 has "train".
    wraps_class_folders = len(folders) == 1 and any(name.count("/") > 1 for name in names)
    if len(splits) > 1 or (splits and wraps_class_folders):
        # No path leads into an archive.
        example = f"its folder {splits[-1]}" if Path(path).is_file() else f"{path}/{splits[-1]}"
        return (
            f"{path} holds the splits of a data set ({', '.join(splits)}), not class folders. "
            f"Give one split, such as {example}. "
            "If these really are classes, list the images in a CSV file."
        )
    loose = [name for name, label in zip(names, labels, strict=True) if label is None]
    if not loose:
        return None
    folder = next(label for label in labels if label)
    return (
        f"{path} holds both folders (such as {folder}) and {len(loose)} loose image(s) (such as "
        f"{loose[0]}), so its labels are unclear. Move each image into its class folder, "
        "or list the images in a CSV file."
    )
