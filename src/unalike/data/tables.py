"""Read tables, and convert them into training datasets or into features for inference."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from unalike.data import cells, columns, limits, targets
from unalike.data.column_inference import create_column_of_kind, infer_column
from unalike.data.columns import Column
from unalike.data.dataset import DataRequest, RawDataset, Table
from unalike.data.delimited import get_format_suffix, read_delimited
from unalike.data.header import find_column
from unalike.data.json_lines import JSON_LINES_SUFFIXES, read_json_lines
from unalike.data.notes import describe_training_columns
from unalike.data.sheets import normalize_frame, read_parquet, read_workbook
from unalike.data.totals import find_summary_rows
from unalike.errors import InputError, create_unknown_name_error, format_names

#: The name that messages use for an in-memory DataFrame.
DATAFRAME_SOURCE = "the DataFrame"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".zip", ".json", ".pkl", ".pt", ".arrow", ".feather")
#: The suffixes that denote a table, including those that `read_table` rejects.
TABLE_SUFFIXES = (".csv", ".tsv", *JSON_LINES_SUFFIXES, *_PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
DEFAULT_TARGET_NAMES = ("label", "target", "class", "y")
_SUMMARY_REASON = "as totals or averages"


def _match_rows(frame: pd.DataFrame, predicate: Callable[[str, pd.Series], pd.Series]) -> pd.Series:
    """Return a mask of the rows of `frame` for which `predicate(name, column)` is true in every column.

    Each column is evaluated only on the rows that matched all previous columns.
    """
    candidate_rows = frame.index
    for name, column in frame.items():
        if (candidate_rows := candidate_rows[predicate(name, column.loc[candidate_rows]).to_numpy()]).empty:
            break
    return pd.Series(frame.index.isin(candidate_rows), frame.index)


def _is_blank(_: str, column: pd.Series) -> pd.Series:
    is_text = not (cells.is_numeric(column) or cells.is_nested(column))
    return (cells.to_categorical_text(column, keep_na=True) if is_text else column).isna()


def _matches_column_name(name: str, column: pd.Series) -> pd.Series:
    is_text = not (cells.is_numeric(column) or cells.is_nested(column))
    text = cells.to_categorical_text(column if is_text else column.iloc[:0], keep_na=True)
    is_name = text.isin([cell for cell in text.cat.categories if cell.casefold() == name.casefold()])
    return is_name.reindex(column.index, fill_value=False)


def drop_rows(table: Table, mask: pd.Series, reason: str) -> Table:
    """Return `table` without the rows in `mask`, and with a note that states `reason` and their row numbers."""
    if not mask.any():
        return table
    row_numbers = format_names(map(str, table.cells.index[mask])).replace("'", "")
    note = f"Dropped {reason}: row {row_numbers} of {table.source}."
    return replace(table, cells=table.cells[~mask], notes=[*table.notes, note])


def read_table(
    path: Path | pd.DataFrame,
    text_columns: Collection[str],
    schema: Sequence[Column] = (),
    sheet: str | None = None,
    *,
    is_text_table: bool = False,
) -> Table:
    """Read the cells of `path`, dropping blank lines and repeated headers but keeping rows of empty cells.

    In a delimited file, `text_columns` are read as strings, as are the columns of a trained model's `schema` that
    pandas could misparse. `sheet` selects a workbook's sheet. If `is_text_table` is true, the table is the input of a
    text model: its header is optional, and a delimited file is read entirely as strings.
    """
    if isinstance(path, pd.DataFrame):
        return Table(normalize_frame(path, DATAFRAME_SOURCE), DATAFRAME_SOURCE)
    suffix = get_format_suffix(path)
    if suffix in _PARQUET_SUFFIXES:
        return read_parquet(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"Cannot read {suffix} files. Save {path} as CSV, JSON Lines (.jsonl), Parquet, xlsx or .npz.")
    if suffix in WORKBOOK_SUFFIXES:
        table = read_workbook(path, [column.name for column in schema if column.is_used], sheet, is_text_table)
    elif suffix in JSON_LINES_SUFFIXES:
        table = read_json_lines(path)
    else:
        table = read_delimited(path, text_columns, schema, is_text_table)
    limits.check_limit(path, "rows", len(table.cells), limits.MAX_ROW_COUNT)
    limits.check_limit(path, "cells", table.cells.size, limits.MAX_VALUE_COUNT)
    table = drop_rows(table, _match_rows(table.cells, _matches_column_name), "as a repeated header")
    if table.cells.empty:
        raise InputError(f"{path} has no rows of data.")
    return table


def get_column(table: Table, name: str) -> pd.Series:
    """Return the column `name` of `table`, ignoring case if there is no exact match, or raise `InputError`."""
    column_name = find_column(name, table.cells.columns)
    if column_name is None:
        raise create_unknown_name_error(f"column in {table.source} named", name, table.cells.columns)
    return table.cells[column_name]


def read_table_features(table: Table, schema: list[Column]) -> pd.DataFrame:
    """Parse the feature columns of `schema` from `table`, matching them by name."""
    features: dict[str, pd.Series] = {}
    for column in (column for column in schema if column.is_used):
        features |= columns.read_column_features(column, get_column(table, column.name), table.separators, table.source)
    return pd.DataFrame(features, copy=False)


def select_data_rows(table: Table, categories: Collection[str] = ()) -> Table:
    """Return `table` without blank rows and summary rows. `categories` is passed to `find_summary_rows`."""
    table = drop_rows(table, _match_rows(table.cells, _is_blank), "as blank")
    return table if table.cells.empty else drop_rows(table, find_summary_rows(table, categories), _SUMMARY_REASON)


def drop_trailing_summary_rows(table: Table, categories: Collection[str]) -> Table:
    """Return `table` without the summary rows at its end. `categories` is passed to `find_summary_rows`.

    A summary row before a row of data raises `InputError`, because dropping it would misalign later predictions.
    """
    is_blank = _match_rows(table.cells, _is_blank)
    if is_blank.all():
        return table
    is_summary = find_summary_rows(replace(table, cells=table.cells[~is_blank]), categories)
    if not is_summary.any():
        return table
    if not is_summary.loc[is_summary.idxmax() :].all() or is_summary.all():
        raise InputError(
            f"Row {is_summary.idxmax()} of {table.source} contains totals or averages of other rows, so it cannot "
            "receive a prediction. Delete the summary rows."
        )
    last_data_row = is_summary.index[~is_summary][-1]
    table = drop_rows(table, is_summary.reindex(table.cells.index, fill_value=False), _SUMMARY_REASON)
    return replace(table, cells=table.cells.loc[:last_data_row])


def select_labeled_rows(table: Table, target: str) -> Table:
    """Return `table` without blank rows, summary rows, and rows whose `target` cell is empty."""
    table = select_data_rows(table)
    is_unlabeled = _is_blank(target, get_column(table, target))
    if is_unlabeled.all():
        raise InputError(f"The column {target!r} of {table.source} is empty.")
    return drop_rows(table, is_unlabeled, f"for an empty {target!r}")


def _convert_target_to_numbers(table: Table, target: str) -> Table:
    """Return `table` with its `target` column parsed as numbers, and without the rows where that is not a number."""
    raw_column = get_column(table, target)
    values = targets.parse_regression_target(raw_column, table.separators, table.source)
    table = replace(table, cells=table.cells.assign(**{raw_column.name: values}))
    return drop_rows(table, values.isna(), f"for a non-numeric {target!r}")


def find_target(table: Table, name: str | None) -> str:
    """Return the exact name in `table` of the column `name`, or of the first of `DEFAULT_TARGET_NAMES` if None."""
    column_names = table.cells.columns
    default_matches = (find_column(default_name, column_names) for default_name in DEFAULT_TARGET_NAMES)
    name = name or next(filter(None, default_matches), None)
    if name is None:
        raise InputError(
            "Name the target column 'label', or specify it with --target. "
            f"The columns of {table.source} are {format_names(column_names)}."
        )
    return get_column(table, name).name


def _infer_schema(
    table: Table, target: str, excluded_names: list[str], kind_options: Mapping[str, str]
) -> list[Column]:
    if target in kind_options:
        raise InputError(f"{target!r} is the target column. Specify its type with --task, not with --column.")
    schema = [
        create_column_of_kind(name, raw_column, table.separators, kind_options[name])
        if name in kind_options
        else infer_column(name, raw_column, table.separators, table.cells[target])
        for name, raw_column in table.cells.items()
        if name not in (target, *excluded_names)
    ]
    if not any(column.is_used for column in schema):
        column_summary = ", ".join(f"{column.name!r} ({column.kind})" for column in schema[:12]) or "no columns"
        raise InputError(
            f"{table.source} has no column of numbers, dates or categories. Besides {target!r} it has "
            f"{column_summary}. --column NAME=KIND overrides the inferred kind of a column."
        )
    return schema


def build_from_tables(request: DataRequest, table_reader: Callable[..., Table] = read_table) -> RawDataset:
    """Build a dataset from the training table and the optional test table of `request`.

    `table_reader` has the signature of `read_table`.
    """
    target_names = [request.target] if request.target else DEFAULT_TARGET_NAMES
    text_columns = [*target_names, *request.annotations, *request.column_kinds]
    data: Any = Path(request.data) if isinstance(request.data, str) else request.data
    train_table = table_reader(data, text_columns, (), request.sheet)
    target = find_target(train_table, request.target)
    train_table = select_labeled_rows(train_table, target)
    task = request.task or targets.infer_task(train_table.cells[target], train_table.separators)
    if task == "regression":
        train_table = _convert_target_to_numbers(train_table, target)
    excluded_names = [get_column(train_table, name).name for name in request.excluded_columns]
    kind_options = {get_column(train_table, name).name: option for name, option in request.column_kinds.items()}
    schema = _infer_schema(train_table, target, excluded_names, kind_options)
    subject_names = [column.name for column in schema if column.kind == "subject"]
    tables = [train_table]
    if request.test is not None:
        test_table = select_labeled_rows(table_reader(request.test, text_columns, schema, None), target)
        tables.append(_convert_target_to_numbers(test_table, target) if task == "regression" else test_table)
    feature_frames = [read_table_features(table, schema) for table in tables]
    features = feature_frames[0] if len(feature_frames) == 1 else pd.concat(feature_frames)
    features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
    features.index = pd.RangeIndex(len(features))

    def concatenate_column(name: str) -> pd.Series:
        return pd.concat([get_column(table, name).copy() for table in tables])

    def read_annotation(name: str) -> pd.Series:
        raw_column = concatenate_column(name).reset_index(drop=True)
        if (kind_option := kind_options.get(get_column(train_table, name).name, "")).startswith("date"):
            column = create_column_of_kind(name, raw_column, train_table.separators, kind_option)
            epoch_days = columns.parse_column(column, raw_column, train_table.separators, train_table.source)
            return pd.to_datetime(epoch_days, unit="D").rename(name)
        return raw_column

    notes = [f"The target is the column {target!r}.", *(note for table in tables for note in table.notes)]
    if excluded_names:
        notes.append(f"Excluded from the features: {format_names(excluded_names)}.")
    return RawDataset(
        features,
        concatenate_column(target),
        test_row_count=len(features) - len(train_table.cells),
        columns=schema,
        notes=[*notes, *describe_training_columns(train_table, schema, features)],
        annotations={name: read_annotation(name) for name in request.annotations},
        subjects={name: _concatenate_subject_ids(tables, name) for name in subject_names},
        task=task,
    )


def _concatenate_subject_ids(tables: list[Table], name: str) -> pd.Series:
    """Concatenate the column `name` of `tables`. A test table that lacks it contributes missing values."""
    id_columns = [
        table.cells.get(find_column(name, table.cells.columns), pd.Series(None, table.cells.index)) for table in tables
    ]
    return pd.concat([column.astype(object) for column in id_columns], ignore_index=True)
