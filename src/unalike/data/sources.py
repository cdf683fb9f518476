"""Dispatch a data source to its reader, to load a training dataset or the features for inference."""

import csv
import lzma
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from unalike.data import arrays, public_datasets
from unalike.data.columns import Column
from unalike.data.dataset import DataRequest, Dataset, Examples, Table
from unalike.data.image_directories import load_image_directory
from unalike.data.images import IMAGE_SUFFIXES, ImageFiles, find_images
from unalike.data.locations import check_paths_exist, is_public_dataset
from unalike.data.sheets import normalize_frame
from unalike.data.tables import (
    DATAFRAME_SOURCE,
    WORKBOOK_SUFFIXES,
    build_from_tables,
    drop_trailing_summary_rows,
    read_table,
    read_table_features,
)
from unalike.data.targets import build_dataset
from unalike.errors import InputError


@contextmanager
def translate_read_errors(*paths: object) -> Iterator[None]:
    """Re-raise the I/O and parsing errors of the block as a one-line `InputError` that names `paths`."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, csv.Error, lzma.LZMAError, zlib.error) as error:
        names = " or ".join(str(path) for path in paths if path is not None)
        raise InputError(f"Cannot read {names}: {' '.join(str(error).split())}") from error


def validate_sheet_option(data: object, sheet: str | None) -> None:
    """Raise `InputError` if `sheet` is specified and `data` is not the path of a workbook."""
    if sheet is not None and not (isinstance(data, str | PathLike) and Path(data).suffix.lower() in WORKBOOK_SUFFIXES):
        raise InputError(f"--sheet {sheet!r} was specified, but the data is not a workbook.")


def load_dataset(request: DataRequest, fallback_target: str | None = None) -> Dataset:
    """Load the table, arrays, image directory or public dataset that `request` specifies.

    `fallback_target` is the target column of a table file if `request.target` is None.
    """
    data, test_data = request.data, request.test
    validate_sheet_option(data, request.sheet)
    source_names = (DATAFRAME_SOURCE if isinstance(source, pd.DataFrame) else source for source in (data, test_data))
    with translate_read_errors(*source_names):
        if isinstance(data, str) and is_public_dataset(data):
            return build_dataset(public_datasets.load_public_dataset(request), data, request.task)
        check_paths_exist(Path(data) if isinstance(data, str) else None, test_data)
        if isinstance(data, pd.DataFrame):
            return build_dataset(build_from_tables(request), DATAFRAME_SOURCE, request.task)
        path = Path(data)
        if not path.is_dir() and path.suffix.lower() not in arrays.ARRAY_SUFFIXES:
            request = replace(request, target=request.target or fallback_target)
            return build_dataset(build_from_tables(request), path.name, request.task)
        if isinstance(test_data, pd.DataFrame):
            raise InputError(f"The test data must have the same format as {data}, but is a DataFrame.")
        if path.is_dir():
            return build_dataset(load_image_directory(request), path.resolve().name, request.task or "classification")
        return build_dataset(arrays.load_arrays(request), path.name, request.task)


def _read_source(name: str, schema: list[Column], sheet: str | None, categories: Collection[str]) -> Any:
    path = Path(name)
    if is_public_dataset(name):
        return public_datasets.load_public_features(name)
    check_paths_exist(path)
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        return ImageFiles(tuple(find_images(path)[0]) if path.is_dir() else (path,))
    if path.suffix.lower() in arrays.ARRAY_SUFFIXES:
        return arrays.read_array_features(path)
    return drop_trailing_summary_rows(read_table(path, (), schema, sheet), categories)


def _match_columns_by_position(frame: pd.DataFrame, schema: list[Column], source: object) -> Table:
    """Assign the feature names of `schema`, in order, to the columns of `frame`, which came from an unnamed array."""
    feature_names = [column.name for column in schema if column.is_used]
    if frame.shape[1] != len(feature_names):
        raise InputError(f"The model expects {len(feature_names):,} columns, but {source} has {frame.shape[1]:,}.")
    return Table(frame.set_axis(feature_names, axis=1), source)


def load_features(
    data: Any, schema: list[Column], sheet: str | None = None, categories: Collection[str] = ()
) -> tuple[Examples, list[str]]:
    """Return the features of `data`, which is a path, a DataFrame or an array, and the reader's notes.

    An empty `schema` denotes an image model. `categories` are the model's case-folded categories, which distinguish
    a file's data rows from its totals.
    """
    source = data if isinstance(data, str | PathLike) else "the data"
    validate_sheet_option(data, sheet)
    with translate_read_errors(source):
        content = _read_source(str(data), schema, sheet, categories) if isinstance(data, str | PathLike) else data
        if isinstance(content, pd.DataFrame):
            content = Table(normalize_frame(content, source), source)
        elif not isinstance(content, Table | ImageFiles):
            content = arrays.convert_to_features(np.asarray(content), source, allow_missing=bool(schema))
        if isinstance(content, Table | pd.DataFrame) != bool(schema):
            raise InputError(f"The model expects {'a table' if schema else 'images'}, which {source} does not contain.")
        if not schema:
            return content, []
        table = content if isinstance(content, Table) else _match_columns_by_position(content, schema, source)
        if table.cells.empty:
            raise InputError(f"There are no rows in {source}.")
        return read_table_features(table, schema), table.notes
