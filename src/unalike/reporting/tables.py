"""Format a DataFrame as strings for an HTML report or the terminal."""

import math

import pandas as pd


def _format_cell(value: float | str) -> str:
    if isinstance(value, str):
        return value
    if math.isnan(value):
        return "n/a"
    if abs(value) >= 1e7 or 0 < abs(value) < 1e-4:
        return f"{value:.1e}"
    if value % 1 == 0 or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}" if abs(value) >= 1 else f"{value:.4f}"


def format_table(table: pd.DataFrame) -> list[list[str]]:
    """Return the header row and the data rows of `table` as strings. Each data row starts with its index values."""
    header = [str(name or "").replace("_", " ") for name in (*table.index.names, *table.columns)]
    keys = table.index if table.index.nlevels > 1 else zip(table.index)
    rows = [[*map(str, key), *map(_format_cell, row)] for key, row in zip(keys, table.to_numpy(object), strict=True)]
    return [header, *rows]
