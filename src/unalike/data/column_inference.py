"""Infer the kind and the format of each column of a training table, or apply the user's override."""

import re
from dataclasses import replace

import pandas as pd

from unalike.data import cells, columns, identifiers
from unalike.data.columns import Column
from unalike.data.dates import DateParser, infer_century_start
from unalike.data.numerals import (
    OPPOSITE_SEPARATOR,
    FileSeparators,
    NumberParser,
    find_mixed_units,
    infer_typed_number_format,
    parse_numbers,
)
from unalike.errors import InputError, create_unknown_name_error

_DECIMAL_SEPARATOR_BY_OPTION = {"number:decimal-point": ".", "number:decimal-comma": ","}
_DAY_FIRST_BY_OPTION = {"date:day-first": True, "date:month-first": False}
#: The valid values of KIND in `--column NAME=KIND`.
COLUMN_KIND_OPTIONS = (
    "number",
    "date",
    "category",
    "subject",
    "ignore",
    *_DECIMAL_SEPARATOR_BY_OPTION,
    *_DAY_FIRST_BY_OPTION,
)

_MIN_PARSED_FRACTION = 0.9
_MAX_TOKEN_COUNT = 10
# With at most this many distinct values, quantities such as `6 months` and `1 year` are categories.
_MAX_QUANTITY_CATEGORY_COUNT = 10
_DATE_NAME_PATTERN = re.compile(r"(?<![A-Za-z])(?i:date|datum|fecha|dob|birthday)(?![a-z])|[a-z]Date(?![a-z])")


def _is_parsable(sample: pd.Series, values: pd.Series) -> bool:
    """Return whether enough cells of `sample` were parsed into `values` to accept the column's type.

    Either `_MIN_PARSED_FRACTION` of the cells parsed, or the distinct values far outnumber the distinct tokens.
    """
    tokens = columns.extract_tokens(sample, values)
    parsed_values = values[tokens.isna().to_numpy()].dropna()
    if len(parsed_values) >= _MIN_PARSED_FRACTION * (len(parsed_values) + tokens.count()):
        return not parsed_values.empty
    token_count = tokens.nunique()
    return token_count <= _MAX_TOKEN_COUNT and parsed_values.nunique() > max(_MAX_TOKEN_COUNT, 2 * token_count)


def is_number_column(raw_column: pd.Series, separators: FileSeparators) -> bool:
    """Return whether `raw_column` contains numbers. A categorical or bool dtype never does."""
    if cells.is_numeric(raw_column):
        return True
    if isinstance(raw_column.dtype, pd.CategoricalDtype) or pd.api.types.is_bool_dtype(raw_column):
        return False
    sample = cells.sample_cells(cells.to_categorical_text(raw_column))
    return _is_parsable(sample, parse_numbers(sample, separators))


def is_date_column(raw_column: pd.Series) -> bool:
    """Return whether `raw_column` has a datetime dtype or contains dates as text."""
    if pd.api.types.is_datetime64_any_dtype(raw_column) or cells.is_numeric(raw_column):
        return not cells.is_numeric(raw_column)
    sample = cells.sample_cells(cells.to_categorical_text(raw_column))
    return _is_parsable(sample, DateParser(sample).parse(False, None))


def _has_serial_dates(name: str, raw_column: pd.Series, separators: FileSeparators) -> bool:
    """Return whether `raw_column` has spreadsheet serial days, given its `name` or dates in its other cells."""
    has_date_name = bool(_DATE_NAME_PATTERN.search(name))
    if cells.is_numeric(raw_column) and not has_date_name:
        return False
    sample = cells.sample_cells(raw_column)
    serial_days = columns.parse_serial_days(sample, separators)
    if serial_days.isna().all():
        return False
    dates = DateParser(sample).parse(False, None)
    values = dates.where(dates.notna(), serial_days.to_numpy())
    return (has_date_name or dates.notna().any()) and _is_parsable(sample, values)


def _check_single_unit(name: str, raw_column: pd.Series) -> None:
    """Raise `InputError` if `raw_column` contains quantities in different units, such as `500 g` and `1.5 kg`."""
    if cells.is_numeric(raw_column) or isinstance(raw_column.dtype, pd.CategoricalDtype):
        return
    texts = [cell for cell in cells.sample_cells(raw_column.drop_duplicates()) if isinstance(cell, str)]
    if len(texts) > _MAX_QUANTITY_CATEGORY_COUNT and (examples := find_mixed_units(texts)):
        first_cell, second_cell = (f"{cell!r} in row {(raw_column == cell).idxmax()}" for cell in examples[:2])
        raise InputError(
            f"Column {name!r} mixes units: {first_cell}, and {second_cell}. Convert it to one unit, or add "
            f'--column "{name}=category" or "{name}=ignore".'
        )


def _validate_kind_option(kind_option: str) -> None:
    if kind_option not in COLUMN_KIND_OPTIONS:
        raise create_unknown_name_error("column kind", kind_option, COLUMN_KIND_OPTIONS)


