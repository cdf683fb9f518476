"""Serialize an output table in the format that its file name's suffix specifies."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from unalike.data.delimited import OPENERS_BY_SUFFIX
from unalike.errors import InputError

OUTPUT_FORMATS = (".csv", ".tsv", ".parquet", ".xlsx", ".npy")
_MAX_SHEET_ROW_COUNT, _MAX_SHEET_COLUMN_COUNT = 1_048_575, 16_384
# A spreadsheet would evaluate a matching cell as a formula. A signed number or a single sign does not match.
_FORMULA_PATTERN = re.compile(r"(?![-+]([\d.]+(e[-+]?\d+)?)?$)[=+\-@\t\r]", re.IGNORECASE)


def infer_output_format(path: Path) -> str:
    """Return the member of `OUTPUT_FORMATS` that `path` ends in. CSV and TSV may add a compression suffix."""
    suffix = path.suffix.lower()
    inner_suffix = Path(path.stem).suffix.lower()
    if suffix in OPENERS_BY_SUFFIX and inner_suffix in (".csv", ".tsv"):
        return inner_suffix
    if suffix not in OUTPUT_FORMATS:
        raise InputError(f"Cannot infer the format of {path}. Its suffix must be one of {', '.join(OUTPUT_FORMATS)}.")
    return suffix


def _write_workbook(table: pd.DataFrame, buffer: io.BytesIO) -> None:
    if len(table) > _MAX_SHEET_ROW_COUNT or table.shape[1] > _MAX_SHEET_COLUMN_COUNT:
        raise InputError(f"A worksheet cannot hold {len(table):,} x {table.shape[1]:,} cells. Write CSV or Parquet.")
    with pd.ExcelWriter(buffer, engine="openpyxl") as writer:
        table.to_excel(writer, index=False)
        for row in writer.book.active.iter_rows():
            for cell in row:
                if isinstance(cell.value, str):
                    cell.data_type = "s"  # openpyxl would otherwise store a string that starts with = as a formula.


def _escape_formula(cell: str) -> str:
    return f"'{cell}" if _FORMULA_PATTERN.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Return `cell` without the apostrophe that `serialize_output_table` adds to a cell that resembles a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA_PATTERN.match(cell[1:]) else cell


def serialize_output_table(table: pd.DataFrame, path: Path) -> bytes:
    """Return the bytes of `table` in the format of `path`.

    To prevent formula injection, CSV and TSV cells that a spreadsheet would evaluate are prefixed with an apostrophe.
    """
    output_format, buffer = infer_output_format(path), io.BytesIO()
    text_columns = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    if output_format == ".parquet":
        table.to_parquet(buffer, index=False)
    elif output_format == ".xlsx":
        _write_workbook(table, buffer)
    elif output_format == ".npy":
        numeric_table = table.drop(columns=text_columns)
        values = numeric_table.to_numpy() if numeric_table.shape[1] else table["prediction"].to_numpy(str)
        np.save(buffer, values[:, 0] if values.shape[1:] == (1,) else values, allow_pickle=False)
    else:
        escaped_table = table.assign(**{name: table[name].map(_escape_formula) for name in text_columns})
        compression = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}.get(path.suffix.lower())
        escaped_table.to_csv(buffer, sep="\t" if output_format == ".tsv" else ",", index=False, compression=compression)
    return buffer.getvalue()
