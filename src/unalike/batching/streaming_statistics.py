"""Accumulate statistics of a layer's features in memory that does not grow with the number of samples."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unalike.batching.feature_grids import FeatureGrid
from unalike.kernels.precision import promote_to_float32
from unalike.labels import IGNORE_INDEX

# Rows are buffered up to this element count, because one large matrix product is much faster than many small ones.
_MAX_PENDING_ELEMENT_COUNT = 2**18


def _compute_random_keys(sample_indices: NDArray[np.uint64], position_count: int) -> Tensor:
    """Return a pseudorandom key in [0, 1) for each sample and position, by hashing their indices with SplitMix64."""
    x = (sample_indices[:, None] << np.uint64(24)) + np.arange(1, position_count + 1, dtype=np.uint64)
    x = x * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy((x >> np.uint64(11)) / 2.0**53)


class StreamingStatistics:
    """The moments, the per-unit range and a reservoir sample of a layer's feature rows.

    Args:
        unit_count: The number of units in the layer.
        max_positions: The maximum number of rows per sample that enter the moments and the reservoir. The per-unit
            range covers all rows.
        max_rows: The capacity of the reservoir.
        max_exact_units: Above this `unit_count`, no moments are accumulated, and the capacity is scaled by
            `max_exact_units / unit_count`, to no less than a quarter of `max_rows`.
    """

    def __init__(self, unit_count: int, max_positions: int, max_rows: int, max_exact_units: int) -> None:
        self.unit_count, self.max_positions = unit_count, max_positions
        self.reservoir_capacity = math.ceil(max_rows * min(1, max(max_exact_units / unit_count, 1 / 4)))
        self.row_count = self.sample_count = 0
        self.unit_minima = torch.full((unit_count,), torch.inf).double()
        self.unit_maxima = torch.full((unit_count,), -torch.inf).double()
        #: The first row. Moments are computed relative to it, so that a large mean causes no loss of precision.
        self.origin: Tensor | None = None
        self.shifted_sums = torch.zeros(unit_count, dtype=torch.float64)
        self.shifted_products = (
            torch.zeros(unit_count, unit_count, dtype=torch.float64) if unit_count <= max_exact_units else None
        )
        self.diversity_sum, self.min_diversity = 0.0, float("inf")
        self._reservoir_rows = torch.zeros(0, unit_count)
        # A row's key is its rank within its sample plus its random key. The smallest keys are retained, so one row of
        # every sample has priority over a second row of any sample.
        self._reservoir_keys = torch.zeros(0, dtype=torch.float64)
        self._reservoir_labels = torch.zeros(0, dtype=torch.float64)
        self._pending_chunks: list[tuple[Tensor, Tensor, Tensor]] = []

    @property
    def max_bytes(self) -> int:
        """The memory usage with a full reservoir, for features in float32 or a narrower dtype."""
        moment_bytes = 0 if self.shifted_products is None else self.shifted_products.nbytes
        return 4 * (self.reservoir_capacity * self.unit_count + _MAX_PENDING_ELEMENT_COUNT) + moment_bytes

    def add_batch(self, grid: FeatureGrid) -> None:
        """Update the per-unit range from `grid`, and buffer up to `max_positions` unpadded rows of each sample."""
        features, mask = grid.features, grid.mask
        batch_size, *position_shape = features.shape[:-1]
        unpadded_features = features if mask is None or mask.all() else features[mask.to(features.device)]
        if not unpadded_features.numel():
            self.sample_count += batch_size
            return
        row_axes = tuple(range(unpadded_features.ndim - 1))
        self.unit_minima = self.unit_minima.minimum(unpadded_features.amin(row_axes).cpu())
        self.unit_maxima = self.unit_maxima.maximum(unpadded_features.amax(row_axes).cpu())

        global_indices = np.arange(self.sample_count, self.sample_count + batch_size, dtype=np.uint64)
        random_keys = _compute_random_keys(global_indices, math.prod(position_shape))
        self.sample_count += batch_size
        if mask is not None:  # Keys are indexed by unpadded position, so they do not depend on the padding side.
            is_unpadded = mask.cpu().repeat_interleave(math.prod(position_shape[1:]), dim=1)
            random_keys = random_keys.gather(1, (is_unpadded.cumsum(1) - 1).clamp_min(0))
            random_keys = random_keys.masked_fill(~is_unpadded, torch.inf)
        smallest_keys, position_indices = random_keys.topk(min(self.max_positions, random_keys.shape[1]), largest=False)
        sample_indices, ranks = smallest_keys.isfinite().nonzero(as_tuple=True)
        position_indices = position_indices[sample_indices, ranks]
        coordinates = np.unravel_index(position_indices.numpy(), position_shape) if position_shape else ()
        row_index = (sample_indices, *map(torch.from_numpy, coordinates))
        if grid.labels is None:
            labels = torch.full((len(sample_indices),), IGNORE_INDEX)
        elif grid.labels.ndim == 1:
            # Only one row per sample is labelled, so that no sample leaks between a linear probe's train and test sets.
            labels = grid.labels[sample_indices].double().masked_fill(ranks > 0, IGNORE_INDEX)
        else:
            labels = grid.labels[row_index]
        keys = ranks + random_keys[sample_indices, position_indices]
        self._pending_chunks.append((promote_to_float32(features[row_index].cpu()), keys, labels.double()))
        if sum(rows.numel() for rows, _, _ in self._pending_chunks) >= _MAX_PENDING_ELEMENT_COUNT:
            self.flush_pending_rows()

    def flush_pending_rows(self) -> None:
        """Add the buffered rows to the moments, the diversity statistics and the reservoir."""
        if not self._pending_chunks:
            return
        rows, keys, labels = map(torch.cat, zip(*self._pending_chunks, strict=True))
        self._pending_chunks = []
        self.row_count += len(rows)
        if self.unit_count > 1:
            diversity = (rows - rows.mean(1, keepdim=True)).square_().sum(1).double() / (self.unit_count - 1)
            self.diversity_sum += float(diversity.sum())
            self.min_diversity = min(self.min_diversity, float(diversity.min()))
        if self.shifted_products is not None:
            if self.origin is None:
                self.origin = rows[0].double().clone()
            shifted_rows = rows - self.origin
            self.shifted_sums += shifted_rows.sum(0)
            self.shifted_products.addmm_(shifted_rows.T, shifted_rows)
        self._update_reservoir(rows, keys, labels)

    def _update_reservoir(self, rows: Tensor, keys: Tensor, labels: Tensor) -> None:
        """Retain the `reservoir_capacity` rows with the smallest keys among the stored rows and `rows`."""
        stored_count = len(self._reservoir_keys)
        is_selected = torch.zeros(stored_count + len(keys), dtype=torch.bool)
        is_selected[torch.cat([self._reservoir_keys, keys]).argsort(stable=True)[: self.reservoir_capacity]] = True
        is_retained, is_admitted = is_selected[:stored_count], is_selected[stored_count:]
        if stored_count == self.reservoir_capacity:  # Evicted rows are overwritten in place to avoid reallocation.
            self._reservoir_keys[~is_retained] = keys[is_admitted]
            self._reservoir_rows[~is_retained] = rows[is_admitted]
            self._reservoir_labels[~is_retained] = labels[is_admitted]
        else:
            self._reservoir_keys = torch.cat([self._reservoir_keys[is_retained], keys[is_admitted]])
            self._reservoir_rows = torch.cat([self._reservoir_rows[is_retained], rows[is_admitted]])
            self._reservoir_labels = torch.cat([self._reservoir_labels[is_retained], labels[is_admitted]])

    def halve_reservoir(self) -> None:
        """Halve `reservoir_capacity`, and retain the rows that the smaller capacity would have selected."""
        self.reservoir_capacity = math.ceil(self.reservoir_capacity / 2)
        retained_indices = self._reservoir_keys.argsort()[: self.reservoir_capacity]
        self._reservoir_keys = self._reservoir_keys[retained_indices]
        self._reservoir_rows = self._reservoir_rows[retained_indices]
        self._reservoir_labels = self._reservoir_labels[retained_indices]

    def get_sampled_rows(self) -> tuple[Tensor, Tensor]:
        """Return the rows and the labels in the reservoir, in an order that does not depend on the batch size."""
        sorted_indices = self._reservoir_keys.argsort()
        return self._reservoir_rows[sorted_indices], self._reservoir_labels[sorted_indices]
