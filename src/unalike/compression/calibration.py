"""The division of the calibration samples into train, validation and test splits, by group of duplicates."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import ceil
from typing import NamedTuple, Self

import numpy as np

from unalike.arrays import Array
from unalike.batching.batch import Batch
from unalike.batching.mixing import concatenate_batches, describe_layout
from unalike.compression.duplicates import find_duplicate_groups
from unalike.errors import InputError

#: Batches in iteration order, keyed by an index that is unique across the splits and stable across the stages.
IndexedBatches = dict[int, Batch]

MIN_SAMPLE_COUNT, _MIN_DISTINCT_SAMPLE_COUNT = 32, 24
_MIN_UNSPLITTABLE_BATCH_COUNT = 4
_TEST_FRACTION, _MAX_TEST_GROUP_COUNT = 0.25, 1200
_VALIDATION_FRACTION = 0.2
# A group with more than this fraction of the samples, and this multiple of the mean size, would dominate a held-out
# split, so it is always fitted.
_DOMINANT_GROUP_FRACTION, _DOMINANT_GROUP_FACTOR = 0.02, 3
# Batches that cannot be mixed are at most this large if the fits may use only the first few batches.
_UNMIXED_BATCH_SIZE, _MIN_PREFIX_BATCH_COUNT = 16, 8


class GroupedBatch(NamedTuple):
    """A batch, and the ID of each sample's group of duplicates. An unsplittable batch is one group."""

    batch: Batch
    group_ids: Array


@dataclass(frozen=True)
class CalibrationSplits:
    """The three splits of the calibration data. No group of duplicates is in more than one.

    Attributes:
        train: The batches to which weights are fitted.
        validation: The batches that select among candidates that were not fitted to them. After the selection, the
            final fit may include them.
        test: The batches that fit and select nothing. The reported change is measured on them.
        group_ids: The ID of each sample's group of duplicates, keyed by batch index.
        batch_size: The maximum size of a batch, or None if the batches are unsplittable.
    """

    train: IndexedBatches
    validation: IndexedBatches
    test: IndexedBatches
    group_ids: dict[int, Array]
    batch_size: int | None

    @property
    def train_and_validation(self) -> IndexedBatches:
        """The train and validation batches, interleaved so that every prefix contains both in proportion."""
        relative_positions = {
            batch_index: position / len(split)
            for split in (self.train, self.validation)
            for position, batch_index in enumerate(split)
        }
        return dict(sorted((self.train | self.validation).items(), key=lambda item: relative_positions[item[0]]))

    @property
    def sample_count(self) -> int:
        """The number of samples in all three splits."""
        return count_samples((self.train | self.validation | self.test).values())

    @property
    def group_count(self) -> int:
        """The number of groups in all three splits."""
        return self.count_groups(self.train | self.validation | self.test)

    def get_group_ids(self, batches: IndexedBatches) -> Array:
        """Return the group ID of each sample of `batches`, in order."""
        return np.concatenate([self.group_ids[batch_index] for batch_index in batches])

    def count_groups(self, batches: IndexedBatches) -> int:
        """Return the number of groups in `batches`."""
        return len(np.unique(self.get_group_ids(batches)))

    def divide_split(self, batches: IndexedBatches, fraction: float, seed: int) -> tuple[Self, list[IndexedBatches]]:
        """Divide `batches` at random into `fraction` of their groups and the rest. Both parts get new batch indices.

        Returns:
            The splits with the group IDs of the new batches added, and the two parts.
        """
        rng = np.random.default_rng(seed)
        first_count = max(1, round(fraction * self.count_groups(batches)))
        part_by_group = _draw_parts(self.get_group_ids(batches), [first_count], rng)
        grouped_batches = [GroupedBatch(batch, self.group_ids[index]) for index, batch in batches.items()]
        parts = _partition_batches(grouped_batches, part_by_group, self.batch_size, rng)
        indexed_parts, group_ids = _index_batches(parts, first_index=max(self.group_ids) + 1)
        return replace(self, group_ids=self.group_ids | group_ids), indexed_parts[::-1]


