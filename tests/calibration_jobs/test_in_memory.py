"""The jobs, on what a notebook holds."""

import json
import logging

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from laplace_serve.calibration_jobs import Evaluation, evaluate, fit, recalibrate, score
from laplace_serve.calibration_jobs.data.class_lists import ClassList
from laplace_serve.calibration_jobs.data.in_memory import MemoryDataset
from laplace_serve.calibration_jobs.data.labels import class_indices
from laplace_serve.calibration_jobs.data.load import open_data
from laplace_serve.models import LaplaceServeError, Predictor
from laplace_serve.models.images.decoding import decode_image
from support.toy import CLASSES, png, toy_images, toy_logits, write_toy

IMAGES, LABELS = toy_images(60)
TENSORS = torch.tensor(IMAGES).permute(0, 3, 1, 2)
TRANSFORM = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
NAMES = [CLASSES[label] for label in LABELS]


class Stripes(torch.utils.data.Dataset):
    def __init__(self, images=IMAGES, labels=LABELS, transform=TRANSFORM):
        self.images, self.labels, self.transform = images, labels, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def hugging_face():
    """Its classes are in another order than the model's."""
    features = {"img": datasets.Image(), "kind": datasets.ClassLabel(names=list(CLASSES[::-1]))}
    columns = {"img": [png(image) for image in IMAGES], "kind": 2 - LABELS}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def transformed(batch):
    return {"pixel_values": [TRANSFORM(image) for image in batch["img"]], "label": batch["kind"]}


FORMS = {
    "arrays": lambda: (IMAGES, LABELS),
    "tensors": lambda: (TENSORS, torch.tensor(LABELS)),
    "one-hot": lambda: (IMAGES, np.eye(3)[LABELS]),
    "lists": lambda: ([Image.fromarray(image) for image in IMAGES], NAMES),
    "shuffled column": lambda: (IMAGES, pd.Series(NAMES, index=range(59, -1, -1))),
    "TensorDataset": lambda: TensorDataset(TENSORS, torch.tensor(LABELS)),
    "dicts": lambda: [{"image": x, "label": y} for x, y in zip(IMAGES, LABELS, strict=True)],
    "Dataset": Stripes,
    "joined": lambda: ConcatDataset(
        [Subset(Stripes(), range(25)), Subset(Stripes(), range(25, 60))]
    ),
    "Hugging Face": hugging_face,
    "formatted": lambda: hugging_face().with_format("torch"),
    "transformed": lambda: hugging_face().with_transform(transformed),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels_and_labels(form, tiny_bundle, tmp_path):
    data = FORMS[form]()
    dataset = open_data(data, "data")
    np.testing.assert_array_equal([decode_image(item) for item in dataset.items()], IMAGES)
    np.testing.assert_array_equal(class_indices(dataset, ClassList(CLASSES)), LABELS)
    score(tiny_bundle, data, out=tmp_path / "a.jsonl")
    rows = map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())
    assert [row["class_index"] for row in rows] == toy_logits(IMAGES).argmax(axis=1).tolist()


def test_a_module_and_an_image_folder_give_a_bundle_with_the_modules_answers(tmp_path, caplog):
    for at, (image, name) in enumerate(zip(IMAGES, NAMES, strict=True)):
        (tmp_path / "images" / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / name / f"{at}.png").write_bytes(png(image))
    (tmp_path / "images" / "across" / "0-damaged.png").write_bytes(b"\x89PNG")
    transform = transforms.Compose([transforms.Resize(14), transforms.CenterCrop(12), TRANSFORM])
    folder = ImageFolder(tmp_path / "images", transform)
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(400, 3)
    )
    pixels = torch.stack([folder[at][0] for at in range(1, 61)])
    optimiser = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(20):
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(pixels), torch.tensor(folder.targets[1:])).backward()
        optimiser.step()
    parts = Subset(folder, range(0, 61, 2)), Subset(folder, range(1, 61, 2))
    manifest = fit(module, *parts, out=tmp_path / "bundle", shift_aware=False)

    assert manifest.classes == CLASSES
    assert "0-damaged.png" in caplog.text
    assert folder.transform is transform
    assert module.training
    with torch.no_grad():
        wanted = module.eval()(pixels).softmax(1)
    paths = [path for path, _ in folder.samples[1:]]
    results = Predictor.load(tmp_path / "bundle").predict_batch(paths)
    assert [result["class_index"] for result in results] == wanted.argmax(1).tolist()
    confidence = [result["map_confidence"] for result in results]
    np.testing.assert_allclose(confidence, wanted.amax(1), atol=1e-5)


