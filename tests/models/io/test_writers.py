import csv
import io
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laplace_serve.models.base.errors import MissingExtraError, SettingsError
from laplace_serve.models.io.writers import (
    check_results_path,
    csv_lines,
    jsonl_lines,
    write_results,
)

FAILURE = {"input": "bad.jpg", "error": {"code": "invalid_image", "message": "Cut short."}}
RESULT = {
    "id": "a1",
    "input": "café, 1.jpg",
    "label": "cat",
    "class_index": 0,
    "confidence": 0.81,
    "map_confidence": 0.99,
    "ood": False,
    "ood_p_value": 0.42,
    "ood_score": -2.7,
    "ood_signals": {"distance": 0.35},
    "unusual_signals": [],
    "top": [{"label": "cat", "class_index": 0, "probability": 0.81}],
    "prediction_set": ["cat", "dog"],
    "uncertainty": {"entropy": 0.6, "logit_std": 1.9},
    "model": "pets",
    "version": "3f9c1a7e",
    "decision": "review",
    "ood_reasons": ["darker"],
    "review_reason": "low_confidence",
}


def parse_csv(content):
    return list(csv.DictReader(io.StringIO(content.decode(), newline="")))


@pytest.mark.parametrize("name", ["out.jsonl", "new/folder/out.NDJSON"])
def test_json_lines_hold_the_rows_unchanged(tmp_path, name):
    write_results(iter([FAILURE, RESULT]), tmp_path / name)
    lines = (tmp_path / name).read_bytes().splitlines()
    assert list(map(json.loads, lines)) == [FAILURE, RESULT]


def test_csv_has_every_column_even_when_an_error_comes_first(tmp_path):
    write_results([FAILURE, RESULT], tmp_path / "out.csv")
    failure, result = parse_csv((tmp_path / "out.csv").read_bytes())
    assert (failure["error_code"], failure["label"]) == ("invalid_image", "")
    for name, value in (RESULT | RESULT["uncertainty"]).items():
        if name != "uncertainty":
            assert (result[name] if isinstance(value, str) else json.loads(result[name])) == value


@given(st.text("=+-@\t\r\n\",'a", min_size=1))
def test_text_stays_text_in_a_spreadsheet(text):
    (row,) = parse_csv(b"".join(csv_lines([RESULT | {"input": text, "label": text}])))
    guarded = "'" + text if text[0] in "=+-@\t\r" else text
    assert (row["input"], row["label"], row["ood_score"]) == (guarded, guarded, "-2.7")


def test_parquet_keeps_types_and_writes_row_groups(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    write_results([FAILURE] * 10_000 + [RESULT], tmp_path / "out.parquet")
    with parquet.ParquetFile(tmp_path / "out.parquet") as file:
        assert file.num_row_groups == 2
        failure, result = file.read().slice(9_999).to_pylist()
    assert failure == dict.fromkeys(RESULT) | FAILURE
    assert result == RESULT | {"ood_signals": [("distance", 0.35)], "error": None}


@pytest.mark.parametrize("lines", [jsonl_lines, csv_lines])
def test_lines_are_made_only_as_they_are_taken(lines):
    rows = iter([RESULT] * 5)
    next(lines(rows))
    assert len(list(rows)) >= 4


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, suffix):
    def interrupted():
        yield RESULT
        raise KeyboardInterrupt

    path = tmp_path / f"out{suffix}"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_results(interrupted(), path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("out.xlsx", r"\.jsonl"), ("folder.csv", "is a folder"), ("file/out.csv", "is a file")],
)
def test_a_bad_place_is_refused_before_any_work(tmp_path, name, cause):
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(SettingsError, match=cause):
        check_results_path(tmp_path / name)


def test_parquet_without_its_extra_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(MissingExtraError, match=r"\[parquet\]"):
        check_results_path(tmp_path / "out.parquet")
