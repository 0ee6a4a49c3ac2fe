"""A bundle, ready to score images."""

import math
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

import numpy as np

from .base.arguments import UNNAMED, check_types, checked_source
from .base.backbone import Activations, Floats, select
from .base.errors import BundleError, ImageError, SettingsError
from .bundle.bundle import Bundle, read_bundle
from .bundle.load_check import check_engine
from .engines import Engine, open_engine, run_engine
from .engines.pipeline import Batching, run_in_order
from .head.flag import is_flagged
from .head.guard import NEW_NAMES, ChangeTest, Stream, open_stream
from .head.head import Scores
from .images.batches import Source
from .images.inputs import AnyImage, check_many, image_content, image_name
from .images.reasons import reason_names
from .io.files import expanded
from .io.stores import url_of
from .results import Failure, Prediction, failure, make_id, send_to_review

TOP_K = 5
# Up to about so many, sorting them all is quicker than picking out the leading ones first.
_FEW_CLASSES = 100
# Further sources share the stream of the new names.
_MOST_STREAMS = 10_000


class Predictor:
    """Can be shared by threads, and pickled. `load`, `predict` and `predict_batch` are public.

    The images of each source are one stream for the guard, in the order of the calls.
    """

    # The bundle's folder in full, and the options of its engine.
    _loaded_with: tuple[Path, dict[str, Any]] | None = None
    # Only in one that was unpickled, and so may have no folder to read.
    _carried: Bundle | None = None

    def __init__(self, bundle: Bundle, engine: Engine, folder: Path) -> None:
        self.folder = folder  # where it was loaded from; the files there may have changed since
        # The backbone's bytes are not kept: the engine has its own copy.
        self.manifest = bundle.manifest
        self.head = bundle.head
        self.engine = engine
        self._reference_inputs = bundle.reference_inputs
        self.name = bundle.manifest.name
        self.version = bundle.manifest.version
        self.classes = bundle.manifest.classes
        self.preprocessing = bundle.manifest.preprocessing
        self.false_flag_rate = bundle.manifest.settings.false_flag_rate
        self.source_heads = bundle.source_heads
        self._manifests = {source: self.manifest.for_source(source) for source in self.source_heads}
        self.head_versions = tuple(map(self.head_version, [UNNAMED, *self.source_heads]))
        self._streams, self._stream_lock = defaultdict[str, Stream](Stream), threading.Lock()

    @classmethod
    @check_types
    def load(
        cls,
        bundle: str | os.PathLike[str],
        *,
        device: str = "auto",
        engine: str = "auto",
        threads: int | None = None,
        precision: str = "float32",
    ) -> Self:
        """Read and check a bundle, then start an engine and test it against the bundle.

        Args:
            bundle: The folder that `fit` or `update` wrote.
            device: "auto", "cpu", "cuda" or "cuda:N". Only "auto" may settle for the CPU.
            engine: "auto", "onnxruntime" or "torch".
            threads: For each call of the engine. By default a call takes all cores while no other
                call needs them.
            precision: "float32", or "float16" for a GPU.

        Returns:
            A predictor that is warmed up.

        Raises:
            BundleError: The bundle is missing, damaged or too new.
            DeviceError: The device or engine cannot be used, or gives other features than the fit.
            MissingExtraError: The engine is not installed.
            ModelError: The engine cannot load the network.
            SettingsError: An argument is wrong.
        """
        options = {"engine": engine, "device": device, "threads": threads, "precision": precision}
        folder = expanded(bundle)
        return cls._start(read_bundle(folder), folder, options)

    @check_types
    def predict(
        self,
        image: AnyImage,
        *,
        top_k: int = TOP_K,
        false_flag_rate: float | None = None,
        source: str | None = None,
    ) -> Prediction:
        """Score one image.

        Args:
            image: A path, an open file, a file's bytes, a Pillow image, or an array or tensor of
                uint8 or uint16, as it was before any resizing or normalising.
            top_k: How many of the most probable classes the result lists.
            false_flag_rate: The share of ordinary images that may be flagged, in place of the
                bundle's own.
            source: The camera or client. It has its own guard, and its own head if the bundle
                has one for it.

        Returns:
            The label, its calibrated confidence, the out-of-distribution flag and the decision.

        Raises:
            ImageError: The image cannot be read, or is too large.
            SettingsError: Another argument is wrong.
        """
        view = self.for_source(source := checked_source(source))
        view.check_options(top_k, false_flag_rate)
        content = image_content(image)
        if isinstance(content, ImageError):
            raise content
        scores = view.score(self.preprocessing.prepare(content)[None])
        result = view.result(
            scores, 0, input=image_name(image), top_k=top_k, false_flag_rate=false_flag_rate
        )
        self._guard([result], source)
        return result

    @check_types
    def predict_batch(
        self,
        images: Iterable[AnyImage],
        *,
        top_k: int = TOP_K,
        false_flag_rate: float | None = None,
        source: str | None = None,
    ) -> list[Prediction | Failure]:
        """Score many images in batches, decoding on all cores.

        Args:
            images: Any iterable of what `predict` takes. It is read only a few batches ahead.
            top_k: How many of the most probable classes each result lists.
            false_flag_rate: The share of ordinary images that may be flagged, in place of the
                bundle's own.
            source: The camera or client of all these images, as for `predict`.

        Returns:
            The results in order, with `{"input", "error"}` in place of an unreadable image.

        Raises:
            SettingsError: `images` is one image or one path, or another argument is wrong.
        """
        check_many(images)
        view = self.for_source(source := checked_source(source))
        contents = ((image_name(image), image_content(image)) for image in images)
        results = list(view.stream(contents, top_k=top_k, false_flag_rate=false_flag_rate))
        self._guard(results, source)
        return results

    def for_source(self, source: str) -> "Predictor":
        """With the manifest, classes and head that answer this source, and the same engine."""
        if (manifest := self._manifests.get(source)) is None:
            return self
        view = object.__new__(Predictor)
        vars(view).update(vars(self), manifest=manifest, classes=manifest.classes)
        view.head, view.source_heads, view._manifests = self.source_heads[source], {}, {}
        return view

    def head_version(self, source: str) -> str:
        """Names the head that answers this source. Its guard lasts as long as this does."""
        return self.manifest.version_of_head(source)

    def change_test(self, source: str) -> ChangeTest:
        """The guard's test for the head that answers this source."""
        return self.source_heads.get(source, self.head).change_test

    def stream(
        self,
        images: Iterable[tuple[str | None, Source]],
        *,
        top_k: int = TOP_K,
        false_flag_rate: float | None = None,
        batching: Batching | None = None,
    ) -> Generator[Prediction | Failure, None, None]:
        """Score named images lazily, in bounded memory. The caller applies the guard."""
        self.check_options(top_k, false_flag_rate)
        for batch in run_in_order(images, self.preprocessing, self.score, batching):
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

    def score(self, pixels: np.ndarray) -> Scores:
        """Run the engine and the head on a batch that the preprocessing has gathered."""
        activations = run_engine(self.engine, pixels, self.preprocessing.normalisation)
        return self.score_activations(activations, pixels)

    def score_activations(
        self, activations: Activations, pixels: np.ndarray, statistics: Floats | None = None
    ) -> Scores:
        """The head alone, for what this network gave on those pixels."""
        if statistics is None and not (self.head.pixel_ranges is None and self.head.taught is None):
            statistics = self.preprocessing.pixel_statistics(pixels)
        return self.head.score(activations, statistics)

    def score_sources(
        self,
        pixels: np.ndarray,
        sources: Sequence[str],
        activations: Activations | None = None,
        statistics: Floats | None = None,
    ) -> list[tuple[Scores, int]]:
        """For each image, the scores of its source's head and its row in them.

        The pixels' `activations` and `statistics` are computed unless they are given.
        """
        if self.source_heads.keys().isdisjoint(sources):
            if activations is None:
                scores = self.score(pixels)
            else:
                scores = self.score_activations(activations, pixels, statistics)
            return [(scores, row) for row in range(len(sources))]
        if activations is None:
            activations = run_engine(self.engine, pixels, self.preprocessing.normalisation)
        if statistics is None:
            statistics = self.preprocessing.pixel_statistics(pixels)
        with np.errstate(all="ignore"):
            terms = self.head.fit.posterior.variance_terms(activations.features)
            projections = self.head.fit.signals.project(activations)
        by_head = defaultdict[str, list[int]](list)
        for row, source in enumerate(sources):
            by_head[source if source in self.source_heads else UNNAMED].append(row)
        answers: dict[int, tuple[Scores, int]] = {}
        if rows := by_head.pop(UNNAMED, None):
            # The bundle's own head gets the whole batch, so that it rounds as it would alone.
            scores = self.head.score(activations, statistics, terms)
            answers = {row: (scores, row) for row in rows}
        for source, rows in by_head.items():
            at = np.array(rows)
            own = select(activations, at)
            head = self.source_heads[source]
            scores = head.score(own, statistics[at], terms[at], projections.select(at))
            answers |= {row: (scores, place) for place, row in enumerate(rows)}
        return [answers[row] for row in range(len(sources))]

    def result(
        self,
        scores: Scores,
        row: int,
        *,
        input: str | None = None,
        top_k: int = TOP_K,
        false_flag_rate: float | None = None,
    ) -> Prediction:
        """One row of `scores`, before the guard. Raises ImageError if that row has overflowed."""
        if not scores.finite[row]:
            raise ImageError(
                "The network's activations overflowed on this input. "
                "Send pixel values in the range that the model was trained on."
            )
        rate = self.false_flag_rate if false_flag_rate is None else float(false_flag_rate)
        classes, probabilities = self.classes, scores.probabilities[row]
        index = scores.class_index.item(row)
        confidence, p_value = probabilities.item(index), scores.ood_p_value.item(row)
        surprises = zip(self.head.flag.names, scores.ood_surprises[row].tolist(), strict=True)
        signals = {name: math.exp(-surprise) for name, surprise in surprises}
        unusual = [name for name, p in signals.items() if is_flagged(p, rate)]
        in_set = scores.in_set[row].nonzero()[0].tolist()
        in_set.sort(key=probabilities.item, reverse=True)
        flagged = is_flagged(p_value, rate)
        decision = reason = None
        if self.head.acceptance is not None:
            decision = "accept" if scores.accepted.item(row) and not flagged else "review"
        if decision == "review":
            is_unusual = flagged or is_flagged(p_value, self.false_flag_rate)
            reason = "flagged" if is_unusual else "low_confidence"
        return {
            "id": make_id(self.name, self.version, index, confidence),
            "input": input,
            "label": classes[index],
            "class_index": index,
            "confidence": confidence,
            "map_confidence": scores.map_confidence.item(row),
            "ood": flagged,
            "ood_p_value": p_value,
            "ood_score": scores.ood_score.item(row),
            "ood_signals": signals,
            "unusual_signals": sorted(unusual, key=signals.__getitem__),
            "top": [
                {"label": classes[c], "class_index": c, "probability": probabilities.item(c)}
                for c in most_probable(probabilities, top_k)
            ],
            "prediction_set": [classes[member] for member in in_set],
            "uncertainty": {
                "entropy": abs(float(probabilities.dot(np.log(probabilities + 1e-300)))),
                "logit_std": scores.logit_std.item(row),
            },
            "model": self.name,
            "version": self.version,
            "decision": decision,
            "ood_reasons": reason_names(scores.reason_strengths[row]) if flagged else [],
            "review_reason": reason,
        }

    def check_options(self, top_k: int, false_flag_rate: float | None) -> None:
        """Raises SettingsError for options with which this head cannot answer."""
        if top_k < 0:
            raise SettingsError(f"top_k is {top_k}. Ask for 0 or more classes.")
        if false_flag_rate is not None:
            self.check_rate(false_flag_rate)

    def check_rate(self, rate: float) -> None:
        """Raises SettingsError for a false-flag rate that this head cannot keep."""
        if not 0 < rate < 1:
            raise SettingsError(
                f"The false-flag rate is {rate}. Give a share between 0 and 1, such as 0.05 for 5%."
            )
        smallest = self.head.flag.reference.smallest_rate
        if not is_flagged(smallest, rate):
            raise SettingsError(
                f"A false-flag rate of {rate:g} could never flag an image: this bundle's "
                f"validation set allows no less than {math.ceil(smallest * 1e6) / 1e6:g}. "
                "Ask for that or more, or fit again with more validation images."
            )

    def warm_up(self) -> None:
        """Pay the first calls' costs before any user waits, and run the load check."""
        shape, normalisation = self.preprocessing.shape, self.preprocessing.normalisation
        check_engine(self.engine, self._reference_inputs, shape, normalisation)
        self.score(np.zeros((1, *shape), np.float32))

    def _guard(self, results: Sequence[Prediction | Failure], source: str) -> None:
        test, streams = self.change_test(source), self._streams
        if (first := next((each for each in results if "error" not in each), None)) is None:
            return
        with self._stream_lock:
            if source not in streams:
                if len(streams) >= _MOST_STREAMS and source not in self.source_heads:
                    source = NEW_NAMES
                else:
                    image = first["class_index"], first["ood_score"]
                    streams[source] = open_stream(
                        source, self.source_heads, lambda: test.add(streams[NEW_NAMES], *image)
                    )
            guard_results(results, test, streams[source])

    @classmethod
    def _start(cls, bundle: Bundle, folder: Path, options: dict[str, Any]) -> Self:
        predictor = cls(bundle, open_engine(bundle.backbone, **options), folder)
        predictor.warm_up()
        predictor._loaded_with = folder if url_of(folder) else folder.resolve(), options
        return predictor

    @classmethod
    def _unpickle(
        cls, bundle: Bundle, folder: Path, options: dict[str, Any], streams: dict[str, Stream]
    ) -> Self:
        predictor = cls._start(bundle, folder, options)
        predictor._carried = bundle
        predictor._streams.update(streams)
        return predictor

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[Any, ...]]:
        """The pickle holds the whole bundle, so a worker needs none of this machine's files."""
        if self._loaded_with is None:
            raise TypeError("Only a Predictor from Predictor.load can be pickled.")
        folder, options = self._loaded_with
        bundle = self._carried or self._read_again(folder)
        with self._stream_lock:
            return self._unpickle, (bundle, folder, options, deepcopy(dict(self._streams)))

    def _read_again(self, folder: Path) -> Bundle:
        try:
            bundle = read_bundle(folder)
            if bundle.manifest.version == self.version:
                return bundle
            cause = f"it now holds version {bundle.manifest.version}"
        except BundleError:
            cause = "it is gone or damaged"
        raise BundleError(
            f"To be pickled, a Predictor reads version {self.version} again from {folder}, and "
            f"{cause}. Load the bundle that you want, and pickle that."
        )


def guard_results(
    results: Iterable[Prediction | Failure], test: ChangeTest, stream: Stream
) -> None:
    """Take a stream's next results in, and send to review those that come while it is in doubt."""
    for result in results:
        if "error" not in result and test.add(stream, result["class_index"], result["ood_score"]):
            send_to_review(result, "source_changed")


def most_probable(probabilities: Floats, count: int) -> list[int]:
    """The first `count` classes, by falling probability and then by index."""
    if len(probabilities) <= count + _FEW_CLASSES:
        return (-probabilities).argsort(kind="stable")[:count].tolist()
    least = np.partition(probabilities, -count)[-count] if count else np.inf
    leading = (probabilities >= least).nonzero()[0]
    return leading[(-probabilities[leading]).argsort(kind="stable")[:count]].tolist()
