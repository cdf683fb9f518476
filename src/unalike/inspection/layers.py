"""Compute one layer's redundancy metrics from its streaming statistics."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unalike import functional
from unalike.batching.streaming_statistics import StreamingStatistics
from unalike.diagnostics import redundancy
from unalike.inspection.selection import LayerRole
from unalike.labels import IGNORE_INDEX

MAIN_COLUMNS = ["units", "rows", "dead_units", "duplicate_units", "directions", "directions_allowed", "mean_cosine"]
ADDITIONAL_COLUMNS = [
    "effective_rank",
    "correlation",
    "wld_similarity",
    "total_correlation",
    "diversity",
    "d_min_sq",
    "theta_sq",
]
LABEL_COLUMNS = ["ldm", "rf", "within_class"]

#: The fraction of the variance that the principal components in the column `directions` explain.
EXPLAINED_VARIANCE_FRACTION = 0.95
# A unit is dead if its range is at most this fraction of the median unit's largest magnitude.
_DEAD_UNIT_TOLERANCE = 1e-6
_MAX_CLASS_COUNT = 1000
# The correlation matrix is computed in blocks of this many rows.
_CORRELATION_BLOCK_SIZE = 1024
# In wider layers, the WLD similarity is averaged within random groups of units instead of over all pairs.
_MAX_ALL_PAIRS_UNIT_COUNT, _SIMILARITY_GROUP_SIZE = 256, 16


@dataclass
class LayerStatistics:
    """The measurements of one layer.

    Attributes:
        values: The layer's row of the table, keyed by column.
        role: The layer's role in the model.
        dead: The indices of the units that are constant on this data.
        duplicates: Groups of indices of units that are nearly equal up to scale, sign and offset.
        spectrum: The singular values of the uncentered features divided by the square root of the row count, in
            descending order.
        variances: The variance along each principal direction, in descending order.
        sample: A random sample of the activation rows.
        labels: The class of each row of `sample`, or -100 if it has none.
        streamed_correlations: The correlation matrix over all rows, or None if the layer is too wide to stream it.
    """

    values: dict[str, float]
    role: LayerRole = "layer"
    dead: list[int] = field(default_factory=list)
    duplicates: list[list[int]] = field(default_factory=list)
    spectrum: NDArray[Any] = field(default_factory=lambda: np.zeros(0))
    variances: NDArray[Any] = field(default_factory=lambda: np.zeros(0))
    sample: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    labels: Tensor = field(default_factory=lambda: torch.zeros(0))
    streamed_correlations: Tensor | None = field(default=None, repr=False)

    @property
    def unit_count(self) -> int:
        """The layer's width."""
        return int(self.values["units"])

    @property
    def spectrum_row_count(self) -> int:
        """The number of rows from which the spectrum and the correlations were computed."""
        return len(self.sample) if self.streamed_correlations is None else int(self.values["rows"])

    @property
    def class_count(self) -> int:
        """The number of distinct classes in `labels`, or 0 without labels."""
        return len(self.labels[self.labels != IGNORE_INDEX].unique())

    @property
    def correlations(self) -> NDArray[Any]:
        """The `(units, units)` correlation matrix, with zeros for dead units."""
        return self.compute_correlations(slice(None))

    def compute_correlations(self, unit_indices: Any) -> NDArray[Any]:
        """Return the correlation matrix of the units at `unit_indices`, which is an index array or a slice."""
        if self.streamed_correlations is not None:
            return self.streamed_correlations[unit_indices][:, unit_indices].numpy()
        normalized_columns = _normalize_columns(self.sample, self.dead)[:, unit_indices]
        return (normalized_columns.T @ normalized_columns).clamp(-1, 1).numpy()


class LayersByName(dict[str, LayerStatistics]):
    """A mapping from layer name to statistics that also resolves `aliases`, the other names of the same tensors."""

    def __init__(self, layers: Mapping[str, LayerStatistics], aliases: Mapping[str, str]) -> None:
        super().__init__(layers)
        self.aliases = {alias: name for alias, name in aliases.items() if name in layers}

    def __missing__(self, name: str) -> LayerStatistics:
        return self[self.aliases[name]]


