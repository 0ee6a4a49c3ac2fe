"""A bundle gives the answers of the user's own code, or `fit` says how they differ."""

import json

import albumentations as steps
import cv2
import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as tv
from torchvision.datasets import ImageFolder
from transformers import ResNetConfig

from laplace_serve.calibration_jobs import fit
from laplace_serve.models import LaplaceServeError, Predictor
from support.toy import png

NAMES = ("red", "green", "blue")
PLAIN = {"size": 8, "mean": 0, "std": 1}
LABELS = np.arange(60) % 3
NOISE = np.random.default_rng(0).integers(40, 120, (60, 8, 8, 3))
IMAGES = (NOISE + 90 * np.eye(3)[LABELS][:, None, None]).astype(np.uint8)
TRUTH = [NAMES[label] for label in LABELS]
TO_TENSOR = tv.ToTensor()


def network(order=(0, 1, 2), bias=0, **config):
    """Output i answers channel order[i]."""
    module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    weights = {
        "weight": 12 * torch.eye(3)[list(order)],
        "bias": torch.zeros(3) + torch.tensor(bias),
    }
    module[2].load_state_dict(weights)
    if config:
        module.config = ResNetConfig(id2label=dict(enumerate(NAMES)), **config)
    return module


class Colours(torch.utils.data.Dataset):
    classes = NAMES

    def __init__(self, transform=TO_TENSOR, item=lambda x, y: (x, y), load=lambda x: x):
        self.images, self.transform, self.item, self.load = IMAGES, transform, item, load

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, at):
        return self.item(self.transform(Image.fromarray(self.load(IMAGES[at]))), LABELS[at])


class Backwards(Colours):
    classes = NAMES[::-1]

    def __init__(self):
        super().__init__(item=lambda x, y: (x, 2 - y))


class Wrapper(torch.utils.data.Dataset):
    def __init__(self, inner, relabel=int):
        self.inner, self.transform, self.relabel = inner, TO_TENSOR, relabel

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, at):
        image, label = self.inner[at]
        return self.transform(image), self.relabel(label)


class Listed(Colours):
    def __init__(self, root, load, transform=TO_TENSOR):
        self.root, self.load, self.transform = root, load, transform

    def __getitem__(self, at):
        path = f"{self.root}/{TRUTH[at]}/{at}.png"
        return self.transform(self.load(path)), LABELS[at]


class Shuffled(Colours):
    def __getitem__(self, at):
        return super().__getitem__(59 - at)


def relabelled(root, **updated):
    data = ImageFolder(root, TO_TENSOR)
    data.samples = [(path, 2 - label) for path, label in data.samples]
    vars(data).update(updated)
    return data


class Ordered(ImageFolder):
    def find_classes(self, directory):
        return sorted(NAMES), {name: at for at, name in enumerate(NAMES)}


def bgr(path):
    return np.asarray(Image.open(path))[..., ::-1].copy()


def folder(root, images=IMAGES):
    for at, name in enumerate(TRUTH):
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / f"{at}.png").write_bytes(png(images[at]))
    return root


def table(names=NAMES):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=list(names))}
    rows = {"image": list(map(png, IMAGES)), "label": list(map(names.index, TRUTH))}
    return datasets.Dataset.from_dict(rows, datasets.Features(features))


def renumbering(batch):
    labels = [2 - label for label in batch["label"]]
    return {"pixel_values": list(map(TO_TENSOR, batch["image"])), "label": labels}


def fitted(tmp_path, module, data, val=None, **options):
    out = tmp_path / "bundle"
    manifest = fit(module, data, val or data, out=out, shift_aware=False, **options)
    assert [result["label"] for result in Predictor.load(out).predict_batch(IMAGES)] == TRUTH
    assert manifest.validation.after.accuracy == 1


