"""Layer-by-layer reconstruction: ridge regression from the student's activations to the teacher's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unalike.batching.batch import Batch
from unalike.compression.calibration import count_samples
from unalike.compression.memory import release_freed_memory
from unalike.compression.pipeline import CompressionState
from unalike.compression.profiling import measure_activation_bytes
from unalike.compression.pruning.importance import ImportanceRanking, has_intercept
from unalike.compression.pruning.moments import (
    Moments,
    compute_damped_cholesky,
    compute_damping_scale,
    sample_rows_by_weight,
)
from unalike.compression.pruning.resumable_forward import ResumableForward, suspend_at_layers
from unalike.compression.pruning.width import KeptUnits, compute_kept_outputs
from unalike.kernels.precision import cast_to_float64
from unalike.serialization.edits import get_tensor
from unalike.tracing.linear_layers import (
    CONVOLUTION_TYPES,
    RefittableLayer,
    extract_input_rows,
    extract_rows,
    get_layer_unit_axis,
    get_weight_matrix,
    replace_tensor,
    set_weight_matrix,
)

# A regression uses at most this many rows per column, or the minimum row budget if that is larger.
_ROWS_PER_COLUMN, _MIN_ROW_BUDGET = 24, 16_384
_SMALL_DATASET_SAMPLE_COUNT = 1000
_RIDGE_GRID = 10.0 ** np.arange(-7, 2.6, 0.5)
_INITIAL_RIDGE_INDEX = 11  # The coefficient at this index is about 0.03.
# With at least this ridge coefficient, the system is conditioned well enough for single precision.
_MIN_FLOAT32_RIDGE = 3e-3


def _select_ridge(compute_error: Callable[[float], float]) -> float:
    """Return the local minimum of `compute_error` on the grid that descent from the initial coefficient reaches."""
    best_index, min_error = _INITIAL_RIDGE_INDEX, compute_error(_RIDGE_GRID[_INITIAL_RIDGE_INDEX])
    for step in (1, -1):
        while 0 <= best_index + step < len(_RIDGE_GRID):
            error = compute_error(_RIDGE_GRID[best_index + step])
            if not error < min_error:
                break
            best_index, min_error = best_index + step, error
        if best_index != _INITIAL_RIDGE_INDEX:
            break
    return _RIDGE_GRID[best_index]


def _solve_weight_update(
    train_moments: Moments, validation_moments: Moments, output_importance: Tensor, include_validation: bool
) -> Tensor:
    """Return the ridge regression update of the weights, with shape (columns, outputs).

    The ridge coefficient minimizes the validation error, weighted by `output_importance`. With `include_validation`,
    the final solution is fitted to both splits.
    """
    gram, validation_gram = train_moments.get_gram_matrix(), validation_moments.get_gram_matrix()
    cross_products = torch.as_tensor(train_moments.cross_products)
    validation_cross_products = torch.as_tensor(validation_moments.cross_products)
    variances = gram.diagonal() + validation_gram.diagonal()
    if train_moments.origin is not None:
        variances = (variances - (gram[-1] + validation_gram[-1]).square() / variances[-1])[:-1]
    damping_scale = compute_damping_scale(variances)

    @lru_cache(3)
    def solve_ridge(ridge: float) -> Tensor:
        cast = cast_to_float64 if ridge < _MIN_FLOAT32_RIDGE else torch.as_tensor
        update = torch.cholesky_solve(cast(cross_products), compute_damped_cholesky(gram, cast(ridge * damping_scale)))
        return update.to(cross_products.dtype).to(cross_products.device)

    def compute_validation_error(ridge: float) -> float:
        update = solve_ridge(ridge)
        output_errors = cast_to_float64(update * (validation_gram @ update - 2 * validation_cross_products)).sum(0)
        return float(output_errors @ cast_to_float64(output_importance))

    best_ridge = _select_ridge(compute_validation_error)
    if include_validation:
        gram += validation_gram
        cross_products += validation_cross_products
        solve_ridge.cache_clear()
    return cast_to_float64(solve_ridge(best_ridge))


def _compute_damped_reciprocal(scale: Tensor) -> Tensor:
    """Return approximately `1 / scale`, tending to 0 for units whose scale is negligible."""
    return scale / (scale.square() + (0.05 * scale.abs().mean()).square() + 1e-30)


@dataclass
class _LayerRegression:
    """The accumulated regression of one student layer.

    Attributes:
        layer: The layer's name and context.
        module: The student's module.
        kept_outputs: The indices of the teacher layer's outputs that the student layer still has.
        split_moments: The moments of the train rows and of the validation rows.
    """

    layer: RefittableLayer
    module: Any
    kept_outputs: Tensor
    split_moments: tuple[Moments, Moments] | None = None

    def add_rows(
        self,
        teacher_pass: ResumableForward,
        student_pass: ResumableForward,
        row_indices: Tensor,
        row_weights: Tensor,
        is_validation: bool,
    ) -> None:
        """Accumulate the student's inputs at `row_indices`, with the errors of its current outputs as targets."""
        assert teacher_pass.activation is not None
        assert student_pass.activation is not None
        rows = extract_input_rows(self.module, student_pass.activation, row_indices)
        unit_axis = get_layer_unit_axis(self.module)
        residuals = extract_rows(teacher_pass.activation, unit_axis, row_indices)[:, self.kept_outputs]
        residuals.addmm_(rows, get_weight_matrix(self.module).to(rows).T, alpha=-1)
        if self.module.bias is not None:
            residuals -= self.module.bias
        name, connection = self.layer.name, self.layer.residual_connection
        if connection and name in teacher_pass.skip_tensors and name in student_pass.skip_tensors:
            # The target is the teacher's residual sum, so that this layer also corrects the errors of earlier layers.
            skip_errors = extract_rows(teacher_pass.skip_tensors[name], connection.axis, row_indices)
            skip_errors = skip_errors[:, self.kept_outputs]
            skip_errors -= extract_rows(student_pass.skip_tensors[name], connection.axis, row_indices)
            residuals += skip_errors * _compute_damped_reciprocal(connection.scale)[self.kept_outputs]
        if self.split_moments is None:
            origin = rows.mean(0) if has_intercept(self.module, self.layer) else None
            self.split_moments = Moments(origin), Moments(origin)
        self.split_moments[is_validation].add_rows(rows, row_weights, residuals)

    def update_weights(self, student: nn.Module, output_importance: Tensor, include_validation: bool) -> None:
        """Solve the regression and update `student`, unless a split has no rows or the solution is not finite."""
        if self.split_moments is None or not all(moments.weight_sum for moments in self.split_moments):
            return
        update = _solve_weight_update(*self.split_moments, output_importance[self.kept_outputs], include_validation)
        if not update.isfinite().all():
            return
        if (origin := self.split_moments[0].origin) is not None:
            update, intercept_update = update[:-1], update[-1] - cast_to_float64(origin) @ update[:-1]
            intercept_name, sign = self.layer.running_mean_name, -1
            if intercept_name is None or self.module.bias is not None:
                intercept_name, sign = f"{self.layer.name}.bias", 1
            intercept = cast_to_float64(get_tensor(student, intercept_name)) + sign * intercept_update
            replace_tensor(student, intercept_name, intercept.to(origin.dtype))
        weights = get_weight_matrix(self.module)
        set_weight_matrix(self.module, (cast_to_float64(weights) + update.T).to(weights.dtype))


