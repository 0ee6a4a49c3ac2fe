"""The tasks of the data's `field/` folder, and a fine-tuned network and a bundle for each."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import timm
import torch
from PIL import Image

from laplace_serve.calibration_jobs import fit
from laplace_serve.calibration_jobs.base.progress import progress
from laplace_serve.models.base.backbone import Ints

MAX_ERROR = 0.05
SIZE, MEAN, STD = 128, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NEW_CLASS = -1  # the label of an image that belongs to none of the task's classes
_EPOCHS, _BATCH, _PEAK_RATE = 6, 32, 0.003

CHANGES = {
    "waste": ("shift-web", "new-classes"),
    "aerial": ("shift-higher", "shift-highest"),
    "solar": ("shift-mono",),
}
NETWORKS = ("waste-resnet18", "aerial-resnet18", "solar-resnet18", "aerial-resnet50")


@dataclass(frozen=True)
class Task:
    """One of NETWORKS. `work` keeps the trained network between runs."""

    name: str
    data: Path
    work: Path

    @property
    def changes(self) -> tuple[str, ...]:
        return CHANGES[self.name.split("-")[0]]

    @property
    def classes(self) -> list[str]:
        with ZipFile(self.archive("train")) as archive:
            return sorted({name.split("/")[0] for name in archive.namelist()})

    def archive(self, part: str) -> Path:
        return self.data / "field" / self.name.split("-")[0] / f"{part}.zip"

    def read(self, part: str) -> tuple[list[np.ndarray], Ints]:
        """Images and labels, in the zip's own shuffled order."""
        indices = {name: index for index, name in enumerate(self.classes)}
        with ZipFile(self.archive(part)) as archive:
            names = archive.namelist()
            images = [np.array(Image.open(archive.open(name)).convert("RGB")) for name in names]
        return images, np.array([indices.get(name.split("/")[0], NEW_CLASS) for name in names])

    def network(self) -> Path:
        path = self.work / f"{self.name}.onnx"
        if not path.exists():
            self.work.mkdir(parents=True, exist_ok=True)
            _export(fine_tune(self), path)
        return path

    def bundle(self) -> Path:
        """Fitted anew, since the code may have changed. The feature cache makes that quick."""
        out = self.work / self.name
        fit(
            self.network(),
            self.archive("train"),
            self.archive("val"),
            out=out,
            size=SIZE,
            mean=MEAN,
            std=STD,
            max_error=MAX_ERROR,
        )
        return out


def fine_tune(task: Task) -> torch.nn.Module:
    """Train the last stage and a new head. The frozen stages see each image once."""
    torch.manual_seed(0)
    architecture = task.name.split("-")[1]
    model = timm.create_model(
        f"{architecture}.a1_in1k", pretrained=True, num_classes=len(task.classes)
    ).eval()
    stages = list(model.children())
    last = stages.index(model.get_submodule("layer4"))
    frozen, trained = torch.nn.Sequential(*stages[:last]), torch.nn.Sequential(*stages[last:])

    images, labels = task.read("train")
    inputs = torch.tensor((np.stack(images) / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        maps = torch.cat([frozen(batch) for batch in inputs.split(_BATCH)])
    targets = torch.tensor(labels)

    batches = [rows for _ in range(_EPOCHS) for rows in torch.randperm(len(maps)).split(_BATCH)]
    optimiser = torch.optim.AdamW(trained.train().parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _PEAK_RATE, len(batches))
    with progress(f"Training {task.name}", len(batches)) as advance:
        for rows in batches:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(trained(maps[rows]), targets[rows]).backward()
            optimiser.step()
            schedule.step()
            advance(1)
    return model.eval()


def _export(model: torch.nn.Module, path: Path) -> None:
    partial = path.with_suffix(".partial")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            model,
            (torch.zeros(1, 3, SIZE, SIZE),),
            partial,
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
            dynamo=False,
        )
    partial.replace(path)
