"""Read CSV and TSV files, detecting their encoding, delimiter, header row and decimal separator."""

import bz2
import csv
import gzip
import lzma
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
from charset_normalizer import from_bytes

from unalike.data import limits
from unalike.data.cells import MISSING_VALUE_TOKENS, fold_case
from unalike.data.columns import Column
from unalike.data.dataset import Table
from unalike.data.header import SAMPLE_ROW_COUNT, find_header
from unalike.data.numerals import infer_file_separators
from unalike.data.text_headers import TEXT_COLUMN_NAMES, find_text_header
from unalike.errors import InputError

OPENERS_BY_SUFFIX: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BLOCK_BYTES = 2**22


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path` that precedes any compression suffix."""
    return (path.with_suffix("") if path.suffix.lower() in OPENERS_BY_SUFFIX else path).suffix.lower()


def _open_decompressed(path: Path, mode: str, **options: Any) -> Any:
    return OPENERS_BY_SUFFIX.get(path.suffix.lower(), open)(path, mode, **options)


def _read_encoding_sample(path: Path) -> bytes:
    """Return the first non-ASCII block of `path`, or else its last block, and check its size limits in that pass."""
    limits.check_limit(path, "bytes", path.stat().st_size, limits.MAX_TEXT_BYTES)
    sample, byte_count, line_count = b"", 0, 0
    with _open_decompressed(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
            byte_count, line_count = byte_count + len(block), line_count + block.count(b"\n")
            limits.check_limit(path, "bytes", byte_count, limits.MAX_TEXT_BYTES)
            limits.check_limit(path, "rows", line_count - 1, limits.MAX_ROW_COUNT)
            sample = block if sample.isascii() else sample
    # In UTF-16, the line feed byte that ends a block can be half of a code unit.
    return sample[: len(sample) // 2 * 2] if sample.endswith(b"\n") else sample


def _detect_encoding(path: Path) -> str:
    sample = _read_encoding_sample(path)
    matches = from_bytes(sample, cp_isolation=["ascii", "utf_8", "utf_16", "cp1252"], threshold=1.0)
    # Almost any UTF-8 is also valid Windows-1252, and the library may rank that higher for symbols such as the euro.
    match = min(matches, key=lambda candidate: candidate.encoding == "cp1252", default=None)
    if match is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if "\0" in str(match):
        raise InputError(f"{path} contains null characters, so it is not text. Remove them, or save it as UTF-8.")
    return match.encoding


def open_text(path: Path) -> TextIO:
    """Check the size limits of `path`, and open it as decompressed text in its detected encoding."""
    return _open_decompressed(path, "rt", encoding=_detect_encoding(path))


def _parse_records(lines: list[str], delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> list[list[str]]:
    # With the wrong delimiter each line is one field, which exceeds the csv module's default limit in a wide table.
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
    return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting))


def _score_consistency(records: list[list[str]]) -> tuple[int, int]:
    """Return the number of `records` that have the most frequent field count above 1, and that field count."""
    width_counts = Counter(len(record) for record in records if len(record) > 1)
    return max(((count, width) for width, count in width_counts.items()), default=(0, 0))


def _select_text_delimiter(lines: list[str], delimiter: str, path: Path, names: Collection[str]) -> str:
    """Return `delimiter`, or the suffix's delimiter if `lines` have one column, in which `delimiter` is punctuation."""
    records = [record for record in _parse_records(lines, delimiter) if "".join(record).strip()]
    name_keys = set(map(fold_case, [*names, *TEXT_COLUMN_NAMES]))
    is_name_flags = [not name_keys.isdisjoint(map(fold_case, record)) for record in records[:2]]
    has_single_name = is_name_flags == [True, False] and len(records[0]) == 1
    if has_single_name or 2 * _score_consistency(records)[0] <= len(records):
        return "," if get_format_suffix(path) == ".csv" and not any("\t" in line for line in lines) else "\t"
    return delimiter


def _infer_tsv_quoting(path: Path, encoding: str) -> Any:
    """Return `csv.QUOTE_NONE` if `path` has unescaped quotation marks, as the TSV files of text datasets do."""
    with _open_decompressed(path, "rt", encoding=encoding, newline="") as file:
        try:
            deque(csv.reader(file, delimiter="\t", skipinitialspace=True, strict=True), maxlen=0)
        except csv.Error:
            return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _check_unclosed_quotes(frame: pd.DataFrame, delimiter: str, path: Path) -> None:
    """Raise `InputError` if an unclosed quotation mark has merged multiple rows into one cell of `frame`."""
    # In prose, a space or a newline follows a comma. In a CSV row, that happens only before an empty last field.
    field_start_pattern = re.compile(re.escape(delimiter) + "(?![ \n])")
    min_delimiters_per_row = max(1, frame.shape[1] - 2)
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        for cell in frame[name].unique():
            if not isinstance(cell, str) or "\n" not in cell:
                continue
            if len(field_start_pattern.findall(cell)) >= min_delimiters_per_row * cell.count("\n"):
                row_number = (frame[name] == cell).idxmax()
                raise InputError(
                    f"A quotation mark in row {row_number} of {path} is not closed, so the following rows are parsed "
                    "as one cell."
                )


def _drop_blank_lines(frame: pd.DataFrame, path: Path, encoding: str, delimiter: str) -> pd.DataFrame:
    """Drop the rows of `frame` that are blank lines in `path`. pandas cannot tell them from rows of empty cells.

    In a single-column file a blank line is a missing value, so only trailing blank lines are dropped.
    """
    if not frame.iloc[:, 0].isna().any() or not frame.isna().all(axis=1).any():
        return frame
    with _open_decompressed(path, "rt", encoding=encoding, newline="") as file:
        records = enumerate(csv.reader(file, delimiter=delimiter, skipinitialspace=True), 1)
        blank_rows = [row_number for row_number, record in records if len(record) < 2 and not "".join(record).strip()]
    kept_rows = frame.index.difference(blank_rows)
    return frame.loc[: kept_rows.max()] if frame.shape[1] == 1 and len(kept_rows) else frame.loc[kept_rows]


def read_delimited(
    path: Path, text_columns: Collection[str], schema: Sequence[Column], is_text_table: bool = False
) -> Table:
    """Read the cells of the delimited file `path`.

    `text_columns`, and the columns of `schema` that pandas could misparse, are read as strings, which preserves values
    such as `NA` and `01`. If `is_text_table` is true, all columns are strings and the header is optional.
    """
    encoding = _detect_encoding(path)
    with _open_decompressed(path, "rt", encoding=encoding, newline="") as file:
        lines = [line.lstrip("\ufeff") for line in islice(file, SAMPLE_ROW_COUNT)]
    # The comma loses ties, because it also occurs inside the numbers of files that use another delimiter.
    delimiter = max("\t;|,", key=lambda candidate: _score_consistency(_parse_records(lines, candidate)))
    if is_text_table:
        delimiter = _select_text_delimiter(lines, delimiter, path, text_columns)
    quoting = _infer_tsv_quoting(path, encoding) if is_text_table and delimiter == "\t" else csv.QUOTE_MINIMAL
    records = _parse_records(lines, delimiter, quoting)
    if is_text_table:
        header = find_text_header(records, path, text_columns)
    else:
        header = find_header(records, path, [column.name for column in schema if column.is_used])
    names, data_records = header.names, records[header.data_index :]
    separators = infer_file_separators(data_records, delimiter)
    decimal_separator = "," if separators.decimal == "," and delimiter != "," else "."
    # Extra columns absorb trailing delimiters.
    extra_column_count = max(map(len, [names, *data_records])) - len(names)
    padded_names = [*names, *range(extra_column_count)]
    schema_text_columns = [column.name for column in schema if column.needs_text(separators, decimal_separator)]
    text_keys = set(map(fold_case, [*text_columns, *schema_text_columns]))
    if separators.is_semicolon_delimited and not separators.decimal:
        # Only rows beyond the sample can determine whether a period is a decimal or a thousands separator.
        text_keys |= {
            fold_case(name) for record in data_records for name, cell in zip(names, record, strict=False) if "." in cell
        }
    text_names = [name for name in names if is_text_table or fold_case(name) in text_keys]
    with _open_decompressed(path, "rt", encoding=encoding) as file:
        frame = pd.read_csv(
            file,
            sep=delimiter,
            quoting=quoting,
            skiprows=header.data_index,
            header=None,
            names=padded_names,
            dtype=dict.fromkeys(text_names, str),
            keep_default_na=False,
            na_values={name: [""] if name in text_names else [*MISSING_VALUE_TOKENS] for name in padded_names},
            decimal=decimal_separator,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    if not isinstance(frame.index, pd.RangeIndex):
        raise InputError(f"{path} has rows with more cells than its header.")
    frame.index += header.data_index + 1
    if (has_extra_cells := frame.iloc[:, len(names) :].notna().any(axis=1)).any():
        raise InputError(f"Row {has_extra_cells.idxmax()} of {path} has more cells than the header's {len(names)}.")
    frame = frame.iloc[:, : len(names)]
    _check_unclosed_quotes(frame, delimiter, path)
    frame = frame.dropna(how="all") if is_text_table else _drop_blank_lines(frame, path, encoding, delimiter)
    return Table(frame, path, list(header.notes), separators)
