"""Run the backbone over data sets once, and give the activations as a fit set and a validation set.

They are kept on disk in chunks, so that a second fit, or one that was interrupted, runs no image
twice. With no --val of its own, the validation set is held out of --data.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import PIL
import safetensors.numpy
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from ...models.base.backbone import Activations, Backbone, Bools, Floats, Ints, concatenate
from ...models.base.errors import DataError, ImageError, SettingsError
from ...models.bundle.manifest import FitSettings
from ...models.engines import Engine, run_engine
from ...models.engines.pipeline import Batch, Batching, run_in_order
from ...models.images.batches import CRASHED, decode_one
from ...models.images.preprocessing import Preprocessing
from ..base.progress import log, progress
from ..base.rows import LabelledRows, Rows
from ..data.dataset import Dataset
from .settings import check_validation_size, greatest_need

# Raise it when the same image and settings would give other activations.
_CACHE_LAYOUT = 2
_CHUNK_IMAGES = 128
_LISTED = 10
_NOT_FINITE = "The network gives NaN or infinite values for it."

_HELD_OUT_SHARE = 0.3
_MAX_HELD_OUT = 10_000

_SPLIT_WARNING = (
    "{count} images of --data were held out for validation. If the network was trained on them, "
    "the confidence is too high and the flag fires too often on new images: then give --val images "
    "that it has never seen."
)


class ImageFeatures(NamedTuple):
    """The activations of some images, and their pixel statistics."""

    features: Floats
    stages: Floats
    pixels: Floats

    @classmethod
    def of(cls, engine: Engine, preprocessing: Preprocessing, batch: np.ndarray) -> Self:
        """For what `Preprocessing.gather` or `stack` gave."""
        activations = run_engine(engine, batch, preprocessing.normalisation)
        return cls(*activations, preprocessing.pixel_statistics(batch))

    @property
    def activations(self) -> Activations:
        return Activations(self.features, self.stages)


@dataclass(frozen=True)
class DatasetFeatures:
    rows: Rows  # of the readable images
    indices: Ints  # each row's position in the data set
    skipped: dict[int, str]  # the cause, by position
    read_pixels: Callable[[], Iterable[Floats]]  # the rows' pixel statistics, in pieces

    def examples(self, labels: Ints, kept: Bools | None = None) -> LabelledRows:
        """Only the pixel statistics of the `kept` rows are held in memory."""
        kept = np.ones(len(labels), bool) if kept is None else kept
        pieces, stop = [], 0
        for piece in self.read_pixels():
            pieces.append(piece[kept[stop : (stop := stop + len(piece))]])
        return LabelledRows(self.rows.select(kept), labels[kept], np.concatenate(pieces))


@dataclass(frozen=True)
class Split:
    fit: Rows
    fit_labels: Ints  # -1 where unknown
    validation: LabelledRows
    positions: Ints  # of the validation images, in the last data set
    warnings: tuple[str, ...]


class _Chunk(NamedTuple):
    """A file of the cache. It is named after its first image, where the one before it stops."""

    file: Path
    stop: int
    skipped: dict[int, str]


@dataclass(frozen=True)
class FeatureExtractor:
    engine: Engine
    backbone_hash: str
    preprocessing: Preprocessing
    cache: Path
    batching: Batching = field(default_factory=Batching)

    @classmethod
    def for_backbone(
        cls, backbone: Backbone, preprocessing: Preprocessing, engine: Engine, cache: Path
    ) -> Self:
        """`engine` is the backbone's, opened with one thread."""
        digest = hashlib.sha256(backbone.onnx).hexdigest()
        if backbone.int8:
            digest += hashlib.sha256(backbone.int8).hexdigest()
        return cls(engine, digest, preprocessing, cache, Batching.for_one_thread(engine))

    def extract(self, dataset: Dataset) -> DatasetFeatures:
        """Resumes after the last whole chunk that an earlier run left in the cache."""
        folder = self.cache / self._key(dataset)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / "lock"):
                chunks = list(self._cached(dataset, folder))
                done = chunks[-1].stop if chunks else 0
                if done:
                    log.info("%s: %d of %d images are cached", dataset.path, done, len(dataset))
                if left := len(dataset) - done:
                    log.info("%s: running the network on %d images", dataset.path, left)
                    chunks += self._compute(dataset, folder, done)
        except OSError as error:
            raise SettingsError(
                f"Cannot write the feature cache {folder}: {error.strerror}. "
                "Free some space, or give another folder with XDG_CACHE_HOME, or `fit --cache`."
            ) from None
        skipped = {index: cause for chunk in chunks for index, cause in chunk.skipped.items()}
        report_skipped(dataset, skipped, folder / "skipped.txt")
        indices = np.delete(np.arange(len(dataset), dtype=np.int32), list(skipped))
        rows = Rows(
            lambda: starmap(Activations, _read(chunks, "features", "stages")),
            np.ones(len(indices), bool),
        )
        return DatasetFeatures(
            rows, indices, skipped, lambda: (pixels for (pixels,) in _read(chunks, "pixels"))
        )

    def _key(self, dataset: Dataset) -> str:
        parts = [
            _CACHE_LAYOUT,
            self.backbone_hash,
            self.preprocessing.model_dump_json(),
            dataset.fingerprint,
            self.engine.name,
            self.engine.device.partition(":")[0],
            PIL.__version__,
        ]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]

    def _cached(self, dataset: Dataset, folder: Path) -> Iterator[_Chunk]:
        """Up to the first that is missing, damaged, or has skipped an image that now reads."""
        start = 0
        while True:
            try:
                with safe_open(file := _chunk_file(folder, start), "numpy") as opened:
                    metadata = opened.metadata()
            except (FileNotFoundError, SafetensorError):
                return
            skipped = {int(at): cause for at, cause in json.loads(metadata["skipped"]).items()}
            # New permissions or a newly installed decoder make a file readable without changing it.
            lasting = (_NOT_FINITE, CRASHED)  # To try the second kind here would end this process.
            again = (dataset.item(at) for at, cause in skipped.items() if cause not in lasting)
            if any(isinstance(decode_one(self.preprocessing, each), np.ndarray) for each in again):
                return
            start = int(metadata["stop"])
            yield _Chunk(file, start, skipped)

    def _compute(self, dataset: Dataset, folder: Path, start: int) -> Iterator[_Chunk]:
        pieces: list[ImageFeatures] = []
        skipped: dict[int, str] = {}
        images = enumerate(dataset.sources(start), start)
        measure = partial(ImageFeatures.of, self.engine, self.preprocessing)
        left = len(dataset) - start
        batching = self.batching.with_processes(self.engine, self.preprocessing, left)
        with progress(str(dataset.path), len(dataset), start) as advance:
            for batch in run_in_order(images, self.preprocessing, measure, batching):
                collect_batch(batch, pieces, skipped)
                advance(len(batch.rows))
                stop = batch.rows[-1][0] + 1
                if stop - start >= _CHUNK_IMAGES or stop == len(dataset):
                    yield _save_chunk(_Chunk(_chunk_file(folder, start), stop, skipped), pieces)
                    start, pieces, skipped = stop, [], {}


