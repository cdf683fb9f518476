"""Locate the header of a table of texts, in which the header is optional."""

from collections.abc import Collection, Sequence
from pathlib import Path

from unalike.data.cells import fold_case
from unalike.data.header import NUMBER_PATTERN, Header, find_first_full_record, normalize_column_names

#: The conventional names of a text column.
TEXT_COLUMN_NAMES = ("text", "sentence", "review", "content", "comment", "message", "tweet", "query", "prompt")
# A header that follows title rows is searched for in this many records.
_MAX_TITLE_ROW_COUNT = 10
_MAX_NAME_WORD_COUNT = 3

type _Records = Sequence[Sequence[str]]


def count_words(text: str) -> float:
    """Return the word count of `text`. In scripts without spaces, such as Chinese and Thai, two letters are a word."""
    if text.isascii():
        return len(text.split())
    unspaced_count = sum("\u0e00" <= letter <= "\u109f" or "\u3040" <= letter <= "\u9fff" for letter in text)
    return max(len(text.split()), unspaced_count / 2)


def _collect_columns(records: _Records, index: int) -> list[tuple[str, list[str]]]:
    """Return each non-empty cell of `records[index]` with the non-empty cells below it, under `fold_case`."""
    first_cells, *rows = ([fold_case(cell) for cell in record] for record in records[index:])
    rows = [row for row in rows if row != first_cells]
    return [(cell, [row[i] for row in rows if i < len(row) and row[i]]) for i, cell in enumerate(first_cells) if cell]


def _contains_name(records: _Records, index: int, name_keys: Collection[str]) -> bool:
    """Return whether `records[index]` has one of `name_keys` in a cell that is not also a value of its column."""
    return any(fold_case(cell) in name_keys for cell in records[index]) and any(
        cell in name_keys and cell not in values for cell, values in _collect_columns(records, index)
    )


def _is_header(records: _Records, index: int) -> bool:
    """Return whether `records[index]` differs from the records below it as column names differ from values."""
    columns = _collect_columns(records, index)
    if len(columns) > 1 and [cell for cell, _ in columns] == [str(i) for i in range(len(columns))]:
        return True  # pandas writes this header for unnamed columns.
    is_name_flags = []
    for cell, values in columns:
        if values and all(map(NUMBER_PATTERN.fullmatch, values)):
            is_name_flags.append(not NUMBER_PATTERN.fullmatch(cell))
        elif cell in values:
            is_name_flags.append(False)
    if is_name_flags:
        return all(is_name_flags)
    return all(count_words(cell) <= _MAX_NAME_WORD_COUNT and cell[-1] not in "!?" for cell, _ in columns)


def find_text_header(records: _Records, path: Path, expected_names: Collection[str]) -> Header:
    """Return the header of `records`, the leading rows of `path`. Without one, the columns are named 1, 2 and so on.

    A record that contains one of `expected_names` or of `TEXT_COLUMN_NAMES` is the header.
    """
    first_index = find_first_full_record(records, path)
    name_keys = {fold_case(name) for name in (*expected_names, *TEXT_COLUMN_NAMES) if not name.isdecimal()}
    candidate_indices = (first_index, *range(min(len(records), first_index + _MAX_TITLE_ROW_COUNT)))
    header_index = next((index for index in candidate_indices if _contains_name(records, index, name_keys)), None)
    if header_index is None and _is_header(records, first_index):
        header_index = first_index
    if header_index is not None:
        return Header(normalize_column_names(records[header_index], path), header_index + 1)
    names = [str(number) for number in range(1, len(records[first_index]) + 1)]
    note = f"{path} has no header row, so --text-column and --target name its columns by number, from 1."
    # A leading row that has empty cells is data too.
    start_index = next(i for i, record in enumerate(records) if i == first_index or len(record) == len(names))
    return Header(names, start_index, (note,))
