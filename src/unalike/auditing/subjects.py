"""Find the subject ID columns of a table, and cluster its rows by subject."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.data import cells, splits
from unalike.data.column_inference import infer_column
from unalike.data.columns import Column
from unalike.data.dataset import Table
from unalike.data.header import find_column
from unalike.errors import InputError, format_names

# A column that averages more words per cell contains texts, whose duplicates are not subjects.
_MAX_MEAN_WORD_COUNT = 4


def _is_subject_column(table: Table, name: str, target: str) -> bool:
    column = table.cells[name]
    word_counts = [len(str(cell).split()) for cell in cells.sample_cells(column)]
    if sum(word_counts) <= _MAX_MEAN_WORD_COUNT * len(word_counts):
        with suppress(InputError):  # A column that the model does not read may have an ambiguous format.
            return infer_column(name, column, table.separators, table.cells[target]).kind == "subject"
    return False


def infer_subject_columns(
    table: Table, target: str, schema: Sequence[Column], excluded_names: Collection[str]
) -> list[str]:
    """Return the subject ID columns of `table`. A column in a model's `schema` keeps the kind that it has there."""
    kinds_by_name = {find_column(column.name, table.cells.columns): column.kind for column in schema}
    return [
        name
        for name in table.cells
        if name not in (target, *excluded_names)
        and (kinds_by_name[name] == "subject" if name in kinds_by_name else _is_subject_column(table, name, target))
    ]


def get_requested_subjects(column_names: Iterable[str], column_kinds: Mapping[str, str]) -> list[str]:
    """Return those of `column_names` that `column_kinds` declares to be subject IDs, ignoring case."""
    names = list(column_names)
    matches = (find_column(name, names) for name, kind in column_kinds.items() if kind == "subject")
    return [name for name in matches if name is not None]


def cluster_by_subject(
    columns: Mapping[str, pd.Series], requested_names: Collection[str]
) -> tuple[Array | None, list[str]]:
    """Return a cluster index for each row, or None, and a note that names the columns that define the clusters.

    Rows that have an ID in common in any of `columns` form one cluster. A column that is not in `requested_names` is
    skipped if it would chain most rows into one cluster.
    """
    clusters, used_names = None, list[str]()
    for name in sorted(columns, key=lambda name: name not in requested_names):
        subjects = splits.encode_groups(columns[name])
        merged_clusters = subjects if clusters is None else splits.merge_groups(clusters, subjects)
        if name in requested_names or splits.can_split(merged_clusters, 2):
            clusters, used_names = merged_clusters, [*used_names, name]
    if clusters is None:
        return None, []
    if len(np.unique(clusters)) < 2:
        raise InputError(
            f"All rows belong to one subject according to {format_names(used_names)}, but a confidence interval "
            "requires at least 2. Pass another column as --column NAME=subject."
        )
    return clusters, [f"Rows with the same {format_names(used_names)} count as one subject."]