def _select_layers(
    state: CompressionState, ranking: ImportanceRanking, kept_units: KeptUnits
) -> dict[str, RefittableLayer]:
    """Return the layers from the first that lost an input onward, since the later ones can correct its error."""
    pruned_consumers = {
        name for group, indices in kept_units.items() if len(indices) < group.width for name in group.consumers
    }
    layer_names = list(ranking.layers)
    first_index = min((layer_names.index(name) for name in pruned_consumers), default=len(layer_names))
    return {
        name: ranking.layers[name]
        for name in layer_names[first_index:]
        if name in ranking.sensitivities
        and max(get_weight_matrix(state.teacher.get_submodule(name)).shape) <= state.limits.max_layer_columns
    }


def should_include_validation(state: CompressionState, ranking: ImportanceRanking, kept_units: KeptUnits) -> bool:
    """Return whether the validation rows join a layer's fit after they have selected its ridge coefficient.

    Once fitted, they bias the validation error of every later layer optimistically, which selects too weak a ridge.
    That pays off only on small datasets, and not for convolutions, whose overlapping patches make it easy to memorize
    an image.
    """
    layers = _select_layers(state, ranking, kept_units)
    has_convolutions = any(isinstance(state.teacher.get_submodule(name), CONVOLUTION_TYPES) for name in layers)
    sample_count = count_samples(state.splits.train_and_validation.values())
    return sample_count < _SMALL_DATASET_SAMPLE_COUNT and not has_convolutions


