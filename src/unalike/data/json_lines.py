"""Read JSON Lines files, which have one JSON object per row."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from unalike.data.cells import fold_case
from unalike.data.dataset import Table
from unalike.data.delimited import open_text
from unalike.data.header import normalize_column_names
from unalike.errors import InputError

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


def _parse_record(line: str, line_number: int, path: Path) -> dict[str, Any]:
    remedy = "JSON Lines requires one complete JSON object per line."
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(
            f"Line {line_number} of {path} is not valid JSON: {error.msg}, column {error.colno}. {remedy}"
        ) from error
    if not isinstance(record, dict):
        raise InputError(f"Line {line_number} of {path} is a {type(record).__name__}, not an object. {remedy}")
    return record


def _merge_key_variants(frame: pd.DataFrame) -> pd.DataFrame:
    """Merge the columns whose names are equal under `fold_case`, unless a row has a value in both."""
    first_name_by_key: dict[str, str] = {}
    for name in list(frame):
        first_name = first_name_by_key.setdefault(fold_case(name), name)
        if first_name != name and not (frame[first_name].notna() & frame[name].notna()).any():
            frame[first_name] = frame[first_name].combine_first(frame.pop(name))
    return frame


def read_json_lines(path: Path) -> Table:
    """Read the objects of `path` as rows, indexed by line number. Their keys are the column names."""
    with open_text(path) as file:
        lines = enumerate((line.lstrip("\ufeff") for line in file), 1)
        records = {number: _parse_record(line, number, path) for number, line in lines if line.strip()}
    frame = _merge_key_variants(pd.DataFrame(list(records.values()), list(records)))
    return Table(frame.set_axis(normalize_column_names(list(frame), path), axis=1), path)
