"""Versions of one bundle that answer differently, and what each should answer."""

import json
import shutil
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.progress import track

from laplace_serve.models import Predictor
from laplace_serve.models.bundle.bundle import MANIFEST, read_bundle, write_bundle

MODEL = "soak"
_COUNT = 16  # more than the metrics keep series for
_KEPT_FOLDERS = 6  # enough that no client's pinned version is removed under it


class Versions:
    """They differ in temperature, so a result that names the wrong version is caught."""

    def __init__(self, source: Path, images: list[bytes], work: Path, device: str) -> None:
        self.folder = work / "repository" / MODEL
        self._files = work / "files"
        self._manifests: list[dict[str, Any]] = []
        self._answers: dict[str, list[Any]] = {}
        self._published: list[Path] = []
        bundle = read_bundle(source)
        manifest = bundle.manifest
        self._p_value_step = 1 / (manifest.validation.images + 1)
        if manifest.settings.per_class:
            self._p_value_step = bundle.head.flag.reference.smallest_rate
        for number in track(range(_COUNT), "Scoring with each version", transient=True):
            temperature = manifest.fitted.temperature * (1 + number / 20)
            fitted = manifest.fitted.model_copy(update={"temperature": temperature})
            changed = manifest.model_copy(update={"fitted": fitted})
            write_bundle(replace(bundle, manifest=changed), self._files)
            predictor = Predictor.load(self._files, device=device)
            self._answers[predictor.version] = [predictor.predict(image) for image in images]
            self._manifests.append(json.loads((self._files / MANIFEST).read_bytes()))

    def classes(self) -> list[int]:
        """Of each image. No temperature changes them."""
        return [answer["class_index"] for answer in next(iter(self._answers.values()))]

    def is_right(self, result: dict[str, Any], image: int) -> bool:
        if result.get("version") not in self._answers:
            return False
        expected = self._answers[result["version"]][image]
        tolerances = {
            "confidence": 1e-5,
            "map_confidence": 1e-5,
            "ood_p_value": self._p_value_step + 1e-9,
            "ood_score": 1e-3 * max(1, abs(expected["ood_score"])),
        }
        return (result["model"], result["label"]) == (MODEL, expected["label"]) and all(
            abs(result[field] - expected[field]) <= most for field, most in tolerances.items()
        )

    def publish(self, *, damaged: bool = False) -> tuple[Path, str]:
        """Copy the next version in, manifest first and with no rename, as a sync tool does."""
        manifest = self._manifests[len(self._published) % _COUNT]
        folder = self.folder / f"v{len(self._published) + 1}"
        folder.mkdir(parents=True)
        created = {"created": datetime.now(UTC).isoformat()}  # no part of the version
        (folder / MANIFEST).write_text(json.dumps(manifest | created))
        for name in manifest["files"]:
            shutil.copyfile(self._files / name, folder / name)
        if damaged:
            with (folder / "backbone.onnx").open("r+b") as file:
                file.truncate(100)
        self._published.append(folder)
        if len(self._published) > _KEPT_FOLDERS:
            shutil.rmtree(self._published[-_KEPT_FOLDERS - 1])
        return folder, manifest["version"]
