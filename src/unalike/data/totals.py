"""Detect summary rows, such as totals and averages, that a spreadsheet report mixes with its data rows."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.data import cells
from unalike.data.dataset import Table
from unalike.data.numerals import FileSeparators, parse_numbers

_SUMMARY_KEYWORD_PATTERN = re.compile(
    r"(grand |sub[- ]?|overall )?(totals?|sum|summe|gesamt\w*|totale|totaal|suma|soma|average|avg|mean)\b.{0,20}"
    r"|.{1,30} (sub)?total:?",
    re.IGNORECASE,
)
# With fewer summands, a value too often equals the sum of the others by coincidence.
_MIN_SUMMAND_COUNT = 8
_RELATIVE_TOLERANCE = 1e-3


def _find_keyword_rows(frame: pd.DataFrame, categories: Collection[str]) -> tuple[Array, Array]:
    """Return a mask of the rows of `frame` with a keyword such as "Total", and a mask of the conclusive ones.

    A keyword is conclusive if its column has it only in leading or trailing rows, so that it is not a category.
    """
    has_keyword, is_conclusive = np.zeros((2, len(frame)), bool)
    for _, column in frame.select_dtypes(exclude=["number", "bool", "datetime", "datetimetz"]).items():
        if cells.is_nested(column):
            continue
        keywords = [
            cell
            for cell in column.unique()
            if isinstance(cell, str) and _SUMMARY_KEYWORD_PATTERN.fullmatch(cell.strip())
        ]
        keywords = [cell for cell in keywords if cells.fold_case(cell) not in categories]
        if keywords and (mask := column.isin(keywords).to_numpy()).mean() <= 1 / 3:
            has_keyword |= mask
            is_conclusive |= mask & _select_boundary_runs(mask)[mask].all()
    return has_keyword, is_conclusive


def _select_boundary_runs(mask: Array) -> Array:
    """Return a mask of the leading and the trailing run of true elements in `mask`."""
    return np.logical_and.accumulate(mask) | np.logical_and.accumulate(mask[::-1])[::-1]


def _match_aggregates(values: Array, has_keyword: Array, boundary_indices: Array) -> tuple[Array, Array]:
    """Return a mask of the finite nonzero `values`, and a mask of those that equal an aggregate of other rows.

    A row in `has_keyword` may equal the subtotal since the previous such row, the total or the mean. A row in
    `boundary_indices` may equal the total of the other rows.
    """
    data_values = np.where(has_keyword, 0, np.nan_to_num(values, posinf=0, neginf=0))
    cumulative_sums, keyword_indices = np.cumsum(data_values), np.flatnonzero(has_keyword)
    total = cumulative_sums[-1]
    is_aggregate = np.zeros(len(values), bool)
    if len(keyword_indices):
        aggregates = np.diff(cumulative_sums[keyword_indices], prepend=0), total, total / (~has_keyword).sum()
        is_aggregate[keyword_indices] = np.any(
            [np.isclose(values[keyword_indices], aggregate, _RELATIVE_TOLERANCE, 0) for aggregate in aggregates], axis=0
        )
    if np.count_nonzero(data_values) > _MIN_SUMMAND_COUNT:
        is_aggregate[boundary_indices] = np.isclose(
            values[boundary_indices], total - data_values[boundary_indices], _RELATIVE_TOLERANCE, 0
        )
    return np.isfinite(values) & (values != 0), is_aggregate


def _has_number(column: pd.Series, separators: FileSeparators) -> bool:
    return not cells.is_nested(column) and parse_numbers(column, separators).notna().any()


def find_summary_rows(table: Table, categories: Collection[str] = ()) -> pd.Series:
    """Return a mask of the summary rows of `table`.

    A summary row either has a keyword and is at the start or the end of the table, or has aggregates of other rows in
    at least half of its numeric cells. The case-folded `categories` of a trained model, such as a rating of
    "average", are not keywords.
    """
    frame = table.cells
    has_keyword, is_conclusive = _find_keyword_rows(frame, categories)
    if has_keyword.all():
        return pd.Series(False, frame.index)
    boundary_indices = np.flatnonzero(~has_keyword)[[0, -1]]
    probe_indices = [*boundary_indices, *np.flatnonzero(has_keyword)[:10]]
    number_counts, aggregate_counts = np.zeros((2, len(frame)), int)
    for _, column in frame.select_dtypes(exclude=["bool", "datetime", "datetimetz"]).items():
        if cells.is_numeric(column) or _has_number(column.iloc[probe_indices], table.separators):
            values = parse_numbers(column, table.separators).to_numpy()
            has_number, is_aggregate = _match_aggregates(values, has_keyword, boundary_indices)
            number_counts += has_number
            aggregate_counts += has_number & is_aggregate
    is_summary = (aggregate_counts > 0) & (2 * aggregate_counts >= number_counts)
    # If fewer than half of the keyword rows match, the keyword is a category and the matches are coincidental.
    if 2 * is_summary[has_keyword].sum() < has_keyword.sum():
        is_summary &= ~has_keyword
    return pd.Series(is_summary | is_conclusive, frame.index)
