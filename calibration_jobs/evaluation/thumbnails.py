"""Small pictures of the images at both ends of the score, as the network saw them."""

import base64
import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...models.base.arrays import Floats, Ints
from ...models.base.choices import Reason
from ...models.head.ood.reasons import reason_names
from ...models.predictor import Predictor
from .changes import BundleAnswers
from .records import ScoredSet
from .synthetic import read_again

_ROW = 8
_LONGEST_SIDE = 112


class Thumbnail(NamedTuple):
    source: str  # a data: URL
    name: str
    label: str
    truth: str | None  # only where it differs from the label
    confidence: float
    p_value: float
    flagged: bool
    reasons: list[Reason]
    signal: str
    accepted: bool


def galleries(predictor: Predictor, run: BundleAnswers) -> list[tuple[str, list[Thumbnail]]]:
    order = np.argsort(run.data.records.ood_score, kind="stable")
    chosen = [
        ("Most unusual in the data", run.data, order[::-1][: 2 * _ROW]),
        ("Least unusual in the data", run.data, order[:_ROW]),
    ]
    for name, scored in run.ood.items():
        rows = np.argsort(scored.records.ood_score, kind="stable")[:_ROW]
        chosen.append((f"Hardest to catch in {name}", scored, rows))
    return [(title, _thumbnails(predictor, scored, rows)) for title, scored, rows in chosen]


def _thumbnails(predictor: Predictor, scored: ScoredSet, rows: Ints) -> list[Thumbnail]:
    records, preprocessing = scored.records.select(rows), predictor.preprocessing
    pictures = read_again(scored.dataset, records.position, preprocessing)
    if preprocessing.channels == "bgr":
        pictures = pictures[:, ::-1]
    wrong = (records.label >= 0) & (records.label != records.predicted)
    return [
        Thumbnail(
            source=_data_url(picture),
            name=scored.dataset.names[int(records.position[row])],
            label=predictor.classes[int(records.predicted[row])],
            truth=predictor.classes[int(records.label[row])] if wrong[row] else None,
            confidence=float(records.confidence[row, -1]),
            p_value=float(records.p_value[row]),
            flagged=bool(records.flagged[row]),
            reasons=reason_names(records.reason_strengths[row]) if records.flagged[row] else [],
            signal=predictor.head.flag.names[int(records.strongest_signal[row])],
            accepted=bool(records.accepted[row]),
        )
        for row, picture in enumerate(pictures)
    ]


def _data_url(planes: Floats) -> str:
    pixels = (planes.clip(0, 1) * 255).round().astype(np.uint8).transpose(1, 2, 0)
    image = Image.fromarray(pixels[..., 0] if len(planes) == 1 else pixels)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
