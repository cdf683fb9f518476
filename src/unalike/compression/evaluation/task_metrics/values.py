"""Metrics for real-valued outputs: embeddings, relevance scores and regression targets."""

import torch
from scipy.stats import spearmanr
from torch import Tensor
from torch.nn import functional

from unalike.batching.batch import Batch
from unalike.compression.evaluation.outputs import OutputRows
from unalike.compression.evaluation.task_metrics.accumulator import MetricAccumulator, MetricContext, OutputMetrics

_NEIGHBOR_COUNT = 10
# The similarity matrix is quadratic in this count.
_MAX_SEARCHED_SAMPLE_COUNT = 2000


def _find_neighbors(embeddings: Tensor, neighbor_count: int) -> Tensor:
    """Return the indices of each embedding's `neighbor_count` nearest other embeddings by cosine similarity."""
    unit_vectors = functional.normalize(embeddings.double(), dim=1)
    return (unit_vectors @ unit_vectors.T).fill_diagonal_(-torch.inf).topk(neighbor_count).indices


class EmbeddingAccumulator(MetricAccumulator):
    """The cosine similarity of the two models' embeddings, and the overlap of each sample's nearest neighbours.

    An output with one row per token or pixel is mean-pooled to one embedding per sample for the neighbour search.
    """

    def __init__(self, context: MetricContext) -> None:
        super().__init__(context)
        self._cosines: list[Tensor] = []
        self._embeddings: list[Tensor] = []

    def add_batch(self, batch: Batch, teacher_rows: OutputRows, student_values: Tensor) -> None:
        teacher_values, sample_indices = teacher_rows
        cosines = functional.cosine_similarity(teacher_values, student_values)
        self._cosines.append(cosines.masked_fill((teacher_values == student_values).all(1), 1).cpu())
        values = torch.stack([teacher_values, student_values])
        # Cosine similarity ignores the scale, so the sum of a sample's rows is equivalent to their mean.
        sums = values.new_zeros(2, int(sample_indices.max()) + 1, values.shape[2])
        self._embeddings.append(sums.index_add_(1, sample_indices, values).cpu())

    def compute_metrics(self) -> OutputMetrics:
        metrics = OutputMetrics({"cosine": float(torch.cat(self._cosines).double().mean())})
        if len({embeddings.shape[2] for embeddings in self._embeddings}) > 1:
            return metrics
        embeddings = torch.cat(self._embeddings, 1)[:, :_MAX_SEARCHED_SAMPLE_COUNT]
        # Duplicate samples are tied as neighbours, so only the first of each is searched.
        _, group_indices = embeddings[0].unique(dim=0, return_inverse=True)
        first_indices = {group: index for index, group in reversed(list(enumerate(group_indices.tolist())))}
        embeddings = embeddings[:, sorted(first_indices.values())]
        sample_count = embeddings.shape[1]
        # With a larger fraction of the samples as neighbours, unrelated embeddings would also overlap.
        if neighbor_count := min(_NEIGHBOR_COUNT, (sample_count - 1) // 4):
            teacher_neighbors, student_neighbors = (_find_neighbors(values, neighbor_count) for values in embeddings)
            is_shared = (teacher_neighbors[:, :, None] == student_neighbors[:, None]).any(2)
            metrics.values |= {
                "rows": sample_count,
                "neighbor_count": neighbor_count,
                "neighbor_overlap": float(is_shared.double().mean()),
            }
        return metrics


class RankingAccumulator(MetricAccumulator):
    """The Spearman correlation between the two models' relevance scores."""

    def __init__(self, context: MetricContext) -> None:
        super().__init__(context)
        self._scores: list[Tensor] = []

    def add_batch(self, batch: Batch, teacher_rows: OutputRows, student_values: Tensor) -> None:
        values = torch.stack([teacher_rows.values, student_values])
        # Two columns are the logits of the irrelevant and the relevant class.
        self._scores.append((values[..., 0] if values.shape[2] == 1 else values[..., -1] - values[..., 0]).cpu())

    def compute_metrics(self) -> OutputMetrics:
        scores = torch.cat(self._scores, 1)
        is_teacher_constant, is_student_constant = (scores == scores[:, :1]).all(1).tolist()
        if is_teacher_constant:
            return OutputMetrics({})
        correlation = 0.0 if is_student_constant else float(spearmanr(*scores.numpy()).statistic)
        return OutputMetrics({"rows": scores.shape[1], "rank_correlation": correlation})


class RegressionAccumulator(MetricAccumulator):
    """The fraction of each column's variance in the teacher that the student leaves unexplained."""

    def __init__(self, context: MetricContext) -> None:
        super().__init__(context)
        self._origin: Tensor | None = None
        self._row_count = 0
        #: For each batch, the column sums of the squared errors, the teacher's offsets and the squared offsets.
        self._sums: list[Tensor] = []

    def add_batch(self, batch: Batch, teacher_rows: OutputRows, student_values: Tensor) -> None:
        teacher_values = teacher_rows.values.cpu().double()
        if self._origin is None or self._origin.shape != teacher_values.shape[1:]:
            self._origin = teacher_values[0]  # Offsets from one row avoid cancellation in the variance.
        offsets, errors = teacher_values - self._origin, teacher_values - student_values.cpu()
        self._sums.append(torch.stack([errors.square().sum(0), offsets.sum(0), offsets.square().sum(0)]))
        self._row_count += len(offsets)

    def compute_metrics(self) -> OutputMetrics:
        if len({sums.shape for sums in self._sums}) > 1:  # The columns are positions, whose count varies by batch.
            return OutputMetrics({})
        squared_errors, offsets, squared_offsets = torch.stack(self._sums).sum(0)
        squared_deviations = squared_offsets - offsets.square() / self._row_count
        names = self.context.names.find_class_names(len(offsets)) or map(str, range(len(offsets)))
        fractions = {
            name: float(error / deviation)
            for name, error, deviation in zip(names, squared_errors, squared_deviations, strict=True)
            if deviation > 0
        }
        return OutputMetrics({"rows": self._row_count, "unexplained_variance": fractions} if fractions else {})
