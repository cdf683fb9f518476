"""Read the training or test split of `unalike audit`, and obtain its predictions from a classifier or from a file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.auditing.classifiers import Classifier
from unalike.auditing.rows import assign_clusters, validate_labels
from unalike.auditing.subjects import cluster_by_subject, get_requested_subjects, infer_subject_columns
from unalike.auditing.trained_model import SplitPredictions
from unalike.data import arrays, cells, locations, sources, tables
from unalike.data.columns import Column
from unalike.data.dataset import DataRequest, Dataset, Examples, Table
from unalike.data.header import find_column
from unalike.data.row_hashes import hash_rows
from unalike.data.texts import read_text_rows
from unalike.data.writing import unescape_formula
from unalike.errors import InputError
from unalike.loading.numeric_inputs import is_array_file, read_array

#: The column that `unalike predict` writes.
_PREDICTION_COLUMN = "prediction"


@dataclass(frozen=True)
class FileSplit:
    """The predictions on one split, with the source that it was read from."""

    name: str
    predictions: SplitPredictions
    #: The model's inputs, or all cells of the table if the predictions were stored. The split is `features[rows]`.
    features: Examples
    notes: list[str]
    rows: slice


def _read_class_column(table: Table, column_name: str) -> Array:
    values = cells.to_categorical_text(tables.get_column(table, column_name), keep_na=True)
    if values.isna().any():
        raise InputError(f"Row {values.isna().idxmax()} of {table.source} has no value in {column_name!r}.")
    return values.to_numpy(object)


def _read_table(request: DataRequest, extra_names: Sequence[str] = (), schema: Sequence[Column] = ()) -> Table:
    path = Path(str(request.data))
    subject_names = [name for name, kind in request.column_kinds.items() if kind == "subject"]
    target_names = [request.target] if request.target else tables.DEFAULT_TARGET_NAMES
    locations.check_paths_exist(path)
    with sources.translate_read_errors(path):
        text_names = [*target_names, *request.annotations, *subject_names, *extra_names]
        return tables.read_table(path, text_names, schema, request.sheet)


class _LabeledTable:
    """The labeled rows of a table, with the groups and subjects that `request` specifies or that are inferred."""

    def __init__(
        self, request: DataRequest, table: Table, schema: Sequence[Column] = (), prediction_name: str = ""
    ) -> None:
        self.target = tables.find_target(table, request.target)
        self.table = table = tables.select_labeled_rows(table, self.target)
        self.labels = _read_class_column(table, self.target)
        group_columns = {name: tables.get_column(table, name) for name in request.annotations}
        self.groups = pd.DataFrame(group_columns, table.cells.index)
        subject_names = infer_subject_columns(table, self.target, schema, [prediction_name])
        #: The entries of --column that concern a model's parsing and not the subjects.
        self.column_formats = {}
        for name, kind in request.column_kinds.items():
            if (exact_name := tables.get_column(table, name).name) == self.target:
                raise InputError(f"--column {name}={kind} does not apply, because {name!r} is the target column.")
            if kind == "ignore" and exact_name in subject_names:
                subject_names.remove(exact_name)
            elif kind != "subject":
                self.column_formats[name] = kind
        if self.column_formats and not schema:
            name, kind = next(iter(self.column_formats.items()))
            raise InputError(
                f"--column {name}={kind} has no effect, because no features are parsed. Only NAME=subject applies, "
                "and NAME=ignore for an inferred subject column."
            )
        requested_names = get_requested_subjects(table.cells, request.column_kinds)
        subject_columns = {name: table.cells[name] for name in (*requested_names, *subject_names)}
        self.subjects, self.subject_notes = cluster_by_subject(subject_columns, requested_names)

    def create_split(self, predictions: Array, features: Examples | None, notes: list[str]) -> FileSplit:
        """Return the split with `predictions`. `features` are the model's inputs, or None if they are unknown."""
        row_hashes = None if features is None else hash_rows(features)
        clusters = assign_clusters(row_hashes, self.labels, self.subjects)
        split = SplitPredictions(self.labels, predictions, self.groups, clusters, row_hashes)
        name = Path(str(self.table.source)).name
        notes = [f"Read {name}: {len(self.labels):,} rows.", *notes, *self.subject_notes]
        return FileSplit(name, split, self.table.cells if features is None else features, notes, slice(None))


def _read_prediction_file(path: Path, table: Table, labeled_table: Table) -> Table:
    """Return the rows of the prediction file `path` that correspond to `labeled_table`, a subset of `table`.

    The file has one row for each row of `table`, with or without its blank and summary rows.
    """
    if is_array_file(str(path)):
        raise InputError(f"--predictions requires a table with a {_PREDICTION_COLUMN!r} column, got {path}.")
    with sources.translate_read_errors(path):
        prediction_table = tables.read_table(path, [_PREDICTION_COLUMN])
    data_rows = tables.select_data_rows(table).cells.index
    # `predict` keeps the blank rows, but omits the summary rows at the end of a table.
    candidate_indexes = (table.cells.index, table.cells.loc[: data_rows[-1]].index, data_rows)
    prediction_cells = prediction_table.cells
    for rows in (prediction_cells, prediction_cells.dropna(how="all")):
        for index in candidate_indexes:
            if len(index) == len(rows):
                return replace(prediction_table, cells=rows.iloc[index.get_indexer(labeled_table.cells.index)])
    raise InputError(f"{path} has {len(prediction_cells):,} rows, but {table.source} has {len(table.cells):,}.")


