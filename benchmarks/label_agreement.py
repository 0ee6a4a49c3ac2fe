"""Compare our labels and logits with those of each source's own pipeline, on real photos.

    python benchmarks/label_agreement.py DATA_FOLDER [--parts val test] [--limit 40]

DATA_FOLDER holds photos/val and photos/test, which are square; photos/train has other shapes.
The exit status is 1 if any label differs.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import timm.data
import torch
import transformers
from PIL import Image, ImageOps

from laplace_serve.calibration_jobs.sources.load import load_network
from laplace_serve.calibration_jobs.sources.network import Network
from laplace_serve.models.engines import open_engine

SOURCES = ("timm:resnet18.a1_in1k", "hf:microsoft/resnet-50")


def find_photos(data: Path, parts: Sequence[str] = ("val", "test")) -> list[Path]:
    return [photo for part in parts for photo in sorted(data.glob(f"photos/{part}/*/*"))]


def own_pipeline(source: str, hf_backend: str | None) -> Callable[[Image.Image], torch.Tensor]:
    """From an image to logits, as the library's documentation does it."""
    library, _, name = source.partition(":")
    if library == "timm":
        model = timm.create_model(name, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return lambda image: model(transform(image)[None])
    classifier = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor: Any = transformers.AutoImageProcessor.from_pretrained(name, backend=hf_backend)
    return lambda image: classifier(**processor(image, return_tensors="pt")).logits


def both_logits(
    source: str, network: Network, photos: Sequence[Path], hf_backend: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Our logits and the source's own, a row for each photo."""
    engine = open_engine(network.backbone, engine="onnxruntime", device="cpu")
    features = [
        engine.run(network.preprocessing.prepare(photo.read_bytes())[None]).features
        for photo in photos
    ]
    pipeline, theirs = own_pipeline(source, hf_backend), []
    for photo in photos:
        with Image.open(photo) as image, torch.inference_mode():
            theirs.append(pipeline(ImageOps.exif_transpose(image).convert("RGB")).numpy())
    return network.last_layer.logits(np.concatenate(features)), np.concatenate(theirs)


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare labels with each source's own pipeline.")
    parser.add_argument("data", type=Path, help="the folder that holds photos/val and photos/test")
    parser.add_argument("--parts", nargs="+", default=["val", "test"], help="folders in photos/")
    parser.add_argument("--hf-backend", choices=["torchvision", "pil"], help="what resizes in hf")
    parser.add_argument("--limit", type=int, help="use only this many photos")
    arguments = parser.parse_args()
    photos = find_photos(arguments.data, arguments.parts)[: arguments.limit]
    if not photos:
        parser.error(f"{arguments.data} has no photos/{arguments.parts[0]}/CLASS/IMAGE")

    transformers.utils.logging.disable_progress_bar()
    print("| Source | Photos | Same label | Largest logit difference |\n|---|---|---|---|")
    all_agree = True
    for source in SOURCES:
        ours, theirs = both_logits(source, load_network(source), photos, arguments.hf_backend)
        same = ours.argmax(axis=1) == theirs.argmax(axis=1)
        print(f"| `{source}` | {len(photos)} | {same.sum()} | {np.abs(ours - theirs).max():.1e} |")
        all_agree &= bool(same.all())
    return 0 if all_agree else 1


if __name__ == "__main__":
    raise SystemExit(main())
