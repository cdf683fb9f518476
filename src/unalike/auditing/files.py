"""Audit a trained model, or stored predictions, on data files, for `unalike audit`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.auditing.classifiers import Classifier, ClassifierOptions
from unalike.auditing.file_splits import FileSplit, predict_dataset, predict_table, read_stored_predictions
from unalike.auditing.report import Audit
from unalike.auditing.rows import MIN_DISTINCT_ROW_COUNT, build_group_frame
from unalike.auditing.trained_model import SplitPredictions, audit_predictions
from unalike.data import arrays, sources, tables
from unalike.data.dataset import DataRequest
from unalike.data.header import find_column
from unalike.data.row_hashes import hash_rows
from unalike.data.targets import TASKS, normalize_group_names
from unalike.errors import InputError, create_unknown_name_error


def _is_table_file(path: object) -> bool:
    return Path(str(path)).is_file() and Path(str(path)).suffix.lower() not in arrays.ARRAY_SUFFIXES


def _has_sheet(path: Path, sheet: str) -> bool:
    if path.suffix.lower() not in tables.WORKBOOK_SUFFIXES:
        return False
    with sources.translate_read_errors(path), pd.ExcelFile(path, engine="openpyxl") as workbook:
        return find_column(sheet, workbook.sheet_names) is not None


def _create_table_requests(request: DataRequest) -> list[DataRequest]:
    """Return one request for each table of `request`. Its sheet is also read from a test workbook that has it."""
    if request.test is None:
        sources.validate_sheet_option(request.data, request.sheet)
        return [request]
    test_path = Path(request.test)
    if not _is_table_file(test_path):
        raise InputError(f"--test must be a table, as {request.data} is, got {test_path}.")
    test_sheet = request.sheet if request.sheet is not None and _has_sheet(test_path, request.sheet) else None
    is_workbook = Path(str(request.data)).suffix.lower() in tables.WORKBOOK_SUFFIXES
    if test_sheet is None:
        sources.validate_sheet_option(request.data, request.sheet)
    train_request = request if is_workbook else replace(request, sheet=None)
    return [train_request, replace(request, data=str(test_path), sheet=test_sheet)]


def _hash_split_rows(split: FileSplit) -> Array:
    row_hashes = split.predictions.row_hashes
    return hash_rows(split.features) if row_hashes is None else row_hashes


def _reject_identical_splits(train_split: FileSplit, test_split: FileSplit) -> None:
    """Raise `InputError` if both splits have the same rows, so that the test error would be a training error.

    Independent samples of a few distinct rows can be permutations of each other, so their order must also be equal.
    """
    if len(train_split.predictions.labels) != len(test_split.predictions.labels):
        return
    train_hashes, test_hashes = _hash_split_rows(train_split), _hash_split_rows(test_split)
    if len(np.unique(test_hashes)) >= MIN_DISTINCT_ROW_COUNT:
        train_hashes, test_hashes = np.sort(train_hashes), np.sort(test_hashes)
    if np.array_equal(train_hashes, test_hashes):
        raise InputError(
            f"The test rows of {test_split.name} are identical to the training rows of {train_split.name}. "
            "The test rows must be unseen by the model. Pass such rows with --test."
        )


def _reject_training_data(classifier: Classifier, test_split: FileSplit) -> None:
    """Raise `InputError` if `compare` trained `classifier`, or the model it was shrunk from, on `test_split`."""
    predictor = classifier.model.predictor
    record = None if predictor is None else predictor.training_data
    if record is not None and record.matches_rows(test_split.name, test_split.features, test_split.rows):
        copy_clause = "" if record.name == test_split.name else f", which has the same rows as {test_split.name}"
        raise InputError(
            f"The model in {classifier.options.name} was trained on {record.name}{copy_clause}. "
            "Pass unseen rows with --test."
        )


def _normalize_splits(splits: list[SplitPredictions], classifier: Classifier | None) -> list[SplitPredictions]:
    """Normalize the groups and labels of one or two `splits` jointly, so that each has the same name in both."""
    raw_groups = pd.concat([split.groups.astype(object) for split in splits], ignore_index=True)
    groups = build_group_frame({name: normalize_group_names(raw_groups[name]) for name in raw_groups}, len(raw_groups))
    labels = np.concatenate([split.labels for split in splits])
    labels = labels if classifier is None else classifier.resolve_labels(labels)
    boundary = len(splits[0].labels)
    return [
        replace(split, groups=groups[rows], labels=labels[rows])
        for split, rows in zip(splits, (slice(boundary), slice(boundary, None)), strict=False)
    ]


def _read_prediction_splits(request: DataRequest, predictions: Sequence[str]) -> list[FileSplit]:
    if not _is_table_file(request.data):
        raise InputError(f"--predictions requires the labels in a table file, but {request.data} is not one.")
    requests = _create_table_requests(request)
    if len(predictions) > len(requests):
        raise InputError("Pass --predictions once, or once for DATA and once for --test.")
    if len(predictions) < len(requests) and Path(predictions[0]).is_file():
        raise InputError("Pass --predictions twice: first the file for DATA, then the file for --test.")
    return [
        read_stored_predictions(split_request, predictions[index % len(predictions)])
        for index, split_request in enumerate(requests)
    ]


def audit_files(request: DataRequest, source: ClassifierOptions | Sequence[str]) -> Audit:
    """Audit the trained model that `source` identifies, or the prediction columns or files that it lists.

    `request.data` is the training split if `request.test` is set, and otherwise the test split.
    """
    if request.task not in (None, *TASKS):
        raise create_unknown_name_error("task", request.task, TASKS)
    if request.task == "regression":
        raise InputError("An audit requires class labels, so --task regression does not apply.")
    classifier = None
    if not isinstance(source, ClassifierOptions):
        splits = _read_prediction_splits(request, source)
    elif _is_table_file(request.data):
        requests, classifier = _create_table_requests(request), Classifier.load(source)
        splits = [predict_table(split_request, classifier) for split_request in requests]
    else:
        classifier = Classifier.load(source)
        splits = predict_dataset(request, classifier)
    if len(splits) == 2:
        _reject_identical_splits(*splits)
    if classifier is not None:
        _reject_training_data(classifier, splits[-1])
    *train_splits, test_split = _normalize_splits([split.predictions for split in splits], classifier)
    result = audit_predictions(test_split, train_splits[0] if train_splits else None)
    notes = [*(note for split in splits for note in split.notes), *(classifier.notes if classifier else ())]
    result.notes[:0] = dict.fromkeys(notes)
    if not train_splits:
        result.notes.append("To get generalization gaps, pass the training rows as DATA and the test rows as --test.")
    return result
