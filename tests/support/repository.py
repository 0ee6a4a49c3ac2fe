"""Versions of a bundle, to fill repositories with."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from laplace_serve.models.bundle.bundle import read_bundle, write_bundle


def write_version(source, folder, number, backbone=None):
    """A higher number is newer and less confident. Gives the version."""
    bundle = read_bundle(source)
    fitted = bundle.manifest.fitted.model_copy(update={"temperature": 1 + number / 4})
    created = datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=number)
    manifest = bundle.manifest.model_copy(update={"fitted": fitted, "created": created})
    network = replace(bundle.backbone, onnx=backbone or bundle.backbone.onnx)
    return write_bundle(replace(bundle, manifest=manifest, backbone=network), folder).version


def damage(folder):
    """Gives what the file held."""
    file = folder / "backbone.onnx"
    whole = file.read_bytes()
    file.write_bytes(whole[:100])
    return whole