def test_data_that_changed_in_place_is_not_served_from_the_cache(tmp_path, caplog):
    caplog.set_level(logging.INFO, "laplace_serve")
    model, images = write_toy(tmp_path)["model"], IMAGES.copy()
    val = Stripes(images)

    def fitted(cache="cache"):
        caplog.clear()
        options = {"out": tmp_path / "bundle", "cache": tmp_path / cache, "shift_aware": False}
        return fit(model, toy_images(60, 1), val, **options).version

    first = fitted()
    assert fitted() == first
    assert "val (Stripes): 60 of 60 images are cached" in caplog.text
    images[41, 7, 7] ^= 128
    assert fitted() == fitted("another cache") != first


def test_evaluate_and_recalibrate_give_what_they_give_for_a_file(tiny_bundle, tmp_path):
    np.savez(file := tmp_path / "data.npz", images=IMAGES, labels=LABELS)
    wanted = evaluate(tiny_bundle, file, out=tmp_path / "a")
    metrics = evaluate(tiny_bundle, hugging_face(), out=tmp_path / "b", ood={"dark": IMAGES // 8})
    assert metrics["methods"] == wanted["methods"] is not None
    assert list(metrics["ood"]) == ["dark"]
    assert set(metrics) == set(Evaluation.__annotations__)
    in_memory = recalibrate(tiny_bundle, Stripes(), out=tmp_path / "c").manifest
    assert in_memory.version == recalibrate(tiny_bundle, file, out=tmp_path / "d").manifest.version


@pytest.mark.parametrize("job", [evaluate, score, recalibrate])
def test_a_transform_that_is_not_the_bundles_is_not_passed_over(job, tiny_bundle, tmp_path):
    with pytest.raises(LaplaceServeError, match="does not do what serving will"):
        job(tiny_bundle, Stripes(transform=transforms.ToTensor()), out=tmp_path / "out.csv")


class SizedStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(IMAGES)

    def __len__(self):
        return len(IMAGES)


class Noisy(Stripes):
    def __getitem__(self, index):
        return np.random.default_rng().permutation(self.images[index]), 0


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: TensorDataset(TENSORS / 255, torch.tensor(LABELS)), "normalised twice"),
        (lambda: (IMAGES / 255, LABELS), "normalised twice"),
        (lambda: (IMAGES, LABELS[1:]), "60 images and 59 labels"),
        (lambda: (IMAGES, LABELS + 0.5), "row 0: the label .* does not name one class"),
        (lambda: (IMAGES[0], LABELS), r"images\[None\]"),
        (lambda: ("train", "val"), "a pair of str and str"),
        (lambda: (IMAGES[:0], LABELS[:0]), "is empty"),
        (lambda: DataLoader(Stripes()), r"\(DataLoader\).*give its \.dataset"),
        (lambda: datasets.DatasetDict(train=hugging_face()), r"\(DatasetDict\).*one split"),
        (lambda: hugging_face().to_iterable_dataset(), r"\(IterableDataset\).*of a stream a list"),
        (SizedStream, "of a stream a list"),
        (lambda: hugging_face().remove_columns("img"), "one column of images"),
        (lambda: Stripes(labels=[]), "IndexError"),
        (Noisy, "another image each time"),
        (lambda: None, "Give a path, a torch Dataset"),
    ],
)
def test_data_that_cannot_be_used_is_explained(data, message, tmp_path):
    with pytest.raises(LaplaceServeError, match=message):
        fit(nn.Identity(), data(), out=tmp_path / "bundle")


def test_a_gap_in_a_column_of_names_is_no_class():
    data = open_data((IMAGES[:3], pd.Series([np.nan, "cat", None])), "data")
    assert data.labels == [None, "cat", None]


def test_ray_is_refused_for_data_in_memory():
    with pytest.raises(LaplaceServeError, match="leave ray= out"):
        open_data((IMAGES, LABELS), "data", ray=True)


def test_a_data_set_may_reuse_one_object_for_its_images_and_labels():
    class Refilled(torch.utils.data.Dataset):
        image, label = np.empty_like(IMAGES[0]), torch.tensor(0)

        def __len__(self):
            return len(IMAGES)

        def __getitem__(self, index):
            self.image[:] = IMAGES[index]
            return self.image, self.label.fill_(LABELS[index])

    data = MemoryDataset(Refilled(), "data")
    data.read_labels()
    assert np.array_equal(list(data.items()), IMAGES)
    assert class_indices(data, ClassList(CLASSES)).tolist() == LABELS.tolist()
