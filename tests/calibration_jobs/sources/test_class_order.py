"""A model's own class names, against those that the user or an earlier bundle gives."""

import logging

import numpy as np
import pytest
import torch

from laplace_serve.calibration_jobs import fit
from laplace_serve.calibration_jobs.data.class_lists import ClassList, read_class_list
from laplace_serve.calibration_jobs.fitting.settings import resolve_classes
from laplace_serve.calibration_jobs.sources.class_names import imagenet_classes
from laplace_serve.models.base.errors import DataError, ModelError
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
    return resolve_classes(given, None, own, len(own.names), [])


def test_fit_takes_a_checkpoints_names_and_holds_other_lists_to_them(tmp_path, saved, tiny_bundle):
    (tmp_path / "net.py").write_text(FACTORY)
    own = {}
    exec(FACTORY, own)
    weights = {"state_dict": (net := own["Net"]()).state_dict()}
    net.head.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    images = np.random.default_rng(0).integers(256, size=(200, 16, 16, 3), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", images=images, labels=images.mean((1, 2)).argmax(1))
    arguments = write_toy(tmp_path) | {"model": f"{tmp_path}/net.py:Net", "shift_aware": False}
    arguments |= {"out": tmp_path / "bundle"} | dict.fromkeys(
        ["data", "val"], tmp_path / "data.npz"
    )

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
        (("sea-lion", "cafe\u0301"), ("café", "sea lion")),
        (("kitten", "cat", "fox"), ("cat", "dog", "fox")),
        (("1", "2", "10"), ("1", "10", "2")),
        (ClassList(("a", "b"), ("7", "5")), ("5", "9")),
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


@pytest.mark.parametrize("text", ['{"1": "a", "2": "b", "3": "c"}', "id,name\n3,c\n2,b\n1,a\n"])
def test_a_list_is_matched_by_id_to_a_model_with_numbers_for_names(tmp_path, text):
    (tmp_path / "list").write_text(text)
    settled = settle(read_class_list(tmp_path / "list"), ("1", "3", "2"))
    assert settled == ClassList(("a", "c", "b"), ("1", "3", "2"))


def test_numbers_from_zero_may_be_ids_or_outputs_and_are_refused(tmp_path):
    (tmp_path / "list").write_text('{"0": "a", "1": "b", "2": "c"}')
    with pytest.raises(DataError, match="may mean either"):
        settle(read_class_list(tmp_path / "list"), ("0", "2", "1"))
    assert settle(("a", "b", "c"), ("0", "2", "1")).names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("width", "rows", "fault"),
    [(3, [0, 1, 2], None), (3, [1, 2, 0], "near chance"), (16, [0, 8, 9], "mostly answers")],
)
def test_the_first_of_two_heads_is_held_to_the_labels(tmp_path, saved, width, rows, fault):
    code, own = FACTORY.replace("16", str(width)), {}
    (tmp_path / "net.py").write_text(code)
    exec(code, own)
    weights = {key: 0 * value for key, value in own["Net"]().state_dict().items()}
    # Each tells which channel is the strongest.
    weights["project.weight"][rows] = weights["head.weight"] = torch.eye(3)
    images = np.random.default_rng(0).integers(256, size=(400, 4, 4, 3), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", images=images, labels=images.mean((1, 2)).argmax(1))
    arguments = {"model": f"{tmp_path}/net.py:Net", "data": tmp_path / "data.npz", "size": 4}
    arguments |= {"mean": 0, "std": 1, "shift_aware": False, "out": tmp_path / "bundle"}
    arguments["val"] = arguments["data"]
    if fault is None:
        assert fit(**arguments, weights=saved(weights)).classes == ("0", "1", "2")
    else:
        with pytest.raises(ModelError, match=f"{fault}.*Return only the logits"):
            fit(**arguments, weights=saved(weights))
        assert not arguments["out"].exists()
