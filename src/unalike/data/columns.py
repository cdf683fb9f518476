"""The schema of a table's column, and the parsing of cells under it.

A cell's parsed value depends only on the cell and its `Column`, never on other rows. A token is a cell of a number or
date column that is neither a value nor missing, such as `unknown`, or the comparison sign of a cell such as `<0.5`.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from unalike.data import cells
from unalike.data.dates import DateParser, to_epoch_days
from unalike.data.numerals import (
    BOUND_PATTERN,
    OPPOSITE_SEPARATOR,
    FileSeparators,
    NumberFormat,
    NumberParser,
    parse_numbers,
)
from unalike.errors import InputError

ColumnKind = Literal["number", "date", "category", "identifier", "subject", "free text", "nested", "empty", "ignored"]

# Spreadsheets store dates as serial days since 1900. This range spans the years 1927 to 2119.
_SERIAL_DAY_RANGE = (10_000, 80_000)
_UNIX_EPOCH_SERIAL_DAY = 25_569
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class Column:
    """The parsing rules of one column. A saved model stores them, so that inference parses files as training did.

    The field names are keys of model.json, so renaming one changes the format.
    """

    name: str
    kind: ColumnKind
    case_matters: bool = False
    day_first: bool | None = None
    #: The first year of the 100-year window that two-digit years map to.
    first_year: int | None = None
    spelling: NumberFormat = field(default_factory=NumberFormat)
    #: The tokens of the training data. Each has an indicator feature.
    words: tuple[str, ...] = ()
    #: Whether to infer the format from each file. Models of format 1 need this, because they store no number format.
    follows_file: bool = False

    @property
    def is_used(self) -> bool:
        """Whether the column is a feature of the model."""
        return self.kind in ("number", "date", "category")

    @property
    def token_feature_name(self) -> str:
        """The name of the categorical feature for the tokens. Normalized column names have no tab, so it is unique."""
        return f"{self.name}\twords"

    def needs_text(self, separators: FileSeparators, decimal_separator: str) -> bool:
        """Return whether to read the column as strings, because a parser using `decimal_separator` could misread it."""
        return self.is_used and (
            self.kind != "number" or decimal_separator in self.spelling.get_thousands_separators(separators)
        )


def _parse_number_column(
    column: Column, raw_column: pd.Series, separators: FileSeparators, source: object
) -> pd.Series:
    parser = NumberParser(raw_column, separators, column.spelling.unit)
    thousands_separators = column.spelling.get_thousands_separators(separators)
    if column.follows_file:
        decimal_separator = parser.infer_decimal_separator()
        return parser.parse(OPPOSITE_SEPARATOR[decimal_separator] if decimal_separator else thousands_separators or ",")
    if cell := parser.find_conflicting_cell(thousands_separators):
        raise InputError(
            f"Column {column.name!r} of {source} uses a different decimal separator than the training data, so "
            f'{cell!r} could be read in two ways. Add --column "{column.name}=number:decimal-comma" or '
            "number:decimal-point."
        )
    return parser.parse(thousands_separators)


def parse_serial_days(raw_column: pd.Series, separators: FileSeparators) -> pd.Series:
    """Convert serial days, which a spreadsheet exports for unformatted dates, to days since 1970, and others to NaN."""
    serial_days = parse_numbers(raw_column, separators)
    return serial_days.where(serial_days.between(*_SERIAL_DAY_RANGE)) - _UNIX_EPOCH_SERIAL_DAY


def _parse_date_column(column: Column, raw_column: pd.Series, separators: FileSeparators, source: object) -> pd.Series:
    parser, day_first = DateParser(raw_column), column.day_first
    if day_first is None or column.follows_file:
        day_first = parser.infer_day_first(column.name, day_first)
    elif parser.detect_day_first(column.name) == (not day_first) and (cell := parser.find_ambiguous_cell()):
        raise InputError(
            f"Column {column.name!r} of {source} uses a different day/month order than the training data, so "
            f'{cell!r} could be read in two ways. Add --column "{column.name}=date:day-first" or date:month-first.'
        )
    values = parser.parse(day_first, column.first_year)
    values[values.isna()] = parse_serial_days(raw_column[values.isna().to_numpy()], separators).to_numpy()
    return values


def extract_tokens(raw_column: pd.Series, values: pd.Series) -> pd.Series:
    """Return the token of each cell of `raw_column` as categorical text, given its parsed `values`."""
    text = cells.to_categorical_text(raw_column)
    codes = text.cat.codes.to_numpy()
    unparsed_codes = set(codes[values.isna().to_numpy()])

    def extract_token(code: int, cell: str) -> str | None:
        if code in unparsed_codes:
            return cells.fold_case(cell)
        bound_match = BOUND_PATTERN.match(cell)
        return None if bound_match is None else "<" if bound_match[1] in "<≤" else ">"

    tokens = [extract_token(code, cell) for code, cell in enumerate(text.cat.categories)]
    return cells.build_categorical(raw_column.index, codes, tokens)


def has_digit(token: str) -> bool:
    """Return whether `token` contains a digit, in which case it may be a malformed number."""
    return any(character.isdigit() for character in token)


def parse_column(column: Column, raw_column: pd.Series, separators: FileSeparators, source: object) -> pd.Series:
    """Parse `raw_column` into numbers, or into days since 1970 for a date column. Unparsable cells become NaN."""
    if column.kind == "date":
        if pd.api.types.is_datetime64_any_dtype(raw_column):
            return to_epoch_days(raw_column)
        return _parse_date_column(column, raw_column, separators, source)
    if pd.api.types.is_datetime64_any_dtype(raw_column):
        raise InputError(
            f"Column {column.name!r} of {source} contains dates, but it is read as numbers. If the training data has "
            f'spreadsheet serial dates, train with --column "{column.name}=date".'
        )
    if cells.is_numeric(raw_column):
        return raw_column if raw_column.dtype == np.float32 else raw_column.astype(float)
    return _parse_number_column(column, raw_column, separators, source)


def read_column_features(
    column: Column, raw_column: pd.Series, separators: FileSeparators, source: object
) -> dict[str, pd.Series]:
    """Return the features of `raw_column` by name: its numbers or categories, and its tokens if it has any.

    Missing cells become NaN. An infinite value, or a token with a digit that is not in `column.words`, raises
    `InputError`.
    """
    if column.kind == "category":
        text = cells.to_categorical_text(raw_column)
        categories = [name if column.case_matters else cells.fold_case(name) for name in text.cat.categories]
        return {column.name: cells.build_categorical(raw_column.index, text.cat.codes.to_numpy(), list(categories))}
    values = parse_column(column, raw_column, separators, source)
    if (is_infinite := np.isinf(values)).any():
        row_number = is_infinite.idxmax()
        raise InputError(
            f"Column {column.name!r} of {source} is not finite: row {row_number} has {values[row_number]}."
        )
    if (column.kind == "number" and cells.is_numeric(raw_column)) or pd.api.types.is_datetime64_any_dtype(raw_column):
        return {column.name: values}
    tokens = extract_tokens(raw_column, values)
    for token in (token for token in tokens.cat.categories if token not in column.words):
        if has_digit(token):
            row_number = (tokens == token).idxmax()
            raise InputError(
                f"Column {column.name!r} of {source} contains {column.kind}s, but row {row_number} has "
                f"{str(raw_column[row_number])!r}. Correct the cell or, when training, override the kind with --column."
            )
        if column.kind == "number" and token in _BOOLEAN_VALUES:
            values, tokens = values.mask(tokens == token, _BOOLEAN_VALUES[token]), tokens.cat.remove_categories(token)
    return {column.name: values} | ({column.token_feature_name: tokens} if tokens.notna().any() else {})