def _normalize_columns(rows: Tensor, dead_indices: list[int]) -> Tensor:
    """Return the columns of `rows` centered and scaled to unit norm. Constant and dead columns become zero."""
    centered_rows = rows - rows[0]  # Subtracting a row first makes a constant column exactly zero.
    centered_rows -= centered_rows.mean(0)
    norms = torch.linalg.vector_norm(centered_rows, dim=0, dtype=torch.float64)
    norms[dead_indices] = 0
    return (centered_rows * torch.where(norms > 0, 1 / norms, 0).to(centered_rows.dtype)).float()


def _compute_moment_matrices(stream: StreamingStatistics, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return matrices with the nonzero eigenvalues of the covariance and of the uncentered second moment."""
    if stream.shifted_products is not None and stream.origin is not None:
        offset = stream.shifted_sums / stream.row_count
        mean, covariance = stream.origin + offset, stream.shifted_products / stream.row_count - offset * offset[:, None]
        return covariance, covariance + mean * mean[:, None]
    mean = rows.double().mean(0)
    centered_rows = rows - mean
    if len(rows) >= stream.unit_count:
        covariance = centered_rows.T @ centered_rows / len(rows)
        return covariance, covariance + mean * mean[:, None]
    # The Gram matrix of the rows is smaller and has the same nonzero eigenvalues.
    gram_matrix, mean_products = centered_rows @ centered_rows.T, centered_rows @ mean
    return gram_matrix / len(rows), (gram_matrix + mean_products + mean_products[:, None] + mean @ mean) / len(rows)


def _iter_correlation_blocks(layer: LayerStatistics, normalized_columns: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield `(start, block)` for the strict upper triangle of |correlation|. `block` begins at `[start, start]`."""
    for start in range(0, layer.unit_count, _CORRELATION_BLOCK_SIZE):
        stop = start + _CORRELATION_BLOCK_SIZE
        if layer.streamed_correlations is None:
            block = normalized_columns[:, start:stop].T @ normalized_columns[:, start:]
        else:
            block = layer.streamed_correlations[start:stop, start:].clone()
        yield start, block.abs_().triu_(1)


def _analyze_correlations(layer: LayerStatistics, duplicate_above: float) -> tuple[float, list[list[int]]]:
    """Return the mean absolute correlation between the non-constant units, and the groups of duplicate units."""
    normalized_columns = _normalize_columns(layer.sample, layer.dead)
    # Two units that are active only on the same single row correlate perfectly, which is no evidence of duplication.
    is_single_spike = (normalized_columns.square().amax(0) > 0.9) & (len(layer.sample) == layer.spectrum_row_count)
    group_ids = np.arange(layer.unit_count)
    correlation_sum = 0.0
    for start, block in _iter_correlation_blocks(layer, normalized_columns):
        correlation_sum += float(block.sum(1).double().sum())
        has_duplicate = (block.amax(1) > duplicate_above) & ~is_single_spike[start : start + _CORRELATION_BLOCK_SIZE]
        for row_index in has_duplicate.nonzero().flatten().tolist():
            linked_ids = group_ids[start:][(block[row_index] > duplicate_above).numpy()]
            if (linked_ids != group_ids[start + row_index]).any():
                group_ids[np.isin(group_ids, linked_ids)] = group_ids[start + row_index]
    groups = [np.flatnonzero(group_ids == i).tolist() for i in np.flatnonzero(np.bincount(group_ids) > 1)]
    active_count = layer.unit_count - len(layer.dead)
    return 2 * correlation_sum / max(1, active_count * (active_count - 1)), sorted(groups)


def _compute_mean_wld_similarity(scaled_rows: Tensor) -> float:
    unit_count = scaled_rows.shape[1]
    groups = [scaled_rows]
    if unit_count > _MAX_ALL_PAIRS_UNIT_COUNT:
        permutation = torch.randperm(unit_count, generator=torch.Generator().manual_seed(0))
        groups = list(scaled_rows[:, permutation].tensor_split(unit_count // _SIMILARITY_GROUP_SIZE, dim=1))
    similarity_sum = sum(float(functional.wld_direct(group.contiguous())) for group in groups)
    return similarity_sum / sum(group.shape[1] * (group.shape[1] - 1) for group in groups)


def _add_label_metrics(layer: LayerStatistics) -> None:
    """Add `LABEL_COLUMNS` to `layer.values` if the labels are classes with enough rows. Otherwise clear the labels."""
    is_labeled = layer.labels != IGNORE_INDEX
    features, labels = layer.sample[is_labeled].double(), layer.labels[is_labeled]
    class_sizes = labels.unique(return_counts=True)[1]
    if (labels % 1).any() or (class_sizes > 1).sum() < 2 or len(class_sizes) > min(_MAX_CLASS_COUNT, len(labels) / 2):
        layer.labels = torch.full_like(layer.labels, IGNORE_INDEX)
        return
    rf_statistic = float(functional.rf_statistic(features, labels))
    within_class_term = rf_statistic * (len(features) - len(class_sizes))
    layer.values |= {
        "ldm": float(functional.ldm_probe(features, labels)),
        "rf": rf_statistic,
        "within_class": within_class_term / (within_class_term + len(class_sizes) - 1),
    }


def compute_layer_statistics(
    stream: StreamingStatistics, role: LayerRole, tau: float, duplicate_above: float
) -> LayerStatistics:
    """Return the metrics of the rows in `stream`. A layer with non-finite values has only `units` and `rows`."""
    stream.flush_pending_rows()
    unit_count, row_count = stream.unit_count, stream.row_count
    layer = LayerStatistics({"units": unit_count, "rows": row_count}, role)
    unit_ranges = stream.unit_maxima - stream.unit_minima
    if not unit_ranges.isfinite().all():
        return layer
    layer.sample, layer.labels = stream.get_sampled_rows()
    median_magnitude = torch.maximum(stream.unit_maxima.abs(), stream.unit_minima.abs()).median()
    is_dead = unit_ranges <= _DEAD_UNIT_TOLERANCE * median_magnitude
    layer.dead = is_dead.nonzero().flatten().tolist()
    covariance, second_moment = _compute_moment_matrices(stream, layer.sample)
    singular_values = redundancy.compute_singular_values(second_moment)
    layer.spectrum = np.pad(singular_values.numpy(), (0, unit_count - len(singular_values)))
    layer.variances = np.zeros(1) if is_dead.all() else redundancy.compute_singular_values(covariance).square().numpy()
    if stream.shifted_products is not None:
        layer.streamed_correlations = redundancy.compute_correlation(covariance * ~is_dead * ~is_dead[:, None]).float()
    mean_correlation, duplicate_groups = _analyze_correlations(layer, duplicate_above)
    # Only the difference between a binary head's two logits affects the loss, so they are inherently anticorrelated.
    layer.duplicates = [] if role == "scores" and unit_count == 2 else duplicate_groups
    layer.values |= {
        "dead_units": len(layer.dead),
        "duplicate_units": sum(len(group) - 1 for group in layer.duplicates),
        "directions": redundancy.count_principal_components(EXPLAINED_VARIANCE_FRACTION, layer.variances),
        "directions_allowed": redundancy.estimate_null_component_count(
            EXPLAINED_VARIANCE_FRACTION, layer.spectrum_row_count, unit_count
        ),
        "mean_cosine": redundancy.compute_mean_cosine(layer.sample),
        "effective_rank": redundancy.compute_entropy_rank(singular_values),
    }
    if unit_count > 1:
        root_mean_square = math.sqrt(second_moment.trace() / unit_count)
        scaled_rows = (layer.sample / max(root_mean_square, 1e-30)).float()
        variance_quantile = float(layer.sample.var(1).quantile(1 - tau, interpolation="lower"))
        layer.values |= {
            "correlation": mean_correlation,
            "wld_similarity": _compute_mean_wld_similarity(scaled_rows),
            "total_correlation": float(functional.total_correlation(scaled_rows)),
            "diversity": stream.diversity_sum / row_count,
            "d_min_sq": stream.min_diversity,
            "theta_sq": unit_count * (unit_count - 1) * variance_quantile,
        }
    _add_label_metrics(layer)
    return layer