def override_column_format(column: Column, kind_option: str) -> Column:
    """Return `column` with the decimal separator or the day/month order that `kind_option` specifies."""
    _validate_kind_option(kind_option)
    if kind_option.partition(":")[0] != column.kind:
        raise InputError(f"The model reads {column.name!r} as {column.kind}, so it cannot be {kind_option}.")
    if kind_option in _DECIMAL_SEPARATOR_BY_OPTION:
        separator = _DECIMAL_SEPARATOR_BY_OPTION[kind_option]
        number_format = replace(column.spelling, decimal=separator, thousands=OPPOSITE_SEPARATOR[separator])
        return replace(column, spelling=number_format, follows_file=False)
    if kind_option in _DAY_FIRST_BY_OPTION:
        return replace(column, day_first=_DAY_FIRST_BY_OPTION[kind_option], follows_file=False)
    return column


def _add_tokens(column: Column, raw_column: pd.Series, separators: FileSeparators) -> Column:
    """Return `column` with up to `_MAX_TOKEN_COUNT` tokens of `raw_column`: those with digits, then by frequency."""
    values = columns.parse_column(column, raw_column, separators, "the data")
    if values.isna().all():
        raise InputError(f"Column {column.name!r} has no {column.kind}s.")
    counts = columns.extract_tokens(raw_column, values).value_counts()
    tokens = sorted(counts.index, key=lambda token: (not columns.has_digit(token), -counts[token], token))
    return replace(column, words=tuple(tokens[:_MAX_TOKEN_COUNT]))


def infer_number_column(
    name: str, raw_column: pd.Series, separators: FileSeparators, kind_option: str = "number"
) -> Column:
    """Return a number column whose format is inferred from `raw_column`, unless `kind_option` specifies it."""
    if cells.is_numeric(raw_column):
        column = Column(name, "number", spelling=infer_typed_number_format(raw_column, separators))
        return override_column_format(column, kind_option)
    column = Column(name, "number", spelling=NumberParser(raw_column, separators).infer_format())
    return _add_tokens(override_column_format(column, kind_option), raw_column, separators)


def infer_date_column(
    name: str, raw_column: pd.Series, separators: FileSeparators, kind_option: str = "date"
) -> Column:
    """Return a date column whose century and day/month order are inferred from `raw_column` and `kind_option`."""
    if pd.api.types.is_datetime64_any_dtype(raw_column):
        return Column(name, "date", first_year=infer_century_start(raw_column.dt.year.dropna().unique().tolist()))
    parser = DateParser(raw_column)
    day_first = (
        _DAY_FIRST_BY_OPTION[kind_option] if kind_option in _DAY_FIRST_BY_OPTION else parser.infer_day_first(name)
    )
    column = Column(name, "date", day_first=day_first, first_year=infer_century_start(parser.extract_years()))
    return _add_tokens(column, raw_column, separators)


def _infer_category_column(name: str, raw_column: pd.Series) -> Column:
    return Column(name, "category", case_matters=cells.is_case_sensitive(cells.to_categorical_text(raw_column)))


def create_column_of_kind(name: str, raw_column: pd.Series, separators: FileSeparators, kind_option: str) -> Column:
    """Return the column that `kind_option`, one of `COLUMN_KIND_OPTIONS`, specifies for `raw_column`."""
    _validate_kind_option(kind_option)
    if kind_option in ("ignore", "subject"):
        return Column(name, "ignored" if kind_option == "ignore" else "subject")
    if kind_option == "category":
        return _infer_category_column(name, raw_column)
    infer_format = infer_number_column if kind_option.startswith("number") else infer_date_column
    return infer_format(name, raw_column, separators, kind_option)


def infer_column(name: str, raw_column: pd.Series, separators: FileSeparators, target: pd.Series) -> Column:
    """Infer a column's kind from its `name`, its cells in `raw_column`, and their association with `target`."""
    if cells.is_nested(raw_column):
        return Column(name, "nested")
    if raw_column.isna().all():
        return Column(name, "empty")
    if pd.api.types.is_datetime64_any_dtype(raw_column) or _has_serial_dates(name, raw_column, separators):
        return infer_date_column(name, raw_column, separators)
    _check_single_unit(name, raw_column)
    if is_number_column(raw_column, separators):
        column = infer_number_column(name, raw_column, separators)
        values = columns.parse_column(column, raw_column, separators, "")
        identifier_kind = identifiers.infer_identifier_kind(name, values, target)
        return column if identifier_kind is None else Column(name, identifier_kind)
    text = cells.to_categorical_text(raw_column)
    if not text.count():
        return Column(name, "empty")
    if is_date_column(text):
        return infer_date_column(name, text, separators)
    identifier_kind = identifiers.infer_identifier_kind(name, text, target)
    if identifier_kind == "identifier" and any(" " in cell for cell in cells.sample_cells(text)):
        return Column(name, "free text")
    return _infer_category_column(name, text) if identifier_kind is None else Column(name, identifier_kind)
