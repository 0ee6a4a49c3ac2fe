import json

import pytest

from laplace_serve.calibration_jobs.data import open_dataset
from laplace_serve.calibration_jobs.updating.labels import judge_sampling


def note(labelled, sampled=100, **more):
    return json.dumps({"model": "toy", "sampled": sampled, "labelled": labelled, **more}).encode()


@pytest.mark.parametrize(
    ("content", "in_data", "doubt"),
    [
        (note(80), 80, None),
        (note(90, none_of_these=20), 70, None),
        (note(90), 70, "20 of its labelled images were taken out"),
        (note(100), 98, None),
        (note(0), 85, None),  # Labelled in a spreadsheet.
        (note(80).decode().encode("utf-16"), 80, None),
        (note(79), 79, "Only 79 of the 100"),
        (note(100), 101, "no longer a random sample"),
        (None, 100, "Nothing shows"),
        (note(0, sampled=0), 100, "cannot be used (sampled"),
        (b'{"model": "toy", "sampled": 100}', 100, "cannot be used (labelled"),
        (note(100)[:-1], 100, "cannot be used (Invalid JSON"),
        (b"PK\x03\x04", 100, "cannot be used (it is no readable text"),
    ],
)
def test_only_a_mostly_labelled_export_is_a_random_sample(tmp_path, content, in_data, doubt):
    (tmp_path / "a.png").touch()
    if content is not None:
        (tmp_path / "sample.json").write_bytes(content)
    found = judge_sampling(open_dataset(tmp_path), in_data).doubt
    assert found is None if doubt is None else doubt in found
