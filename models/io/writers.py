"""Results as JSON Lines, CSV or Parquet, written as they come."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import orjson

from ..base.errors import SettingsError, require
from .files import check_writable, replacing

Row = dict[str, Any]

CSV_COLUMNS = (
    *("input", "label", "class_index", "confidence", "map_confidence"),
    *("ood", "ood_p_value", "ood_score", "ood_signals", "unusual_signals"),
    *("top", "prediction_set", "entropy", "logit_std"),
    *("id", "model", "version", "error_code", "error_message"),
    # New ones go last, for readers that count columns.
    *("decision", "ood_reasons", "review_reason"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_ROW_GROUP_SIZE = 8192


def check_results_path(path: Path) -> None:
    """Fail now, not after hours of scoring, if results cannot be written to `path`."""
    if path.is_dir():
        raise SettingsError(f"{path} is a folder. Name a file, such as {path / 'results.jsonl'}.")
    if path.suffix.lower() not in _WRITERS:
        raise SettingsError(
            f"The name {path} does not say which format to write. "
            f"End it in one of {', '.join(_WRITERS)}."
        )
    if path.suffix.lower() == ".parquet":
        _pyarrow("pyarrow.parquet")
    check_writable(path)


def write_results(rows: Iterable[Row], path: Path) -> None:
    """Write `rows` in the format of the suffix, whole or not at all."""
    check_results_path(path)
    target = path.resolve()  # Write through a link, and leave the link in place.
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target, concurrent=True) as file:
        _WRITERS[path.suffix.lower()](iter(rows), file)


def jsonl_lines(rows: Iterable[Row]) -> Iterator[bytes]:
    return (_json(row) + b"\n" for row in rows)


def csv_lines(rows: Iterable[Row]) -> Iterator[bytes]:
    """The header, then a line a row."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for cells in chain([CSV_COLUMNS], map(_csv_cells, rows)):
        writer.writerow(cells)
        yield buffer.getvalue().encode("utf-8", "backslashreplace")
        buffer.seek(0)
        buffer.truncate()


def with_missing_fields(result: Any) -> Any:
    """A result that an earlier release stored, with the later fields that follow from its own."""
    if not isinstance(result, dict) or "ood" not in result or "review_reason" in result:
        return result
    decision = result.get("decision")
    reason = "flagged" if result["ood"] else "low_confidence"
    return result | {
        "decision": decision,
        "ood_reasons": result.get("ood_reasons", ["unfamiliar_content"] * bool(result["ood"])),
        "review_reason": reason if decision == "review" else None,
    }


def csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run a file named "=cmd|..." as a formula.
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    return None if value is None else _json(value).decode()


def _json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def _csv_cells(row: Row) -> list[Any]:
    error = {f"error_{key}": value for key, value in (row.get("error") or {}).items()}
    flat = {**row, **(row.get("uncertainty") or {}), **error}
    return [csv_cell(flat.get(column)) for column in CSV_COLUMNS]


def _write_parquet(rows: Iterator[Row], stream: IO[bytes]) -> None:
    arrow = _pyarrow("pyarrow")
    schema = _parquet_schema(arrow)
    with _pyarrow("pyarrow.parquet").ParquetWriter(stream, schema) as writer:
        while group := list(islice(rows, _ROW_GROUP_SIZE)):
            writer.write_table(arrow.Table.from_pylist(group, schema))


def _parquet_schema(arrow: ModuleType) -> Any:
    """Fixed, since a schema inferred from the first rows would be wrong if they are errors."""
    text, number, index = arrow.string(), arrow.float64(), arrow.int64()
    candidate = arrow.struct({"label": text, "class_index": index, "probability": number})
    return arrow.schema(
        {
            "id": text,
            "input": text,
            "label": text,
            "class_index": index,
            "confidence": number,
            "map_confidence": number,
            "ood": arrow.bool_(),
            "ood_p_value": number,
            "ood_score": number,
            "ood_signals": arrow.map_(text, number),
            "unusual_signals": arrow.list_(text),
            "top": arrow.list_(candidate),
            "prediction_set": arrow.list_(text),
            "uncertainty": arrow.struct({"entropy": number, "logit_std": number}),
            "model": text,
            "version": text,
            "error": arrow.struct({"code": text, "message": text}),
            "decision": text,
            "ood_reasons": arrow.list_(text),
            "review_reason": text,
        }
    )


def _pyarrow(module: str) -> ModuleType:
    return require(module, extra="parquet", purpose="Writing Parquet")


_WRITERS: dict[str, Callable[[Iterator[Row], IO[bytes]], None]] = {
    ".jsonl": lambda rows, stream: stream.writelines(jsonl_lines(rows)),
    ".ndjson": lambda rows, stream: stream.writelines(jsonl_lines(rows)),
    ".csv": lambda rows, stream: stream.writelines(csv_lines(rows)),
    ".parquet": _write_parquet,
}
