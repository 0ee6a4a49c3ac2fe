"""A model's own class names, against those that the user or an earlier bundle gives."""

import logging

import numpy as np
import pytest

from laplace_serve.calibration_jobs import fit
from laplace_serve.calibration_jobs.data import ClassList
from laplace_serve.calibration_jobs.options import settle_classes
from laplace_serve.calibration_jobs.sources.imagenet import imagenet_classes
from laplace_serve.models.errors import DataError
from support.toy import CLASSES, write_toy

FACTORY = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.head = nn.Linear(3, 16), nn.Linear(3, 3)

    def forward(self, pixels):
        features = pixels.mean((2, 3))
        return self.project(features), self.head(features)
"""


def settle(given, own):
    given, own = (each if isinstance(each, ClassList) else ClassList(each) for each in (given, own))
    return settle_classes(given, None, own, len(own.names), [])


def test_fit_takes_a_checkpoints_names_and_holds_other_lists_to_them(tmp_path, saved, tiny_bundle):
    (tmp_path / "net.py").write_text(FACTORY)
    own = {}
    exec(FACTORY, own)
    weights = {"state_dict": own["Net"]().state_dict()}
    arguments = write_toy(tmp_path) | {"model": f"{tmp_path}/net.py:Net", "shift_aware": False}
    arguments["out"] = tmp_path / "bundle"
    # With no names anywhere, the data's labels still show which output is the logits.
    for name in ("data", "val"):
        with np.load(arguments[name]) as data:
            np.savez(tmp_path / f"bare-{name}.npz", images=data["images"], labels=data["labels"])
    bare = {name: tmp_path / f"bare-{name}.npz" for name in ("data", "val")}
    assert fit(**arguments | bare, weights=saved(weights)).classes == ("0", "1", "2")

    order = {name: at for at, name in enumerate(CLASSES[::-1])}
    arguments["weights"] = saved(weights | {"class_to_idx": order})
    assert fit(**arguments).classes == CLASSES[::-1]
    with pytest.raises(DataError, match=r"--classes has 'across' as output 0.*as output 2"):
        fit(**arguments, classes=CLASSES)
    with pytest.raises(DataError, match=r"--like has 'across' as output 0.*Give --classes"):
        fit(**arguments, like=tiny_bundle)


@pytest.mark.parametrize(
    ("given", "own"),
    [
        (("Sea lion", "cat"), ("cat", "sea_lion")),
        (("kitten", "cat", "fox"), ("cat", "dog", "fox")),
        (("1", "2", "10"), ("1", "10", "2")),
        (ClassList(("a", "b"), ("n02", "n01")), ("n01", "n02")),
    ],
)
def test_a_name_cannot_move_to_another_output(given, own):
    with pytest.raises(DataError, match="the model's own list"):
        settle(given, own)


@pytest.mark.parametrize(
    ("given", "own"),
    [
        (("Katze", "Hund"), ("cat", "dog")),
        (("dog", "dog", "fox"), ("puppy", "dog", "fox")),
        (("1", "2", "3"), ("0", "1", "2")),
    ],
)
def test_classes_may_be_renamed_and_that_is_said(given, own, caplog):
    with caplog.at_level(logging.INFO, "laplace_serve"):
        assert settle(given, own).names == given
    assert f"{own[0]!r} becomes {given[0]!r}" in caplog.text


def test_imagenet_may_go_by_its_other_synonyms():
    own = imagenet_classes()
    given = tuple((name, *more)[-2:][0] for name, more in zip(own.names, own.aliases, strict=True))
    assert settle(given, own).names == given
