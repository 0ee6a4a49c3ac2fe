"""A head as flat, named arrays, which is how a bundle stores it."""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from ..base.arrays import Floats
from ..base.backbone import LastLayer
from ..base.errors import BundleError
from ..head.decision import Acceptance
from ..head.head import Head
from ..head.links import Predictive
from ..head.moderation import Moderation
from ..head.ood.conformal import Reference
from ..head.ood.flag import Flag, Fusion
from ..head.ood.gaussian import Gaussians
from ..head.ood.reasons import REASONS, UsualPixels
from ..head.ood.signals import Signals
from ..head.ood.tails import Tails
from ..head.posteriors import posterior_type
from .manifest import Manifest

Arrays = dict[str, np.ndarray]


def in_float32(part: Any) -> Any:
    """A copy of a dataclass with its arrays in the precision that is served."""
    narrowed = {name: _narrow(array) for name, array in _own_arrays(part).items()}
    return replace(part, **narrowed)


def to_arrays(head: Head) -> Arrays:
    parts = {
        "head": head,
        "layer": head.layer,
        "posterior": head.predictive.posterior,
        "link": head.predictive,
        "signals": head.flag.signals,
        "features": head.flag.signals.features,
        "stages": head.flag.signals.stages,
        "background": head.flag.signals.background,
        "tails": head.flag.tails,
        "fusion": head.flag.fusion,
        "reference": head.flag.reference,
        "pixels": head.usual_pixels,
        "moderation": head.moderation,
    }
    return {
        f"{prefix}.{name}": np.ascontiguousarray(array)
        for prefix, part in parts.items()
        if part is not None
        for name, array in _own_arrays(part).items()
    }


def from_arrays(arrays: Arrays, manifest: Manifest) -> Head:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise BundleError(f"its array {name} holds NaN or infinite values")
    try:
        head = _assemble(arrays, manifest)
        expected = _expected_shapes(head, manifest)
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise BundleError(
            f"its arrays are not those that the manifest describes ({error})"
        ) from None
    for name, shape in expected.items():
        if name not in arrays:
            raise BundleError(f"its array {name} is missing")
        if arrays[name].shape != shape:
            raise BundleError(f"its array {name} has shape {arrays[name].shape}, not {shape}")
    return head


def _assemble(arrays: Arrays, manifest: Manifest) -> Head:
    def part(prefix: str) -> dict[str, Any]:
        split = ((name.partition("."), array) for name, array in arrays.items())
        return {name: array for (start, _, name), array in split if start == prefix}

    settings, fitted = manifest.settings, manifest.fitted
    layer = LastLayer(arrays["layer.weight"], arrays.get("layer.bias"))
    posterior = posterior_type(fitted.structure, settings.damping)(
        prior=fitted.prior_precision, has_bias=layer.bias is not None, **part("posterior")
    )
    predictive = Predictive(
        posterior, settings.link, fitted.temperature, fitted.covariance_scale, **part("link")
    )
    used = set(fitted.signals)
    by_class = used & {"mahalanobis", "relative_mahalanobis"}
    signals = Signals(
        layer,
        features=Gaussians(**part("features")) if by_class else None,
        stages=Gaussians(**part("stages")) if "stages" in used else None,
        background=Gaussians(**part("background")) if "relative_mahalanobis" in used else None,
        **part("signals"),
    )
    tails, fusion = Tails(**part("tails")), Fusion(**part("fusion"))
    flag = Flag(fitted.signals, signals, tails, fusion, Reference(**part("reference")))
    threshold, needs_pixels = fitted.accept_threshold, settings.shift_aware or "pixels" in used
    return Head(
        layer,
        settings.decision_threshold,
        predictive,
        flag,
        coverage=settings.coverage,
        usual_pixels=UsualPixels(**part("pixels")) if part("pixels") or needs_pixels else None,
        moderation=Moderation(**part("moderation")) if settings.shift_aware else None,
        acceptance=None if threshold is None else Acceptance(threshold, settings.false_flag_rate),
        **part("head"),
    )


def _expected_shapes(head: Head, manifest: Manifest) -> dict[str, tuple[int, ...]]:
    classes = len(manifest.classes)
    logits = 1 if classes == 2 and len(head.layer.weight) == 1 else classes
    _, width = head.layer.weight.shape
    signals, reference, link = head.flag.signals, head.flag.reference, head.predictive
    shapes: dict[str, dict[str, tuple[int, ...]]] = {
        "layer": {"weight": (logits, width)},
        "head": {"set_thresholds": (classes,)},
        "posterior": link.posterior.expected_shapes(logits, width),
        "link": {},
        "signals": {"mean_features": (width,)},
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
    if head.layer.bias is not None:
        shapes["layer"]["bias"] = (logits,)
    if manifest.settings.class_offsets:
        shapes["link"]["offsets"] = (logits,)
    if link.link == "mc":
        shapes["link"]["draws"] = (0 if link.draws is None else len(link.draws), logits)
    if signals.features is not None:
        shapes["features"] = signals.features.expected_shapes(classes, width)
    if signals.stages is not None:
        shapes["stages"] = signals.stages.expected_shapes(1, len(signals.stages.scales))
    if signals.background is not None:
        shapes["background"] = signals.background.expected_shapes(1, width)
    if head.usual_pixels is not None:
        shapes["pixels"] = head.usual_pixels.expected_shapes()
    if head.moderation is not None:
        measures, steps = len(head.flag.names) + len(REASONS) - 1, head.moderation.allowances.size
        shapes["moderation"] = {"weights": (measures * steps,), "allowances": (steps,)}
    return {f"{part}.{name}": s for part, named in shapes.items() for name, s in named.items()}


def _own_arrays(part: Any) -> Arrays:
    values = {field.name: getattr(part, field.name) for field in fields(part)}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _narrow(array: np.ndarray) -> Floats:
    return np.ascontiguousarray(array, np.float32) if array.dtype.kind == "f" else array
