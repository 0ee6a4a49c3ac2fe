import uuid

from hypothesis import given
from hypothesis import strategies as st

from laplace_serve.models.results import ID_LENGTH, make_id, read_id


@given(st.binary(min_size=4, max_size=4), st.integers(0, 2**32 - 1), st.floats(0, 1))
def test_an_id_gives_back_exactly_what_went_in(version, index, confidence):
    predicted = read_id(make_id("toy", version.hex(), index, confidence))
    assert predicted[1:] == (version.hex(), index, confidence)
    assert predicted.is_from("toy")
    assert not predicted.is_from("other")


def test_the_same_answer_gets_a_new_id_each_time():
    assert len({make_id("toy", "3f9c1a7e", 3, 0.5) for _ in range(10_000)}) == 10_000


def test_an_id_that_a_user_kept_is_still_read():
    kept = "72524a8a93a12cc46705a76e3f9c1a7e000000033fe9eb851eb851ecb35a9aa5"
    assert read_id(kept)[1:] == ("3f9c1a7e", 3, 0.81)


def test_every_wrong_swapped_or_missing_character_is_caught():
    id = make_id("toy", "3f9c1a7e", 3, 0.81)
    places = range(ID_LENGTH)
    slips = {
        id[:at] + other + id[at + 1 :] for at in places for other in [*"0123456789abcdefo ", ""]
    }
    slips |= {id[:at] + id[at + 1] + id[at] + id[at + 2 :] for at in places[:-1]}
    assert [slip for slip in slips if read_id(slip)] == [id]


def test_other_text_is_no_id():
    impossible = [make_id("toy", "3f9c1a7e", 3, number) for number in (-0.1, 1.1, float("nan"))]
    others = ["", "0" * ID_LENGTH, "f" * ID_LENGTH, "é" * ID_LENGTH, uuid.uuid4().hex]
    assert not any(map(read_id, impossible + others))
