"""Subsampling of the rows on which a penalty is computed, from the local batch or from the batches of all ranks."""

from collections.abc import Callable

import torch
from torch import Tensor, distributed
from torch.linalg import vector_norm


class RowSample:
    """A sample of at most `max_rows` of the rows that `row_mask` selects.

    The sample depends only on `get_seed()` and the number of selected rows, so it is independent of padding and of
    how the batch is split into ranks. It does not use the global random number generator.
    """

    def __init__(self, row_mask: Tensor, max_rows: int, get_seed: Callable[[], int], sync: bool) -> None:
        self.sync = sync
        local_count = int(row_mask.sum())
        counts_by_rank = [local_count]
        rank = distributed.get_rank() if sync else 0
        if sync:
            count_tensor = torch.zeros(distributed.get_world_size(), dtype=torch.int64, device=row_mask.device)
            count_tensor[rank] = local_count
            distributed.all_reduce(count_tensor)
            counts_by_rank = count_tensor.tolist()
        offset, total_count = sum(counts_by_rank[:rank]), sum(counts_by_rank)
        self.global_row_count = min(total_count, max_rows)
        self.local_slice = slice(offset, offset + local_count)
        #: The indices of this rank's sampled rows, or None if all rows are used, which avoids a copy.
        self.row_indices = None if local_count == row_mask.numel() and total_count <= max_rows else row_mask.nonzero()
        if total_count > max_rows and self.row_indices is not None:
            generator = torch.Generator().manual_seed(get_seed())
            global_indices = torch.randperm(total_count, generator=generator, device="cpu")[:max_rows].sort().values
            self.local_slice = slice(
                int((global_indices < offset).sum()), int((global_indices < offset + local_count).sum())
            )
            self.row_indices = self.row_indices[global_indices[self.local_slice] - offset]
        self.row_ndim = row_mask.ndim

    def select_rows(self, values: Tensor) -> Tensor:
        """Return this rank's sampled rows of `values`, with the row axes flattened into one."""
        return values.flatten(0, self.row_ndim - 1) if self.row_indices is None else values[self.row_indices.unbind(1)]

    def replace_rows(self, values: Tensor, new_rows: Tensor) -> Tensor:
        """Return `values` with its sampled rows replaced by `new_rows`, without modifying `values`."""
        if self.row_indices is None:
            return new_rows.view(values.shape)
        return values.index_put(self.row_indices.unbind(1), new_rows)

    def gather_rows(self, local_rows: Tensor) -> Tensor:
        """Return the concatenation of the `local_rows` of all ranks, in rank order."""
        if not self.sync:
            return local_rows
        global_rows = local_rows.new_zeros(self.global_row_count, *local_rows.shape[1:])
        global_rows[self.local_slice] = local_rows
        distributed.all_reduce(global_rows)
        return global_rows

    def get_local_rows(self, global_rows: Tensor) -> Tensor:
        """Return this rank's slice of `global_rows`, which has the row order of `gather_rows`."""
        return global_rows[self.local_slice] if self.sync else global_rows

    def compute_global_norm(self, local_rows: Tensor) -> Tensor:
        """Return the Frobenius norm of the `local_rows` of all ranks."""
        if not self.sync:
            return vector_norm(local_rows)
        squared_norm = vector_norm(local_rows).square()
        distributed.all_reduce(squared_norm)
        return squared_norm.sqrt()
