from typing import TYPE_CHECKING, Annotated

import typer

from .options import BundleArgument
from .output import print_report, print_table

if TYPE_CHECKING:
    from ..models.bundle.manifest import Manifest

_LISTED_CLASSES = 10


def inspect(
    bundle: BundleArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifest.")] = False,
) -> None:
    """Check a bundle's files, and show what it holds."""
    from ..models.bundle.bundle import read_bundle

    opened = read_bundle(bundle)
    manifest = opened.manifest
    if as_json:
        print(manifest.model_dump_json(indent=2))
        return
    settings, fitted, classes = manifest.settings, manifest.fitted, manifest.classes
    listed = ", ".join(classes[:_LISTED_CLASSES]) + (", …" if classes[_LISTED_CLASSES:] else "")
    logits, features = opened.head.fit.layer.weight.shape
    threshold, cap = settings.decision_threshold, settings.max_far_confidence
    scope = "for each class" if settings.per_class else "over all classes"
    facts = {
        "Model": f"{manifest.name}, version {manifest.version}, format {manifest.format_version}",
        "Created": f"{manifest.created:%Y-%m-%d %H:%M} UTC",
        "Made from": ", ".join(f"{key} {value}" for key, value in manifest.provenance.items()),
        "Classes": f"{len(classes)}: {listed}",
        "Preprocessing": manifest.preprocessing.describe(),
        "Last layer": f"{features} features to {logits} logit(s)",
        "Label": "the largest logit" if threshold is None else f"class 1 above {threshold:g}",
        "Posterior": f"{fitted.structure} on {manifest.validation.fit_images} images, prior "
        f"precision {fitted.prior_precision:.3g} ({settings.prior})"
        + (", factored damping" if settings.damping == "factored" else ""),
        "Link": f"{settings.link}, temperature {fitted.temperature:.3g}"
        + (", class offsets" if settings.class_offsets else "")
        + ("" if cap is None else f", confidence at most {cap:g} far from the data"),
        "Shift-aware": "yes" if settings.shift_aware else "no",
        "Flag": f"{' + '.join(fitted.signals)}, rate {settings.false_flag_rate:g} {scope}",
        "Sets": f"coverage {settings.coverage:g} {scope}",
        "Engines": "onnxruntime"
        + " (int8 on a CPU)" * bool(opened.backbone.int8)
        + (", torch" if manifest.torch_recipe else ""),
        "Files": f"{', '.join(manifest.files)}: all match their hashes",
    }
    if manifest.updated:
        facts["Last layer"] += f", since taught by {manifest.updated.labels} labels"
    print_table(["", ""], facts.items())
    print_report(opened)
    for warning in manifest.validation.warnings:
        print(f"Warning from the fit: {warning}")
    if manifest.heads:
        _print_heads(manifest)


def _print_heads(manifest: "Manifest") -> None:
    print("\nThat head answers every source but these, which have their own:\n")
    rows = [
        [
            source,
            head.head_version,
            f"{head.created:%Y-%m-%d %H:%M}",
            str(head.updated.labels if head.updated else 0),
            str(head.validation.images),
            f"{head.validation.after.accuracy:.1%}",
            ", ".join(head.added_classes),
        ]
        for source, head in sorted(manifest.heads.items())
    ]
    print_table(
        ["source", "head", "created", "taught by", "calibrated on", "accuracy", "new classes"], rows
    )
    for source, head in sorted(manifest.heads.items()):
        for warning in head.validation.warnings:
            print(f"Warning for {source!r}: {warning}")
