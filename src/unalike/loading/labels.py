"""Load the class labels of a data source, which are optional for inspection and compression."""

import re
from pathlib import Path

import numpy as np

from unalike.arrays import Array
from unalike.data import arrays, cells, locations, sources
from unalike.data.dataset import DataRequest, Table
from unalike.data.tables import find_target, get_column
from unalike.data.targets import encode_class_labels, infer_task
from unalike.errors import InputError
from unalike.labels import IGNORE_INDEX


def read_table_labels(table: Table, target: str | None) -> tuple[Array | None, list[str]]:
    """Return the class index of each row of `table`, and the class names.

    If the table has no usable labels, return `(None, [])` if `target` is None, and raise `InputError` otherwise.
    """
    try:
        column = get_column(table, find_target(table, target))
        if cells.is_nested(column):
            raise InputError(f"Column {column.name!r} contains lists or records, but --target requires class labels.")
        if infer_task(column, table.separators) != "classification":
            raise InputError(
                f"Column {column.name!r} contains regression targets, but --target requires class labels. Omit it."
            )
        labels, classes = encode_class_labels(column, table.source)
    except InputError:
        if target is not None:
            raise
        return None, []
    return np.where(labels < 0, IGNORE_INDEX, labels), classes


def load_source_labels(data: str, target: str | None, row_count: int) -> tuple[Array | None, list[str]]:
    """Return the class indices of the first `row_count` rows of the data source `data`, and the class names.

    Unusable labels are handled as in `read_table_labels`.
    """
    try:
        dataset = sources.load_dataset(DataRequest(data, target))
        if not dataset.classes:
            raise InputError(f"{data} has regression targets, but --target requires class labels. Omit it.")
        if row_count not in (len(dataset), len(dataset) - dataset.test_row_count):
            raise InputError(f"{data} has {row_count:,} rows, but {len(dataset):,} labels.")
    except InputError as error:
        if target is not None:
            raise InputError(f"Cannot use the labels: {error}") from error
        return None, []
    return dataset.labels[:row_count], dataset.classes


def load_array_labels(embeddings_path: str, target: str | None) -> Array | None:
    """Return the labels of the embeddings in `embeddings_path`, or None if there are none.

    `target` is the path of an .npy file, the name of an array in the same .npz file, or None for the default names.
    """
    with sources.translate_read_errors(embeddings_path, target):
        if target is not None and target.lower().endswith(".npy"):
            locations.check_paths_exist(Path(target))
            return np.load(target, allow_pickle=False)
        if embeddings_path.lower().endswith(".npz"):
            archive = arrays.NpzArchive(Path(embeddings_path))
            if target is None:
                return archive.find_array(*arrays.LABEL_ARRAY_NAMES)
            return archive.require_array(target.lower())
    if target is not None:
        raise InputError(f"The labels of {embeddings_path} must be an .npy file, got {target!r}.")
    return None


def map_classes_to_outputs(classes: list[str], output_names: list[str], is_requested: bool = False) -> Array | None:
    """Return the model output index of each of `classes`, or None if one of them has no output.

    Classes are matched to `output_names` ignoring case, or else as 0-based indices. Unless the user named the label
    column (`is_requested`), indices must cover half of the outputs, so that 10 digits do not match 1,000 classes.
    """
    index_by_name = {name.casefold(): index for index, name in enumerate(output_names)}
    if classes and all(name.casefold() in index_by_name for name in classes):
        return np.array([index_by_name[name.casefold()] for name in classes])
    matches = [re.fullmatch(r"(\d+)([.,]0+)?", name) for name in classes]
    if not classes or not all(matches):
        return None
    indices = np.array([int(match[1]) for match in matches if match])
    is_plausible = is_requested or 2 * len(indices) >= len(output_names)
    return indices if is_plausible and indices.max() < len(output_names) else None
