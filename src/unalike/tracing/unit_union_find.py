"""Track the sets of coupled units, which can only be pruned together.

Each unit has an integer ID. The *tags* of a tensor are a tensor of unit IDs that broadcasts to its shape and assigns
each element to a unit. Operations couple units: an addition, for example, merges the sets of its two operands element
by element. Units in the set of `FIXED_UNIT` cannot be pruned.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

FIXED_UNIT = 0


def compact_tags(tags: Tensor) -> Tensor:
    """Return a copy of `tags` with size 1 along every axis on which they are constant."""
    for axis in sorted(range(tags.ndim), key=lambda axis: -tags.shape[axis]):
        if tags.shape[axis] > 1 and bool((tags == tags.narrow(axis, 0, 1)).all()):
            tags = tags.narrow(axis, 0, 1)
    return tags.clone()


def align_tags(unit_ids: Tensor, axis: int, ndim: int) -> Tensor:
    """Return the tags of a tensor with `ndim` axes that has the units `unit_ids` along `axis`."""
    shape = [1] * ndim
    shape[axis] = -1
    return unit_ids.reshape(shape)


class UnitUnionFind:
    """Disjoint sets of unit IDs, in which the root of each set is its smallest ID."""

    def __init__(self) -> None:
        self._parents = torch.zeros(1, dtype=torch.int32)
        #: The unit IDs and the reason of each `mark_fixed` call.
        self.fixed_reasons: list[tuple[Tensor, str]] = []

    def allocate_units(self, unit_count: int) -> Tensor:
        """Return the IDs of `unit_count` new units, each in a singleton set."""
        unit_ids = torch.arange(len(self._parents), len(self._parents) + unit_count, dtype=torch.int32)
        self._parents = torch.cat([self._parents, unit_ids])
        return unit_ids

    def find_roots(self, tags: Tensor) -> Tensor:
        """Return `tags` with each unit ID replaced by the root of its set."""
        unit_ids = tags.flatten()
        while not torch.equal(parents := self._parents[unit_ids], unit_ids):
            unit_ids = parents
        return unit_ids.reshape(tags.shape)

    def merge_units(self, left_tags: Tensor, right_tags: Tensor) -> None:
        """Merge the sets of `left_tags` and `right_tags` element by element, with broadcasting."""
        root_pairs = torch.stack(torch.broadcast_tensors(self.find_roots(left_tags), self.find_roots(right_tags)))
        root_pairs = root_pairs.reshape(2, -1)
        root_pairs = root_pairs[:, root_pairs[0] != root_pairs[1]]
        if not root_pairs.numel():
            return
        roots, edges = root_pairs.unique(return_inverse=True)
        adjacency = coo_array((np.ones(edges.shape[1], bool), tuple(edges.numpy())), shape=(len(roots),) * 2)
        _, component_labels = connected_components(adjacency, directed=False)
        _, min_root_indices = np.unique(component_labels, return_index=True)
        self._parents[roots] = roots[min_root_indices[component_labels]]

    def mark_fixed(self, tags: Tensor | None, reason: str) -> None:
        """Exclude the units in `tags` from pruning, and record `reason` for the report."""
        if tags is not None:
            self.fixed_reasons.append((tags.unique(), reason))
            self.merge_units(tags, torch.tensor(FIXED_UNIT, dtype=torch.int32))

    def merge_along_axes(self, tags: Tensor, axes: Iterable[int]) -> Tensor:
        """Merge the units of `tags` along `axes`, as a softmax or a mean requires, and return the resulting tags."""
        for axis in axes:
            self.merge_units(tags, tags.narrow(axis, 0, 1))
            tags = tags.narrow(axis, 0, 1)
        return self.find_roots(tags)

    def combine_operands(self, operands: Sequence[tuple[Tensor, Sequence[int]]], ndim: int) -> Tensor | None:
        """Return the tags of an elementwise result with `ndim` axes, from the (tags, shape) pair of each operand.

        The units of an operand that is broadcast along another operand's unit axis are marked as fixed.
        """
        aligned_operands = [
            (compact_tags(self.find_roots(tags))[(None,) * (ndim - tags.ndim)], shape) for tags, shape in operands
        ]
        unit_axes = {axis - ndim for tags, _ in aligned_operands for axis in range(ndim) if tags.shape[axis] > 1}
        output_tags = None
        for tags, shape in aligned_operands:
            if any(axis < -len(shape) or shape[axis] == 1 for axis in unit_axes):
                self.mark_fixed(tags, "its units are broadcast across the units of another layer")
            elif output_tags is None:
                output_tags = tags
            else:
                self.merge_units(output_tags, tags)
        return None if output_tags is None else compact_tags(self.find_roots(output_tags))
