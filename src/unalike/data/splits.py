"""Split a dataset into training, validation and test rows, and inject label noise."""

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from unalike.arrays import Array
from unalike.data import cells, columns
from unalike.data.column_inference import infer_date_column, infer_number_column, is_date_column
from unalike.data.dataset import Dataset, Examples
from unalike.data.numerals import FileSeparators
from unalike.errors import InputError, format_names

FOLD_COUNT = 5
#: A dataset with fewer rows and no test set is cross-validated, because a single test fold would be too small.
CROSS_VALIDATION_ROW_THRESHOLD = 1000
#: This prefix on a column name forces a chronological split even if the column contains numbers instead of dates.
TIME_SPLIT_PREFIX = "time:"
_MIN_ROW_COUNT = 15
_MIN_TEST_ROW_COUNT = 5


@dataclass(frozen=True)
class Split:
    """The row indices of a training, a validation and a test set."""

    train: Array
    validation: Array
    test: Array


@dataclass(frozen=True)
class SplitPlan:
    """A single split, or one split per cross-validation fold."""

    splits: list[Split]
    notes: list[str]
    #: The group ID of each row if rows within a group are dependent, and otherwise None.
    clusters: Array | None = None


def find_duplicate_groups(features: Examples) -> Array:
    """Return a group ID for each row of `features`, such that identical rows have the same ID."""
    if isinstance(features, pd.DataFrame):
        hashes = pd.util.hash_pandas_object(features, index=False).to_numpy()
    else:
        row_buffers = (features[[index]].tobytes() for index in range(len(features)))
        hashes = np.array([blake2b(buffer, digest_size=8).hexdigest() for buffer in row_buffers])
    return pd.factorize(hashes)[0]


