"""Infer the task from a target column, and encode the column as class indices or regression values."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.data import cells, columns, limits
from unalike.data.column_inference import infer_number_column, is_number_column
from unalike.data.dataset import Dataset, RawDataset
from unalike.data.numerals import FileSeparators, parse_numbers
from unalike.errors import InputError, create_unknown_name_error, format_names

TASKS = ("classification", "regression")
# A numeric target with at most this many distinct values is always inferred to be a classification target.
_MAX_INTEGER_CLASS_COUNT = 20
_MAX_FRACTIONAL_CLASS_COUNT = 10


def encode_class_labels(raw_column: pd.Series, source: object) -> tuple[Array, list[str]]:
    """Return the class index of each cell of `raw_column`, or -1 if it is empty, and the class names.

    Labels that differ only in whitespace, case or a trailing `.0` form one class, named by its most frequent variant.
    """
    limits.check_limit(source, "classes", raw_column.nunique(), limits.MAX_CLASS_COUNT)
    text = cells.to_categorical_text(raw_column, keep_na=True)
    is_case_sensitive = cells.is_case_sensitive(text)

    def normalize_label(label: str) -> str:
        integer_match = re.fullmatch(r"(-?\d+)[.,]0+", label)
        return integer_match[1] if integer_match else label if is_case_sensitive else cells.fold_case(label)

    name_by_key: dict[str, str] = {}
    for label in text.value_counts().index:
        name_by_key.setdefault(normalize_label(label), label)
    sorted_keys = sorted(name_by_key, key=lambda key: (len(key) if key.isdigit() else np.inf, key))
    index_by_key = {key: i for i, key in enumerate(sorted_keys)}
    index_by_code = np.array([*(index_by_key[normalize_label(label)] for label in text.cat.categories), -1])
    return index_by_code[text.cat.codes], [name_by_key[key] for key in sorted_keys]


def parse_regression_target(raw_column: pd.Series, separators: FileSeparators, source: object) -> pd.Series:
    """Parse `raw_column` as numbers. Missing cells and tokens without digits become NaN."""
    if pd.api.types.is_numeric_dtype(raw_column):
        return raw_column.astype(float)
    column = replace(infer_number_column(str(raw_column.name), raw_column, separators), words=())
    return columns.read_column_features(column, raw_column, separators, source)[column.name]


def infer_task(raw_column: pd.Series, separators: FileSeparators) -> str:
    """Return "regression" if `raw_column` has many distinct numbers that do not resemble class indices or codes.

    Return "classification" otherwise.
    """
    if not is_number_column(raw_column, separators):
        return "classification"
    counts = parse_numbers(raw_column, separators).value_counts()
    if (counts.index % 1 != 0).any():
        return "regression" if len(counts) > _MAX_FRACTIONAL_CLASS_COUNT else "classification"
    if len(counts) <= _MAX_INTEGER_CLASS_COUNT or any(
        re.match(r"\s*0\d", str(cell)) for cell in cells.sample_cells(raw_column)
    ):
        return "classification"
    # Class indices are consecutive from 0 or 1. A count variable can be too, but it has a tail of very rare values.
    are_indices = counts.index.min() in (0, 1) and np.ptp(counts.index) == len(counts) - 1
    return "classification" if are_indices and counts.min() >= max(2, counts.max() / 20) else "regression"


def _encode_classification_target(dataset: RawDataset, name: str) -> tuple[Array, list[str]]:
    """Return the class indices and the class names of `dataset`, and append any caveats to its notes."""
    labels, classes = encode_class_labels(dataset.target, name)
    if (labels < 0).any():
        raise InputError(f"Row {labels.argmin()} of {name} has an empty label.")
    label_variants = cells.to_categorical_text(dataset.target, keep_na=True).cat.categories
    if merged_labels := sorted(set(label_variants) - set(classes)):
        dataset.notes.append(
            f"These labels were merged as variants of another class name: {format_names(merged_labels)}."
        )
    class_names = dataset.class_names
    if class_names is not None and all(label.isdigit() and int(label) < len(class_names) for label in classes):
        classes = [str(class_names.astype(str)[int(label)]) for label in classes]
    elif class_names is not None:
        dataset.notes.append("class_names was not used, because the labels are not 0-based indices into it.")
    train_classes = np.unique(labels[: len(labels) - dataset.test_row_count])
    if len(train_classes) < 2:
        raise InputError(
            f"The training data of {name} has a single class, {classes[train_classes[0]]!r}. It needs at least two."
        )
    if unseen_count := np.isin(labels, train_classes, invert=True).sum():
        dataset.notes.append(f"{unseen_count:,} test rows belong to classes that have no training row.")
    return labels, classes


def _encode_regression_target(dataset: RawDataset, name: str) -> Array:
    values = parse_numbers(dataset.target, FileSeparators()).to_numpy()
    if not (is_finite := np.isfinite(values)).all():
        row_number, cell = dataset.target.index[is_finite.argmin()], dataset.target.iloc[is_finite.argmin()]
        raise InputError(f"The target of {name} must be a finite number, but row {row_number} has {cell!r}.")
    if np.ptp(values[: len(values) - dataset.test_row_count]) == 0:
        raise InputError(f"The target of {name} has a single value, {values[0]:g}.")
    return values


def build_dataset(raw_dataset: RawDataset, name: str, task: str | None) -> Dataset:
    """Encode the target of `raw_dataset` for `task`, or for the inferred task if `task` is None."""
    if task is not None and task not in TASKS:
        raise create_unknown_name_error("task", task, TASKS)
    has_class_names = raw_dataset.class_names is not None
    resolved_task = (
        task
        or raw_dataset.task
        or ("classification" if has_class_names else infer_task(raw_dataset.target, FileSeparators()))
    )
    if resolved_task == "classification":
        labels, classes = _encode_classification_target(raw_dataset, name)
        target_summary = f"{len(classes):,} classes ({format_names(classes)})"
    else:
        labels, classes = _encode_regression_target(raw_dataset, name), []
        target_summary = f"from {labels.min():g} to {labels.max():g}"
    override_hint = "" if task else " The task was inferred, and --task overrides it."
    notes = [*raw_dataset.notes, f"Task: {resolved_task}, {target_summary}.{override_hint}"]
    return Dataset(
        name,
        raw_dataset.features,
        labels,
        classes,
        raw_dataset.test_row_count,
        raw_dataset.columns,
        notes,
        raw_dataset.annotations,
        raw_dataset.subjects,
    )


def normalize_group_names(raw_column: pd.Series) -> Array:
    """Return the group name of each cell of `raw_column`, merging variants as `encode_class_labels` does."""
    indices, names = encode_class_labels(raw_column, f"The column {raw_column.name!r}")
    return np.array([*names, "(empty)"])[indices]
