"""The pass over the test split that computes the task metrics of every output."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from unalike.compression.calibration import IndexedBatches
from unalike.compression.evaluation.outputs import OutputReader, OutputRows, OutputSpec
from unalike.compression.evaluation.task_metrics.accumulator import MetricAccumulator, MetricContext, OutputMetrics
from unalike.compression.evaluation.task_metrics.classification import (
    ClassAccumulator,
    MultiLabelAccumulator,
    PositionAccumulator,
    TaggerAccumulator,
)
from unalike.compression.evaluation.task_metrics.language import LanguageModelAccumulator
from unalike.compression.evaluation.task_metrics.names import NameResolver
from unalike.compression.evaluation.task_metrics.values import (
    EmbeddingAccumulator,
    RankingAccumulator,
    RegressionAccumulator,
)

_ACCUMULATOR_TYPES: dict[str, Callable[[MetricContext], MetricAccumulator]] = {
    "classification": ClassAccumulator,
    "multi_label": MultiLabelAccumulator,
    "token_classification": TaggerAccumulator,
    "language_modeling": LanguageModelAccumulator,
    "question_answering": PositionAccumulator,
    "embedding": EmbeddingAccumulator,
    "reranking": RankingAccumulator,
    "regression": RegressionAccumulator,
}
# An output of unknown type with more columns than this is not a set of regression targets.
_MAX_TARGET_COUNT = 100


def _create_accumulators(spec: OutputSpec, context: MetricContext) -> list[MetricAccumulator]:
    """Return the accumulator for the task of `spec`, or one for each plausible task if it is unknown."""
    if spec.kind == "discrete":  # Its change is already the fraction of the elements that differ.
        return []
    tasks: list[str] = [spec.task]
    if spec.task == "unknown":
        tasks = ["classification"] if spec.has_classes or spec.column_count > 1 else []
        if not spec.has_classes and spec.column_count <= _MAX_TARGET_COUNT:
            tasks.append("regression")
    return [_ACCUMULATOR_TYPES[task](context) for task in tasks]


def _merge_metrics(spec: OutputSpec, accumulators: Sequence[MetricAccumulator]) -> OutputMetrics:
    merged_metrics = OutputMetrics({"task": spec.task})
    for metrics in (accumulator.compute_metrics() for accumulator in accumulators):
        merged_metrics.values |= metrics.values
        merged_metrics.notes += metrics.notes
        if merged_metrics.by_class is None:
            merged_metrics.by_class = metrics.by_class
    return merged_metrics


@torch.no_grad()
def measure_task_metrics(
    teacher: nn.Module,
    student: nn.Module,
    output_reader: OutputReader,
    batches: IndexedBatches,
    get_teacher_outputs: Callable[[int], list[OutputRows]],
    names: NameResolver,
) -> dict[str, OutputMetrics]:
    """Run `student` once on `batches`, and return the metrics of each output, keyed by output name.

    Args:
        teacher: The reference model.
        student: The compressed model.
        output_reader: The reader of both models' outputs.
        batches: The test split.
        get_teacher_outputs: A function that returns the teacher's rows for the batch at an index.
        names: The source of class and token names.
    """
    specs = output_reader.specs
    accumulators_by_output = [
        _create_accumulators(spec, MetricContext(output_reader, output_index, teacher, student, names))
        for output_index, spec in enumerate(specs)
    ]
    row_counts = [0] * len(specs)
    for batch_index, batch in batches.items():
        outputs = zip(get_teacher_outputs(batch_index), output_reader.compute_rows(student, batch), strict=True)
        for output_index, (teacher_rows, student_rows) in enumerate(outputs):
            if len(teacher_rows.values) and student_rows.values.shape == teacher_rows.values.shape:
                row_counts[output_index] += len(teacher_rows.values)
                for accumulator in accumulators_by_output[output_index]:
                    accumulator.add_batch(batch, teacher_rows, student_rows.values)
    return {
        spec.name: _merge_metrics(spec, accumulators if row_count else [])
        for spec, accumulators, row_count in zip(specs, accumulators_by_output, row_counts, strict=True)
    }
