"""Greedy backward elimination of one group's units, with the validation error at each width."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.linalg import vector_norm

from unalike.compression.pruning.moments import compute_damped_cholesky, compute_damping_scale
from unalike.kernels.precision import cast_to_float64

# Each step removes about this fraction of the remaining units.
_STEP_FRACTION = 1 / 12


@dataclass
class PruningErrorCurve:
    """The ranking of one group's units.

    Attributes:
        unit_order: The unit indices in order of decreasing importance.
        widths: The candidate widths in decreasing order.
        costs: The squared validation error at each width, made non-decreasing.
    """

    unit_order: Tensor
    widths: list[int]
    costs: NDArray[np.float64]


def _select_rows_inplace(matrix: Tensor, row_indices: Tensor) -> Tensor:
    """Return `matrix[row_indices]` in the storage of `matrix`, copying only the rows whose index changes."""
    moved_indices = (row_indices != torch.arange(len(row_indices), device=row_indices.device)).nonzero()[:, 0]
    matrix[moved_indices] = matrix[row_indices[moved_indices]]
    return matrix[: len(row_indices)]


class OptimalBrainSurgeonSolver:
    """Removes input units from one consumer layer, and updates its remaining weights to compensate.

    With H the covariance of the layer's inputs and W its weights, removing the columns g adds
    tr(W_g [H^-1]_gg^-1 W_g') to the squared error. In every argument, the columns of each unit are adjacent.

    Args:
        covariance: H, which is overwritten.
        weights: W, with each output scaled by the sensitivity of the model's output to it.
        validation_rows: Centered and weighted input rows that did not contribute to H.
        damping: The value added to the diagonal of H after it is normalized to a unit diagonal.
        unit_count: The number of units.
    """

    def __init__(
        self, covariance: Tensor, weights: Tensor, validation_rows: Tensor, damping: float, unit_count: int
    ) -> None:
        deviations = compute_damping_scale(covariance.diagonal()).sqrt()
        covariance.div_(deviations).div_(deviations[:, None])
        deviations = cast_to_float64(deviations)
        cholesky_factor = compute_damped_cholesky(covariance, torch.full_like(deviations, damping))
        self.precision = torch.cholesky_inverse(cholesky_factor, out=cholesky_factor).mT
        self.weights = (cast_to_float64(weights) * deviations).T.contiguous()
        self.validation_inputs = (validation_rows.to(deviations.device).float() / deviations.float()).T.contiguous()
        self.validation_errors = self.validation_inputs.new_zeros(len(validation_rows), len(weights))
        self.columns_per_unit = len(covariance) // unit_count

    def _get_columns(self, unit_indices: Tensor) -> Tensor:
        columns = unit_indices[:, None] * self.columns_per_unit + torch.arange(self.columns_per_unit)
        return columns.flatten().to(self.precision.device)

    def compute_saliencies(self) -> Tensor:
        """Return the error that removing each unit on its own would add."""
        if self.columns_per_unit == 1:
            return (vector_norm(self.weights, dim=1).square() / self.precision.diagonal()).cpu()
        block_shape = len(self.precision) // self.columns_per_unit, self.columns_per_unit
        diagonal_blocks = self.precision.reshape(*block_shape, *block_shape).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        weights = self.weights.reshape(*block_shape, -1)
        return torch.linalg.solve(diagonal_blocks, weights @ weights.mT).diagonal(dim1=1, dim2=2).sum(1).cpu()

    def _compute_whitening_matrix(self, columns: Tensor) -> Tensor:
        """Return the inverse of the Cholesky factor of [H^-1]_gg for the `columns` g."""
        cholesky_factor = torch.linalg.cholesky(self.precision[columns[:, None], columns])
        identity = torch.eye(len(cholesky_factor), dtype=cholesky_factor.dtype, device=cholesky_factor.device)
        return torch.linalg.solve_triangular(cholesky_factor, identity, upper=False)

    def compute_sequential_saliencies(self, unit_indices: Tensor) -> Tensor:
        """Return the error that removing each of `unit_indices` adds after the preceding ones were removed."""
        columns = self._get_columns(unit_indices)
        whitened_weights = self._compute_whitening_matrix(columns) @ self.weights[columns]
        return vector_norm(whitened_weights.view(len(unit_indices), -1), dim=1).square().cpu()

    def remove_units(self, pruned_indices: Tensor, kept_indices: Tensor) -> float:
        """Remove `pruned_indices`, reorder the units as `kept_indices`, and return the squared validation error."""
        pruned_columns, kept_columns = self._get_columns(pruned_indices), self._get_columns(kept_indices)
        whitening_matrix = self._compute_whitening_matrix(pruned_columns)
        whitened_weights = whitening_matrix @ self.weights[pruned_columns]
        whitened_precision = whitening_matrix @ self.precision[pruned_columns]
        self.validation_errors.addmm_((whitened_precision.float() @ self.validation_inputs).T, whitened_weights.float())
        coupling = whitened_precision[:, kept_columns]
        self.weights = _select_rows_inplace(self.weights, kept_columns).addmm_(coupling.T, whitened_weights, alpha=-1)
        kept_precision = _select_rows_inplace(_select_rows_inplace(self.precision, kept_columns).T, kept_columns).T
        self.precision = kept_precision.addmm_(coupling.T, coupling, alpha=-1)
        self.validation_inputs = _select_rows_inplace(self.validation_inputs, kept_columns)
        return float(vector_norm(self.validation_errors, dim=1).square().sum())


def list_candidate_widths(width: int, multiple: int) -> list[int]:
    """Return decreasing widths from `width`, rounded to `multiple` unless `width` is below twice `multiple`."""
    multiple = multiple if width >= 2 * multiple else 1
    widths = [width]
    while widths[-1] > multiple:
        next_width = min(widths[-1] - 1, round(widths[-1] * (1 - _STEP_FRACTION)))
        widths.append(max(multiple, next_width // multiple * multiple))
    return widths


def _compact_kept_indices(width: int, pruned_indices: Tensor) -> Tensor:
    """Return the indices that are not pruned. The last ones fill the gaps, so that few rows have to be copied."""
    kept_mask = torch.ones(width, dtype=torch.bool).index_fill(0, pruned_indices, False)
    kept_count = width - len(pruned_indices)
    trailing_indices = kept_count + kept_mask[kept_count:].nonzero()
    return torch.arange(kept_count).masked_scatter(~kept_mask[:kept_count], trailing_indices)


def eliminate_units(solvers: Sequence[OptimalBrainSurgeonSolver], widths: list[int]) -> PruningErrorCurve:
    """Remove the least salient units down through `widths`, given one solver for each consumer of the group.

    The costs are measured on validation rows, because the training error on few rows is biased optimistically.
    """
    remaining_units = torch.arange(widths[0])
    pruned_units, costs = [], [0.0]
    for width in widths[1:]:
        pruned_count = len(remaining_units) - width
        saliencies = torch.stack([solver.compute_saliencies() for solver in solvers]).sum(0)
        candidate_indices = saliencies.argsort(stable=True)[: 2 * pruned_count]
        if pruned_count > 1:  # Each of two duplicate units has a low saliency only while the other remains.
            sequential_saliencies = [solver.compute_sequential_saliencies(candidate_indices) for solver in solvers]
            candidate_indices = candidate_indices[torch.stack(sequential_saliencies).sum(0).argsort(stable=True)]
        pruned_indices = candidate_indices[:pruned_count]
        kept_indices = _compact_kept_indices(len(remaining_units), pruned_indices)
        costs.append(sum(solver.remove_units(pruned_indices, kept_indices) for solver in solvers))
        pruned_units.append(remaining_units[pruned_indices])
        remaining_units = remaining_units[kept_indices]
    unit_order = torch.cat([*pruned_units, remaining_units.sort().values]).flip(0)
    return PruningErrorCurve(unit_order, widths, np.maximum.accumulate(costs))
