"""Read tables with typed cells: DataFrames, Parquet files and Excel workbooks."""

from collections.abc import Collection
from pathlib import Path
from zipfile import ZipFile

import pandas as pd

from unalike.data import limits
from unalike.data.dataset import Table
from unalike.data.header import (
    SAMPLE_ROW_COUNT,
    find_column,
    find_header,
    find_record_with_names,
    normalize_column_names,
)
from unalike.data.text_headers import find_text_header
from unalike.errors import create_unknown_name_error, format_names


def normalize_frame(frame: pd.DataFrame, source: object) -> pd.DataFrame:
    """Return `frame` with normalized column names, a 1-based index, and timedeltas in seconds.

    Named index levels become columns.
    """
    frame = frame.reset_index([name for name in frame.index.names if name is not None and name not in frame.columns])
    names = normalize_column_names([str(name) for name in frame.columns], source)
    frame = frame.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    return frame.assign(**{name: frame[name].dt.total_seconds() for name in frame.select_dtypes("timedelta")})


def read_parquet(path: Path) -> Table:
    """Read the Parquet file `path`, after checking the size limits against its metadata."""
    from pyarrow import parquet

    metadata = parquet.read_metadata(path)
    limits.check_limit(path, "rows", metadata.num_rows, limits.MAX_ROW_COUNT)
    limits.check_limit(path, "cells", metadata.num_rows * metadata.num_columns, limits.MAX_VALUE_COUNT)
    frame = parquet.read_table(path).to_pandas(self_destruct=True, split_blocks=True)
    return Table(normalize_frame(frame, path), path)


def _get_leading_records(grid: pd.DataFrame) -> list[list[str]]:
    return grid[:SAMPLE_ROW_COUNT].fillna("").astype(str).to_numpy().tolist()


def read_workbook(path: Path, expected_names: Collection[str], sheet: str | None, is_text_table: bool = False) -> Table:
    """Read one sheet of the workbook `path`, using the cached values of its formulas.

    If `sheet` is None, read the visible sheet with the most non-empty cells. Sheets whose header contains all
    `expected_names` take precedence. The header is optional if `is_text_table` is true.
    """
    with ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
        limits.check_limit(path, "bytes", byte_count, limits.MAX_WORKBOOK_BYTES)
    with pd.ExcelFile(path, engine="openpyxl") as workbook:
        titles = [worksheet.title for worksheet in workbook.book.worksheets if worksheet.sheet_state == "visible"]
        if sheet is not None:
            if (requested_title := find_column(sheet, workbook.sheet_names)) is None:
                raise create_unknown_name_error(f"sheet in {path} named", sheet, workbook.sheet_names)
            titles = [requested_title]
        grids = pd.read_excel(workbook, titles, header=None, dtype=object, keep_default_na=False, na_values=[""])
        unread_titles = [title for title in workbook.sheet_names if title not in titles]
    matching_titles = [
        title
        for title in titles
        if find_record_with_names(_get_leading_records(grids[title]), expected_names) is not None
    ]
    selected_title = max(matching_titles or titles, key=lambda title: grids[title].count().sum())
    grid = grids[selected_title].dropna(axis=1, how="all")
    records = _get_leading_records(grid)
    header = (find_text_header if is_text_table else find_header)(records, path, expected_names)
    frame = grid[header.data_index :].set_axis(header.names, axis=1).infer_objects()
    frame.index += 1
    notes = list(header.notes)
    if sheet is None and (skipped_titles := [title for title in [*titles, *unread_titles] if title != selected_title]):
        notes.append(
            f"Read the sheet {selected_title!r} and skipped {format_names(skipped_titles)}. --sheet selects another."
        )
    return Table(frame, path, notes)
