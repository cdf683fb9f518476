"""The readings of an output. Each defines the change, the gradient that ranks units, and the distillation loss."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from unalike.compression.evaluation.column_statistics import ColumnStatistics

# An output with more columns than this shares each component among several columns, which bounds the memory.
_MAX_COLUMN_COMPONENT_COUNT = 1024
# A row's probabilities count as at least this much in total, so that labels that never occur do not divide by 0.
_MIN_PROBABILITY_MASS = 1e-3
# The ranking gradient fades on rows whose labels have less than this standard deviation, such as the background.
_MIN_SIGMOID_DEVIATION = 0.05


def _count_column_components(column_count: int) -> int:
    return min(column_count, _MAX_COLUMN_COMPONENT_COUNT)


def _fold_columns(values: Tensor, column_count: int) -> Tensor:
    """Return the (rows, columns) `values` with one column per component of an output with `column_count` columns."""
    component_count = _count_column_components(column_count)
    if values.shape[1] != column_count:  # The columns are positions, whose count varies, so they are pooled.
        return values.sum(1, keepdim=True).expand(-1, component_count)
    if column_count == component_count:
        return values
    padded_values = functional.pad(values, (0, -column_count % component_count))
    return padded_values.unflatten(1, (-1, component_count)).sum(1)


class Reading(ABC):
    """One interpretation of the rows of an output.

    Attributes:
        name: The key of the reading in `READINGS`.
        description: The definition of the change, for reports.
        uses_statistics: Whether the methods require the teacher's `ColumnStatistics`. If False, they receive None.
    """

    name: str
    description: str
    uses_statistics = False

    def list_columns(self, column_count: int) -> list[int | None]:
        """Return the column that each component measures, or None for a component that measures several."""
        return [None]

    @abstractmethod
    def compute_errors(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, column_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return the errors and the normalizers, each with shape (rows, components)."""

    @abstractmethod
    def scale_noise(self, noise: Tensor, rows: Tensor, statistics: ColumnStatistics | None) -> Tensor:
        """Turn standard normal `noise`, in place, into a direction for each of `rows` that increases the change."""

    @abstractmethod
    def compute_loss(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, temperature: float
    ) -> Tensor:
        """Return the distillation loss. Its gradient has about the same size at every `temperature`."""


class _PerColumnReading(Reading):
    def list_columns(self, column_count: int) -> list[int | None]:
        component_count = _count_column_components(column_count)
        return [index if component_count == column_count else None for index in range(component_count)]


class _SoftmaxReading(Reading):
    """The columns are the logits of mutually exclusive classes."""

    name = "softmax"
    description = "the mean total variation distance between the class distributions"

    def compute_errors(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, column_count: int
    ) -> tuple[Tensor, Tensor]:
        errors = (teacher_rows.softmax(1) - student_rows.softmax(1)).abs_().sum(1, keepdim=True) / 2
        return errors, torch.ones_like(errors)

    def scale_noise(self, noise: Tensor, rows: Tensor, statistics: ColumnStatistics | None) -> Tensor:
        probabilities = rows.softmax(1)
        noise.mul_(probabilities.sqrt())
        # The directions have unit norm, so that confident rows count as much as uncertain ones.
        return functional.normalize(noise.sub_(probabilities.mul_(noise.sum(1, keepdim=True))), dim=1)

    def compute_loss(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, temperature: float
    ) -> Tensor:
        if temperature != 1:
            teacher_rows, student_rows = teacher_rows / temperature, student_rows / temperature
        return functional.cross_entropy(student_rows, teacher_rows.softmax(1)) * temperature**2