AUGMENTED = tv.Compose([tv.RandomInvert(), TO_TENSOR])
RIGHT = {
    "class_to_idx": lambda root: (network(), Ordered(root, TO_TENSOR)),
    "BGR loader": lambda root: (network(), ImageFolder(root, TO_TENSOR, loader=bgr)),
    "BGR files by a rule": lambda root: (network((2, 1, 0)), Listed(root, bgr)),
    "OpenCV": lambda root: (network((2, 1, 0)), Listed(root, cv2.imread)),
    "an order of its own": lambda _: (network(), Shuffled()),
    "relabelled samples": lambda root: (network(), relabelled(root)),
    "stale class_to_idx": lambda root: (network(), relabelled(root, classes=NAMES)),
    "target_transform": lambda root: (network(), ImageFolder(root, TO_TENSOR, lambda y: 2 - y)),
    "wrapper": lambda root: (network(), Wrapper(Subset(ImageFolder(root), range(60)), (2).__sub__)),
    "another key": lambda _: (network(), Colours(item=lambda x, y: {"img": x, "kind": y, "id": 7})),
    "val in another order": lambda _: (network(), Colours(), Backwards()),
    "parts in another order": lambda _: (network(), ConcatDataset([Colours(), Backwards()])),
    "augmented fit set": lambda _: (network(), Colours(AUGMENTED), Colours()),
    "targets from 1": lambda _: (network(), type("Own", (Colours,), {"targets": LABELS + 1})()),
    "softmax": lambda _: (network().append(nn.Softmax(1)), Colours()),
}
TABLES = {
    "id2label": lambda: (network(problem_type=None), table(NAMES[::-1])),
    "split": lambda: (network(), *torch.utils.data.random_split(table(), [30, 30])),
    "with_transform": lambda: (network(), table(NAMES[::-1]).with_transform(renumbering)),
}


@pytest.mark.parametrize("case", RIGHT)
def test_a_bundle_gives_the_names_of_the_users_code(case, tmp_path):
    fitted(tmp_path, *RIGHT[case](folder(tmp_path / "images")))


def test_opencv_on_a_path_that_cannot_be_seen_is_not_taken_for_rgb(tmp_path):
    class Inline(Listed):
        def __getitem__(self, at):
            return self.transform(cv2.imread(f"{self.root}/{TRUTH[at]}/{at}.png")), LABELS[at]

    with pytest.raises(LaplaceServeError, match="put the file's path in a variable"):
        fitted(tmp_path, network((2, 1, 0)), Inline(folder(tmp_path / "images"), None))


@pytest.mark.parametrize("case", TABLES)
def test_a_table_keeps_its_names(case, tmp_path):
    fitted(tmp_path, *TABLES[case](), **PLAIN)


def test_a_loader_may_scale_the_pixels_itself(tmp_path):
    data = Listed(
        folder(tmp_path / "images"), lambda x: TO_TENSOR(Image.open(x)), tv.Normalize(0.3, 0.5)
    )
    fitted(tmp_path, network(), data, size=8, mean=0.3, std=0.5)


def test_albumentations_are_read(tmp_path):
    class Keyword(Colours):
        def __getitem__(self, at):
            return self.transform(image=IMAGES[at])["image"], LABELS[at]

    usual = [steps.Normalize(0.4, 0.2), steps.ToTensorV2()]
    data = Keyword(steps.Compose([steps.HorizontalFlip(), *usual]))
    # An odd margin is rounded down.
    for resize in ([steps.Resize(6, 5)], [steps.SmallestMaxSize(7), steps.CenterCrop(4, 4)]):
        fitted(tmp_path, network(), data, Keyword(steps.Compose([*resize, *usual])))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Colours(load=lambda x: 255 - x), "change the image outside its transform"),
        (Colours(item=lambda x, y: (2 * x, y)), "pixels differ by"),
        (Colours(tv.Compose([TO_TENSOR, torch.sqrt])), "uses the function sqrt"),
        (Colours(item=lambda x, y: (x.flip(2), y)), "pixels differ by"),
        (Colours(AUGMENTED), "random step RandomInvert"),
    ],
)
def test_other_pixels_than_servings_are_refused(data, message, tmp_path):
    with pytest.raises(LaplaceServeError, match=message):
        fitted(tmp_path, network(), data)


def test_dropped_transparency_is_refused_with_a_remedy_that_works(tmp_path):
    root = folder(tmp_path / "images", np.pad(IMAGES, [(0, 0)] * 3 + [(0, 1)]))
    for options in ({}, {"preprocess": TO_TENSOR}):
        with pytest.raises(LaplaceServeError, match=r"transparency.*\(images or paths, labels\)"):
            fitted(tmp_path, network((2, 1, 0)), ImageFolder(root, TO_TENSOR), **options)
    fitted(tmp_path, network(), (IMAGES, LABELS), classes=NAMES, preprocess=TO_TENSOR)


