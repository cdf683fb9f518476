"""Locate the header row of a table, and normalize and look up column names."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from unalike.data import limits
from unalike.data.cells import fold_case, normalize_text
from unalike.errors import InputError, format_names

#: The number of leading rows that are searched for the header.
SAMPLE_ROW_COUNT = 200
NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Header:
    """The column names of a table, and the index of its first record of data."""

    names: list[str]
    data_index: int
    notes: tuple[str, ...] = ()


def find_record_with_names(records: Sequence[Sequence[str]], names: Collection[str]) -> int | None:
    """Return the index of the first of `records` that contains all `names`, ignoring case, or None."""
    name_keys = set(map(fold_case, names))
    matching_indices = (
        i
        for i, record in enumerate(records)
        if len(record) >= len(name_keys) and name_keys <= set(map(fold_case, record))
    )
    return next(matching_indices, None) if name_keys else None


def find_first_full_record(records: Sequence[Sequence[str]], path: Path) -> int:
    """Return the index of the first of `records`, the leading rows of `path`, that is not a title row."""
    cell_counts = [sum(bool(cell.strip()) for cell in record) for record in records]
    if sum(map(bool, cell_counts)) < 2:
        raise InputError(f"{path} has no rows of data.")
    median_count = sorted(filter(None, cell_counts))[sum(map(bool, cell_counts)) // 2]
    # A title or a comment has fewer non-empty cells than a data row.
    index = next(i for i, count in enumerate(cell_counts) if count >= median_count)
    previous_index = next((i for i in reversed(range(index)) if cell_counts[i]), None)
    # A header with one unnamed column also has fewer.
    if previous_index is not None and cell_counts[previous_index] == median_count - 1:
        is_data = any(NUMBER_PATTERN.fullmatch(cell.strip()) for cell in records[index])
        has_unnamed_index = not records[previous_index][0].strip() and bool(records[index][0].strip())
        index = previous_index if has_unnamed_index or (is_data and cell_counts[previous_index] > 1) else index
    return index


def find_header(records: Sequence[Sequence[str]], path: Path, expected_names: Collection[str] = ()) -> Header:
    """Return the header in `records`, the leading rows of `path`, skipping any title rows.

    A record that contains all `expected_names` takes precedence.
    """
    if (index := find_record_with_names(records, expected_names)) is not None:
        return Header(normalize_column_names(records[index], path), index + 1)
    index = find_first_full_record(records, path)
    cells = [cell.strip() for cell in records[index]]
    cell_count = sum(map(bool, cells))
    text_cells = [(i, cell) for i, cell in enumerate(cells) if cell and not NUMBER_PATTERN.fullmatch(cell)]
    data_records = records[index + 1 :]
    is_range_header = [cell for cell in cells if cell] == [str(i) for i in range(cell_count)]
    if not is_range_header and all(
        any(i < len(record) and record[i].strip() == text for record in data_records) for i, text in text_cells
    ):
        is_repeated = any([cell.strip() for cell in record] == cells for record in data_records)
        if not (is_repeated and len(text_cells) == cell_count):
            raise InputError(f"{path} appears to have no header: row {index + 1} looks like data. Add a header row.")
    return Header(normalize_column_names(records[index], path), index + 1)


def normalize_column_names(cells: Sequence[str], source: object) -> list[str]:
    """Return the header `cells` as unique column names. An empty cell at index i becomes `Unnamed: i`."""
    limits.check_limit(source, "columns", len(cells), limits.MAX_COLUMN_COUNT)
    names = [normalize_text(cell) or f"Unnamed: {i}" for i, cell in enumerate(cells)]
    duplicate_names = [name for name, count in Counter(names).items() if count > 1]
    if duplicate_names:
        raise InputError(f"{source} has more than one column named {format_names(duplicate_names)}.")
    return names


def find_column(name: str, column_names: Sequence[str]) -> str | None:
    """Return the exact match of `name` in `column_names`, else its unique match under `fold_case`, else None."""
    if name in column_names:
        return name
    matches = [column_name for column_name in column_names if fold_case(column_name) == fold_case(name)]
    return matches[0] if len(matches) == 1 else None
