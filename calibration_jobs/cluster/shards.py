"""A data set split into ranges of images, which workers read for themselves."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ...models.base.errors import DataError
from ..data.dataset import Dataset, Item
from ..data.files import FileDataset
from ..data.npz import NpzDataset

# A multiple of the usual batch sizes, so that batches are those of a single process.
_STEP = 128
_MOST_STEPS = 8
# So that workers end at about the same time, and one that dies loses little.
_SHARDS_A_WORKER = 8

SHARE_THE_DATA = (
    "Every node needs the data at the same path: use a shared disk, or an s3:// or gs:// path."
)


@dataclass(frozen=True)
class NpzFile:
    path: Path
    fingerprint: str


@dataclass(frozen=True)
class Shard:
    start: int
    names: list[str]
    source: FileDataset | NpzFile  # this shard's files alone, or the file of all shards


def make_shards(dataset: Dataset, workers: int) -> Iterator[Shard]:
    size = _STEP * min(max(len(dataset) // (_STEP * _SHARDS_A_WORKER * workers), 1), _MOST_STEPS)
    for start in range(0, len(dataset), size):
        indices = range(start, min(start + size, len(dataset)))
        names = [dataset.names[index] for index in indices]
        if isinstance(dataset, FileDataset):
            source = type(dataset)(dataset.path, names, [dataset.files[i] for i in indices])
        else:
            source = NpzFile(Path(dataset.path).resolve(), dataset.fingerprint)
        yield Shard(start, names, source)


class ShardReader:
    """Keeps its place in an .npz file, where to seek is to read all that comes before."""

    def __init__(self) -> None:
        self._images: Iterator[Item] | None = None
        self._position = 0

    def items(self, shard: Shard) -> Iterator[Item]:
        if isinstance(shard.source, FileDataset):
            yield from shard.source.items()
            return
        if self._images is None or shard.start < self._position:
            self._images, self._position = _open_npz(shard.source).items(shard.start), shard.start
        for image in islice(self._images, shard.start + len(shard.names) - self._position):
            self._position += 1
            if self._position > shard.start:
                yield image


def _open_npz(file: NpzFile) -> NpzDataset:
    dataset = NpzDataset(file.path) if file.path.exists() else None
    if dataset is None or dataset.fingerprint != file.fingerprint:
        raise DataError(f"{file.path} is missing or is another file. {SHARE_THE_DATA}")
    return dataset
