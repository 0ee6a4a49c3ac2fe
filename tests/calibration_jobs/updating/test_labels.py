import json

import pytest

from laplace_serve.calibration_jobs.data.load import open_dataset, with_export_labels
from laplace_serve.calibration_jobs.updating.labels import judge_sampling, read_labels
from laplace_serve.models import LaplaceServeError
from laplace_serve.models.bundle.bundle import read_manifest


def note(labelled, sampled=100, **more):
    return json.dumps({"model": "toy", "sampled": sampled, "labelled": labelled, **more}).encode()


@pytest.mark.parametrize(
    ("content", "in_data", "doubt"),
    [
        (note(80), 80, None),
        (note(90, none_of_these=20), 70, None),
        (note(90), 70, "Only 70 of the 100"),
        (note(100), 98, None),
        (note(0), 85, None),  # Labelled in a spreadsheet.
        (note(80).decode().encode("utf-8-sig"), 80, None),
        (note(80).decode().encode("utf-16"), 80, "not as a server wrote it"),
        (note(79), 79, "Only 79 of the 100"),
        (note(100), 101, "no longer a random sample"),
        (note(0, sampled=0), 100, "not as a server wrote it"),
        (b'{"model": "toy", "labelled": 100}', 100, "not as a server wrote it"),
        (note(100)[:-1], 100, "not as a server wrote it"),
        (b"PK\x03\x04", 100, "not as a server wrote it"),
    ],
)
def test_only_a_mostly_labelled_export_is_a_random_sample(tmp_path, content, in_data, doubt):
    (tmp_path / "a.png").touch()
    assert judge_sampling(open_dataset(tmp_path), in_data) is None
    (tmp_path / "sample.json").write_bytes(content)
    found = judge_sampling(open_dataset(tmp_path), in_data).doubt
    assert found is None if doubt is None else doubt in found


@pytest.mark.parametrize("old", ["down", "1"])  # An export may have to give indices.
def test_each_source_names_its_own_new_classes(tiny_bundle, tmp_path, old):
    rows = [("gate", old, "true"), ("gate", "wood", "true"), ("dock", "old wool", "false")] * 15
    labels, details = ["path,label"], ["path,source,random_sample"]
    for at, (source, label, is_drawn) in enumerate(rows):
        (tmp_path / f"{at:02}.png").touch()
        labels.append(f"{at:02}.png,{label}")
        details.append(f"{at:02}.png,{source},{is_drawn}")
    (tmp_path / "labels.csv").write_text("\n".join(labels))
    (tmp_path / "details.csv").write_text("\n".join(details))
    data, manifest = with_export_labels(open_dataset(tmp_path)), read_manifest(tiny_bundle)

    def read(source, *new):
        return read_labels(data, manifest, tiny_bundle, source, new, teaches=True)

    with pytest.raises(LaplaceServeError, match=r"add --new-class 'old wool' --new-class wood$"):
        read(None)
    gate, both = read("gate", "wood"), read(None, "wood", "old wool")
    assert (gate.labels[:3].tolist(), gate.doubt) == ([1, 3, -1], None)
    assert both.labels[:3].tolist() == [1, 3, 4]
    assert "no label of the source 'dock'" in both.doubt
