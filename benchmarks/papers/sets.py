"""The images of each experiment: the small sets at hand, or the full ones from torchvision."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from laplace_serve.models.base.backbone import Ints
from laplace_serve.models.base.errors import DataError

from .runs import Options

_VALIDATION_IMAGES = 5000


@dataclass(frozen=True)
class Sets:
    train: Path
    val: Path  # for Cooling, the temperature and the prior
    test_images: np.ndarray
    test_labels: Ints


def mnist(options: Options, folder: Path) -> Sets:
    return _split(_small(options, "mnist-train"), _small(options, "mnist-test"), folder)


def mnist_outliers(options: Options) -> dict[str, np.ndarray]:
    outliers = {"notMNIST": _small(options, "notmnist")["images"]}
    if not options.full:
        return outliers | {"Fashion-MNIST": _small(options, "fashion-mnist")["images"]}
    letters = _download(options, "EMNIST", split="letters", train=False).data.numpy()
    fashion = _download(options, "FashionMNIST", train=False).data.numpy()
    # EMNIST is stored with its rows and columns swapped.
    return outliers | {"EMNIST": letters.transpose(0, 2, 1), "Fashion-MNIST": fashion}


def cifar(options: Options, folder: Path) -> Sets:
    if options.full:
        parts = (_download(options, "CIFAR10", train=train) for train in (True, False))
        arrays = ({"images": part.data, "labels": np.array(part.targets)} for part in parts)
        return _split(*arrays, folder)
    test, small = _small(options, "cifar10-test"), options.data / "small"
    paths = (small / f"cifar10-{part}.npz" for part in ("train", "val"))
    return Sets(*paths, test["images"], test["labels"])


def cifar_outliers(options: Options) -> dict[str, np.ndarray]:
    if not options.full:
        files = {"textures": "textures", "rooms": "rooms", "CIFAR-100": "cifar100"}
        return {title: _small(options, name)["images"] for title, name in files.items()}
    from torchvision import datasets

    house_numbers = _download(options, "SVHN", split="test").data.transpose(0, 2, 3, 1)
    lsun = options.data / "lsun"
    if not (lsun / "classroom_val_lmdb").is_dir():
        raise DataError(
            f"torchvision cannot download LSUN. Unpack its classroom_val_lmdb into {lsun}, "
            "and run: pip install lmdb"
        )
    rooms = [image.resize((32, 32)) for image, _ in datasets.LSUN(lsun, ["classroom_val"])]
    return {"SVHN": house_numbers, "LSUN classrooms": np.stack(rooms)}


def _small(options: Options, name: str) -> dict[str, np.ndarray]:
    path = options.data / "small" / f"{name}.npz"
    if not path.is_file():
        raise DataError(
            f"There is no {path}. benchmarks/README.md#real-data lists what the folder holds."
        )
    with np.load(path) as arrays:
        return dict(arrays)


def _download(options: Options, name: str, **choice: Any) -> Any:
    from torchvision import datasets

    root = options.out / "downloads"
    try:
        return getattr(datasets, name)(root, download=True, **choice)
    except (OSError, RuntimeError) as error:
        raise DataError(
            f"torchvision could not fetch {name} ({error}). Check the connection, or copy its "
            f"files into {root}."
        ) from None


def _split(train: Mapping[str, np.ndarray], test: Mapping[str, np.ndarray], folder: Path) -> Sets:
    """Validation images come out of the training set, so the test set chooses nothing."""
    order = np.random.default_rng(0).permutation(len(train["labels"]))
    count = min(_VALIDATION_IMAGES, len(order) // 4)
    paths = folder / "train.npz", folder / "val.npz"
    for path, rows in zip(paths, (order[count:], order[:count]), strict=True):
        np.savez(path, images=train["images"][rows], labels=train["labels"][rows])
    return Sets(*paths, test["images"], test["labels"])