def read_stored_predictions(request: DataRequest, source: str) -> FileSplit:
    """Return the split of the table `request.data`. `source` is its prediction column, or a prediction file."""
    table = _read_table(request, [source])
    column_name = find_column(source, table.cells.columns)
    rows = _LabeledTable(request, table, prediction_name=column_name or "")
    if column_name == rows.target:
        raise InputError(f"The column {rows.target!r} cannot hold both the labels and the predictions. See --target.")
    prediction_table = rows.table
    if column_name is None and Path(source).is_file():
        prediction_table, source = _read_prediction_file(Path(source), table, rows.table), _PREDICTION_COLUMN
    codes, names = pd.factorize(_read_class_column(prediction_table, source))
    label_keys = set(map(cells.fold_case, set(rows.labels)))
    names = np.array(
        [name if cells.fold_case(name) in label_keys else unescape_formula(name) for name in names], object
    )
    for code, name in enumerate(names):
        if name in cells.MISSING_VALUE_TOKENS and cells.fold_case(name) not in label_keys:
            raise InputError(
                f"Row {prediction_table.cells.index[(codes == code).argmax()]} of {prediction_table.source} has "
                f"{name!r} instead of a prediction in {source!r}. Predict every row, or delete the row."
            )
    numbers = pd.to_numeric(names, errors="coerce")
    if numbers.dtype.kind == "f" and not np.isnan(numbers).any() and not set(names) <= set(rows.labels):
        validate_labels(numbers, len(names), f"the column {source!r}")  # This rejects probabilities.
    return rows.create_split(names[codes], None, rows.table.notes)


def predict_table(request: DataRequest, classifier: Classifier) -> FileSplit:
    """Return the split of the table `request.data`, with the predictions of a `compare` model or a text model."""
    predictor, options = classifier.model.predictor, classifier.options
    if predictor is not None and predictor.columns:
        rows = _LabeledTable(request, _read_table(request, schema=predictor.columns), predictor.columns)
        encoded_rows = predictor.read(rows.table, columns=rows.column_formats)
        predictions = classifier.predict_encoded_rows(encoded_rows)
        return rows.create_split(predictions, encoded_rows.examples, encoded_rows.notes)
    if classifier.input_name != "input_ids":
        expected_inputs = "images" if classifier.expects_images else "its inputs as an .npz file"
        raise InputError(f"{options.name} expects {expected_inputs}, but {request.data} is a table.")
    texts, table = read_text_rows(str(request.data), options.text_columns, target=request.target, sheet=request.sheet)
    if table is None:
        raise InputError(f"An audit requires class labels, but {request.data} is plain text. Pass a table.")
    rows = _LabeledTable(request, table)
    texts = [texts[index] for index in table.cells.index.get_indexer(rows.table.cells.index)]
    return rows.create_split(classifier.predict_texts(texts), pd.DataFrame(texts), rows.table.notes)


def _read_raw_inputs(request: DataRequest, dataset: Dataset) -> Array:
    """Return the feature arrays of both splits of `dataset` with their stored dtype and axis order."""
    train_inputs = read_array(str(request.data))
    if not dataset.test_row_count:
        return train_inputs
    test_path = Path(request.test or request.data)
    test_inputs = arrays.NpzArchive(test_path).find_array("x_test")
    return np.concatenate([train_inputs, read_array(str(test_path)) if test_inputs is None else test_inputs])


def _predict_examples(request: DataRequest, dataset: Dataset, classifier: Classifier) -> Array:
    predictor, name = classifier.model.predictor, classifier.options.name
    is_table = isinstance(dataset.features, pd.DataFrame)
    if classifier.options.text_columns:
        raise InputError(f"--text-column requires a table of texts, but {dataset.name} is not one.")
    if classifier.expects_images:
        if is_table:
            raise InputError(f"The model expects images, unlike {dataset.name}.")
        return classifier.predict_images(dataset.features)
    if predictor is not None:
        if not is_table:
            raise InputError(f"The model expects a table, unlike {dataset.name}.")
        return classifier.predict_encoded_rows(predictor.read(dataset.features))
    if any(str(path).lower().endswith(suffix) for path, suffix in ((request.data, ".npz"), (request.target, ".npy"))):
        return classifier.predict_array(_read_raw_inputs(request, dataset))
    if is_table or classifier.input_name:
        raise InputError(f"{name} cannot read {dataset.name}. Pass its inputs and the labels as an .npz file.")
    return classifier.predict_images(dataset.features)


def predict_dataset(request: DataRequest, classifier: Classifier) -> list[FileSplit]:
    """Return the splits of arrays, images or a public dataset, of which the last is the test split."""
    dataset = sources.load_dataset(replace(request, task="classification"))
    features: Any = dataset.features
    labels, predictions = (
        np.array(dataset.classes, object)[dataset.labels],
        _predict_examples(request, dataset, classifier),
    )
    row_hashes, groups = hash_rows(features), pd.DataFrame(dataset.annotations, pd.RangeIndex(len(dataset)))
    requested_names = get_requested_subjects(dataset.subjects, request.column_kinds)
    subjects, subject_notes = cluster_by_subject(dataset.subjects, requested_names)
    clusters = assign_clusters(row_hashes, labels, subjects)
    # The last note of a dataset describes a training task.
    notes = [f"Read {dataset.name}: {len(dataset):,} rows.", *dataset.notes[:-1], *subject_notes]
    test_start = len(dataset) - dataset.test_row_count
    row_slices = [slice(test_start), slice(test_start, None)] if dataset.test_row_count else [slice(None)]
    return [
        FileSplit(
            name,
            SplitPredictions(labels[rows], predictions[rows], groups.iloc[rows], clusters[rows], row_hashes[rows]),
            features,
            notes,
            rows,
        )
        for rows, name in zip(row_slices, (dataset.name, Path(request.test or dataset.name).name), strict=False)
    ]
