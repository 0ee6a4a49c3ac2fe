"""`fit --int8`: quantise the network, and choose which images run again in float.

int8 changes a label only if its error in the margin between the two highest logits exceeds that
margin. The cut is the lowest that leaves few such images among those that do not run again, both
on validation images and on spoiled copies, whose margins are smaller.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...models.base.arrays import Floats, Ints
from ...models.base.backbone import Backbone
from ...models.base.errors import DataError, ImageError, SettingsError
from ...models.engines import Engine, open_engine
from ...models.engines.int8 import Int8Network, margins, probe
from ...models.head.links import class_logits
from ...models.images.preprocessing import Preprocessing
from ..base.progress import log, progress
from ..data import Dataset
from ..sources import Network
from ..sources.graph.quantise import Quantiser
from .spoiled_copies import CopyPlan, SpoiledCopies, preprocessing_of_copies

_OBSERVED_IMAGES = 128
_COMPARED_IMAGES = 600
_COPIES = 300
_CHANGED_SHARE = 1 / 5000  # a fifth of the 1 in 1,000 that is promised, since it is an estimate
_LEAST_GAIN = 1.15


class _Comparison(NamedTuple):
    """What int8 does to some images, beside float."""

    positions: Ints
    margins: Floats  # in int8
    errors: Floats  # above the margin where the label has changed
    noise: Floats  # the distance between the two feature vectors, over the float one's length
    float_seconds: float
    int8_seconds: float

    def speed(self, cut: float) -> float:
        """Against float alone, with the second runs."""
        return 1 / (self.int8_seconds / self.float_seconds + np.mean(self.margins < cut))

    def describe(self, cut: float) -> str:
        changed = self.errors > self.margins
        return (
            f"{self.speed(cut):.2f} times as fast as float; {np.mean(self.margins < cut):.0%} run "
            f"twice; {np.sum(changed & (self.margins >= cut))} of {len(changed)} labels differ "
            f"({changed.sum()} with int8 alone)"
        )


def device_for_int8(device: str, engine: str) -> str:
    if device.strip().lower() not in ("auto", "cpu") or engine == "torch":
        raise SettingsError(
            "--int8 is for ONNX Runtime on a CPU, and must be calibrated there. Leave out --device "
            "and --engine, or --int8."
        )
    return "cpu"


def with_int8(network: Network, data: Dataset, val: Dataset, threshold: float | None) -> Network:
    """Quantise on images of `data`, choose the cut on `val`, and log what that gains."""
    preprocessing = network.preprocessing
    quantiser = Quantiser(network.backbone.onnx)
    observed = _drawn(data, 0, _OBSERVED_IMAGES)
    for _, image in _images("Measuring ranges for int8", data, observed, preprocessing):
        quantiser.observe(image)
    with progress("Rounding weights to int8", len(quantiser)) as advance:
        graph = quantiser.graph(advance)
    del quantiser

    exact, quantised = (
        open_engine(backbone, engine="onnxruntime", device="cpu", threads=1)
        for backbone in (network.backbone, Backbone(graph))
    )
    layer = network.last_layer
    weight = np.ascontiguousarray(class_logits(layer.weight.T).T, np.float32)
    bias = class_logits(layer.logits(np.zeros(weight.shape[1]))).astype(np.float32)
    if threshold is not None:
        bias[1] -= np.log(threshold / (1 - threshold))

    def compare(dataset: Dataset, positions: Ints, rule: Preprocessing) -> _Comparison:
        images = _images(f"Comparing int8 with float on {dataset.path}", dataset, positions, rule)
        return _compare(images, exact, quantised, weight, bias)

    skipped = min(_OBSERVED_IMAGES, len(val) // 2) if val is data else 0
    clean = compare(val, _drawn(val, skipped, _COMPARED_IMAGES), preprocessing)
    plan = CopyPlan.of_size(_COPIES, len(clean.positions))
    plan = plan._replace(originals=clean.positions[plan.originals])
    copies = SpoiledCopies(val, preprocessing, plan)
    spoiled = compare(copies, np.arange(_COPIES), preprocessing_of_copies(preprocessing))
    cut = choose_cut([(each.margins, each.errors) for each in (clean, spoiled)])

    log.info("int8 on validation images: %s.", clean.describe(cut))
    log.info("int8 on spoiled copies of them: %s.", spoiled.describe(cut))
    if clean.speed(cut) < _LEAST_GAIN:
        log.warning(
            "int8 does not pay with this network on this CPU: it runs %.2f times as fast as float. "
            "Fit without --int8.",
            clean.speed(cut),
        )
    features = quantised.run(probe(*preprocessing.shape)).features
    # One last bit that differs is enough to round all later layers anew.
    tolerance = 1.5 * np.median(clean.noise) * np.linalg.norm(features)
    stored = Int8Network(
        graph=np.frombuffer(graph, np.uint8),
        weight=weight,
        bias=bias,
        cut=np.array([cut], np.float32),
        input_shape=np.array(preprocessing.shape),
        probe_features=features,
        probe_tolerance=np.array([tolerance], np.float32),
    )
    return replace(network, backbone=replace(network.backbone, int8=stored.to_bytes()))


def choose_cut(samples: list[tuple[Floats, Floats]]) -> float:
    """The lowest that is expected to change few labels, for each sample of margins and errors.

    Too few labels change to count them. So each margin meets every error, with either sign.
    """
    # Errors grow with the logits, and those of the surest answers change no label.
    near = np.concatenate([errors[lead <= np.median(lead)] for lead, errors in samples])
    sizes = np.sort(np.abs(near))
    # A sample may hold no close answer at all, and traffic still will.
    cuts = [np.quantile(sizes, 0.98)]
    for lead, _ in samples:
        lead = np.sort(lead)[::-1]
        chances = (1 - np.searchsorted(sizes, lead, "right") / len(sizes)) / 2
        too_close = lead[np.cumsum(chances) / len(lead) > _CHANGED_SHARE]
        cuts.append(too_close.max(initial=0) * 1.001)
    return float(max(cuts))


def _drawn(dataset: Dataset, start: int, count: int) -> Ints:
    return np.sort(np.random.default_rng(0).permutation(len(dataset))[start : start + count])


def _images(
    title: str, dataset: Dataset, positions: Ints, preprocessing: Preprocessing
) -> Iterator[tuple[int, Floats]]:
    """The readable ones. The fit reports the others later."""
    failures: list[ImageError] = []
    with progress(title, len(positions)) as advance:
        for position, item in zip(positions, dataset.items_at(positions.tolist()), strict=True):
            advance(1)
            try:
                if isinstance(item, ImageError):
                    raise item
                yield int(position), preprocessing.prepare(item)
            except ImageError as error:
                failures.append(error)
    if len(failures) == len(positions):
        raise DataError(f"No image that was tried in {dataset.path} can be read: {failures[0]}")


def _compare(
    images: Iterator[tuple[int, Floats]],
    exact: Engine,
    quantised: Engine,
    weight: Floats,
    bias: Floats,
) -> _Comparison:
    positions, features, seconds = [], ([], []), [0.0, 0.0]
    for position, image in images:
        positions.append(position)
        for which, engine in enumerate((exact, quantised)):
            began = time.thread_time()  # Each has one thread, and other work must not count.
            features[which].append(engine.run(image[None]).features[0])
            seconds[which] += time.thread_time() - began
    finite = np.isfinite(features).all(axis=(0, 2))
    if not finite.any():
        raise DataError("The network gives NaN or infinite values. Check --mean and --std.")
    wanted, found = np.array(features)[:, finite]
    true_logits, logits = wanted @ weight.T + bias, found @ weight.T + bias
    labels = np.arange(len(logits)), logits.argmax(axis=1)
    true_leads = true_logits[labels]
    true_logits[labels] = -np.inf
    errors = margins(logits) - (true_leads - true_logits.max(axis=1))
    noise = np.linalg.norm(found - wanted, axis=1) / (np.linalg.norm(wanted, axis=1) + 1e-30)
    return _Comparison(np.array(positions)[finite], margins(logits), errors, noise, *seconds)
