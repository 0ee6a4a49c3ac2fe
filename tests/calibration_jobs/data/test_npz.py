import contextlib
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laplace_serve.calibration_jobs.data.class_lists import ClassList
from laplace_serve.calibration_jobs.data.labels import class_indices
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.models.base.errors import DataError

IMAGES = np.arange(3 * 4 * 5, dtype=np.uint8).reshape(3, 4, 5)
PETS = ClassList(("cat", "dog", "fish"))


@pytest.fixture(scope="module")
def npz(tmp_path_factory):
    path = tmp_path_factory.mktemp("npz") / "data.npz"

    def npz(images=IMAGES, save=np.savez, **arrays):
        save(path, images=images, **arrays)
        return open_dataset(path)

    return npz


@given(
    st.sampled_from([(6, 4, 5), (6, 4, 5, 1), (6, 2, 5, 3), (6, 3, 2, 4)]),
    st.sampled_from("CF"),
    st.sampled_from([np.savez, np.savez_compressed]),
    st.integers(0, 6),
)
def test_images_come_back_from_any_start_in_any_layout(npz, shape, order, save, start):
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    data = npz(np.asarray(images, order=order), save)
    expected = images[..., 0] if shape[3:] == (1,) else images
    assert [image.tolist() for image in data.items(start)] == expected[start:].tolist()
    assert data.item(4).tolist() == expected[4].tolist()
    assert np.array_equal(list(data.items_at([1, 1, 5])), expected[[1, 1, 5]])


def test_memory_does_not_hold_the_images(npz):
    path = npz(np.zeros((400, 256, 256), np.uint8), np.savez_compressed).path
    tracemalloc.start()
    try:
        assert sum(1 for _ in open_dataset(path).items()) == 400
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "labels",
    [
        [2, 0, 1],
        [[2], [0], [1]],
        [2.0, 0.0, 1.0],
        np.asfortranarray(np.eye(3)[[2, 0, 1]]),
        ["fish", "cat", "dog"],
        [b"fish", b"cat", b"dog"],
    ],
)
def test_labels_read_alike_in_every_form(npz, labels):
    assert class_indices(npz(labels=labels), PETS).tolist() == [2, 0, 1]


def test_numbers_go_through_the_files_own_classes(npz):
    data = npz(labels=[0, 1, -1], classes=["fish", "Cat"])
    assert list(data.labels) == ["fish", "Cat", None]
    assert class_indices(data, PETS).tolist() == [2, 0, -1]


def test_numbers_are_indices_without_classes_or_for_a_model_without_names(npz):
    assert class_indices(npz(labels=[1, 2, 1]), ClassList(("1", "2", "3"))).tolist() == [1, 2, 1]
    data = npz(labels=[1, 2, 1], classes=["x", "y", "z"])
    assert class_indices(data, ClassList(("0", "1", "2"))).tolist() == [1, 2, 1]


def test_fewer_names_than_a_model_without_names_has_outputs_are_not_its_first_ones(npz):
    with pytest.raises(DataError, match="labels name none of the model's classes"):
        class_indices(npz(labels=[0, 1, 1], classes=["x", "z"]), ClassList(("0", "1", "2")))


def test_the_models_numbers_in_another_order_are_not_taken_for_its_indices(npz):
    data = npz(labels=[2, 0, 1], classes=["0", "2", "1"])
    with pytest.raises(DataError, match="0 to 2, in another order: 0, 2, 1"):
        class_indices(data, ClassList(("0", "1", "2")))
    assert class_indices(data, ClassList(("0", "2", "1"))).tolist() == [2, 0, 1]
    data = npz(labels=["1", "0", "2"])
    assert class_indices(data, ClassList(("0", "1", "2"))).tolist() == [1, 0, 2]


def test_numbers_follow_a_class_list_that_counts_from_one(npz):
    classes = ClassList(PETS.names, ids=("1", "2", "3"))
    assert class_indices(npz(labels=[3, 1, 2]), classes).tolist() == [2, 0, 1]


def test_repeated_names_are_no_obstacle_when_the_lists_agree(npz):
    names = ("crane", "cat", "crane")
    data = npz(labels=[2, 0, 1], classes=names)
    assert class_indices(data, ClassList(names)).tolist() == [2, 0, 1]


def test_minus_one_and_one_are_not_taken_for_one_class_with_gaps(npz):
    with pytest.raises(DataError, match="Number two classes 0 and 1"):
        class_indices(npz(labels=[-1, 1, 1]), ClassList(("no", "yes")))


def test_the_fingerprint_follows_the_images_but_not_the_labels(npz):
    first = npz(labels=[0, 1, 2]).fingerprint
    assert npz(labels=[2, 1, 0]).fingerprint == first
    assert npz(IMAGES[::-1].copy()).fingerprint != first


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": IMAGES / 255}, "float64, not uint8"),
        ({"images": np.zeros((2, 3, 8, 8), np.uint8)}, r"transpose\(0, 2, 3, 1\)"),
        ({"images": np.zeros((8, 8, 3), np.uint8)}, "one colour image"),
        ({"images": np.zeros((2, 784), np.uint8)}, "Reshape"),
        ({"images": IMAGES[:0]}, "empty"),
        ({"labels": [0, 1]}, "3 images, but 'labels'"),
        ({"labels": [0, 0.5, 1]}, "row 1.*does not name one class"),
        ({"labels": [[1, 0], [0, 1], [1, 1]]}, "row 2.*does not name one class"),
        ({"labels": [1, 2, 2], "classes": ["a", "b"]}, "row 1.*Count labels from 0"),
        ({"classes": np.array(["a", None])}, "pickled"),
    ],
)
def test_arrays_that_would_be_misread_are_refused(npz, arrays, cause):
    with pytest.raises(DataError, match=cause):
        npz(**arrays)


def test_other_array_names_are_listed(tmp_path):
    np.savez(tmp_path / "keras.npz", x_train=IMAGES)
    with pytest.raises(DataError, match="it has: x_train"):
        open_dataset(tmp_path / "keras.npz")


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[:-40], lambda raw: raw[:20_000] + b"!" + raw[20_001:]]
)
def test_a_damaged_file_says_so(npz, damage):
    path = npz(np.zeros((30, 32, 32), np.uint8)).path
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match="damaged"):
        list(open_dataset(path).items())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("place", [0.02, 0.5, 0.9])
def test_damage_is_found_on_opening_whichever_images_are_then_read(npz, save, place):
    path = npz(np.random.default_rng(0).integers(0, 256, (30, 32, 32), np.uint8), save).path
    raw = bytearray(path.read_bytes())
    raw[int(place * len(raw))] ^= 1
    path.write_bytes(raw)
    with pytest.raises(DataError, match="damaged"):
        open_dataset(path)


def test_no_damaged_byte_changes_what_is_read(npz):
    path = npz(labels=np.uint8([2, 0, 1]), save=np.savez_compressed).path
    raw = path.read_bytes()
    for at in range(len(raw)):
        path.write_bytes(raw[:at] + bytes([raw[at] ^ 0x41]) + raw[at + 1 :])
        with contextlib.suppress(DataError):
            data = open_dataset(path)
            assert (data.labels, data.item(2).tolist()) == (["2", "0", "1"], IMAGES[2].tolist()), at
