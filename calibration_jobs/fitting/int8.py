"""`fit --int8`: quantise the network, and choose which images run again in float.

int8 changes a label only if its error in the margin between the two highest logits exceeds that
margin. The cut is the lowest that leaves few such images among those that do not run again, both
on validation images and on spoiled copies, whose margins are smaller.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ...models.base.backbone import Backbone, Floats, Ints, LastLayer, concatenate
from ...models.base.errors import DataError, ImageError, SettingsError
from ...models.base.machine import parse_device
from ...models.engines import Engine, open_engine
from ...models.engines.int8 import Int8Network, margins, norms, probe
from ...models.head.laplace import class_logits
from ...models.images.batches import decode_one
from ...models.images.preprocessing import Preprocessing
from ..base.progress import log, progress
from ..data.dataset import Dataset
from ..sources.network import Network
from .features import is_one_set
from .spoiled_copies import CopyPlan, SpoiledCopies, preprocessing_of_copies

_OBSERVED_IMAGES, _OBSERVED_COPIES = 96, 60
_COMPARED_IMAGES, _COMPARED_COPIES = 600, 300
_CHANGED_SHARE = 1 / 2000  # half of the 1 in 1,000 that is promised, since it is an estimate
_LEAST_GAIN = 1.15

_Images = Iterator[tuple[int, Floats]]  # positions in a data set, and preprocessed pixels


class _Comparison(NamedTuple):
    """What int8 does to some images, beside float."""

    positions: Ints
    margins: Floats
    true_margins: Floats  # of the same label in float, and so below 0 where int8 has changed it
    noise: Floats  # the distance between the two feature vectors, over the float one's length
    float_seconds: float
    int8_seconds: float

    def run_twice(self, cut: float) -> float:
        return float(np.mean(self.margins < cut))

    def speed(self, cut: float) -> float:
        """Against float alone, with the second runs."""
        return 1 / (self.int8_seconds / self.float_seconds + self.run_twice(cut))

    def margins_and_errors(self) -> tuple[Floats, Floats]:
        errors = self.margins - self.true_margins
        return self.margins[np.isfinite(errors)], errors[np.isfinite(errors)]


def device_for_int8(device: str, engine: str) -> str:
    if parse_device(device) not in ("auto", "cpu") or engine == "torch":
        raise SettingsError(
            "--int8 is for ONNX Runtime on a CPU, and must be calibrated there. Leave out --device "
            "and --engine, or --int8."
        )
    return "cpu"


def with_int8(network: Network, data: Dataset, val: Dataset, threshold: float | None) -> Network:
    """Quantise on images of `data`, choose the cut on `val`, and log what that gains."""
    from ..sources.graph.quantise import Quantiser  # It imports onnx, which is slow.

    preprocessing = network.preprocessing
    quantiser = Quantiser(network.backbone.onnx)
    images = _images(data, _drawn(data, 0, _OBSERVED_IMAGES), preprocessing)
    observed = {position: quantiser.observe(image) for position, image in images}
    # Noise drives activations past the range of clean images, where int8 would clip them.
    copies = _copies(data, np.array([*observed]), _OBSERVED_COPIES, preprocessing)
    seen = [*observed.values(), *(quantiser.observe(image) for _, image in copies)]
    largest_norms = norms(concatenate(seen)).max(axis=0)
    with progress("int8: rounding the weights", len(quantiser)) as advance:
        graph = quantiser.graph(advance)
    del quantiser

    engines = [
        open_engine(backbone, engine="onnxruntime", device="cpu", threads=1)
        for backbone in (network.backbone, Backbone(graph))
    ]
    weight, bias = _deciding_layer(network.last_layer, threshold)
    compare = partial(_compare, engines, LastLayer(weight, bias), largest_norms)
    skipped = min(_OBSERVED_IMAGES, len(val) // 2) if is_one_set([data, val]) else 0
    clean = compare(_images(val, _drawn(val, skipped, _COMPARED_IMAGES), preprocessing))
    spoiled = compare(_copies(val, clean.positions, _COMPARED_COPIES, preprocessing))
    cut = choose_cut([clean.margins_and_errors(), spoiled.margins_and_errors()])

    changed = clean.true_margins < 0
    log.info(
        "int8 runs the network %.2f times as fast as float, with %.0f%% of images run twice "
        "(on spoiled copies, %.2f times with %.0f%%). %d of %d validation labels differ from the "
        "float network's; with no second run, %d would.",
        clean.speed(cut),
        100 * clean.run_twice(cut),
        spoiled.speed(cut),
        100 * spoiled.run_twice(cut),
        np.sum(changed & (clean.margins >= cut)),
        len(changed),
        changed.sum(),
    )
    if clean.speed(cut) < _LEAST_GAIN:
        log.warning(
            "int8 does not pay with this network on this CPU: it runs %.2f times as fast as float. "
            "Fit without --int8.",
            clean.speed(cut),
        )
    features = engines[1].run(probe(*preprocessing.shape)).features
    # One last bit that differs is enough to round all later layers anew.
    tolerance = 1.5 * np.nanmedian(clean.noise) * np.linalg.norm(features)
    stored = Int8Network(
        graph=np.frombuffer(graph, np.uint8),
        weight=weight,
        bias=bias,
        cut=np.array([cut], np.float32),
        largest_norms=largest_norms,
        input_shape=np.array(preprocessing.shape),
        probe_features=features,
        probe_tolerance=np.array([tolerance], np.float32),
    )
    return replace(network, backbone=replace(network.backbone, int8=stored.to_bytes()))


def _deciding_layer(layer: LastLayer, threshold: float | None) -> tuple[Floats, Floats]:
    """A weight and a bias with a row for each class, whose highest logit is the label."""
    weight = np.ascontiguousarray(class_logits(layer.weight.T).T, np.float32)
    bias = class_logits(layer.logits(np.zeros(weight.shape[1]))).astype(np.float32)
    if threshold is not None:
        bias[1] -= np.log(threshold / (1 - threshold))
    return weight, bias


def choose_cut(samples: list[tuple[Floats, Floats]]) -> float:
    """The lowest that is expected to change few labels, for each sample of margins and errors.

    Too few labels change to count them. So each margin meets every error, with either sign.
    """
    # Errors grow with the logits, and those of the surest answers change no label.
    near = [errors[np.argsort(lead)[: len(lead) // 2]] for lead, errors in samples]
    sizes = np.sort(np.abs(np.concatenate(near)))
    if not len(sizes):
        return np.inf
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


def _copies(dataset: Dataset, positions: Ints, count: int, preprocessing: Preprocessing) -> _Images:
    plan = CopyPlan.of_size(count, len(positions))
    copies = SpoiledCopies(
        dataset, preprocessing, plan._replace(originals=positions[plan.originals])
    )
    return _images(copies, np.arange(count), preprocessing_of_copies(preprocessing))


def _images(dataset: Dataset, positions: Ints, preprocessing: Preprocessing) -> _Images:
    """The readable ones. The fit reports the others later."""
    failures: list[ImageError] = []
    with progress(f"int8: {dataset.path}", len(positions)) as advance:
        for position, item in zip(positions, dataset.items_at(positions.tolist()), strict=True):
            advance(1)
            if isinstance(decoded := decode_one(preprocessing, item), ImageError):
                failures.append(decoded)
            else:
                yield int(position), preprocessing.network_input(decoded[None])[0]
    if len(failures) == len(positions):
        raise DataError(f"No image that was tried in {dataset.path} can be read: {failures[0]}")


def _compare(
    engines: list[Engine], layer: LastLayer, largest_norms: Floats, images: _Images
) -> _Comparison:
    """`engines` are the float one and the quantised one."""
    positions, answers, seconds = [], ([], []), [0.0, 0.0]
    for position, image in images:
        positions.append(position)
        for which, engine in enumerate(engines):
            began = time.thread_time()  # Each has one thread, and other work must not count.
            answers[which].append(engine.run(image[None]))
            seconds[which] += time.thread_time() - began
    wanted, found = map(concatenate, answers)
    true_logits, logits = layer.logits(wanted.features), layer.logits(found.features)
    labels = np.arange(len(logits)), logits.argmax(axis=1)
    of_label = true_logits[labels]
    true_logits[labels] = -np.inf
    true_margins = of_label - true_logits.max(axis=1)
    distances = np.linalg.norm(found.features - wanted.features, axis=1)
    noise = distances / (norms(wanted)[:, 0] + 1e-30)
    found_margins = margins(logits, found, largest_norms)
    return _Comparison(np.array(positions), found_margins, true_margins, noise, *seconds)
