"""The divergence of a student's outputs from the teacher's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.compression.calibration import IndexedBatches
from unalike.compression.evaluation.column_statistics import ColumnStatistics
from unalike.compression.evaluation.intervals import estimate_interval
from unalike.compression.evaluation.outputs import OutputReader, OutputSpec, validate_finite_outputs
from unalike.compression.evaluation.readings import READINGS
from unalike.compression.evaluation.teacher_cache import TeacherOutputCache
from unalike.compression.memory import release_freed_memory
from unalike.compression.model_copies import copy_with_shared_parameters
from unalike.errors import InputError


class Component(NamedTuple):
    """One output under one reading, and the column that is measured, or None if several are measured together."""

    spec: OutputSpec
    reading: str
    column: int | None


@dataclass(frozen=True)
class Divergence:
    """The difference between a student's outputs and the teacher's.

    A component's change is the sum of its `errors` divided by the sum of its `normalizers`. The divergences of disjoint
    batches can be combined by concatenating both.

    Attributes:
        errors: The error of each sample, in the order of the batches, with shape (samples, components).
        normalizers: The normalizers, with the same shape. Each component's sum is positive if the output has rows.
        components: The meaning of each component. It depends only on the output reader, not on the batches.
        group_ids: The ID of each sample's group of duplicates.
        row_count: The number of rows (samples, tokens or pixels) of the first output.
    """

    errors: Tensor
    normalizers: Tensor
    components: tuple[Component, ...]
    group_ids: Array
    row_count: int

    @cached_property
    def component_changes(self) -> Tensor:
        """The change of each component. It is infinite if the student's outputs are not finite."""
        error_sums = self.errors.sum(0)
        return torch.where(error_sums == 0, 0, error_sums / self.normalizers.sum(0)).nan_to_num(math.inf, math.inf)

    @property
    def change(self) -> float:
        """The largest change of any component."""
        return float(self.component_changes.max())

    @property
    def worst_component(self) -> Component:
        """The component that changed most."""
        return self.components[int(self.component_changes.argmax())]

    @property
    def output_spec(self) -> OutputSpec:
        """The output that changed most."""
        return self.worst_component.spec

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `change` over the groups of duplicates."""
        lower_bound, upper_bound = estimate_interval(self.errors, self.normalizers, self.group_ids)
        is_total_variation = all(component.reading == "softmax" for component in self.components)
        return lower_bound, min(upper_bound, max(1.0, self.change)) if is_total_variation else upper_bound


@dataclass(frozen=True)
class Evaluation:
    """A student's divergence, and the `loss` that selects it: the change, or the decrease in the user's score."""

    divergence: Divergence
    loss: float


def _sum_by_sample(values: Tensor, sample_indices: Tensor, sample_count: int) -> Tensor:
    sums = torch.zeros(sample_count, values.shape[1], dtype=torch.float64)
    return sums.index_add_(0, sample_indices.cpu(), values.cpu().double())


class OutputEvaluator:
    """Compares students with the teacher. It runs the teacher only when a result is first needed.

    Args:
        teacher: The reference model.
        output_reader: The reader of both models' outputs.
        batches: The batches of any split.
        score: The user's metric, where higher is better, or None.
        cache_bytes: The maximum size of the cached teacher outputs.
        group_ids: The ID of each sample's group of duplicates. By default every sample is its own group.
    """

    def __init__(
        self,
        teacher: nn.Module,
        output_reader: OutputReader,
        batches: IndexedBatches,
        score: Callable[[nn.Module], float] | None,
        cache_bytes: int,
        group_ids: Array | None = None,
    ) -> None:
        self.output_reader = output_reader
        self.teacher_cache = TeacherOutputCache(teacher, output_reader, batches, cache_bytes)
        self._teacher = teacher
        self._batches = batches
        self._score = score
        self._cache_bytes = cache_bytes
        self._group_ids = group_ids
        self._teacher_score: float | None = None

    def copy_for_batches(self, batches: IndexedBatches, group_ids: Array) -> "OutputEvaluator":
        """Return an evaluator of other `batches`, which does not score the teacher again."""
        evaluator = OutputEvaluator(
            self._teacher, self.output_reader, batches, self._score, self._cache_bytes, group_ids
        )
        evaluator._teacher_score = self._teacher_score
        return evaluator

    @cached_property
    def column_statistics(self) -> list[ColumnStatistics | None]:
        """The teacher's statistics on the batches for each output, or None for an output that requires none."""
        return [
            spec.compute_statistics(self._get_teacher_rows(batch_index, output_index) for batch_index in self._batches)
            for output_index, spec in enumerate(self.output_reader.specs)
        ]

    def validate_teacher_outputs(self) -> None:
        """Raise `InputError` if every output of the teacher is constant, since the change is then undefined."""
        if not any(self._is_varying(index) for index in range(len(self.output_reader.specs))):
            raise InputError(
                "The model returns the same output for every sample, so the change cannot be measured. "
                "Check that data contains distinct samples."
            )

    def score_teacher(self) -> float | None:
        """Return the user's score of the teacher, which is computed once, or None if there is no score function."""
        if self._score is not None and self._teacher_score is None:
            self._teacher_score = self._score_copy(self._teacher)
        return self._teacher_score

    def evaluate(self, student: nn.Module) -> Evaluation:
        """Return the divergence and the loss of `student`."""
        release_freed_memory()
        divergence = self.measure_divergence(student)
        teacher_score = self.score_teacher()
        loss = divergence.change if teacher_score is None else teacher_score - self._score_copy(student)
        return Evaluation(divergence, loss)

    def _score_copy(self, model: nn.Module) -> float:
        """Score a copy of `model`, because the user's function may move its argument or switch its mode."""
        assert self._score is not None
        return float(self._score(copy_with_shared_parameters(model)))

    def _get_teacher_rows(self, batch_index: int, output_index: int) -> Tensor:
        return self.teacher_cache.get_outputs(batch_index)[output_index].values

    def _is_varying(self, output_index: int) -> bool:
        """Return whether the teacher's output differs between rows by more than rounding error."""
        first_row = self._get_teacher_rows(next(iter(self._batches)), output_index)[0]
        rows_by_batch = (self._get_teacher_rows(batch_index, output_index) for batch_index in self._batches)
        return any(
            rows.shape[1:] != first_row.shape or not torch.allclose(rows, first_row, atol=0) for rows in rows_by_batch
        )

    @torch.no_grad()
    def measure_divergence(self, student: nn.Module) -> Divergence:
        """Return the divergence of `student`, without calling the score function."""
        specs, column_statistics = self.output_reader.specs, self.column_statistics
        errors, normalizers = [], []
        row_count = 0
        for batch_index, batch in self._batches.items():
            teacher_outputs = self.teacher_cache.get_outputs(batch_index)
            student_outputs = self.output_reader.compute_rows(student, batch)
            batch_errors, batch_normalizers = [], []
            for output_index, spec in enumerate(specs):
                teacher_rows, sample_indices = teacher_outputs[output_index]
                student_rows = student_outputs[output_index].values
                validate_finite_outputs(teacher_rows)
                if student_rows.shape != teacher_rows.shape:
                    raise InputError(
                        f"The shape of the output {spec.name!r} depends on the weights, so the models cannot be "
                        "compared. Shrink a submodule with a fixed output shape, such as the backbone."
                    )
                row_errors, row_normalizers = spec.compute_errors(
                    teacher_rows, student_rows, column_statistics[output_index]
                )
                batch_errors.append(_sum_by_sample(row_errors, sample_indices, batch.size))
                batch_normalizers.append(_sum_by_sample(row_normalizers, sample_indices, batch.size))
            errors.append(torch.cat(batch_errors, 1))
            normalizers.append(torch.cat(batch_normalizers, 1))
            row_count += len(teacher_outputs[0].values)
        return Divergence(
            errors=torch.cat(errors),
            normalizers=torch.cat(normalizers),
            components=tuple(
                Component(spec, reading, column)
                for spec in specs
                for reading in spec.readings
                for column in READINGS[reading].list_columns(spec.column_count)
            ),
            group_ids=np.arange(sum(map(len, errors))) if self._group_ids is None else self._group_ids,
            row_count=row_count,
        )
