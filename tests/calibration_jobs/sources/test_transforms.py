import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from laplace_serve.calibration_jobs.data.load import open_data
from laplace_serve.calibration_jobs.sources.transforms import check_own_transforms, read_transforms
from laplace_serve.models import LaplaceServeError
from laplace_serve.models.images.preprocessing import build_preprocessing

PHOTOS = [
    Image.fromarray(load_sample_image("china.jpg")[::2, ::2]),
    Image.fromarray(load_sample_image("flower.jpg")[::3, ::5]),
]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FLOATS = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
SCALED = v2.ToDtype(torch.float32, scale=True)
BICUBIC = v1.InterpolationMode.BICUBIC


class Photos(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = v1.Compose(transform) if isinstance(transform, list) else transform

    def __len__(self):
        return len(PHOTOS)

    def __getitem__(self, index):
        return self.transform(PHOTOS[index]), index


def read(dataset, preprocess=None):
    transforms = read_transforms(preprocess, [open_data(dataset, "data")])
    preprocessing = build_preprocessing(transforms.settings)
    transforms.check(preprocessing)
    return preprocessing


@pytest.mark.parametrize(
    ("transform", "described"),
    [
        (
            [v1.Resize(40), v1.CenterCrop(32), *FLOATS],
            "shorter side to 40 (bilinear), centre crop 32x32, RGB, mean 0.485,0.456,0.406",
        ),
        ([v1.Resize((24, 32), BICUBIC), v1.ToTensor()], "stretch to 24x32 (bicubic), RGB, mean 0,"),
        ([v1.Resize((24, 32), Image.NEAREST), v1.ToTensor()], "(nearest)"),
        ([v1.ToTensor(), v1.Resize((32, 32), antialias=False)], "(opencv-bilinear)"),
        ([*FLOATS, v1.Resize((32, 32), BICUBIC)], "(bicubic)"),
        (
            [v1.Resize((32, 32)), v1.Grayscale(), v1.ToTensor(), v1.Normalize(0.5, 0.2)],
            "gray, mean 0.5, std 0.2",
        ),
        (
            v2.Compose(
                [v2.ToImage(), v2.Resize(40), v2.CenterCrop(32), SCALED, v2.Normalize(MEAN, STD)]
            ),
            "shorter side to 40 (bilinear), centre crop 32x32, RGB, mean 0.485",
        ),
        (
            [
                v2.Resize((32, 32)),
                v2.ToImage(),
                v2.ToDtype(torch.float32),
                v2.Normalize([51], [102]),
            ],
            "mean 0.2, std 0.4",
        ),
        (
            timm.data.create_transform(32, interpolation="bicubic", crop_pct=0.9),
            "shorter side to 35 (bicubic), centre crop 32x32, RGB, mean 0.485,0.456,0.406",
        ),
        (timm.data.create_transform(32, crop_mode="squash"), "resize to 36x36"),
        (ResNet18_Weights.DEFAULT.transforms(), "shorter side to 256 (bilinear), centre crop 224"),
    ],
)
def test_a_transform_gives_the_same_input_as_serving(transform, described):
    dataset = Photos(transform)
    preprocessing = read(dataset)
    assert described in preprocessing.describe()
    assert read((PHOTOS, None), dataset.transform) == preprocessing
    for index, photo in enumerate(PHOTOS):
        assert np.abs(preprocessing.prepare(photo) - dataset[index][0].numpy()).mean() < 0.02


def test_preprocess_may_take_tensors_alone():
    transform = torch.nn.Sequential(v1.ConvertImageDtype(torch.float32), v1.Resize((8, 8)))
    assert read((PHOTOS, None), transform).std == (1,)


class Resize(v1.Resize):
    """Its name is that of a known step."""


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ([v1.Resize((8, 8)), v1.RandomHorizontalFlip(1e-9), *FLOATS], "step RandomHorizontalFlip"),
        (timm.data.create_transform(32, is_training=True), "step RandomResizedCropAndInterp"),
        ([v2.ColorJitter(0.1), *FLOATS], "random step ColorJitter"),
        ([v1.Resize((8, 8)), v1.Pad(2), *FLOATS], "uses Pad, which serving cannot"),
        ([v1.Resize((8, 8)), v1.Lambda(lambda image: image.rotate(90)), *FLOATS], "uses Lambda"),
        ([Resize((8, 8), Image.NEAREST), *FLOATS], r"uses \S+\.Resize"),
        (timm.data.create_transform(32, crop_mode="border"), "ResizeKeepRatio and CenterCropOrPad"),
        ([v1.CenterCrop(32), v1.Resize(8), *FLOATS], "CenterCrop with no Resize"),
        ([v1.Resize(32), *FLOATS], r"Resize\(32\) with no CenterCrop"),
        ([v1.Resize(32), v1.Resize((8, 8)), *FLOATS], "a second Resize"),
        ([v1.Resize(32, max_size=40), v1.CenterCrop(8), *FLOATS], "max_size"),
        ([v1.Resize((8, 8)), v1.Grayscale(3), *FLOATS], "uses Grayscale"),
        (FLOATS, "does not do what serving will.*of shape"),
        ([v1.Resize(40), v1.CenterCrop(8), v1.CenterCrop(32), *FLOATS], "pixels differ by"),
    ],
)
def test_what_serving_cannot_repeat_is_refused_by_name(transform, message):
    dataset = Photos(transform)
    with pytest.raises(LaplaceServeError, match=message):
        read(dataset)
    with pytest.raises(LaplaceServeError, match=message):
        read((PHOTOS, None), dataset.transform)


def test_preprocess_takes_the_place_of_a_training_transform():
    training = Photos([v1.RandomResizedCrop(8), *FLOATS])
    assert read(training, v1.Compose([v1.Resize((8, 8)), *FLOATS])).mean == MEAN


def test_a_change_after_the_transform_is_found_on_the_images():
    class Swapped(Photos):
        def __getitem__(self, index):
            image = self.transform(PHOTOS[index])
            return image.flip(0) if torch.is_tensor(image) else image, index

    with pytest.raises(LaplaceServeError, match="pixels differ by"):
        read(Swapped([v1.Resize((8, 8)), *FLOATS]))


def test_a_bundle_takes_any_transform_that_equals_its_own_and_no_other():
    steps = [v1.Resize((32, 32)), *FLOATS]
    preprocessing = read(Photos(steps))

    def check(step):
        check_own_transforms(preprocessing, [open_data(Photos([step, *steps]), "data")])

    check(v1.Lambda(lambda image: image.convert("RGB")))
    with pytest.raises(LaplaceServeError, match=r"pixels differ.*uses Pad"):
        check(v1.Pad(20))
    with pytest.raises(LaplaceServeError, match="random step RandomInvert"):
        check(v1.RandomInvert(1e-9))
