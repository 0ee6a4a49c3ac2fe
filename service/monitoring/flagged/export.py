"""Kept images on their way out: as a zip that unpacks to DATA, or one as any browser shows it.

The zip has a flat folder of images, and a table of their true labels. Class folders would make
paths of class names, and could not hold images with no label.
"""

import csv
import io
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import numpy as np
from PIL import Image

from ....models.images.decoding import HighDepthImage, read_picture
from ....models.images.memory import Budget, Claim
from ....models.io.writers import csv_cell
from .records import (
    NONE_OF_THESE,
    Entry,
    MixedExportError,
    Record,
    Selection,
    TrueLabel,
    UnknownImageError,
    survives_a_table,
)
from .sample import certifying
from .store import Store

PREVIEW_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg"}
_LONGEST_SIDE = 1280
_LOSSLESS_SIDE = 256  # A page enlarges such an image, and JPEG's blocks with it.
# No title here is one that a reader of DATA takes for the labels.
_DETAILS = ("path", "sent_as", "source", "time", "model", "version")
_DETAILS += ("network_guess", "confidence", "ood_p_value", "decision", "ood_reasons")
_DETAILS += ("review_reason", "random_sample", "none_of_these", "labelled_at", "labelled_by")


def export(
    store: Store, selection: Selection, serving_classes: Callable[[str], Sequence[str]]
) -> Iterator[bytes]:
    """Refuses at once. The zip then comes in pieces, with one image in memory at a time."""
    entries = store.select(selection)[0][::-1]
    if not entries:
        raise UnknownImageError("No stored image matches. GET /v1/flagged lists what there is.")
    if len(models := sorted({entry.model for entry in entries})) > 1:
        raise MixedExportError(
            f"The images come from several models ({', '.join(models[:20])}), whose classes must "
            f"not be mixed. Choose one, as in ?model={models[0]}"
        )
    classes = {each: each.label for each in entries if each.label and each.label != NONE_OF_THESE}
    notes = {}
    if selection.kept_for == "sample" and selection.feedback in (None, "given"):
        if not classes:
            raise UnknownImageError(
                f"None of these {len(entries)} images of the random sample is labelled with a "
                "class. Label them on the page /review, or add feedback=missing to export them."
            )
        if selection.feedback is None and not selection.picks:  # It vouches for a fair sample.
            labelled = sum(entry.label is not None for entry in entries)
            note = {"model": models[0], "sampled": len(entries), "labelled": labelled}
            notes["sample.json"] = json.dumps(note | {"none_of_these": labelled - len(classes)})
        entries = list(classes)
    drawn = certifying(store.table, store.state_of, selection)
    return _pieces(store, entries, _label_cells(classes, serving_classes(models[0])), drawn, notes)


def export_name(selection: Selection) -> str:
    if selection.feedback == "none_of_these":
        return "outliers.zip"
    return "images.zip" if selection.kept_for == "any" else f"{selection.kept_for}.zip"


def preview(file: bytes, max_pixels: int, budget: Budget) -> tuple[bytes, str]:
    """The content and its media type. It is decoded as for scoring, within the same memory."""
    with Claim(budget) as claim:
        picture, _ = read_picture(
            file,
            lambda width, height: _fitted_size(height, width),  # It wants the height first.
            max_pixels=max_pixels,
            reserve=lambda width, height, size: claim.reserve(size + 4 * width * height),
        )
        image = _stretched(picture) if isinstance(picture, HighDepthImage) else picture
        image = image.resize(_fitted_size(*image.size), reducing_gap=2)
        del picture
    image.info = {}
    kind, content = "PNG" if max(image.size) <= _LOSSLESS_SIDE else "JPEG", io.BytesIO()
    image.save(content, kind, quality=90)
    return content.getvalue(), PREVIEW_TYPES[kind]


