"""Validate the rows, labels, groups and class scores of an audit, and detect dependent rows."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from unalike.arrays import Array
from unalike.data import limits
from unalike.devices import convert_to_numpy
from unalike.errors import InputError

# With fewer distinct rows, or a larger fraction of repeats whose label differs, equal rows are treated as
# independent samples from a discrete distribution, and not as duplicates.
MIN_DISTINCT_ROW_COUNT, _MAX_LABEL_CONFLICT_FRACTION = 15, 0.05


def count_rows(x: Any) -> int:
    """Return the row count of `x`, which may be a mapping of a model's keyword arguments."""
    if isinstance(x, Mapping):
        return count_rows(next(iter(x.values())))
    if isinstance(x, str | PathLike):
        raise InputError(f"X must contain the rows, but is the path {x}. Use `unalike audit` to read files.")
    return x.shape[0] if hasattr(x, "shape") else len(x)


def is_fitted(estimator: Any) -> bool:
    """Return whether the scikit-learn `estimator` has been fitted."""
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        return False
    return True


def select_rows(x: Any, row_indices: Array) -> Any:
    """Return the rows at `row_indices` of a DataFrame, an array, a tensor, a sparse matrix or a list."""
    if hasattr(x, "iloc"):
        return x.iloc[row_indices]
    return x[row_indices] if hasattr(x, "shape") else [x[index] for index in row_indices]


def validate_labels(y: Any, row_count: int, display_name: str = "y") -> Array:
    """Return `y` as an array of `row_count` class labels, or raise an `InputError` that names `display_name`."""
    labels = convert_to_numpy(y)
    if labels.shape != (row_count,) or pd.isna(labels).any():
        raise InputError(
            f"{display_name} must have one class for each of the {row_count:,} rows and no missing value, "
            f"got shape {labels.shape}."
        )
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise InputError(f"An audit requires class labels, but {display_name} has continuous values.")
    limits.check_limit(display_name, "classes", len(pd.unique(labels)), limits.MAX_CLASS_COUNT)
    return labels


def select_top_classes(scores: Array) -> Array:
    """Return the index of the highest of each row of `scores`, or raise `InputError` if one is NaN or infinite."""
    if not (is_finite := np.isfinite(scores.max(1))).all():
        raise InputError(
            f"The model's outputs must be finite, but are NaN or infinite for {(~is_finite).sum():,} of the "
            f"{len(scores):,} rows. Check whether its training diverged, and whether its inputs are finite."
        )
    return scores.argmax(1)


def build_group_frame(groups: Any, row_count: int) -> pd.DataFrame:
    """Convert `groups` to a DataFrame with `row_count` rows and one column per group attribute."""
    if groups is None:
        return pd.DataFrame(index=range(row_count))
    if not isinstance(groups, pd.DataFrame | Mapping):
        groups = {getattr(groups, "name", None) or "group": groups}
    columns = {"group class" if name == "class" else str(name): convert_to_numpy(groups[name]) for name in groups}
    for name, column in columns.items():
        if column.shape != (row_count,):
            raise InputError(
                f"groups must have one value for each of the {row_count:,} rows, got shape {column.shape}."
            )
        limits.check_limit(f"The attribute {name!r}", "groups", len(pd.unique(column)), limits.MAX_CLASS_COUNT)
    return pd.DataFrame(columns, index=range(row_count))


def assign_clusters(row_hashes: Array | None, labels: Array, subjects: Any) -> Array:
    """Return a cluster index for each row, which is equal for the rows of one subject, or else for duplicate rows.

    `row_hashes` is the result of `hash_rows`, or None if the inputs are not available.
    """
    if subjects is not None:
        subjects = convert_to_numpy(subjects)
        if subjects.shape != labels.shape or pd.isna(subjects).any():
            raise InputError(f"subjects must have one non-missing value for each of the {len(labels):,} rows.")
        return pd.factorize(subjects)[0]
    clusters = np.arange(len(labels)) if row_hashes is None else pd.factorize(row_hashes)[0]
    first_indices = np.unique(clusters, return_index=True)[1]
    distinct_count = len(first_indices)
    conflict_count = (labels != labels[first_indices][clusters]).sum()
    max_conflict_count = _MAX_LABEL_CONFLICT_FRACTION * (len(clusters) - distinct_count)
    are_duplicates = distinct_count >= MIN_DISTINCT_ROW_COUNT and conflict_count <= max_conflict_count
    return clusters if are_duplicates else np.arange(len(labels))
