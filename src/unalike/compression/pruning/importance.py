"""Importance ranking of units, from input covariances and the output's gradient at each row and unit of each layer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from unalike.batching.batch import Batch
from unalike.compression.calibration import count_samples
from unalike.compression.evaluation.outputs import validate_finite_outputs
from unalike.compression.memory import release_freed_memory
from unalike.compression.pipeline import CompressionState
from unalike.compression.pruning.elimination import OptimalBrainSurgeonSolver, PruningErrorCurve, eliminate_units
from unalike.compression.pruning.groups import PruningGroup
from unalike.compression.pruning.moments import Moments, sample_rows_by_weight
from unalike.tracing.interceptor import register_output_hook, remove_hooks_on_exit
from unalike.tracing.linear_layers import (
    RefittableLayer,
    extract_input_rows,
    extract_rows,
    get_layer_unit_axis,
    get_weight_matrix,
)

# A covariance uses at most this many rows per column, or the minimum row budget if that is larger.
_ROWS_PER_COLUMN, _MIN_ROW_BUDGET = 6, 8192
# A group's error curve is measured on about this many validation rows.
_VALIDATION_ROW_COUNT = 1536
# The damping of a covariance is this factor times its columns per effective row, clamped to the bounds.
_DAMPING_FACTOR, _MIN_DAMPING, _MAX_DAMPING = 0.1, 1e-4, 0.1


@dataclass
class Sensitivity:
    """The dependence of the model's output on the output of one layer.

    Attributes:
        squared_gradient_sums: The sum of the squared gradients of each output unit.
        row_gradient_norms: The gradient norm at each row, keyed by batch index. It is 0 at padding. Fits weight a row
            by this norm, because its square, the row's true cost, would leave too few effective rows.
    """

    squared_gradient_sums: Tensor
    row_gradient_norms: dict[int, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class ImportanceRanking:
    """The result of ranking. Layers and groups that no gradient reaches have no sensitivity and no curve.

    Attributes:
        layers: The layers that can be reconstructed, in execution order.
        sensitivities: The sensitivity of each layer, keyed by layer name.
        curves: The unit order and the pruning errors of each group.
    """

    layers: Mapping[str, RefittableLayer]
    sensitivities: dict[str, Sensitivity]
    curves: dict[PruningGroup, PruningErrorCurve]


def has_intercept(module: nn.Module, layer: RefittableLayer) -> bool:
    """Return whether a bias or a following batch norm can absorb a constant added to the layer's output."""
    return module.bias is not None or layer.running_mean_name is not None


class _InputStatistics:
    """The moments of one layer's inputs on the train split, and a sample of its inputs on the validation split."""

    def __init__(self, module: nn.Module, is_centered: bool, generator: torch.Generator) -> None:
        self.module, self.is_centered, self.generator = module, is_centered, generator
        self.moments: Moments | None = None
        self.validation_rows: list[tuple[Tensor, Tensor]] = []

    @property
    def has_rows(self) -> bool:
        return self.moments is not None and bool(self.validation_rows)

    def add_batch(self, inputs: Tensor, gradient_norms: Tensor, split_fraction: float, is_validation: bool) -> None:
        """Add a weighted sample of the rows of `inputs`, a batch that contains `split_fraction` of its split."""
        if is_validation:
            row_budget = split_fraction * _VALIDATION_ROW_COUNT
            row_indices, row_weights = sample_rows_by_weight(gradient_norms.square(), row_budget, self.generator)
            self.validation_rows.append((extract_input_rows(self.module, inputs, row_indices), row_weights))
            return
        row_budget = split_fraction * max(_MIN_ROW_BUDGET, _ROWS_PER_COLUMN * get_weight_matrix(self.module).shape[1])
        row_indices, row_weights = sample_rows_by_weight(gradient_norms, row_budget, self.generator)
        if len(row_indices):
            rows = extract_input_rows(self.module, inputs, row_indices)
            self.moments = self.moments or Moments(rows.mean(0) if self.is_centered else None)
            self.moments.add_rows(rows, row_weights)

    def create_solver(self, unit_columns: Tensor, output_sensitivity: Tensor) -> OptimalBrainSurgeonSolver:
        """Return the layer's solver for the group whose units own `unit_columns`, of shape (units, columns)."""
        moments = self.moments
        assert moments is not None
        gram = moments.get_gram_matrix()
        rows, row_weights = map(torch.cat, zip(*self.validation_rows, strict=True))
        columns = unit_columns.flatten()
        covariance, rows = gram[columns[:, None], columns].div_(moments.weight_sum), rows[:, columns]
        if moments.origin is not None:
            mean = gram[-1, columns] / moments.weight_sum
            covariance.addr_(mean, mean, alpha=-1)
            rows -= moments.origin[columns] + mean
        output_scales = (output_sensitivity / output_sensitivity.sum()).sqrt()
        weights = get_weight_matrix(self.module)[:, columns] * output_scales[:, None]
        damping = min(_MAX_DAMPING, max(_MIN_DAMPING, _DAMPING_FACTOR * len(columns) / moments.effective_row_count))
        weighted_rows = rows * row_weights.sqrt()[:, None]
        return OptimalBrainSurgeonSolver(covariance, weights, weighted_rows, damping, len(unit_columns))