def _label_cells(labels: Mapping[Entry, TrueLabel], serving: Sequence[str]) -> dict[str, str]:
    """Names, which outlast a change of the classes' order. If one would be misread, codes."""
    names = {entry.id: label.name or "" for entry, label in labels.items()}
    is_unique = all(label.name_is_unique for label in labels.values())
    if is_unique and all(map(survives_a_table, names.values())):
        return names
    numbered = {(each.class_index, each.name) for each in labels.values() if not each.is_new_class}
    versions = sorted({entry.version for entry in labels})
    if len(versions) > 1 and not numbered <= set(enumerate(serving)):
        raise MixedExportError(
            "Some class names cannot stand in a table, so the labels are indices, which may differ "
            f"between the versions {', '.join(versions[:20])}. "
            f"Choose one, as in ?version={versions[0]}"
        )
    return {entry.id: csv_cell(label.code) for entry, label in labels.items()}


def _pieces(
    store: Store,
    entries: Iterable[Entry],
    cells: Mapping[str, str],
    drawn: Container[str],
    notes: Mapping[str, str],
) -> Iterator[bytes]:
    labels: list[Sequence[str]] = [("path", "label")]
    details: list[Sequence[str]] = [_DETAILS]
    sink, now = _Sink(), datetime.now(UTC)
    with ZipFile(sink, "w") as archive:
        for entry in entries:
            try:
                record, image = store.file(entry.id)
            except UnknownImageError:  # Deleted meanwhile.
                continue
            path = f"{entry.id}.{record.suffix}"
            archive.writestr(_member(path, record.time), image, compresslevel=0)
            labels.append((path, cells.get(entry.id, "")))
            details.append(_details(path, record, entry.label, is_drawn=entry.id in drawn))
            yield sink.take()
        archive.writestr(_member("labels.csv", now), _table(labels))
        archive.writestr(_member("details.csv", now), _table(details))
        for name, text in notes.items():
            archive.writestr(_member(name, now), text)
    yield sink.take()


def _member(name: str, time: datetime) -> ZipInfo:
    member = ZipInfo(name, time.timetuple()[:6])
    member.compress_type = ZIP_DEFLATED  # Some tools cannot read a streamed entry that is not.
    member.external_attr = 0o100644 << 16  # A fit in a container runs as another user.
    return member


def _details(path: str, record: Record, label: TrueLabel | None, *, is_drawn: bool) -> list[str]:
    result = record.result
    sent_as = (result["input"] or "")[:1000]  # A spreadsheet's cell has a limit.
    cells = [path, sent_as, record.source, record.time.isoformat(timespec="seconds")]
    cells += [result[name] for name in ("model", "version", "label", "confidence", "ood_p_value")]
    cells += [result["decision"], result["ood_reasons"], result["review_reason"]]
    when = label and label.time and label.time.isoformat(timespec="seconds")
    cells += [is_drawn, label == NONE_OF_THESE, when, label and label.labeller]
    return list(map(csv_cell, cells))


def _table(rows: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode("utf-8-sig")  # Excel needs the mark to read UTF-8.


class _Sink(io.RawIOBase):
    """Cannot seek, so that ZipFile writes each byte once."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, piece: Any, /) -> int:
        self._pieces.append(bytes(piece))
        return len(piece)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)


def _stretched(picture: HighDepthImage) -> Image.Image:
    """Its brightest value becomes white: 12 bits in a file of 16 would be all but black."""
    size = _fitted_size(*picture.planes[0].size)
    bands = [np.asarray(plane.resize(size, Image.Resampling.NEAREST)) for plane in picture.planes]
    levels = np.dstack(bands).astype(float)
    levels -= min(levels.min(), 0)
    levels *= 255 / (levels.max() or 1)
    pixels = np.rint(levels).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if len(bands) == 1 else pixels)


def _fitted_size(width: int, height: int) -> tuple[int, int]:
    scale = min(_LONGEST_SIDE / max(width, height), 1)
    return max(round(width * scale), 1), max(round(height * scale), 1)
