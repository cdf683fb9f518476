"""Spectral and correlation metrics of how much of a layer's width is used."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from torch import Tensor


def effective_rank(gram: Tensor) -> float:
    """Compute the effective rank of features H, as defined in the RankMe paper (Garrido et al., 2023).

    Args:
        gram: The float64 Gram matrix H'H of the uncentered features, of shape (units, units).

    Returns:
        The exponential of the entropy of the normalized singular values of H, or 0 if H is zero.

    Example:
        >>> round(effective_rank(torch.eye(5, dtype=torch.float64)), 6)
        5.0
    """
    return compute_entropy_rank(compute_singular_values(gram))


def compute_singular_values(gram: Tensor) -> Tensor:
    """Return the singular values of H in descending order, from its Gram matrix H'H."""
    return torch.linalg.eigvalsh(gram).clamp_min(0).sqrt().flip(0)


def compute_entropy_rank(singular_values: Tensor) -> float:
    """Return the `effective_rank` of a matrix with the specified `singular_values`."""
    if not singular_values.any():
        return 0.0
    return float(torch.special.entr(singular_values / singular_values.sum()).sum().exp())


def compute_correlation(covariance: Tensor) -> Tensor:
    """Return the correlation matrix of `covariance`, with zeros for units that have zero variance."""
    stds = covariance.diagonal().clamp_min(0).sqrt()
    inverse_stds = torch.where(stds > 0, 1 / stds, 0)
    return (covariance * inverse_stds * inverse_stds[:, None]).clamp(-1, 1)


def compute_cluster_order(similarity: NDArray[Any]) -> NDArray[Any]:
    """Return the unit indices in the leaf order of average-linkage clustering, so that similar units are adjacent."""
    if len(similarity) < 3:
        return np.arange(len(similarity))
    distances = squareform(np.clip(1 - similarity, 0, None), checks=False)
    return hierarchy.leaves_list(hierarchy.linkage(distances, "average"))


def count_principal_components(variance_fraction: float, variances: NDArray[Any]) -> int:
    """Return the minimum number of principal components that explain `variance_fraction` of the variance.

    `variances` holds the variances of the components in descending order.

    >>> count_principal_components(0.95, np.array([90.0, 6.0, 4.0]))
    2
    """
    total_variance = variances.sum()
    return int(np.searchsorted(variances.cumsum(), variance_fraction * total_variance)) + 1 if total_variance > 0 else 0


def estimate_null_component_count(variance_fraction: float, row_count: int, unit_count: int) -> int:
    """Return the expected `count_principal_components` for `row_count` samples of independent, equal-variance units.

    The eigenvalues of their sample covariance follow the Marchenko-Pastur law.
    """
    min_dimension, max_dimension = sorted((row_count - 1, unit_count))
    if min_dimension < 1:
        return 0
    sqrt_ratio = math.sqrt(min_dimension / max_dimension)
    angles = np.linspace(0, np.pi, 1002)[1:-1]
    eigenvalues = 1 + sqrt_ratio**2 + 2 * sqrt_ratio * np.cos(angles)
    variance_density = np.sin(angles) ** 2
    count_density = variance_density / eigenvalues
    cutoff = count_principal_components(variance_fraction, variance_density)
    return math.ceil(min_dimension * count_density[:cutoff].sum() / count_density.sum())


def compute_mean_cosine(rows: Tensor) -> float:
    """Return the mean cosine similarity over all pairs of distinct nonzero `rows`, or NaN if there is no pair.

    >>> round(compute_mean_cosine(torch.tensor([[1.0, 0.0], [1.0, 1.0]])), 4)
    0.7071
    """
    norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64)
    row_count = int((norms > 0).sum())
    vector_sum = torch.where(norms > 0, 1 / norms, 0) @ rows.double()
    return (float(vector_sum @ vector_sum) - row_count) / (row_count * (row_count - 1)) if row_count > 1 else math.nan