@pytest.mark.parametrize("kind", ["transparent", "turned"])
def test_one_file_that_the_loader_treats_differently_is_found(kind, tmp_path):
    data = ImageFolder(folder(tmp_path / "images"), TO_TENSOR)
    image, exif = Image.fromarray(IMAGES[2]), Image.Exif()
    if kind == "turned":
        exif[0x0112] = 6
    else:
        image.putalpha(0)
    image.save(data.samples[1][0], exif=exif)
    with pytest.raises(LaplaceServeError, match="EXIF orientation or transparency"):
        fitted(tmp_path, network((2, 1, 0)), data)


def test_a_branch_that_moves_the_logits_a_little_is_refused(tmp_path):
    class Branching(nn.Module):
        def forward(self, x):
            is_coloured = x.mean((2, 3)).std(1).min() > 0.15
            return x * 1.05 if is_coloured else x

    with pytest.raises(LaplaceServeError, match=r"logits differ.*branches"):
        fitted(tmp_path, nn.Sequential(Branching(), *network()), Colours())


def test_swapped_channels_are_refused_with_a_remedy_that_works(tmp_path):
    data = ImageFolder(folder(tmp_path / "images"), TO_TENSOR, loader=bgr)
    with pytest.raises(LaplaceServeError, match="red and blue are swapped"):
        fitted(tmp_path, network(), data, preprocess=TO_TENSOR)
    (file := tmp_path / "settings.json").write_text(json.dumps(PLAIN | {"channels": "bgr"}))
    fitted(tmp_path, network(), data, preprocess=file)


def test_a_few_changed_pixels_that_move_the_logits_are_refused(tmp_path):
    def marked(image, label):
        image[0, 0, 0] = image[0, 0, 0] + 0.4
        return image, label

    module = nn.Sequential(nn.AdaptiveMaxPool2d(1), *network()[1:])
    with pytest.raises(LaplaceServeError, match="logits differ"):
        fitted(tmp_path, module, Colours(item=marked), preprocess=TO_TENSOR)


def test_preprocess_stands_for_the_function_of_a_table(tmp_path):
    data = table(NAMES[::-1]).with_transform(renumbering)
    fitted(tmp_path, network(), data, preprocess=TO_TENSOR)


def test_a_model_with_several_labels_an_image_is_refused(tmp_path):
    with pytest.raises(LaplaceServeError, match="multi-label"):
        fitted(tmp_path, network(problem_type="multi_label_classification"), Colours())


@pytest.mark.parametrize(
    ("module", "labels", "cause"),
    [
        (network(), (LABELS + 1) % 3, "100% if the labels are renumbered: 'red' is output 2"),
        (network(bias=(6, 0, 0)), LABELS, "100% with --mean 0.485"),
        (network(), np.arange(60) // 20, "swapped channels, .* untrained weights"),
    ],
)
def test_accuracy_near_chance_stops_the_fit_with_its_cause(module, labels, cause, tmp_path):
    with pytest.raises(LaplaceServeError, match=f"near chance.*{cause}"):
        fitted(tmp_path, module, (IMAGES, labels), classes=NAMES, **PLAIN)
    assert not (tmp_path / "bundle").exists()


HONEST = {
    "small": (0, np.arange(21), 0.4),
    "weak": (0, np.arange(1200) % 60, 0.9),
    "one class": (0, np.arange(0, 60, 3), 0),
    "never answers a rare class": ((9, 0, 0), np.r_[0:60:3, 0:60:3, 1, 2], 0),
}


@pytest.mark.parametrize("case", HONEST)
def test_an_honest_validation_set_is_fitted(case, tmp_path):
    bias, rows, redrawn = HONEST[case]
    rng = np.random.default_rng(0)
    labels = np.where(
        rng.random(len(rows)) < redrawn, rng.integers(3, size=len(rows)), LABELS[rows]
    )
    options = PLAIN | {"out": tmp_path / "bundle", "shift_aware": False, "classes": NAMES}
    manifest = fit(network(bias=bias), (IMAGES, LABELS), (IMAGES[rows], labels), **options)
    assert manifest.validation.images == len(rows)
