from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laplace_serve.calibration_jobs.data.class_lists import ClassList, read_class_list
from laplace_serve.calibration_jobs.data.files import FileDataset
from laplace_serve.calibration_jobs.data.labels import class_indices, classes_from_data
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.models.base.errors import DataError

CLASSES = ClassList(
    names=("tench, Tinca tinca", "crane", "crane", "Cardigan", "cardigan", "café table"),
    ids=tuple(f"n0000000{at}" for at in range(6)),
    aliases=((), ("crane bird",), (), (), (), ("bistro table",)),
)


def labelled(*labels):
    names = [f"{at}.png" for at in range(len(labels))]
    return FileDataset(Path("data.csv"), names, names, labels, lines=range(2, len(labels) + 2))


@pytest.mark.parametrize(
    ("label", "index"),
    [
        ("Cardigan", 3),
        ("cardigan", 4),
        ("CAFE\u0301_Table", 5),
        ("café-table", 5),
        ("tench", 0),
        ("Tinca tinca", 0),
        ("crane_bird", 1),
        ("n00000002", 2),
        ("n00000002-crane", 2),
        ("02", 2),
        ("2.0", 2),
        (None, -1),
    ],
)
def test_a_label_finds_its_class(label, index):
    assert class_indices(labelled(label), CLASSES).tolist() == [index]


@given(st.permutations(["ant", "bee", "cow", "doe"]), st.lists(st.integers(0, 3), min_size=1))
def test_absent_classes_shift_nothing(names, indices):
    data = labelled(*(names[index] for index in indices))
    assert class_indices(data, ClassList(tuple(names))).tolist() == indices


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["tench", "crane"], r"line 3.*'crane' fits the classes 1 \(n00000001\) and 2"),
        (["tench, cardigan"], "labels name none of the model's classes"),
        (["café table, cardigan"], "labels name none of the model's classes"),
        (["CARDIGAN"], "fits the classes 3"),
        (["tench", "tensh"], "line 3: 1 of 2.*did you mean 'tench, Tinca tinca'.*--classes FILE"),
        (["1", "oops", "2"], "line 3.*classes: 'oops'"),
        (["1", "6"], "count from 1"),
        (["0", "9"], "0 to 5. Check that the data belongs"),
    ],
)
def test_doubtful_labels_stop_with_the_place_and_the_remedy(labels, cause):
    with pytest.raises(DataError, match=cause):
        class_indices(labelled(*labels), CLASSES)


def test_numbers_that_read_two_ways_stop_until_ids_settle_it():
    names = ("1", "2", "3")
    assert class_indices(labelled("1", "3"), ClassList(names)).tolist() == [0, 2]
    assert class_indices(labelled("0", "2"), ClassList(names)).tolist() == [0, 2]
    with pytest.raises(DataError, match="name of class 0, but also the index"):
        class_indices(labelled("1", "2"), ClassList(names))
    assert class_indices(labelled("1", "2"), ClassList(names, names)).tolist() == [0, 1]


def test_signs_keep_grades_apart():
    assert class_indices(labelled("a-", "a"), ClassList(("A", "A-", "A+"))).tolist() == [1, 0]


def test_names_are_pooled_and_sorted_as_image_folder_does():
    classes, assumed = classes_from_data([labelled("dog", "cat"), labelled("Zebra", None)], 3)
    assert classes.names == ("Zebra", "cat", "dog")
    assert "0 = Zebra" in assumed


def test_too_few_names_or_none_give_no_classes():
    assert classes_from_data([labelled("dog", "cat")], 3) is None
    assert classes_from_data([labelled(None)], 3) is None


def test_numbers_in_range_are_indices():
    assert classes_from_data([labelled("2", "0")], 4)[0].names == ("0", "1", "2", "3")


def test_numbers_from_one_map_alike_in_a_set_that_lacks_the_last():
    classes, _ = classes_from_data([labelled("1", "2", "3")], 3)
    assert class_indices(labelled("1", "2"), classes).tolist() == [0, 1]


def test_numbered_folders_warn_of_image_folders_order():
    folders = FileDataset(Path("data"), ["2/a", "10/b"], ["2/a", "10/b"], ["2", "10"])
    assert "10 before 2" in classes_from_data([folders], 11)[1]


def test_an_npz_lends_its_classes_in_its_own_order(tmp_path):
    images = np.zeros((1, 2, 2), np.uint8)
    np.savez(tmp_path / "a.npz", images=images, labels=[0], classes=["dog", "cat"])
    assert classes_from_data([open_dataset(tmp_path / "a.npz")], 2)[0].names == ("dog", "cat")


def test_real_wordnet_folders_map_to_imagenet(real_data):
    classes = read_class_list(real_data / "photos/imagenet-classes.tsv")
    train, val = (open_dataset(real_data / "photos" / split) for split in ("train", "val"))
    assert class_indices(train, classes).tolist() == list(range(1000))
    assert [classes.ids[index] for index in class_indices(val, classes)] == list(val.labels)