class _SigmoidReading(_PerColumnReading):
    """The columns are the logits of independent labels.

    Each label is a component. Rare labels can all vanish while each one's mean probability hardly changes, so the last
    component divides the total difference by twice the total probability. For exclusive labels, that ratio is the total
    variation distance.
    """

    name = "sigmoid"
    description = (
        "the mean absolute difference in probability, for the label that changed most or relative to the total "
        "probability of all labels"
    )

    def list_columns(self, column_count: int) -> list[int | None]:
        return [*super().list_columns(column_count), None]

    def compute_errors(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, column_count: int
    ) -> tuple[Tensor, Tensor]:
        probabilities = teacher_rows.sigmoid()
        differences = (probabilities - student_rows.sigmoid()).abs_()
        label_counts = _fold_columns(torch.ones_like(differences[:1]), column_count).expand(len(differences), -1)
        total_probabilities = probabilities.sum(1, keepdim=True).clamp_min(_MIN_PROBABILITY_MASS)
        return (
            torch.cat([_fold_columns(differences, column_count), differences.sum(1, keepdim=True)], 1),
            torch.cat([label_counts, 2 * total_probabilities], 1),
        )

    def scale_noise(self, noise: Tensor, rows: Tensor, statistics: ColumnStatistics | None) -> Tensor:
        deviations = (rows.sigmoid() * rows.neg().sigmoid()).sqrt_()
        return noise.mul_(deviations).div_(deviations.norm(dim=1, keepdim=True) + _MIN_SIGMOID_DEVIATION)

    def compute_loss(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, temperature: float
    ) -> Tensor:
        targets = (teacher_rows / temperature).sigmoid()
        return functional.binary_cross_entropy_with_logits(student_rows / temperature, targets) * temperature**2


class _SquaredErrorReading(Reading):
    """The base class of the readings whose change is a fraction of variance unexplained."""

    uses_statistics = True

    @abstractmethod
    def get_variance(self, statistics: ColumnStatistics | None) -> Tensor:
        """Return the variance that divides each column's squared error."""

    def scale_noise(self, noise: Tensor, rows: Tensor, statistics: ColumnStatistics | None) -> Tensor:
        return noise.div_((self.get_variance(statistics) * rows.shape[1]).sqrt())

    def compute_loss(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, temperature: float
    ) -> Tensor:
        return ((student_rows - teacher_rows).square() / self.get_variance(statistics)).mean()


class _ValuesReading(_SquaredErrorReading, _PerColumnReading):
    """The columns are real values, each in its own unit."""

    name = "values"
    description = "the fraction of variance unexplained, for the column that changed most"

    def get_variance(self, statistics: ColumnStatistics | None) -> Tensor:
        assert statistics is not None
        return statistics.adjusted_variance

    def compute_errors(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, column_count: int
    ) -> tuple[Tensor, Tensor]:
        assert statistics is not None
        errors = (teacher_rows - student_rows).square_()
        normalizers = (teacher_rows - statistics.mean).square_().add_(statistics.variance_offset)
        if len(statistics.mean) == 1:
            errors, normalizers = errors.sum(1, keepdim=True), normalizers.sum(1, keepdim=True)
        elif column_count > _MAX_COLUMN_COMPONENT_COUNT:  # Columns that share a component need a common unit.
            errors, normalizers = errors / statistics.adjusted_variance, normalizers / statistics.adjusted_variance
        return _fold_columns(errors, column_count), _fold_columns(normalizers, column_count)


class _EmbeddingReading(_SquaredErrorReading):
    """The columns are the coordinates of one vector, so they share a unit."""

    name = "embedding"
    description = "the fraction of variance unexplained, over all columns together"

    def get_variance(self, statistics: ColumnStatistics | None) -> Tensor:
        assert statistics is not None
        return statistics.adjusted_variance.mean()

    def compute_errors(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, column_count: int
    ) -> tuple[Tensor, Tensor]:
        assert statistics is not None
        normalizers = (teacher_rows - statistics.mean).square_().add_(statistics.variance_offset)
        return (teacher_rows - student_rows).square_().sum(1, keepdim=True), normalizers.sum(1, keepdim=True)


class _EqualityReading(Reading):
    """Each row is one integer or Boolean, such as a predicted class. It has no gradient, so it is only measured."""

    name = "equality"
    description = "the fraction of elements that differ"

    def compute_errors(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, column_count: int
    ) -> tuple[Tensor, Tensor]:
        return (teacher_rows != student_rows).to(teacher_rows.dtype), torch.ones_like(teacher_rows)

    def scale_noise(self, noise: Tensor, rows: Tensor, statistics: ColumnStatistics | None) -> Tensor:
        return noise.zero_()

    def compute_loss(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, temperature: float
    ) -> Tensor:
        return student_rows.new_zeros(())


#: The readings, keyed by name.
READINGS: dict[str, Reading] = {
    reading.name: reading
    for reading in (_SoftmaxReading(), _SigmoidReading(), _ValuesReading(), _EmbeddingReading(), _EqualityReading())
}
