"""Format the messages that report how a table's columns were parsed, and which cells are missing or unseen."""

from collections import Counter

import pandas as pd

from unalike.data import cells
from unalike.data.columns import Column
from unalike.data.dataset import Table
from unalike.data.dates import DateParser
from unalike.data.preprocessing import MAX_CATEGORY_COUNT, PreprocessingConfig, compute_category_indices
from unalike.errors import format_names

_DESCRIPTION_BY_KIND = {
    "number": "read as numbers",
    "date": "read as dates",
    "category": "read as categories",
    "identifier": "excluded as identifiers",
    "subject": "excluded as subject IDs",
    "free text": "excluded as free text",
    "nested": "excluded as lists or records",
    "empty": "excluded as empty",
    "ignored": "excluded on request",
}
_MAX_LISTED_COLUMN_COUNT = 12
# From this many rows upward, a column that is entirely missing warrants a warning even if it has an indicator.
_MIN_EMPTY_COLUMN_ROW_COUNT = 12


def _describe_column_format(column: Column, table: Table, values: pd.Series) -> list[str]:
    """Return one clause for each parsing decision about `column` that the user may need to check."""
    clauses = []
    if column.spelling.thousands == ".":
        clauses.append("periods are thousands separators")
    if column.spelling.decimal == "." and table.separators.is_semicolon_delimited and not table.separators.decimal:
        clauses.append("periods are parsed as decimal points, unless --column specifies number:decimal-comma")
    if column.first_year and DateParser(cells.sample_cells(table.cells[column.name])).has_two_digit_years:
        clauses.append(f"two-digit years are read as {column.first_year} to {column.first_year + 99}")
    if column.spelling.unit:
        clauses.append(f"the unit is {column.spelling.unit!r}")
    if missing_tokens := [token for token in column.words if token not in ("<", ">")]:
        clauses.append(f"these tokens are missing values with one indicator each: {format_names(missing_tokens)}")
    if len(missing_tokens) < len(column.words):
        clauses.append("a cell with < or > is parsed as its bound and sets an indicator")
    if column.kind == "category" and len(counts := values.value_counts()) > MAX_CATEGORY_COUNT:
        rare_fraction = counts.iloc[MAX_CATEGORY_COUNT:].sum() / counts.sum()
        clauses.append(
            f"only the {MAX_CATEGORY_COUNT} most frequent of {len(counts):,} categories are one-hot encoded, so "
            f"{rare_fraction:.0%} of the cells encode as all zeros"
        )
    return clauses


def describe_training_columns(table: Table, schema: list[Column], features: pd.DataFrame) -> list[str]:
    """Return notes on the kind and format of each column in `schema`, and on the missing cells in `features`."""
    notes = []
    for kind, count in Counter(column.kind for column in schema).items():
        names = format_names(column.name for column in schema if column.kind == kind)
        notes.append(f"Columns {_DESCRIPTION_BY_KIND[kind]} ({count:,}): {names}.")
    if any(column.kind in ("identifier", "subject", "free text") for column in schema):
        notes.append("--column NAME=KIND overrides the inferred kind of a column.")
    feature_columns = [column for column in schema if column.is_used]
    clauses_by_name = {
        column.name: clauses
        for column in feature_columns
        if (clauses := _describe_column_format(column, table, features[column.name]))
    }
    listed_names = list(clauses_by_name)[:_MAX_LISTED_COLUMN_COUNT]
    notes += [f"In {name!r}, {'; '.join(clauses_by_name[name])}." for name in listed_names]
    if unlisted_names := list(clauses_by_name)[_MAX_LISTED_COLUMN_COUNT:]:
        notes.append(f"Similar parsing rules apply to {format_names(unlisted_names)}.")
    missing_counts = {
        column.name: count for column in feature_columns if (count := int(features[column.name].isna().sum()))
    }
    if missing_counts:
        notes.append(
            f"{sum(missing_counts.values()):,} cells are missing, in {format_names(missing_counts)}. "
            "The model receives missing-value indicators."
        )
    return notes


def _format_counts_by_column(counts: dict[str, int], row_count: int) -> str:
    names = sorted(counts, key=lambda name: -counts[name])
    entries = [
        f"{'all ' if counts[name] == row_count else ''}{counts[name]:,} in {name!r}"
        for name in names[:_MAX_LISTED_COLUMN_COUNT]
    ]
    unlisted_count = len(names) - len(entries)
    return ", ".join(entries) + (f", and others in {unlisted_count} more columns" if unlisted_count else "")


def describe_inference_rows(
    schema: list[Column], config: PreprocessingConfig, features: pd.DataFrame
) -> tuple[list[str], bool]:
    """Return notes on the missing and unseen cells of `features`, and whether they warrant a warning.

    They do if a value was unseen in training, if a cell is missing in a column that has no missing-value indicator in
    `config`, or if an entire column is missing.
    """
    configs_by_name = {column_config["name"]: column_config for column_config in config["columns"]}
    missing_counts, unseen_counts, unseen_examples, has_unexpected_missing = {}, {}, [], False
    for column in (column for column in schema if column.is_used):
        values, column_config = features[column.name], configs_by_name[column.name]
        if column.kind == "category":
            unseen_values = values[values.notna() & (compute_category_indices(column_config, values) < 0)]
        else:
            tokens = features.get(column.token_feature_name, values[:0]).dropna()
            unseen_values = tokens[~tokens.isin(column.words)]
        if count := int(values.drop(unseen_values.index).isna().sum()):
            missing_counts[column.name] = count
            has_unexpected_missing |= (
                not column_config["missing"] or count == len(values) >= _MIN_EMPTY_COLUMN_ROW_COUNT
            )
        if len(unseen_values):
            unseen_counts[column.name] = len(unseen_values)
            unseen_examples.append(unseen_values.iloc[0])
    notes = []
    if missing_counts:
        notes.append(
            f"Missing cells ({sum(missing_counts.values()):,}): "
            f"{_format_counts_by_column(missing_counts, len(features))}."
        )
    if empty_row_count := int(features.isna().all(axis=1).sum()):
        notes.append(f"Rows with no value in any column, which are kept in the output: {empty_row_count:,}.")
    if unseen_counts:
        notes.append(
            f"Cells with a value that was unseen or rare in training ({sum(unseen_counts.values()):,}): "
            f"{_format_counts_by_column(unseen_counts, len(features))}. Examples: {format_names(unseen_examples[:3])}."
        )
    return notes, has_unexpected_missing or bool(unseen_counts)
