"""Our bicubic resize and centre crop against Pillow's, on one thread, for a few sizes of photo."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from laplace_serve.models.images.resizing import Span, resize_window

from .markdown import table
from .serving.arguments import parser_for

SIZES = ((256, 256), (500, 375), (640, 480))
SHORTER_SIDE, CROP = 235, 224
_PHOTOS, _ROUNDS = 20, 5


def by_pillow(image: Image.Image, rows: Span, columns: Span) -> np.ndarray:
    resized = image.resize((columns.resized, rows.resized), Image.Resampling.BICUBIC)
    left, top = columns.offset, rows.offset
    return np.asarray(resized.crop((left, top, left + CROP, top + CROP)))


def microseconds(resize: Callable[..., np.ndarray], calls: list[tuple]) -> float:
    began = time.perf_counter()
    for arguments in calls:
        resize(*arguments)
    return (time.perf_counter() - began) / len(calls) * 1e6


def compare(photos: list[Image.Image], width: int, height: int) -> list[str]:
    sides = (SHORTER_SIDE, SHORTER_SIDE * width // height)
    spans = [Span(side, (side - CROP) // 2, CROP) for side in sides]
    calls = [(photo.resize((width, height)), *spans) for photo in photos]
    ways = (by_pillow, partial(resize_window, filter="bicubic"))
    is_equal = all(np.array_equal(*(way(*call) for way in ways)) for call in calls)
    rounds = [[microseconds(way, calls) for way in ways] for _ in range(_ROUNDS)]
    times = (f"{median:,.0f}" for median in np.median(rounds, axis=0))
    return [f"{width} × {height}", *times, "yes" if is_equal else "NO"]


def main() -> None:
    data = parser_for("resizing", __doc__).parse_args().data
    files = sorted(data.glob("photos/val/*/*"))[:_PHOTOS]
    photos = [Image.open(file).convert("RGB") for file in files]
    with threadpool_limits(1):
        rows = [compare(photos, *size) for size in SIZES]
    print(table(["Photo", "Pillow, µs", "ours, µs", "equal"], rows))


if __name__ == "__main__":
    main()
