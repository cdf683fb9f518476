"""Agreement and accuracy for classifiers, taggers and multi-label models."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from unalike.batching.batch import Batch
from unalike.compression.evaluation.outputs import OutputRows
from unalike.compression.evaluation.task_metrics.accumulator import (
    MetricAccumulator,
    MetricContext,
    OutputMetrics,
    align_with_rows,
    create_before_after,
)
from unalike.errors import format_names
from unalike.labels import IGNORE_INDEX

_BACKGROUND_NAMES = ("o", "background", "__background__")


class _UnusableLabelsError(Exception):
    """The labels do not index the output's classes. The message is the reason."""


def _compute_mean(flags: Tensor) -> float:
    return float(flags.double().mean())


def _sort_by_agreement(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename_axis("class").sort_values(["agreement", "rows"], ascending=[True, False])


def build_agreement_table(teacher_classes: Tensor, student_classes: Tensor) -> pd.DataFrame:
    """Return the row count and the top-1 agreement for each class index that the teacher predicts, lowest first."""
    is_equal = pd.Series((teacher_classes == student_classes).numpy())
    return _sort_by_agreement(is_equal.groupby(teacher_classes.numpy()).agg(rows="size", agreement="mean"))


def compute_agreement_metrics(teacher_classes: Tensor, student_classes: Tensor) -> dict[str, Any]:
    """Return the top-1 agreement, and the fraction of the rows in each model's most frequent class."""
    majority_fractions = (
        int(classes.bincount().max()) / len(classes) for classes in (teacher_classes, student_classes)
    )
    return {
        "rows": len(teacher_classes),
        "top1_agreement": _compute_mean(teacher_classes == student_classes),
        "majority_fraction": create_before_after(*majority_fractions),
    }


def _map_string_labels(labels: Tensor, label_names: Sequence[str], class_names: list[str]) -> Tensor:
    """Convert `labels`, which index `label_names`, to indices of `class_names`."""
    if not class_names:
        raise _UnusableLabelsError(
            "the labels are strings and the model has no class names. Pass class_names=, or integer labels"
        )
    # An exact match takes precedence, because two classes may differ only in case.
    for normalize in (str, str.casefold):
        index_by_name = {normalize(name): index for index, name in enumerate(class_names)}
        if all(normalize(name) in index_by_name for name in label_names):
            return torch.tensor([index_by_name[normalize(name)] for name in label_names])[labels]
    raise _UnusableLabelsError(
        f"the labels {format_names(label_names)} do not match the model's classes {format_names(class_names)}. "
        "Pass class_names=, or integer labels"
    )


def _extract_class_labels(batch: Batch, shape: torch.Size, class_names: list[str]) -> Tensor:
    """Return the class index or `IGNORE_INDEX` for each row of an output of `shape` (rows, classes)."""
    assert batch.labels is not None
    labels, (row_count, class_count) = batch.labels, shape
    if batch.class_names:
        labels = _map_string_labels(labels, batch.class_names, class_names)
    elif labels.shape == shape and bool(((labels == 1).sum(1) == 1).all() and (labels.sum(1) == 1).all()):
        labels = labels.long().argmax(1)
    row_labels = align_with_rows(labels, batch, row_count)
    if row_labels is None or (row_labels.is_floating_point() and not bool((row_labels == row_labels.round()).all())):
        raise _UnusableLabelsError("the labels are not one class index for each row of the output")
    row_labels = row_labels.long()
    is_invalid = (row_labels != IGNORE_INDEX) & ((row_labels < 0) | (row_labels >= class_count))
    if is_invalid.any():
        raise _UnusableLabelsError(
            f"the label {int(row_labels[is_invalid][0])} is not a class index from 0 to {class_count - 1}. "
            f"Mark unlabelled rows with {IGNORE_INDEX}"
        )
    return row_labels


class PositionAccumulator(MetricAccumulator):
    """Top-1 agreement for an output whose columns are positions, such as the start of an answer."""

    def __init__(self, context: MetricContext) -> None:
        super().__init__(context)
        #: For each batch, the teacher's and the student's top-1 column, with shape (2, rows).
        self.predictions: list[Tensor] = []

    def add_batch(self, batch: Batch, teacher_rows: OutputRows, student_values: Tensor) -> None:
        self.predictions.append(torch.stack([teacher_rows.values.argmax(1), student_values.argmax(1)]).cpu())

    def compute_metrics(self) -> OutputMetrics:
        return OutputMetrics(compute_agreement_metrics(*torch.cat(self.predictions, 1)))


class ClassAccumulator(PositionAccumulator):
    """Top-1 agreement, overall and by class, and the accuracy on the rows that have a label."""

    def __init__(self, context: MetricContext) -> None:
        super().__init__(context)
        self.class_names: list[str] = []
        self._labels: list[Tensor] = []
        self._label_error: str | None = None
        self._has_labels = False

    def add_batch(self, batch: Batch, teacher_rows: OutputRows, student_values: Tensor) -> None:
        if not self.predictions:
            self.class_names = self.context.names.find_class_names(student_values.shape[1])
        super().add_batch(batch, teacher_rows, student_values)
        specs = self.context.output_reader.specs
        # Among several outputs, the labels apply only to one that is known to be class scores.
        if batch.labels is None or (len(specs) > 1 and not specs[self.context.output_index].has_classes):
            self._labels.append(torch.full((len(student_values),), IGNORE_INDEX))
            return
        self._has_labels = True
        try:
            self._labels.append(_extract_class_labels(batch, student_values.shape, self.class_names))
        except _UnusableLabelsError as error:
            self._label_error = str(error)

    def get_class_name(self, class_index: int) -> str | int:
        """Return the name of the class at `class_index`, or the index if the model has no names."""
        return self.class_names[class_index] if self.class_names else int(class_index)

    def compute_metrics(self) -> OutputMetrics:
        predictions = torch.cat(self.predictions, 1)
        metrics = super().compute_metrics()
        metrics.by_class = build_agreement_table(*predictions).rename(index=self.get_class_name)
        metrics.values["student_majority_class"] = self.get_class_name(int(predictions[1].bincount().argmax()))
        if self._label_error is not None:
            metrics.notes.append(f"Accuracy was not computed, because {self._label_error}.")
        elif self._has_labels:
            labels = torch.cat(self._labels)
            if (is_labeled := labels != IGNORE_INDEX).any():
                is_correct = (predictions == labels)[:, is_labeled]
                metrics.values["accuracy"] = create_before_after(*map(_compute_mean, is_correct))
                metrics.values["labeled_rows"] = int(is_labeled.sum())
            else:
                metrics.notes.append(f"Accuracy was not computed, because every held-out label is {IGNORE_INDEX}.")
        return metrics


class TaggerAccumulator(ClassAccumulator):
    """The metrics of a classifier, and the agreement on the tokens or pixels outside the background class."""

    def _find_background_class(self, teacher_classes: Tensor) -> int | None:
        """Return the class with a background name, or else a class that the teacher predicts for most rows."""
        for class_index, name in enumerate(self.class_names):
            if name.casefold() in _BACKGROUND_NAMES:
                return class_index
        counts = teacher_classes.bincount()
        return int(counts.argmax()) if 2 * counts.max() > len(teacher_classes) else None

    def compute_metrics(self) -> OutputMetrics:
        metrics = super().compute_metrics()
        predictions = torch.cat(self.predictions, 1)
        if (background_class := self._find_background_class(predictions[0])) is not None:
            is_foreground = predictions != background_class
            # The union counts both the entities that the student misses and those that it adds.
            is_equal = (predictions[0] == predictions[1])[is_foreground.any(0)]
            metrics.values |= {
                "background_class": self.get_class_name(background_class),
                "non_background_rows": dict(zip(("before", "after"), is_foreground.sum(1).tolist(), strict=True)),
                "non_background_agreement": _compute_mean(is_equal) if is_foreground[0].any() else None,
            }
        return metrics


class MultiLabelAccumulator(MetricAccumulator):
    """The agreement of each label's decision at a probability of 0.5, and the accuracy of those decisions."""

    def __init__(self, context: MetricContext) -> None:
        super().__init__(context)
        self._decisions: list[Tensor] = []
        self._labels: list[Tensor | None] = []

    def add_batch(self, batch: Batch, teacher_rows: OutputRows, student_values: Tensor) -> None:
        self._decisions.append(torch.stack([teacher_rows.values > 0, student_values > 0]).cpu())
        is_aligned = batch.labels is not None and batch.labels.shape == student_values.shape
        self._labels.append(batch.labels if is_aligned else None)

    def compute_metrics(self) -> OutputMetrics:
        decisions = torch.cat(self._decisions, 1)
        is_equal, is_positive = decisions[0] == decisions[1], decisions.any(0)
        label_count = is_equal.shape[1]
        columns = {
            "rows": len(is_equal),
            "agreement": is_equal.double().mean(0).numpy(),
            "positives_before": decisions[0].sum(0).numpy(),
            "positives_after": decisions[1].sum(0).numpy(),
        }
        table = pd.DataFrame(columns, self.context.names.find_class_names(label_count) or range(label_count))
        values = {
            "rows": len(is_equal),
            "label_agreement": _compute_mean(is_equal),
            "exact_match_agreement": _compute_mean(is_equal.all(1)),
            # Most labels are negative in most rows, so the overall agreement stays high if the positives are lost.
            "positive_agreement": _compute_mean(is_equal[is_positive]) if decisions[0].any() else None,
            "agreement_by_label": {str(name): float(agreement) for name, agreement in table.agreement.items()},
        }
        labeled_batches = [labels for labels in self._labels if labels is not None]
        if len(labeled_batches) == len(self._labels):
            labels = torch.cat(labeled_batches).double()
            if (is_labeled := (labels >= 0) & (labels <= 1)).any():
                is_correct = (decisions == (labels > 0.5))[:, is_labeled]
                values["label_accuracy"] = create_before_after(*map(_compute_mean, is_correct))
        return OutputMetrics(values, _sort_by_agreement(table))
