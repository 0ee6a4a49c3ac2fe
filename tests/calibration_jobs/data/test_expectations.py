import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from laplace_serve.calibration_jobs.data.class_lists import ClassList
from laplace_serve.calibration_jobs.fitting.checks import read_expectations
from laplace_serve.models.base.errors import DataError

PETS = ClassList(("cat", "dog", "fish"))
BINARY = ClassList(("good", "bad"))


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expect")
    (folder / "a.png").write_bytes(b"a")

    def read(text, classes=PETS):
        (folder / "expect.csv").write_text(text)
        return read_expectations(folder / "expect.csv", classes)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "a.png,dog",
        "a.png,1",
        "path,label,prediction\na.png,cat,dog",
        "input,label,confidence,logit_std\na.png,dog,0.9,1.5",
    ],
)
def test_labels_alone(read, text):
    expected = read(text)
    assert (expected.class_indices.tolist(), expected.logits) == ([1], None)
    assert list(expected.dataset.items()) == [b"a"]


@pytest.mark.parametrize(
    "text",
    [
        "a.png,-1.25,2.5,0",
        "a.png;-1,25;2,5;0",
        "path,logit_2,logit_0,logit_1\na.png,0,-1.25,2.5",
        "path,logits[1],logits[2],logits[3],ms\na.png,-1.25,2.5,0,17",
        "path,Fish,cat,dog\na.png,0,-1.25,2.5",
        "path,dog_logit,cat_logit,fish_logit\na.png,2.5,-1.25,0",
        ",path,0,1,2\n0,a.png,-1.25e0,2.5,0",
    ],
)
def test_logits_alone_come_in_class_order(read, text):
    expected = read(text)
    assert (expected.class_indices, expected.logits.tolist()) == (None, [[-1.25, 2.5, 0]])
    assert expected.tolerance == pytest.approx(0.005)


@pytest.mark.parametrize(
    ("text", "classes", "indices", "logits"),
    [
        ("a.png,1,0.5,2,1", PETS, [1], [0.5, 2, 1]),
        ("path,label,logit\na.png,bad,0.5", BINARY, [1], [0.5]),
        ("a.png,1,0.5", BINARY, [1], [0.5]),
        ("a.png,0.5", BINARY, None, [0.5]),
        ("a.png,-0.5,0.5", BINARY, None, [-0.5, 0.5]),
    ],
)
def test_labels_are_told_from_logits(read, text, classes, indices, logits):
    expected = read(text, classes)
    assert np.asarray(expected.class_indices).tolist() == indices
    assert expected.logits.tolist() == [logits]


@given(
    st.lists(st.floats(-99, 99), min_size=3, max_size=3),
    st.sampled_from(["{:.1f}", "{:.4f}", "{:.3g}", "{:.2e}", "{!r}"]),
)
def test_the_tolerance_covers_the_rounding(read, logits, form):
    expected = read("a.png," + ",".join(map(form.format, logits)))
    assert np.abs(expected.logits - logits).max() <= expected.tolerance * (1 + 1e-9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path\na.png", "neither labels nor logits"),
        ("path,label\na.png,-1", "neither labels nor logits"),
        ("path,logit_0,logit_1\na.png,1,2", "2 column.*3 classes"),
        ("a.png,0.5,2,1,dog", "4 column.*3 classes"),
        ("path,logit_0,logit_1,logit_7\na.png,1,2,3", "unclear whose logit"),
        ("a.png,1.5,2,3\na.png,1.5,nan,3", "line 2, column 3: 'nan'"),
        ("a.png,1.5,2,3\na.png,1.5,2", "line 2, column 4: ''"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused_with_the_cause(read, text, cause):
    with pytest.raises(DataError, match=cause):
        read(text)