def count_samples(batches: Iterable[Batch]) -> int:
    """Return the total number of samples in `batches`."""
    return sum(batch.size for batch in batches)


def select_example(batches: Sequence[Batch], source_batch_size: int) -> Batch:
    """Return a few samples that have the median sample size: 16 for tabular data, and otherwise 2."""
    if not batches:
        raise InputError("data contains no samples.")
    batches = sorted(batches, key=lambda batch: batch.nbytes / batch.size)
    median_batch = batches[len(batches) // 2]
    if median_batch.select_samples([0]) is None:
        return median_batch
    is_tabular = all(array.ndim <= 2 and array.is_floating_point() for _, array in median_batch.inputs)
    # A model that is fed small batches may require them.
    sample_count, layout = min(16 if is_tabular else 2, source_batch_size), describe_layout(median_batch)
    if median_batch.size < sample_count:  # Subsampling may have left a single sample in each batch.
        similar_batches = [batch for batch in batches[len(batches) // 2 :][:16] if describe_layout(batch) == layout]
        median_batch = concatenate_batches(similar_batches)
    return median_batch.slice_samples(list(range(min(median_batch.size, sample_count))))


def _draw_parts(group_ids: Array, held_out_counts: Sequence[int], rng: np.random.Generator) -> Array:
    """Return each group's part: 1, 2 and so on for `held_out_counts` random groups each, and 0 for the others."""
    present_ids, sizes = np.unique(group_ids, return_counts=True)
    is_dominant = sizes > max(_DOMINANT_GROUP_FRACTION * len(group_ids), _DOMINANT_GROUP_FACTOR * sizes.mean())
    part_indices = np.repeat(np.arange(1, len(held_out_counts) + 1), held_out_counts)
    part_by_group = np.zeros(present_ids[-1] + 1, int)
    part_by_group[rng.permutation(present_ids[~is_dominant])[: len(part_indices)]] = part_indices
    return part_by_group


def _merge_batches(grouped_batches: list[GroupedBatch]) -> Iterator[GroupedBatch]:
    """Yield one batch for each layout in `grouped_batches`. The list is emptied, so that their memory is freed."""
    batches_by_layout = defaultdict(list)
    for grouped_batch in grouped_batches:
        batches_by_layout[describe_layout(grouped_batch.batch)].append(grouped_batch)
    grouped_batches.clear()
    for layout in list(batches_by_layout):
        batches, group_ids = zip(*batches_by_layout.pop(layout), strict=True)
        merged_batch = GroupedBatch(concatenate_batches(batches), np.concatenate(group_ids))
        del batches
        yield merged_batch


def _partition_batches(
    grouped_batches: list[GroupedBatch], part_by_group: Array, batch_size: int | None, rng: np.random.Generator
) -> list[list[GroupedBatch]]:
    """Return the shuffled batches of each part. Samples with the same shape are mixed across the original batches."""
    parts: list[list[GroupedBatch]] = [[] for _ in range(part_by_group.max() + 1)]
    if batch_size is None:
        for grouped_batch in grouped_batches:
            parts[part_by_group[grouped_batch.group_ids[0]]].append(grouped_batch)
    else:
        for batch, group_ids in _merge_batches(grouped_batches):
            for part_index in np.unique(part_by_group[group_ids]):
                sample_indices = rng.permutation(np.flatnonzero(part_by_group[group_ids] == part_index))
                parts[part_index].extend(
                    GroupedBatch(batch.slice_samples(chunk.tolist()), group_ids[chunk])
                    for chunk in np.array_split(sample_indices, ceil(len(sample_indices) / batch_size))
                )
    return [[part[index] for index in rng.permutation(len(part))] for part in parts]


def _index_batches(
    parts: Sequence[Sequence[GroupedBatch]], first_index: int
) -> tuple[list[IndexedBatches], dict[int, Array]]:
    batch_indices = count(first_index)
    indexed_parts = [{next(batch_indices): grouped_batch for grouped_batch in part} for part in parts]
    return (
        [{index: batch for index, (batch, _) in part.items()} for part in indexed_parts],
        {index: group_ids for part in indexed_parts for index, (_, group_ids) in part.items()},
    )


def _validate_sample_counts(sample_count: int, group_count: int) -> None:
    if sample_count < MIN_SAMPLE_COUNT:
        raise InputError(
            f"shrink needs at least {MIN_SAMPLE_COUNT} samples, got {sample_count}. A few hundred are recommended."
        )
    if group_count < _MIN_DISTINCT_SAMPLE_COUNT:
        consequence = ", so the model returns the same output for every sample" if group_count == 1 else ""
        raise InputError(
            f"shrink needs at least {_MIN_DISTINCT_SAMPLE_COUNT} distinct samples, but the {sample_count:,} samples "
            f"are duplicates or near-duplicates of {group_count}{consequence}. Pass a few hundred different samples."
        )


def _validate_batch_count(group_count: int) -> None:
    if group_count < _MIN_UNSPLITTABLE_BATCH_COUNT:
        raise InputError(
            f"shrink needs at least {_MIN_UNSPLITTABLE_BATCH_COUNT} batches, got {group_count} distinct ones. These "
            "batches cannot be split into samples, so entire batches are held out."
        )


def _choose_batch_size(batches: Sequence[Batch], source_batch_size: int, max_batch_size: int) -> int:
    """Return a batch size within the memory limit that the model has already been given."""
    batch_size = min(source_batch_size, max(32, source_batch_size // 2), max_batch_size)
    is_memory_bound = count_samples(batches) > _MIN_PREFIX_BATCH_COUNT * max_batch_size
    if is_memory_bound and len(set(map(describe_layout, batches))) > 1:
        return min(batch_size, _UNMIXED_BATCH_SIZE)
    return batch_size


def split_batches(
    batches: list[Batch], source_batch_size: int, max_batch_size: int, rng: np.random.Generator
) -> CalibrationSplits:
    """Assign the groups of duplicates in `batches` to the splits at random.

    Args:
        batches: The calibration samples. If any batch is unsplittable, entire batches are assigned. The list is
            emptied, so that the data does not stay in memory twice.
        source_batch_size: The size of the user's batches.
        max_batch_size: The largest batch size that the memory limit allows.
        rng: The generator of the assignment and of the order.
    """
    is_splittable = all(batch.select_samples([0]) is not None for batch in batches)
    sizes, batch_size = [batch.size for batch in batches], None
    item_group_ids = find_duplicate_groups(batches, is_splittable)
    group_count = int(item_group_ids.max()) + 1
    if is_splittable:
        _validate_sample_counts(sum(sizes), group_count)
        batch_size = _choose_batch_size(batches, source_batch_size, max_batch_size)
    else:
        _validate_batch_count(group_count)
    test_count = max(1, min(round(group_count * _TEST_FRACTION), _MAX_TEST_GROUP_COUNT))
    validation_count = max(1, round((group_count - test_count) * _VALIDATION_FRACTION))
    part_by_group = _draw_parts(item_group_ids, [validation_count, test_count], rng)
    sample_group_ids = item_group_ids if is_splittable else np.repeat(item_group_ids, sizes)
    grouped_batches = list(map(GroupedBatch, batches, np.split(sample_group_ids, np.cumsum(sizes)[:-1])))
    batches.clear()
    parts = _partition_batches(grouped_batches, part_by_group, batch_size, rng)
    (train, validation, test), group_ids = _index_batches(parts, first_index=0)
    return CalibrationSplits(train, validation, test, group_ids, batch_size)
