"""An .npz file, whose images are streamed out of the archive."""

import lzma
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ...models.base.errors import DataError
from .dataset import LazyStrings, NumberedDataset, as_strings

_IMAGES = "images.npy"
_CHANNEL_COUNTS = (1, 3, 4)
_TRANSPOSED_BYTES = 16 << 20
_CHECKED_BYTES = 1 << 18
# zipfile raises RuntimeError where damage looks like a password or an unknown compression.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    ValueError,
    RuntimeError,
)


class NpzDataset(NumberedDataset):
    """`images`, with optional `labels` and `classes`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._explained(), zipfile.ZipFile(path) as archive:
            if _IMAGES not in archive.namelist():
                found = ", ".join(name.removesuffix(".npy") for name in archive.namelist()[:8])
                raise DataError(
                    f"{path} has no array named 'images' (it has: {found or 'nothing'}). "
                    "Save it with numpy.savez(file, images=..., labels=...)."
                )
            _verify_checksums(archive)
            member = archive.getinfo(_IMAGES)
            with archive.open(member) as stream:
                self._shape, self._fortran_order, dtype = _read_header(stream)
                self._offset = stream.tell()
            _check_images(path, self._shape, dtype)
            if member.file_size < self._offset + math.prod(self._shape):
                raise EOFError("'images' is cut short")
            labels = self._small_array(archive, "labels")
            classes = self._small_array(archive, "classes")
        self._identity = f"{self._shape} {member.CRC} {member.file_size}"
        self.names = LazyStrings(self._shape[0], str)
        self.class_names = None if classes is None else tuple(as_strings(classes.ravel()))
        if labels is not None:
            self._take_labels(labels)

    def item(self, index: int) -> np.ndarray:
        return self.reader()(range(len(self))[index])

    def items_at(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        return map(self.reader(), indices)

    def reader(self) -> Callable[[int], np.ndarray]:
        """Gives the image at an index. To go back, it must unpack the file from its start again."""
        with self._explained(), zipfile.ZipFile(self.path) as archive:
            stream = archive.open(_IMAGES)  # It keeps the file open for as long as it lives.
            whole = self._unpacked(stream) if self._fortran_order else None
        shape = self._shape[1:3] if self._shape[3:] == (1,) else self._shape[1:]
        size = math.prod(shape)
        step = 1 if whole is None else max(1, _TRANSPOSED_BYTES // size)

        @lru_cache(1)
        def images_from(first: int) -> np.ndarray:
            if whole is not None:
                return np.array(whole[first : first + step], order="C").reshape(-1, *shape)
            with self._explained():
                stream.seek(self._offset + first * size)
                return np.frombuffer(stream.read(size), np.uint8).reshape(1, *shape)

        return lambda index: images_from(index - index % step)[index % step].copy()

    def _unpacked(self, stream: IO[bytes]) -> np.ndarray:
        """In Fortran order each image is spread over the whole array, so that goes to disk."""
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(stream, file)
            file.flush()
            return np.memmap(file, np.uint8, "r", self._offset, self._shape, "F")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror or error}.") from error
        except _CORRUPTION_ERRORS as error:
            raise DataError(
                f"{self.path} is damaged or not an .npz file ({error}). "
                "Copy it again, or save it again with numpy.savez."
            ) from error

    def _small_array(self, archive: zipfile.ZipFile, name: str) -> np.ndarray | None:
        if f"{name}.npy" not in archive.namelist():
            return None
        with archive.open(f"{name}.npy") as stream:
            if _read_header(stream)[2].hasobject:
                raise DataError(
                    f"{self.path}: '{name}' holds pickled Python objects, which are not safe to "
                    f"load. Save it as numbers or text: numpy.array(list({name}))."
                )
            stream.seek(0)
            return npy.read_array(stream, allow_pickle=False)


def _verify_checksums(archive: zipfile.ZipFile) -> None:
    """zipfile checks an array only when it is read from its first byte to its last, which a
    resumed run, a shard, one image and cached features never do.
    """
    for member in archive.infolist():
        # The list of arrays has no checksum, and a wrong length in it hides those that follow.
        if b"PK\x01\x02" in member.extra + member.comment:
            raise zipfile.BadZipFile("its list of arrays is broken")
        with archive.open(member) as stream:
            while stream.read(_CHECKED_BYTES):
                pass


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = npy.read_magic(stream)
    return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)


def _check_images(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype != np.uint8:
        raise DataError(
            f"{path}: 'images' is {dtype}, not uint8. Save the pixels as 0 to 255, before any "
            "normalisation; for values from 0 to 1, that is (images * 255).round().astype('uint8')."
        )
    if 0 in shape:
        raise DataError(f"{path}: 'images' has shape {shape} and is empty. Save it with images.")
    is_grey = len(shape) == 3 and shape[2] != 3
    if not is_grey and not (len(shape) == 4 and shape[3] in _CHANNEL_COUNTS):
        raise DataError(
            f"{path}: 'images' has shape {shape}, not (N, height, width) or (N, height, width, "
            "channels) with 1, 3 or 4 channels. Reshape it: images.transpose(0, 2, 3, 1) if its "
            "channels come first, or images[None] if it is one colour image."
        )
