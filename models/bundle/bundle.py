"""The folder that holds all that serving needs. docs/bundle.md describes its format."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import safetensors.numpy
from pydantic import ValidationError
from safetensors import SafetensorError

from ..base.backbone import Backbone
from ..base.errors import BundleError, SettingsError
from ..head.head import Head
from ..io.files import check_replaceable, write_folder
from ..io.stores import Store, StoreError, shown, url_of
from .head_arrays import from_arrays, to_arrays
from .load_check import ReferenceInputs
from .manifest import FORMAT_VERSION, INT8_FILE, Manifest, SourceHead

MANIFEST = "manifest.json"
_BACKBONE = "backbone.onnx"
_HEAD = "head.safetensors"
_TORCH_WEIGHTS = "torch.safetensors"
_EXAMPLES = "examples.safetensors"
FILES = {MANIFEST, _BACKBONE, _HEAD, _TORCH_WEIGHTS, INT8_FILE, _EXAMPLES}
_REMEDY = "Copy the bundle again from its source, or fit it again."

_Reader = Callable[[str], bytes]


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
        arrays = safetensors.numpy.save(to_arrays(head))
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
        return check_replaceable(path, FILES, MANIFEST, "bundle")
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
    arrays = to_arrays(bundle.head, [head for _, head in sorted(bundle.source_heads.items())])
    if bundle.reference_inputs is not None:
        arrays |= bundle.reference_inputs.to_arrays()
    files = {_BACKBONE: bundle.backbone.onnx, _HEAD: safetensors.numpy.save(arrays)}
    if bundle.backbone.torch_weights is not None:
        files[_TORCH_WEIGHTS] = bundle.backbone.torch_weights
    if bundle.backbone.int8 is not None:
        files[INT8_FILE] = bundle.backbone.int8
    if bundle.examples is not None:
        files[_EXAMPLES] = bundle.examples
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
        write_folder(path, files)
    return Manifest.model_validate(record)


def read_bundle(path: Path) -> Bundle:
    read = file_reader(path)
    manifest = _manifest(path, read)
    try:
        files = {name: _checked(read, name, digest) for name, digest in manifest.files.items()}
        arrays = _arrays(files[_HEAD])
        head, source_heads = from_arrays(arrays, manifest)
        references = ReferenceInputs.from_arrays(arrays, channels=manifest.preprocessing.shape[0])
    except StoreError:
        raise
    except BundleError as error:
        raise _damaged(path, str(error)) from None
    backbone = Backbone(
        files[_BACKBONE], manifest.torch_recipe, files.get(_TORCH_WEIGHTS), files.get(INT8_FILE)
    )
    return Bundle(manifest, backbone, head, references, source_heads, files.get(_EXAMPLES))


def read_manifest(path: Path) -> Manifest:
    return _manifest(path, file_reader(path))


def file_reader(path: Path) -> _Reader:
    """Reads the files of a folder by their names, on this machine or in an object store."""
    if not (url := url_of(path)):
        return lambda name: (path / name).read_bytes()
    store = Store(url)
    objects = store.objects()

    def read(name: str) -> bytes:
        if name not in objects:
            raise FileNotFoundError(name)
        return b"".join(store.parts(name, objects[name].size))

    return read


def _manifest(path: Path, read: _Reader) -> Manifest:
    record = _read_record(path, read)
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


def content_version(record: dict[str, Any]) -> str:
    """A hash of the manifest, which holds each file's hash. The time of the fit is left out."""
    content = {key: value for key, value in record.items() if key not in ("version", "created")}
    if heads := record.get("heads"):
        content["heads"] = {source: head | {"created": None} for source, head in heads.items()}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]


def _read_record(path: Path, read: _Reader) -> dict[str, Any]:
    try:
        record = json.loads(read(MANIFEST))
    except (FileNotFoundError, NotADirectoryError):
        may_exist = url_of(path) or path.is_dir()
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
    return record


def _checked(read: _Reader, name: str, digest: str) -> bytes:
    try:
        data = read(name)
    except FileNotFoundError:
        raise BundleError(f"{name} is missing") from None
    except OSError as error:
        raise BundleError(f"{name} cannot be read ({error.strerror})") from None
    if hashlib.sha256(data).hexdigest() != digest:
        if data.startswith(b"version https://git-lfs"):
            raise BundleError(f"{name} is a Git LFS pointer, so run `git lfs pull`")
        raise BundleError(f"{name} does not match its SHA-256, so it is cut short or changed")
    return data


def _arrays(data: bytes) -> dict[str, Any]:
    try:
        return safetensors.numpy.load(data)
    except SafetensorError as error:
        raise BundleError(f"{_HEAD} is not a safetensors file ({error})") from None


def _damaged(path: Path, cause: str) -> BundleError:
    return BundleError(f"The bundle {shown(path)} is damaged: {cause}. {_REMEDY}")
