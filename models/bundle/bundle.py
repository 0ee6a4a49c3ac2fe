"""Reading and writing a bundle, the folder that holds all that serving needs.

A head is stored as flat arrays named PART.FIELD, after its dataclasses. Reading checks each file's
hash and each array's shape. docs/bundle.md describes the format.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from pydantic import ValidationError
from safetensors import SafetensorError

from ..base.backbone import Backbone, LastLayer, array_fields
from ..base.errors import BundleError, SettingsError
from ..head.flag import Flag, Fusion, Gaussians, Reference, Signals, Tails
from ..head.head import Acceptance, Budgets, Head
from ..head.laplace import Moderation, Predictive, posterior_type
from ..head.update import Model, Trial, Update
from ..images.reasons import REASONS, PixelRanges
from ..io.files import check_replaceable, expanded, file_kind, write_folder
from ..io.stores import Store, shown, url_of
from .load_check import ReferenceInputs
from .manifest import FORMAT_VERSION, INT8_FILE, Manifest, SourceHead

MANIFEST = "manifest.json"
_BACKBONE = "backbone.onnx"
_HEAD = "head.safetensors"
_TORCH_WEIGHTS = "torch.safetensors"
_EXAMPLES = "examples.safetensors"
FILES = {MANIFEST, _BACKBONE, _HEAD, _TORCH_WEIGHTS, INT8_FILE, _EXAMPLES}

_Reader = Callable[[str], bytes]
_Arrays = dict[str, np.ndarray]
_Shapes = dict[str, dict[str, tuple[int, ...]]]  # by part and field


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    backbone: Backbone
    head: Head
    reference_inputs: ReferenceInputs | None = None  # early bundles have none
    source_heads: dict[str, Head] = field(default_factory=dict)
    # The activations and labels that taught its heads, as a file that only `update` reads.
    examples: bytes | None = field(default=None, repr=False)

    def for_source(self, source: str) -> Self:
        """As if the head that answers this source were the only one."""
        head = self.source_heads.get(source, self.head)
        return replace(self, manifest=self.manifest.for_source(source), head=head, source_heads={})

    def with_head(self, source: str, manifest: Manifest, head: Head) -> Self:
        """The other way round: `manifest` describes `head` alone. No source means its own head."""
        if not source:
            changes = {"heads": self.manifest.heads, "head_version": None}
            return replace(self, manifest=manifest.model_copy(update=changes), head=head)
        arrays = safetensors.numpy.save(_fit_arrays(head.fit) | _head_arrays(head))
        record = {name: getattr(manifest, name) for name in SourceHead.model_fields}
        content = f"{source} {manifest.previous_head} {manifest.fitted}".encode() + arrays
        record["head_version"] = hashlib.sha256(content).hexdigest()[:8]
        changes = {
            "created": manifest.created,
            "head_version": self.manifest.version_of_head(),
            "heads": self.manifest.heads | {source: SourceHead(**record)},
        }
        return replace(
            self,
            manifest=self.manifest.model_copy(update=changes),
            source_heads=self.source_heads | {source: head},
        )


def check_destination(path: Path) -> None:
    """Fail before any long work if a bundle could not be written to `path`."""
    if not (url := url_of(path)):
        return check_replaceable(expanded(path), FILES, MANIFEST, "bundle")
    # Large files alone are what an upload that was cut off has left.
    if there := Store(url).objects().keys() - (FILES - {MANIFEST}):
        raise SettingsError(
            f"{url} already holds {min(there)}, and an object store cannot replace a folder in "
            "one step. Give a new folder, as in ROOT/NAME/VERSION."
        )
    return None


def write_bundle(bundle: Bundle, path: Path) -> Manifest:
    """Write all or nothing, and return the manifest with its hashes and version filled in."""
    check_destination(path)
    arrays = _fit_arrays(bundle.head.fit) | _head_arrays(bundle.head)
    for number, (_, head) in enumerate(sorted(bundle.source_heads.items())):
        arrays |= {f"heads/{number}/{name}": array for name, array in _head_arrays(head).items()}
    arrays |= _flat(probes=bundle.reference_inputs)
    contents = {
        _BACKBONE: bundle.backbone.onnx,
        _HEAD: safetensors.numpy.save(arrays),
        _TORCH_WEIGHTS: bundle.backbone.torch_weights,
        INT8_FILE: bundle.backbone.int8,
        _EXAMPLES: bundle.examples,
    }
    files = {name: data for name, data in contents.items() if data is not None}
    record = bundle.manifest.model_dump(mode="json") | {"format_version": FORMAT_VERSION}
    record["torch_recipe"] = bundle.backbone.torch_recipe
    record["files"] = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    record["version"] = content_version(record)
    files[MANIFEST] = json.dumps(record, indent=1).encode() + b"\n"
    if url := url_of(path):
        store = Store(url)
        for name, data in files.items():  # The manifest is last: until then no server looks.
            store.write(name, data)
    else:
        write_folder(expanded(path), files)
    return Manifest.model_validate(record)


def read_bundle(path: Path) -> Bundle:
    read = file_reader(path)
    manifest = _parse_manifest(path, read)
    files = {name: _read_verified(path, read, name, sha) for name, sha in manifest.files.items()}
    try:
        arrays = safetensors.numpy.load(files[_HEAD])
        head, source_heads = _heads_from_arrays(arrays, manifest)
        references = ReferenceInputs.from_arrays(arrays, channels=manifest.preprocessing.shape[0])
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        cause = f"its arrays are not those that the manifest describes ({error})"
        raise _damaged(path, cause) from None
    backbone = Backbone(
        files[_BACKBONE], manifest.torch_recipe, files.get(_TORCH_WEIGHTS), files.get(INT8_FILE)
    )
    return Bundle(manifest, backbone, head, references, source_heads, files.get(_EXAMPLES))


def read_manifest(path: Path) -> Manifest:
    return _parse_manifest(path, file_reader(path))


def file_reader(path: Path) -> _Reader:
    """Reads the files of a folder by their names, on this machine or in an object store."""
    if not (url := url_of(path)):
        return lambda name: (expanded(path) / name).read_bytes()
    store = Store(url)
    objects = store.objects()

    def read(name: str) -> bytes:
        if name not in objects:
            raise FileNotFoundError(name)
        return b"".join(store.parts(name, objects[name].size))

    return read


def content_version(record: dict[str, Any]) -> str:
    """A hash of the manifest, which holds each file's hash. The time of the fit is left out."""
    content = {key: value for key, value in record.items() if key not in ("version", "created")}
    if heads := record.get("heads"):
        content["heads"] = {source: head | {"created": None} for source, head in heads.items()}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]


