"""A head as flat, named arrays, which is how a bundle stores it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np

from ..base.backbone import Floats, LastLayer
from ..base.errors import BundleError
from ..head.flag import Flag, Fusion, Reference, Tails
from ..head.head import Acceptance, Budgets, Head
from ..head.links import Moderation, Predictive
from ..head.posteriors import posterior_type
from ..head.reasons import REASONS, PixelRanges
from ..head.signals import Gaussians, Signals
from ..head.update import Model, Trial, Update
from .manifest import Manifest

Arrays = dict[str, np.ndarray]
_Shapes = dict[str, dict[str, tuple[int, ...]]]  # by part and field
# The parts that the fit set gave, which a bundle stores once for all its heads.
_OF_THE_FIT = ("layer", "posterior", "signals", "features", "stages", "background")


def in_float32(part: Any) -> Any:
    """A copy of a dataclass with its arrays in the precision that is served."""
    narrowed = {name: _narrow(array) for name, array in _own_arrays(part).items()}
    return replace(part, **narrowed)


def to_arrays(head: Head, source_heads: Sequence[Head] = ()) -> Arrays:
    layer, posterior, signals = head.fit
    gaussians = signals.features, signals.stages, signals.background
    arrays = _flat(dict(zip(_OF_THE_FIT, (layer, posterior, signals, *gaussians), strict=True)))
    arrays |= _calibration_arrays(head)
    for number, each in enumerate(source_heads):
        arrays |= {f"heads/{number}/{name}": a for name, a in _calibration_arrays(each).items()}
    return arrays


def _calibration_arrays(head: Head) -> Arrays:
    parts = {
        "head": head,
        "link": head.predictive,
        "tails": head.flag.tails,
        "fusion": head.flag.fusion,
        "reference": head.flag.reference,
        "pixels": head.pixel_ranges,
        "moderation": head.moderation,
        "update": head.update,
        "trial": head.trial,
    }
    return _flat(parts) | (head.budgets.to_arrays() if head.budgets else {})


def _flat(parts: dict[str, Any]) -> Arrays:
    return {
        f"{prefix}.{name}": np.ascontiguousarray(array)
        for prefix, part in parts.items()
        if part is not None
        for name, array in _own_arrays(part).items()
    }


def from_arrays(arrays: Arrays, manifest: Manifest) -> tuple[Head, dict[str, Head]]:
    """The bundle's own head, and those of its sources."""
    by_head = defaultdict[str, Arrays](dict)
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise BundleError(f"its array {name} holds NaN or infinite values")
        owner, _, own_name = name.rpartition("/")
        by_head[owner][own_name] = array
    try:
        fit = _assemble_fit(by_head[""], manifest)
        _check_shapes(by_head[""], _fit_shapes(fit, manifest))
        sources = {
            source: _assemble(fit, by_head[f"heads/{number}"], manifest.for_source(source))
            for number, source in enumerate(sorted(manifest.heads))
        }
        return _assemble(fit, by_head[""], manifest), sources
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise BundleError(
            f"its arrays are not those that the manifest describes ({error})"
        ) from None


def _part(arrays: Arrays, prefix: str) -> dict[str, Any]:
    split = ((name.partition("."), array) for name, array in arrays.items())
    return {name: array for (start, _, name), array in split if start == prefix}


def _assemble_fit(arrays: Arrays, manifest: Manifest) -> Model:
    part, used = partial(_part, arrays), set(manifest.fitted.signals)
    layer = LastLayer(arrays["layer.weight"], arrays.get("layer.bias"))
    posterior = posterior_type(manifest.fitted.structure, manifest.settings.damping)(
        has_bias=layer.bias is not None, **part("posterior")
    )
    by_class = used & {"mahalanobis", "relative_mahalanobis"}
    signals = Signals(
        layer,
        features=Gaussians(**part("features")) if by_class else None,
        stages=Gaussians(**part("stages")) if "stages" in used else None,
        background=Gaussians(**part("background")) if "relative_mahalanobis" in used else None,
        **part("signals"),
    )
    return Model(layer, posterior, signals)