def _partition_groups(
    model: nn.Module, groups: Sequence[PruningGroup], covariance_bytes: int
) -> Iterator[list[PruningGroup]]:
    """Yield consecutive runs of `groups` whose statistics fit in `covariance_bytes` plus half of the model's size."""
    memory_budget_bytes = covariance_bytes + sum(parameter.nbytes for parameter in model.parameters()) // 2
    partition: list[PruningGroup] = []
    for group in groups:
        consumer_names = {name for member in (*partition, group) for name in member.consumers}
        column_counts = [get_weight_matrix(model.get_submodule(name)).shape[1] for name in consumer_names]
        required_bytes = sum(4 * count * (count + _VALIDATION_ROW_COUNT) for count in column_counts)
        if partition and required_bytes > memory_budget_bytes:
            yield partition
            partition = []
        partition.append(group)
    yield partition


class _GradientCollector:
    """Runs forward and backward passes of the teacher, and accumulates sensitivities and input statistics."""

    def __init__(self, state: CompressionState, layers: Mapping[str, RefittableLayer]) -> None:
        self.model, self.splits, self.layers = state.teacher, state.splits, layers
        self.output_reader = state.evaluator.output_reader
        self.column_statistics = state.evaluator.column_statistics
        self.generator = torch.Generator().manual_seed(state.seed)
        self.sensitivities: dict[str, Sensitivity] = {}

    def create_input_statistics(self, layer_name: str) -> _InputStatistics:
        module = self.model.get_submodule(layer_name)
        return _InputStatistics(module, has_intercept(module, self.layers[layer_name]), self.generator)

    def process_batch(
        self, batch_index: int, batch: Batch, statistics: Mapping[str, _InputStatistics], record_sensitivities: bool
    ) -> None:
        """Add `batch` to `statistics`. Without `record_sensitivities`, backpropagation stops at their layers."""
        is_validation = batch_index in self.splits.validation
        split = self.splits.validation if is_validation else self.splits.train
        split_fraction = batch.size / count_samples(split.values())

        def record_gradient(name: str, saved_inputs: list[Tensor], gradient: Tensor) -> None:
            unit_axis = get_layer_unit_axis(self.model.get_submodule(name))
            squared_gradients = extract_rows(gradient, unit_axis).square().nan_to_num_(0, 0)
            gradient_norms = squared_gradients.sum(1).sqrt()
            if record_sensitivities:
                sensitivity = self.sensitivities.setdefault(name, Sensitivity(torch.zeros_like(squared_gradients[0])))
                sensitivity.squared_gradient_sums += squared_gradients.sum(0)
                sensitivity.row_gradient_norms[batch_index] = gradient_norms
            if saved_inputs:  # Popping the input frees it during the backward pass.
                statistics[name].add_batch(saved_inputs.pop(), gradient_norms, split_fraction, is_validation)

        def register_gradient_hook(name: str, inputs: Tensor, output: Tensor) -> Tensor:
            # A hook on a view is lost if the model then modifies the view in place.
            if not output.requires_grad or output._base is not None:
                output = (output if output.requires_grad else output.detach().requires_grad_()).clone()
            if output.requires_grad:  # This is false where the model itself disables gradients.
                output.register_hook(partial(record_gradient, name, [inputs.detach()] if name in statistics else []))
            return output

        handles = [
            register_output_hook(self.model.get_submodule(name), partial(register_gradient_hook, name))
            for name in (self.layers if record_sensitivities else statistics)
        ]
        with remove_hooks_on_exit(handles), torch.enable_grad():
            self._backpropagate_outputs(batch)

    def _backpropagate_outputs(self, batch: Batch) -> None:
        """Backpropagate a random projection of each output, weighted so that its row count does not matter."""
        outputs = self.output_reader.compute_rows(self.model, batch)
        projections = []
        for spec, (rows, _), statistics in zip(self.output_reader.specs, outputs, self.column_statistics, strict=True):
            validate_finite_outputs(rows)
            if rows.requires_grad and len(rows):
                weight = (max(1, len(outputs[0].values)) / len(rows)) ** 0.5
                projections.append(weight * spec.project_rows(rows, statistics, self.generator))
        torch.autograd.backward(projections)


def rank_units(
    state: CompressionState, layers: Mapping[str, RefittableLayer], candidate_widths: Mapping[PruningGroup, list[int]]
) -> ImportanceRanking:
    """Rank the units of each group of the teacher, and measure the error at each of its `candidate_widths`.

    The data is processed once for each partition of the groups that fits in `state.limits.covariance_bytes`.
    """
    collector = _GradientCollector(state, layers)
    groups, batches = list(candidate_widths), state.splits.train | state.splits.validation
    partitions = list(_partition_groups(state.teacher, groups, state.limits.covariance_bytes))
    curves = {}
    for pass_index, partition in enumerate(partitions):
        statistics = {name: collector.create_input_statistics(name) for group in partition for name in group.consumers}
        for step, (batch_index, batch) in enumerate(batches.items(), pass_index * len(batches)):
            state.report_progress("Measuring", step, len(partitions) * len(batches))
            collector.process_batch(batch_index, batch, statistics, record_sensitivities=pass_index == 0)
            release_freed_memory()
        for position, group in enumerate(partition):
            state.report_progress("Ranking", groups.index(group), len(groups))
            release_freed_memory()
            solvers = [
                statistics[name].create_solver(columns, collector.sensitivities[name].squared_gradient_sums)
                for name, columns in group.consumers.items()
                if statistics[name].has_rows
            ]
            if solvers:
                curves[group] = eliminate_units(solvers, candidate_widths[group])
            # The solvers and the covariances that no later group needs are freed before the next ones are allocated.
            del solvers
            statistics = {
                name: statistics[name] for later_group in partition[position + 1 :] for name in later_group.consumers
            }
    return ImportanceRanking(layers, collector.sensitivities, curves)