def _get_input_bytes(batch: Batch) -> int:
    return max(1, batch.nbytes)


def _compute_input_budgets(
    state: CompressionState, student: nn.Module, layers: Mapping[str, RefittableLayer]
) -> list[float]:
    """Return, for each layer, the input bytes whose suspended passes fit in memory from that layer onward."""
    model_profiles = [measure_activation_bytes(model, state.example, layers)[1] for model in (state.teacher, student)]
    live_bytes = np.array([sum(profile.get(name, 1) for profile in model_profiles) for name in layers], float)
    later_peak_bytes = np.maximum.accumulate(live_bytes[::-1])[::-1]
    return list(state.limits.reconstruction_bytes * _get_input_bytes(state.example) / later_peak_bytes)


def reconstruct_layers(
    state: CompressionState,
    student: nn.Module,
    kept_units: KeptUnits,
    ranking: ImportanceRanking,
    report_progress: Callable[[int, int], None],
    include_validation: bool,
) -> None:
    """Refit the layers of `student` in execution order, so that its remaining units compensate for the pruned ones.

    Args:
        state: The teacher, the calibration splits, the limits and the seed.
        student: The teacher pruned to `kept_units`. Its tensors are replaced, so shared storage is not modified.
        kept_units: The units that `student` has.
        ranking: The sensitivities by which rows and outputs are weighted.
        report_progress: A callback that accepts the number of completed layers and the total.
        include_validation: Whether each layer is also fitted to the validation rows that select its ridge coefficient.
    """
    teacher, layers = state.teacher, _select_layers(state, ranking, kept_units)
    batches_by_index = state.splits.train_and_validation
    batches = list(batches_by_index.values())
    cumulative_bytes = np.cumsum([_get_input_bytes(batch) for batch in batches])
    input_budgets = _compute_input_budgets(state, student, layers)
    generator = torch.Generator().manual_seed(state.seed)
    with (
        torch.no_grad(),
        suspend_at_layers(teacher, layers, "output") as teacher_passes,
        suspend_at_layers(student, layers, "input") as student_passes,
    ):
        for layer_index, (name, layer) in enumerate(layers.items()):
            report_progress(layer_index, len(layers))
            # More batches are started as the activations of the remaining layers become smaller.
            batch_count = max(2, int((cumulative_bytes <= input_budgets[layer_index]).sum()))
            for batch in batches[len(student_passes) : batch_count]:
                teacher_passes.append(ResumableForward(teacher, batch))
                student_passes.append(ResumableForward(student, batch))
            module, sensitivity = student.get_submodule(name), ranking.sensitivities[name]
            regression = _LayerRegression(layer, module, compute_kept_outputs(teacher, name, kept_units))
            row_budget = max(_MIN_ROW_BUDGET, _ROWS_PER_COLUMN * get_weight_matrix(module).shape[1])
            rows_per_sample = row_budget / count_samples(batches[: len(student_passes)])
            started_passes = zip(batches_by_index.items(), teacher_passes, student_passes, strict=False)
            for (batch_index, batch), teacher_pass, student_pass in started_passes:
                targets, inputs = teacher_pass.run_to_layer(layer_index), student_pass.run_to_layer(layer_index)
                gradient_norms = sensitivity.row_gradient_norms.get(batch_index)
                # In a model that routes rows, such as a mixture of experts, the two models' rows need not correspond.
                if targets is None or inputs is None or len(targets) != len(inputs) or gradient_norms is None:
                    continue
                row_indices, row_weights = sample_rows_by_weight(
                    gradient_norms, rows_per_sample * batch.size, generator
                )
                if len(row_indices):
                    is_validation = batch_index in state.splits.validation
                    regression.add_rows(teacher_pass, student_pass, row_indices, row_weights, is_validation)
            release_freed_memory()
            regression.update_weights(student, sensitivity.squared_gradient_sums, include_validation)
