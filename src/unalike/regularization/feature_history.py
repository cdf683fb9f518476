"""A buffer of the latest regularized features, from which trainer callbacks compute their metrics."""

from collections import deque

import torch
from torch import Tensor


class FeatureHistory:
    """The latest batches that together have at least `min_row_count` rows.

    A single small batch would bound the effective rank and inflate the correlations.
    """

    def __init__(self, min_row_count: int) -> None:
        self._min_row_count = min_row_count
        self._batches: deque[tuple[Tensor, Tensor | None]] = deque()

    def add_batch(self, features: Tensor, row_mask: Tensor | None) -> None:
        """Store a copy of the (rows, units) `features` and their `row_mask`, without synchronizing with the device."""
        if self._batches and self._batches[-1][0].shape[1] != features.shape[1]:
            self._batches.clear()
        self._batches.append((features.clone(), row_mask))
        while sum(len(rows) for rows, _ in self._batches) - len(self._batches[0][0]) >= self._min_row_count:
            self._batches.popleft()

    def get_valid_rows(self) -> Tensor:
        """Return the stored rows that are finite and selected by their mask, on the CPU."""
        batches = [(rows if row_mask is None else rows[row_mask]).cpu() for rows, row_mask in self._batches]
        features = torch.cat(batches) if batches else torch.empty(0, 0)
        return features[features.isfinite().all(1)]