def extract_split(
    extract: Callable[[Dataset], DatasetFeatures],
    datasets: list[Dataset],
    labels: list[Ints],
    settings: FitSettings,
) -> Split:
    """`datasets` and `labels` are those of --data and, if it was given, of --val."""
    if not (labels[-1] >= 0).any():
        raise DataError(
            f"{datasets[-1].path} has no labels, and calibration needs some. Give --val as class "
            "folders, a CSV with a label column, an .npz with `labels` or, in Python, items "
            'that are (image, label) or have the key "label".'
        )
    # Validation first: it is the smaller set, so its problems show early.
    last = extract(datasets[-1])
    last_labels = labels[-1][last.indices]
    known = last_labels >= 0
    if is_one_set(datasets):
        groups = datasets[-1].groups and [datasets[-1].groups[int(i)] for i in last.indices]
        held = hold_out(known, groups, greatest_need(settings)[1])
        warning = _SPLIT_WARNING.format(count=held.sum())
        fit_rows, kept = last.rows.select(~held), held & known
        validation = last.examples(last_labels, kept)
        return Split(fit_rows, last_labels[~held], validation, last.indices[kept], (warning,))
    if not known.all():
        log.warning("Left out %d validation image(s) with no label", (~known).sum())
    check_validation_size(int(known.sum()), settings)
    first = extract(datasets[0])
    validation = last.examples(last_labels, known)
    return Split(first.rows, labels[0][first.indices], validation, last.indices[known], ())


