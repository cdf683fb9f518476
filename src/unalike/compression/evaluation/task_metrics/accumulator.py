"""The interface through which each task's metrics are accumulated over the test batches."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from torch import Tensor, nn

from unalike.batching.batch import Batch
from unalike.compression.evaluation.outputs import OutputReader, OutputRows
from unalike.compression.evaluation.task_metrics.names import NameResolver


@dataclass(frozen=True)
class MetricContext:
    """The two models, the index of the measured output in `output_reader`, and the source of its names."""

    output_reader: OutputReader
    output_index: int
    teacher: nn.Module
    student: nn.Module
    names: NameResolver

    def compute_rows(self, model: nn.Module, batch: Batch) -> Tensor:
        """Run `model` on `batch`, and return the rows of the measured output."""
        return self.output_reader.compute_rows(model, batch)[self.output_index].values


@dataclass
class OutputMetrics:
    """The metrics of one output.

    Attributes:
        values: The JSON-compatible value of each metric, keyed by name.
        by_class: The row count and the agreement for each class, in ascending order of agreement, or None.
        notes: The reason for each metric that could not be computed.
    """

    values: dict[str, Any]
    by_class: pd.DataFrame | None = None
    notes: list[str] = field(default_factory=list)


class MetricAccumulator(ABC):
    """Reduces both models' rows of one output, batch by batch, so that large logits are never retained."""

    def __init__(self, context: MetricContext) -> None:
        self.context = context

    @abstractmethod
    def add_batch(self, batch: Batch, teacher_rows: OutputRows, student_values: Tensor) -> None:
        """Accumulate the rows of `batch`. `student_values` has the shape of `teacher_rows.values`."""

    @abstractmethod
    def compute_metrics(self) -> OutputMetrics:
        """Return the metrics of all added batches."""


def create_before_after(before: float, after: float) -> dict[str, float]:
    """Return the teacher's value `before` and the student's value `after` in the format of results.json."""
    return {"before": float(before), "after": float(after)}


def align_with_rows(values: Tensor, batch: Batch, row_count: int) -> Tensor | None:
    """Return one element of `values` for each of an output's `row_count` rows, or None if the shapes do not match.

    `values` has one element per sample, token or pixel of `batch`. Elements at padding positions are dropped.
    """
    values = values.movedim(batch.get_label_axis(values), 0).cpu()
    if values.numel() == row_count:
        return values.flatten()
    mask = batch.mask
    if mask is not None and mask.shape == values.shape and int(mask.sum()) == row_count:
        return values[mask.cpu()]
    return None
