"""A bundle, ready to score images."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from .arrays import Floats
from .bundle import Bundle, read_bundle
from .engines import Engine, open_engine
from .errors import ImageError, SettingsError
from .head import Scores
from .pipeline import run_in_order
from .prediction_ids import make_id
from .preprocessing import ImageInput
from .results import ClassProbability, Failure, Prediction, failure

TOP_K = 5


class Predictor:
    """Safe to share between threads. `load`, `predict` and `predict_batch` are public."""

    def __init__(self, bundle: Bundle, engine: Engine, folder: Path) -> None:
        self.folder = folder  # where it was loaded from; the files there may have changed since
        # The backbone's bytes are not kept: the engine has its own copy.
        self.manifest = bundle.manifest
        self.head = bundle.head
        self.engine = engine
        self.name = bundle.manifest.name
        self.version = bundle.manifest.version
        self.classes = bundle.manifest.classes
        self.preprocessing = bundle.manifest.preprocessing
        self.false_flag_rate = bundle.manifest.settings.false_flag_rate

    @classmethod
    def load(
        cls,
        bundle: str | os.PathLike[str],
        *,
        device: str = "auto",
        engine: str = "auto",
        threads: int | None = None,
    ) -> Self:
        """Check a bundle and start an engine for it, on `device`: auto, cpu or cuda[:N]."""
        opened = read_bundle(Path(bundle))
        started = open_engine(opened.backbone, engine=engine, device=device, threads=threads)
        return cls(opened, started, Path(bundle))

    def predict(
        self,
        image: ImageInput | str | os.PathLike[str],
        *,
        top_k: int = TOP_K,
        false_flag_rate: float | None = None,
    ) -> Prediction:
        """Score a file's path or bytes, a Pillow image or a uint8 array. Raises ImageError."""
        self.check_options(top_k, false_flag_rate)
        content = _content(image)
        if isinstance(content, ImageError):
            raise content
        scores = self.score(self.preprocessing.prepare(content)[None])
        return self.result(
            scores, 0, input=_name(image), top_k=top_k, false_flag_rate=false_flag_rate
        )

    def predict_batch(
        self,
        images: Iterable[ImageInput | str | os.PathLike[str]],
        *,
        top_k: int = TOP_K,
        false_flag_rate: float | None = None,
    ) -> list[Prediction | Failure]:
        """Results in order, with `{"input", "error"}` in place of an image that is unreadable."""
        named = ((_name(image), _content(image)) for image in images)
        return list(self.stream(named, top_k=top_k, false_flag_rate=false_flag_rate))

    def stream(
        self,
        images: Iterable[tuple[str | None, ImageInput | ImageError]],
        *,
        top_k: int = TOP_K,
        false_flag_rate: float | None = None,
    ) -> Iterator[Prediction | Failure]:
        """Score named images lazily, in memory that does not grow with their number."""
        self.check_options(top_k, false_flag_rate)
        for batch in run_in_order(images, self.preprocessing, self.score):
            for name, row in batch.rows:
                try:
                    if isinstance(row, ImageError):
                        raise row
                    assert batch.output is not None
                    yield self.result(
                        batch.output, row, input=name, top_k=top_k, false_flag_rate=false_flag_rate
                    )
                except ImageError as error:
                    yield failure(name, error)

    def score(self, pixels: Floats) -> Scores:
        """Run the engine and the head on preprocessed float32 (n, channels, height, width)."""
        return self.head.score(self.engine.run(pixels))

    def result(
        self,
        scores: Scores,
        row: int,
        *,
        input: str | None = None,
        top_k: int = TOP_K,
        false_flag_rate: float | None = None,
    ) -> Prediction:
        if not scores.finite[row]:
            raise ImageError(
                "The network's activations overflowed on this input. "
                "Send pixel values in the range that the model was trained on."
            )
        rate = self.false_flag_rate if false_flag_rate is None else false_flag_rate
        index = int(scores.class_index[row])
        probabilities = scores.probabilities[row]
        p_value = float(scores.ood_p_value[row])
        surprises = zip(self.head.flag.names, scores.ood_surprises[row].tolist(), strict=True)
        signals = {name: math.exp(-surprise) for name, surprise in surprises}
        in_set = np.flatnonzero(scores.in_set[row])
        in_set = in_set[np.argsort(-probabilities[in_set], kind="stable")].tolist()
        return {
            "id": make_id(self.name, self.version, index, float(probabilities[index])),
            "input": input,
            "label": self.classes[index],
            "class_index": index,
            "confidence": float(probabilities[index]),
            "map_confidence": float(scores.map_confidence[row]),
            "ood": p_value <= rate,
            "ood_p_value": p_value,
            "ood_score": float(scores.ood_score[row]),
            "ood_signals": signals,
            "unusual_signals": sorted(
                (name for name, p in signals.items() if p <= rate), key=signals.__getitem__
            ),
            "top": self._top(probabilities, top_k),
            "prediction_set": [self.classes[member] for member in in_set],
            "uncertainty": {
                "entropy": abs(float(probabilities @ np.log(np.maximum(probabilities, 1e-300)))),
                "logit_std": float(scores.logit_std[row]),
            },
            "model": self.name,
            "version": self.version,
        }

    def check_options(self, top_k: int, false_flag_rate: float | None) -> None:
        if top_k < 0:
            raise SettingsError(f"top_k is {top_k}. Ask for 0 or more classes.")
        if false_flag_rate is not None:
            self.check_rate(false_flag_rate)

    def check_rate(self, rate: float) -> None:
        if not 0 < rate < 1:
            raise SettingsError(
                f"The false-flag rate is {rate}. Give a share between 0 and 1, such as 0.05 for 5%."
            )
        smallest = self.head.flag.reference.smallest_rate
        if rate < smallest:
            raise SettingsError(
                f"A false-flag rate of {rate:g} could never flag an image: this bundle's "
                f"validation set allows no less than {math.ceil(smallest * 1e6) / 1e6:g}. "
                "Ask for that or more, or fit again with more validation images."
            )

    def warm_up(self) -> None:
        """Pay the first call's allocations before any user waits for them."""
        self.score(np.zeros((1, *self.preprocessing.shape), np.float32))

    def _top(self, probabilities: Floats, count: int) -> list[ClassProbability]:
        best = np.argsort(-probabilities, kind="stable")[:count].tolist()
        return [
            {"label": self.classes[c], "class_index": c, "probability": float(probabilities[c])}
            for c in best
        ]


def _name(image: ImageInput | str | os.PathLike[str]) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def _content(image: ImageInput | str | os.PathLike[str]) -> ImageInput | ImageError:
    if not isinstance(image, str | os.PathLike):
        return image
    try:
        return Path(image).read_bytes()
    except OSError as error:
        return ImageError(f"Cannot read {os.fspath(image)}: {error.strerror}. Check the path.")