def _assemble(fit: Model, arrays: Arrays, manifest: Manifest) -> Head:
    part, settings, fitted = partial(_part, arrays), manifest.settings, manifest.fitted
    update = manifest.updated and Update(**part("update"))
    layer, posterior, signals = update.applied_to(fit) if update else fit
    predictive = Predictive(
        replace(posterior, prior=fitted.prior_precision),
        settings.link,
        fitted.temperature,
        fitted.covariance_scale,
        **part("link"),
    )
    tails, fusion = Tails(**part("tails")), Fusion(**part("fusion"))
    flag = Flag(fitted.signals, signals, tails, fusion, Reference(**part("reference")))
    threshold = fitted.accept_threshold
    needs_pixels = settings.shift_aware or "pixels" in fitted.signals
    head = Head(
        layer,
        settings.decision_threshold,
        predictive,
        flag,
        coverage=settings.coverage,
        pixel_ranges=PixelRanges(**part("pixels")) if part("pixels") or needs_pixels else None,
        moderation=Moderation(**part("moderation")) if settings.shift_aware else None,
        acceptance=None if threshold is None else Acceptance(threshold, settings.false_flag_rate),
        budgets=Budgets.from_arrays(arrays),
        update=update,
        before_update=update and fit,
        trial=Trial(**part("trial")) if part("trial") else None,
        **part("head"),
    )
    _check_shapes(arrays, _calibration_shapes(head, manifest))
    return head


def _check_shapes(arrays: Arrays, expected: _Shapes) -> None:
    for part, shapes in expected.items():
        for field, shape in shapes.items():
            if (name := f"{part}.{field}") not in arrays:
                raise BundleError(f"its array {name} is missing")
            if arrays[name].shape != shape:
                raise BundleError(f"its array {name} has shape {arrays[name].shape}, not {shape}")


def _logit_count(layer: LastLayer, classes: int) -> int:
    return 1 if classes == 2 and len(layer.weight) == 1 else classes


def _fit_shapes(fit: Model, manifest: Manifest) -> _Shapes:
    layer, posterior, signals = fit
    classes = len(manifest.classes) - len(manifest.added_classes)
    logits, (_, width) = _logit_count(layer, classes), layer.weight.shape
    shapes: _Shapes = {
        "layer": {"weight": (logits, width)},
        "posterior": posterior.expected_shapes(logits, width),
        "signals": {"mean_features": (width,)},
    }
    if layer.bias is not None:
        shapes["layer"]["bias"] = (logits,)
    if signals.features is not None:
        shapes["features"] = signals.features.expected_shapes(classes, width)
    if signals.stages is not None:
        shapes["stages"] = signals.stages.expected_shapes(1, len(signals.stages.scales))
    if signals.background is not None:
        shapes["background"] = signals.background.expected_shapes(1, width)
    return shapes


def _calibration_shapes(head: Head, manifest: Manifest) -> _Shapes:
    classes, reference, link = len(manifest.classes), head.flag.reference, head.predictive
    logits = _logit_count(head.layer, classes)
    shapes: _Shapes = {
        "head": {"set_thresholds": (classes,)},
        "link": {},
        "tails": head.flag.tails.expected_shapes(len(head.flag.names)),
        "fusion": dict.fromkeys(("weights", "allowances"), (len(head.flag.names),)),
        "reference": {
            "scores": (int(reference.group_sizes.sum()),),
            "group_sizes": (int(reference.class_groups.max()) + 1,),
            "class_groups": (classes,),
        },
    }
    if reference.predicted is not None:
        shapes["reference"]["predicted"] = shapes["reference"]["scores"]
    if head.rank_offsets is not None:
        shapes["head"]["rank_offsets"] = (classes,)
    if manifest.settings.class_offsets:
        shapes["link"]["offsets"] = (logits,)
    if link.link == "mc":
        shapes["link"]["draws"] = (0 if link.draws is None else len(link.draws), logits)
    if head.pixel_ranges is not None:
        shapes["pixels"] = head.pixel_ranges.expected_shapes()
    if head.moderation is not None:
        measures, steps = len(head.flag.names) + len(REASONS) - 1, head.moderation.allowances.size
        shapes["moderation"] = {"weights": (measures * steps,), "allowances": (steps,)}
    if head.update is not None:
        inputs = head.fit.layer.weight.shape[1] + len(head.update.stage_centre)
        shapes["update"] = link.posterior.expected_shapes(logits, inputs)
        shapes["update"]["weight"] = (logits, inputs)
    return shapes


def _own_arrays(part: Any) -> Arrays:
    values = {field.name: getattr(part, field.name) for field in fields(part)}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _narrow(array: np.ndarray) -> Floats:
    return np.ascontiguousarray(array, np.float32) if array.dtype.kind == "f" else array