def _assign_folds(labels: Array, groups: Array, rng: np.random.Generator) -> Array:
    """Return a fold index for each row, stratified by `labels` and constant within each of `groups`."""
    _, first_rows, group_indices, group_sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    group_count = len(first_rows)
    group_order = np.lexsort((rng.random(group_count), -group_sizes, labels[first_rows]))
    fold_permutations = rng.permuted(np.tile(np.arange(FOLD_COUNT), (group_count // FOLD_COUNT + 1, 1)), axis=1)
    fold_by_group = np.empty(group_count, int)
    fold_by_group[group_order] = fold_permutations.ravel()[:group_count]
    return fold_by_group[group_indices]


def _split_randomly(dataset: Dataset, groups: Array, seed: int) -> list[Split]:
    rng = np.random.default_rng(seed)
    indices = np.arange(len(dataset) - dataset.test_row_count)

    def create_split(train_validation_indices: Array, test_indices: Array) -> Split:
        folds = _assign_folds(dataset.labels[train_validation_indices], groups[train_validation_indices], rng)
        is_validation = folds == folds.min()
        return Split(train_validation_indices[~is_validation], train_validation_indices[is_validation], test_indices)

    if dataset.test_row_count:
        return [create_split(indices, np.arange(len(indices), len(dataset)))]
    folds = _assign_folds(dataset.labels, groups, rng)
    split_count = FOLD_COUNT if len(dataset) < CROSS_VALIDATION_ROW_THRESHOLD else 1
    return [create_split(indices[folds != fold], indices[folds == fold]) for fold in range(split_count)]


def _split_by_time(dataset: Dataset, times: Array, column_name: str) -> Split:
    def split_off_latest_fold(indices: Array) -> tuple[Array, Array]:
        threshold = np.quantile(times[indices], 1 - 1 / FOLD_COUNT, method="higher")
        if not (is_earlier := times[indices] < threshold).any():
            raise InputError(f"The column {column_name!r} has too few distinct times to split by.")
        return indices[is_earlier], indices[~is_earlier]

    train_row_count = len(dataset) - dataset.test_row_count
    if dataset.test_row_count:
        train_validation_indices, test_indices = np.arange(train_row_count), np.arange(train_row_count, len(dataset))
    else:
        train_validation_indices, test_indices = split_off_latest_fold(np.arange(train_row_count))
    return Split(*split_off_latest_fold(train_validation_indices), test_indices)


def merge_groups(first_groups: Array, second_groups: Array) -> Array:
    """Return the connected components of the rows, which are linked by equal `first_groups` or `second_groups`."""
    node_count = first_groups.max() + second_groups.max() + 2
    edges = (first_groups, first_groups.max() + 1 + second_groups)
    adjacency = coo_array((np.ones(len(first_groups), bool), edges), (node_count, node_count))
    return connected_components(adjacency, directed=False)[1][first_groups]


def can_split(groups: Array, min_group_count: int) -> bool:
    """Return whether `groups` has at least `min_group_count` groups, and none with more than half of the rows."""
    group_sizes = np.unique(groups, return_counts=True)[1]
    return len(group_sizes) >= min_group_count and int(group_sizes.max()) <= len(groups) / 2


def encode_groups(raw_column: pd.Series) -> Array:
    """Return a group ID for each cell of `raw_column`, ignoring case. Each empty cell forms a separate group."""
    codes = pd.factorize(cells.to_categorical_text(raw_column, keep_na=True).astype(object).str.casefold())[0]
    return np.where(codes < 0, codes.max() + np.cumsum(codes < 0), codes)


def _find_subject_groups(dataset: Dataset) -> tuple[Array | None, list[str]]:
    """Return each row's subject group ID, or None, and the names of the subject columns that define the groups.

    Columns are merged in order, and a column is skipped if it would leave too few groups to split.
    """
    train_row_count, groups = len(dataset) - dataset.test_row_count, None
    column_names: list[str] = []
    for name, raw_column in dataset.subjects.items():
        column_groups = encode_groups(raw_column)
        merged_groups = column_groups if groups is None else merge_groups(groups, column_groups)
        # With one subject per class, holding out a subject would remove its class from training.
        if can_split(merged_groups[:train_row_count], max(FOLD_COUNT, 2 * len(dataset.classes))):
            groups, column_names = merged_groups, [*column_names, name]
    return groups, column_names


def find_independent_groups(dataset: Dataset) -> Array:
    """Return a group ID for each row of `dataset`, such that a subject's rows and duplicate rows have the same ID."""
    subject_groups, duplicate_groups = _find_subject_groups(dataset)[0], find_duplicate_groups(dataset.features)
    if subject_groups is None:
        return duplicate_groups
    return _merge_duplicate_groups(subject_groups, duplicate_groups, len(dataset))


def _merge_duplicate_groups(groups: Array, duplicate_groups: Array, train_row_count: int) -> Array:
    """Merge the `groups` that contain identical rows.

    Return `groups` unchanged if coincidental duplicates would chain them into one that is too large for a fold.
    """
    merged_groups = merge_groups(groups, duplicate_groups)
    max_group_size = max(int(np.bincount(groups[:train_row_count]).max()), train_row_count / FOLD_COUNT / 2)
    train_groups = merged_groups[:train_row_count]
    is_balanced = can_split(train_groups, FOLD_COUNT) and np.bincount(train_groups).max() <= max_group_size
    return merged_groups if is_balanced else groups


def _parse_times(dataset: Dataset, column_name: str) -> Array:
    raw_column = dataset.annotations[column_name]
    infer_format = infer_date_column if is_date_column(raw_column) else infer_number_column
    column = infer_format(column_name, raw_column, FileSeparators())
    times = columns.parse_column(column, raw_column, FileSeparators(), dataset.name)
    if times.isna().any():
        raise InputError(f"Cannot split by {column_name!r}: {times.isna().sum():,} of its times are missing.")
    return times.to_numpy()


def _create_grouped_plan(
    dataset: Dataset, groups: Array, column_names: list[str], duplicate_groups: Array, seed: int
) -> SplitPlan:
    train_row_count = len(dataset) - dataset.test_row_count
    if (group_count := len(np.unique(groups[:train_row_count]))) < FOLD_COUNT:
        raise InputError(
            f"Cannot split by {format_names(column_names)}: it has {group_count} groups, and {FOLD_COUNT} are needed."
        )
    notes = [f"The split is grouped: each of the {group_count:,} groups in {format_names(column_names)} is in one set."]
    if overlap_count := int(np.isin(groups[train_row_count:], groups[:train_row_count]).sum()):
        notes.append(f"{overlap_count:,} test rows belong to groups that also occur in the training data.")
    merged_groups = _merge_duplicate_groups(groups, duplicate_groups, train_row_count)
    return SplitPlan(_split_randomly(dataset, merged_groups, seed), notes, groups)


def _create_plan(dataset: Dataset, split_by: str | None, duplicate_groups: Array, seed: int) -> SplitPlan:
    if split_by is None:
        subject_groups, column_names = _find_subject_groups(dataset)
        if subject_groups is not None:
            return _create_grouped_plan(dataset, subject_groups, column_names, duplicate_groups, seed)
        # If the data has very few distinct rows, new data repeats them too, so duplicates are not leakage.
        can_group = can_split(duplicate_groups[: len(dataset) - dataset.test_row_count], _MIN_ROW_COUNT)
        return SplitPlan(_split_randomly(dataset, duplicate_groups if can_group else np.arange(len(dataset)), seed), [])
    column_name = split_by.removeprefix(TIME_SPLIT_PREFIX)
    raw_column = dataset.annotations[column_name]
    if (is_empty := cells.to_categorical_text(raw_column, keep_na=True).isna()).any():
        raise InputError(f"Cannot split by {column_name!r}: {is_empty.sum():,} of its cells are empty.")
    if column_name == split_by and not is_date_column(raw_column):
        return _create_grouped_plan(dataset, encode_groups(raw_column), [column_name], duplicate_groups, seed)
    note = f"Split by the time in {column_name!r}: training rows precede validation rows."
    return SplitPlan([_split_by_time(dataset, _parse_times(dataset, column_name), column_name)], [note])


def create_split_plan(dataset: Dataset, split_by: str | None, seed: int) -> SplitPlan:
    """Split `dataset` by the groups or the times in the column `split_by`, or randomly with `seed` if that is None.

    A random split assigns all rows of a subject, and all copies of a duplicate row, to the same set.
    """
    train_row_count = len(dataset) - dataset.test_row_count
    if train_row_count < _MIN_ROW_COUNT:
        raise InputError(f"{dataset.name} has {train_row_count} rows. A comparison needs at least {_MIN_ROW_COUNT}.")
    if 0 < dataset.test_row_count < _MIN_TEST_ROW_COUNT:
        raise InputError(
            f"The test set has {dataset.test_row_count} rows. A comparison needs at least {_MIN_TEST_ROW_COUNT}."
        )
    duplicate_groups = find_duplicate_groups(dataset.features)
    plan = _create_plan(dataset, split_by, duplicate_groups, seed)
    splits, notes = plan.splits, plan.notes
    grouped_names = [] if split_by else _find_subject_groups(dataset)[1]
    if ungrouped_names := [name for name in dataset.subjects if name not in grouped_names]:
        notes.append(f"The split is not grouped by {format_names(ungrouped_names)}, so a subject can be in two sets.")
    leaked_count = 0
    for split in splits:
        train_groups = duplicate_groups[np.concatenate([split.train, split.validation])]
        leaked_count += int(np.isin(duplicate_groups[split.test], train_groups).sum())
    if leaked_count:
        test_row_count = sum(len(split.test) for split in splits)
        notes.append(f"{leaked_count:,} of the {test_row_count:,} test rows also occur in the training data.")
    elif duplicate_count := train_row_count - len(np.unique(duplicate_groups[:train_row_count])):
        notes.append(f"{duplicate_count:,} rows are duplicates. None occurs in both the training set and the test set.")
    return plan


def subsample_indices(row_indices: Array, max_count: int) -> Array:
    """Return a sorted random subset of at most `max_count` of `row_indices`, drawn with a fixed seed."""
    return np.sort(np.random.default_rng(0).permutation(row_indices)[:max_count])


def corrupt_labels(labels: Array, noise_fraction: float, seed: int) -> Array:
    """Return `labels` with exactly `noise_fraction` of them replaced by a different, uniformly random class."""
    if noise_fraction == 0:
        return labels
    classes, class_indices = np.unique(labels, return_inverse=True)
    max_fraction = 1 - 1 / len(classes)
    if not 0 < noise_fraction < max_fraction:
        raise InputError(
            f"--label-noise must be at least 0 and below {max_fraction:.3g} for {len(classes)} classes, "
            f"got {noise_fraction}."
        )
    rng = np.random.default_rng(seed)
    corrupted_indices = rng.permutation(len(labels))[: round(noise_fraction * len(labels))]
    class_indices[corrupted_indices] += rng.integers(1, len(classes), len(corrupted_indices))
    return classes[class_indices % len(classes)]
