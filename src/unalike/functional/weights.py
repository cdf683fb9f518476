"""Weight-diversity penalties, the baselines for WLD-Reg.

c_ij is the cosine similarity between the weight vectors of units i and j. Sums run over all i != j.
"""

import torch
from torch import Tensor

from unalike.functional.covariance import normalize_rows
from unalike.functional.validation import validate_features, validate_fraction, validate_positive
from unalike.kernels.precision import disable_autocast

# The derivative of arccos is infinite at 1.
_MAX_COSINE = 1 - 1e-6


def _normalize_weight(weight: Tensor) -> Tensor:
    return normalize_rows(validate_features(weight.flatten(1) if weight.ndim > 2 else weight))


def _compute_pairwise_cosines(weight: Tensor) -> Tensor:
    """Return all c_ij with i != j as a one-dimensional tensor."""
    unit_vectors = validate_features(_normalize_weight(weight).T, pairwise=True)
    unit_count = unit_vectors.shape[1]
    with disable_autocast(unit_vectors):
        # Without the first entry, every row of length `unit_count + 1` ends with a diagonal entry.
        return (unit_vectors.T @ unit_vectors).flatten()[1:].view(unit_count - 1, unit_count + 1)[:, :-1].flatten()


def weight_cosine(weight: Tensor) -> Tensor:
    """Compute the cosine diversity penalty of Yu, Li and Zhou (2011).

    Args:
        weight: A layer's weight, of shape (units, inputs) or (filters, channels, ...).

    Returns:
        The scalar -sum (1 - c_ij), where c_ij is the cosine similarity of units i != j.

    Example:
        >>> weight_cosine(torch.eye(3))
        tensor(-6.)
    """
    unit_vectors = _normalize_weight(weight)
    unit_count = len(unit_vectors)
    return unit_vectors.sum(0).square().sum() - unit_vectors.square().sum() - unit_count * (unit_count - 1)


def weight_angles(weight: Tensor) -> Tensor:
    """Compute the mutual angular penalty of Xie, Deng and Xing (2015).

    Args:
        weight: A layer's weight, of shape (units, inputs) or (filters, channels, ...).

    Returns:
        The variance minus the mean of the angles arccos |c_ij|, where c_ij is the cosine similarity of units i != j.
    """
    angles = _compute_pairwise_cosines(weight).abs().clamp_max(_MAX_COSINE).arccos()
    mean_angle = angles.sum() / max(1, len(angles))
    return (angles - mean_angle).square().sum() / max(1, len(angles)) - mean_angle


def orthoreg(weight: Tensor, sharpness: float = 10.0) -> Tensor:
    """Compute the OrthoReg penalty of Rodriguez et al. (2017), which does not penalize negatively correlated units.

    Args:
        weight: A layer's weight, of shape (units, inputs) or (filters, channels, ...).
        sharpness: The scale of the softplus argument. Higher values restrict the penalty to more similar units.

    Returns:
        The scalar sum softplus(sharpness (c_ij - 1)), where c_ij is the cosine similarity of units i != j.
    """
    sharpness = validate_positive("sharpness", sharpness)
    return torch.nn.functional.softplus(sharpness * (_compute_pairwise_cosines(weight) - 1)).sum()


def weight_redundancy(weight: Tensor, threshold: float = 0.5) -> Tensor:
    """Compute the thresholded redundancy penalty of Ayinde, Inanc and Zurada (2019).

    Args:
        weight: A layer's weight, of shape (units, inputs) or (filters, channels, ...).
        threshold: The absolute cosine similarity above which a pair is penalized, from 0 to 1.

    Returns:
        Half the sum of c_ij^2 over |c_ij| > `threshold`, where c_ij is the cosine similarity of units i != j.
    """
    cosines = _compute_pairwise_cosines(weight)
    return 0.5 * (cosines.square() * (cosines.abs() > validate_fraction("threshold", threshold))).sum()
