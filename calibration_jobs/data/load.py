"""Open DATA with the reader for its format."""

from pathlib import Path

from ...models.base.errors import DataError
from ...models.io.signatures import has_image_suffix
from .archives import ArchiveDataset
from .dataset import Dataset
from .files import FileDataset, printable, starts_like_image
from .folders import open_folder
from .image_tables import ImageTable, listed_dataset
from .npz import NpzDataset
from .object_store import is_in_store, open_object_store, store_url

_FORMS = "a folder of images, an image, a CSV file, an .npz file, or a zip or tar archive"
_ARCHIVE_SUFFIXES = {
    ".zip",
    ".tar",
    ".gz",
    ".tgz",
    ".bz2",
    ".tbz2",
    ".xz",
    ".txz",
    ".zst",
    ".7z",
    ".rar",
}
_OTHER_DATA_SUFFIXES = {
    ".npy",
    ".pt",
    ".pth",
    ".pkl",
    ".h5",
    ".hdf5",
    ".parquet",
    ".json",
    ".jsonl",
}


def open_dataset(path: str | Path, *, stores: bool = False) -> Dataset:
    """List the images, and decode none yet. `stores` is for work on a Ray cluster."""
    if is_in_store(path):
        url = store_url(path)
        if not stores:
            raise DataError(
                f"{url} is in an object store, which only `fit` and `score` read, with --ray. "
                "Give that option, or copy the data to this machine."
            )
        return open_object_store(url)
    path = Path(path).expanduser()
    try:
        path.stat()
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}. Give {_FORMS}.") from error
    if path.is_dir():
        return open_folder(path)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return NpzDataset(path)
    if has_image_suffix(path.name) or starts_like_image(str(path)):
        return FileDataset(path, [printable(path.name)], [str(path.resolve())])
    if suffix in _ARCHIVE_SUFFIXES:
        if stores:
            raise DataError(f"{path} is an archive, which --ray does not read. Unpack it first.")
        return ArchiveDataset(path)
    if suffix in _OTHER_DATA_SUFFIXES:
        raise DataError(f"{path}: data is not read from {suffix} files. Give {_FORMS}.")
    return listed_dataset(ImageTable.read(path))