def _parse_manifest(path: Path, read: _Reader) -> Manifest:
    try:
        record = json.loads(read(MANIFEST))
    except (FileNotFoundError, NotADirectoryError):
        may_exist = url_of(path) or expanded(path).is_dir()
        cause = f"it has no {MANIFEST}" if may_exist else "there is no such folder"
        raise BundleError(
            f"{shown(path)} is not a bundle: {cause}. "
            "Give the folder that `laplace-serve fit` wrote."
        ) from None
    except OSError as error:
        raise BundleError(
            f"Cannot read {path / MANIFEST}: {error.strerror}. Check its permissions."
        ) from None
    except (ValueError, RecursionError):
        raise _damaged(path, f"{MANIFEST} is not valid JSON") from None
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise _damaged(path, f"{MANIFEST} has no format_version")
    if record["format_version"] > FORMAT_VERSION:
        raise BundleError(
            f"The bundle {shown(path)} has format {record['format_version']}, and this "
            f"laplace-serve reads up to {FORMAT_VERSION}. Upgrade laplace-serve, or fit again "
            "with this one."
        )
    try:
        manifest = Manifest.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise _damaged(path, f"{MANIFEST} has a bad {field}: {first['msg']}") from None
    if not {_BACKBONE, _HEAD} <= manifest.files.keys() <= FILES - {MANIFEST}:
        raise _damaged(path, f"{MANIFEST} lists the wrong files")
    if manifest.version != content_version(record):
        raise _damaged(path, f"{MANIFEST} was changed after the fit")
    return manifest