def is_one_set(datasets: list[Dataset]) -> bool:
    """Whether there is no --val, or it has the very images of --data."""
    data, val = datasets[0], datasets[-1]
    return data is val or (len(data) == len(val) and data.fingerprint == val.fingerprint)


def hold_out(labelled: Bools, groups: Sequence[str] | None, least: int) -> Bools:
    """A seeded random share of the labelled images, in whole groups where there are groups."""
    count = len(labelled)
    if groups is None:
        units = np.arange(count)
    else:
        numbers: dict[str | int, int] = {}
        # An image with no group stands alone.
        units = np.array([numbers.setdefault(g or i, len(numbers)) for i, g in enumerate(groups)])
    sizes = np.bincount(units, labelled)
    order = np.random.default_rng(0).permutation(np.flatnonzero(sizes))
    wanted = max(min(_HELD_OUT_SHARE * labelled.sum(), _MAX_HELD_OUT), least)
    held = np.isin(units, order[: np.searchsorted(np.cumsum(sizes[order]), wanted) + 1])
    if held.sum() > 0.8 * count or (held & labelled).sum() < least:
        in_groups = "" if groups is None else f" in {len(sizes)} group(s), which are never split"
        raise DataError(
            f"--data has {labelled.sum()} labelled images{in_groups}: too few to hold out the "
            f"{least} that validation needs and still fit. Give other images as --val, or at least "
            f"{2 * least} labelled images" + ("." if groups is None else " in more groups.")
        )
    return held


def check_groups_apart(fit: Dataset, validation: Dataset) -> None:
    shared = sorted(set(fit.groups or ()) & set(validation.groups or ()) - {""})
    if shared:
        raise DataError(
            f"{len(shared)} group(s), such as {shared[0]!r}, are in both {fit.path} and "
            f"{validation.path}, which makes validation look easier than new images. Keep each "
            "group in one file. `fit` can also split all images as --data, with no --val."
        )


def default_cache() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home) / "laplace-serve" / "features"


def collect_batch(
    batch: Batch[int, ImageFeatures], pieces: list[ImageFeatures], skipped: dict[int, str]
) -> None:
    """Add the batch's usable rows to `pieces`, and why the others have none to `skipped`."""
    finite = np.zeros(0, bool)
    if batch.output is not None:
        finite = np.asarray(np.isfinite(np.hstack(batch.output)).all(axis=1))
        pieces.append(ImageFeatures(*(part[finite] for part in batch.output)))
    for index, row in batch.rows:
        if isinstance(row, ImageError):
            skipped[index] = str(row)
        elif not finite[row]:
            skipped[index] = _NOT_FINITE


def report_skipped(dataset: Dataset, skipped: dict[int, str], listing: Path) -> None:
    lines = [f"{dataset.names[index]}: {cause}" for index, cause in skipped.items()]
    if len(lines) == len(dataset):
        raise DataError(f"No image in {dataset.path} can be read. The first is {lines[0]}")
    lines += [f"{name}: not an image" for name in dataset.ignored]
    if not lines:
        return
    shown = lines[:_LISTED]
    if len(lines) > _LISTED:
        listing.write_text("\n".join(lines) + "\n", "utf-8", "backslashreplace")
        shown.append(f"… all {len(lines)} are listed in {listing}")
    log.warning(
        "Skipped %d unreadable file(s) in %s:\n  %s", len(lines), dataset.path, "\n  ".join(shown)
    )


def _chunk_file(folder: Path, start: int) -> Path:
    return folder / f"{start:09d}.safetensors"


def _save_chunk(chunk: _Chunk, pieces: list[ImageFeatures]) -> _Chunk:
    arrays = concatenate(pieces)._asdict() if pieces else {"features": np.zeros(0, np.float32)}
    metadata = {"stop": str(chunk.stop), "skipped": json.dumps(chunk.skipped)}
    unfinished = chunk.file.with_suffix(".partial")
    unfinished.write_bytes(safetensors.numpy.save(arrays, metadata))
    unfinished.replace(chunk.file)
    return chunk


def _read(chunks: list[_Chunk], *names: str) -> Iterator[list[Floats]]:
    """Those arrays of each chunk that holds any image."""
    for chunk in chunks:
        with safe_open(chunk.file, "numpy") as opened:
            if opened.get_slice("features").get_shape()[0]:
                yield [opened.get_tensor(name) for name in names]
