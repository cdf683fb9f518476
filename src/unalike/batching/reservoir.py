"""Reservoir sampling: a bounded uniform sample of a stream of batches."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from unalike.arrays import Array
from unalike.batching.batch import Batch

# Calibration needs this many samples, or unsplittable batches, so `max_bytes` does not reduce the sample below them.
_MIN_SAMPLE_COUNT, _MIN_BATCH_COUNT = 32, 8
# Samples are evicted only when the reservoir exceeds its limits by this factor, which amortizes the copies.
_EVICTION_FACTOR = 1.25


class _Entry(NamedTuple):
    """The retained part of a batch, with one key per sample, or a single key if the batch is unsplittable."""

    keys: Array
    batch: Batch
    sample_count: int
    byte_count: int


class ReservoirSampler:
    """A uniform sample of a stream, formed by drawing a random key for each sample and keeping the smallest keys.

    The result does not depend on the batch size. An unsplittable batch is kept or evicted intact.

    Args:
        max_sample_count: The maximum number of samples to keep.
        max_bytes: The maximum size of the inputs to keep.
        seed: The seed of the keys, or the generator from which to draw them.

    Attributes:
        read_sample_count: The number of samples that have been added, evicted ones included.
        max_batch_size: The size of the largest batch that has been added.

    Example:
        >>> import torch
        >>> sampler = ReservoirSampler(max_sample_count=10, max_bytes=2**20)
        >>> stream = (Batch((torch.randn(25, 3),)) for _ in range(4))
        >>> sum(batch.size for batch in sampler.fill_from(stream))
        100
        >>> sum(batch.size for batch in sampler.get_batches())
        10
    """

    def __init__(self, max_sample_count: int, max_bytes: int, seed: int | np.random.Generator = 0) -> None:
        self.read_sample_count = 0
        self.max_batch_size = 0
        self._max_sample_count = max_sample_count
        self._max_bytes = max_bytes
        self._rng = np.random.default_rng(seed)
        self._entries: list[_Entry] = []
        self._key_threshold = 1.0
        self._stored_load = 0.0

    def add_batch(self, batch: Batch) -> None:
        """Add the samples of `batch` whose keys are small enough, and evict the samples that exceed the limits."""
        keys = self._rng.random(batch.size)
        self.read_sample_count += len(keys)
        self.max_batch_size = max(self.max_batch_size, len(keys))
        self._store_samples(keys, batch)
        if self._stored_load > _EVICTION_FACTOR:
            self._evict_samples()

    def fill_from(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield `batches` unchanged, and add each to the reservoir as it is consumed."""
        for batch in batches:
            self.add_batch(batch)
            yield batch

    def get_batches(self) -> list[Batch]:
        """Return the sampled data in the order of the stream."""
        if self._entries:
            self._evict_samples()
        return [entry.batch for entry in self._entries]

    def _store_samples(self, keys: Array, batch: Batch) -> None:
        kept_indices = np.flatnonzero(keys < self._key_threshold)
        if not len(kept_indices):
            return
        # Selecting the samples copies them, because a loader may write its next batch into the same memory.
        if (kept_batch := batch.select_samples(kept_indices.tolist())) is not None:
            self._store_entry(_Entry(keys[kept_indices], kept_batch, len(kept_indices), kept_batch.nbytes))
        elif kept_indices[0] == 0:
            self._store_entry(_Entry(keys[:1], batch, batch.size, batch.nbytes))

    def _store_entry(self, entry: _Entry) -> None:
        self._entries.append(entry)
        self._stored_load += max(entry.sample_count / self._max_sample_count, entry.byte_count / self._max_bytes)

    def _count_keys_within_limits(self, key_order: Array) -> int:
        """Return the length of the longest prefix of the keys, in `key_order`, whose samples are within the limits."""
        key_counts = np.array([len(entry.keys) for entry in self._entries])
        entry_sizes = np.array([(entry.sample_count, entry.byte_count) for entry in self._entries])
        key_sizes = np.repeat(entry_sizes / key_counts[:, None], key_counts, axis=0)[key_order]
        sample_counts, byte_counts = key_sizes.cumsum(0).T
        is_kept = (sample_counts <= self._max_sample_count) & (byte_counts <= self._max_bytes)
        if key_sizes[:, 0].max() > 1:
            return max(int(is_kept.sum()), _MIN_BATCH_COUNT)
        return max(int(is_kept.sum()), min(_MIN_SAMPLE_COUNT, self._max_sample_count))

    def _evict_samples(self) -> None:
        keys = np.concatenate([entry.keys for entry in self._entries])
        key_order = keys.argsort()
        kept_count = self._count_keys_within_limits(key_order)
        if kept_count >= len(keys):
            return
        self._key_threshold = keys[key_order[kept_count]]
        entries, self._entries, self._stored_load = self._entries[::-1], [], 0.0
        while entries:  # Popping frees each batch as soon as its remaining samples are copied.
            entry = entries.pop()
            if entry.keys.max() < self._key_threshold:
                self._store_entry(entry)
            else:
                self._store_samples(entry.keys, entry.batch)