def _read_verified(path: Path, read: _Reader, name: str, digest: str) -> bytes:
    try:
        data = read(name)
    except FileNotFoundError:
        raise _damaged(path, f"{name} is missing") from None
    except OSError as error:
        raise _damaged(path, f"{name} cannot be read ({error.strerror})") from None
    if hashlib.sha256(data).hexdigest() != digest:
        if file_kind(data) == "Git LFS":
            raise _damaged(path, f"{name} is a Git LFS pointer, so run `git lfs pull`")
        raise _damaged(path, f"{name} does not match its SHA-256, so it is cut short or changed")
    return data


def _damaged(path: Path, cause: str) -> BundleError:
    return BundleError(
        f"The bundle {shown(path)} is damaged: {cause}. Copy the bundle again from its source, "
        "or fit it again."
    )


def _fit_arrays(fit: Model) -> _Arrays:
    """What the fit set gave, which a bundle stores once for all its heads."""
    layer, posterior, signals = fit
    gaussians = _flat(
        features=signals.features, stages=signals.stages, background=signals.background
    )
    return _flat(layer=layer, posterior=posterior, signals=signals) | gaussians


def _head_arrays(head: Head) -> _Arrays:
    arrays = _flat(head=head, link=head.predictive, moderation=head.moderation)
    arrays |= _flat(tails=head.flag.tails, fusion=head.flag.fusion, reference=head.flag.reference)
    arrays |= _flat(pixels=head.pixel_ranges, update=head.update, trial=head.trial)
    return arrays | ({"budgets": np.array(astuple(head.budgets))} if head.budgets else {})


def _flat(**parts: Any) -> _Arrays:
    return {
        f"{prefix}.{name}": np.ascontiguousarray(array)
        for prefix, part in parts.items()
        if part is not None
        for name, array in array_fields(part).items()
    }


def _heads_from_arrays(arrays: _Arrays, manifest: Manifest) -> tuple[Head, dict[str, Head]]:
    """The bundle's own head, and those of its sources."""
    by_head = defaultdict[str, _Arrays](dict)
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"{name} holds NaN or infinite values")
        owner, _, own_name = name.rpartition("/")
        by_head[owner][own_name] = array
    fit = _assemble_fit(by_head[""], manifest)
    _check_shapes(by_head[""], _fit_shapes(fit, manifest))
    sources = {
        source: _assemble(fit, by_head[f"heads/{number}"], manifest.for_source(source))
        for number, source in enumerate(sorted(manifest.heads))
    }
    return _assemble(fit, by_head[""], manifest), sources


def _with_prefix(arrays: _Arrays, prefix: str) -> dict[str, Any]:
    split = ((name.partition("."), array) for name, array in arrays.items())
    return {name: array for (start, _, name), array in split if start == prefix}


def _assemble_fit(arrays: _Arrays, manifest: Manifest) -> Model:
    part, used = partial(_with_prefix, arrays), set(manifest.fitted.signals)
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


def _assemble(fit: Model, arrays: _Arrays, manifest: Manifest) -> Head:
    part, settings, fitted = partial(_with_prefix, arrays), manifest.settings, manifest.fitted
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
        budgets=Budgets(*np.atleast_2d(arrays["budgets"])) if "budgets" in arrays else None,
        update=update,
        before_update=update and fit,
        trial=Trial(**part("trial")) if part("trial") else None,
        **part("head"),
    )
    _check_shapes(arrays, _calibration_shapes(head, manifest))
    return head


def _check_shapes(arrays: _Arrays, expected: _Shapes) -> None:
    for part, shapes in expected.items():
        for key, shape in shapes.items():
            if (found := arrays[f"{part}.{key}"].shape) != shape:
                raise ValueError(f"{part}.{key} has shape {found}, not {shape}")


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
