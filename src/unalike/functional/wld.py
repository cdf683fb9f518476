"""WLD-Reg, the within-layer diversity regularizer (Laakom, Raitoharju, Iosifidis and Gabbouj, AAAI 2023).

Equation numbers refer to Laakom's thesis.
"""

import warnings
from typing import Literal

import torch
from torch import Tensor

from unalike.errors import create_unknown_name_error
from unalike.functional.validation import is_mean_reduction, validate_features, validate_positive, validate_row_mask
from unalike.kernels.autograd import (
    apply_reduction,
    compute_similarity,
    compute_similarity_logdet,
    compute_similarity_sum,
)
from unalike.kernels.blocks import compute_block_logdet

Variant = Literal["direct", "det", "logdet"]
Reduction = Literal["sum", "mean"]


def rbf_similarity(h: Tensor, gamma: float = 10.0) -> Tensor:
    """Compute the RBF similarity matrix of the units (eq. 3.7 of Laakom's thesis).

    Args:
        h: Features of shape (N samples, M units).
        gamma: The kernel coefficient. Units that differ by more than about 1 / sqrt(gamma) count as dissimilar.

    Returns:
        The (M, M) matrix S, where S_nm = mean_j exp(-gamma (h_jn - h_jm)^2).

    Example:
        >>> rbf_similarity(torch.tensor([[0.0, 1.0]]), gamma=1.0)
        tensor([[1.0000, 0.3679],
                [0.3679, 1.0000]])
    """
    return compute_similarity(validate_features(h, pairwise=True), validate_positive("gamma", gamma))


def wld_direct(h: Tensor, gamma: float = 10.0, *, mask: Tensor | None = None) -> Tensor:
    """Compute the direct WLD penalty, the sum of the pairwise similarities.

    Args:
        h: Features of shape (N samples, M units).
        gamma: The kernel coefficient in S_nm = mean_j exp(-gamma (h_jn - h_jm)^2).
        mask: A tensor of shape (N,) that is nonzero for the rows to use. Unlike `h[mask]`, it causes no GPU
            synchronization.

    Returns:
        The sum of S_nm over n != m, as a scalar from 0 to M (M - 1).

    Example:
        >>> wld_direct(torch.ones(5, 3))
        tensor(6.)
    """
    h, gamma = validate_features(h), validate_positive("gamma", gamma)
    return apply_reduction(compute_similarity_sum, h, gamma, row_data=validate_row_mask(mask, h))


def wld_logdet(h: Tensor, gamma: float = 10.0, eps: float = 1e-3, *, mask: Tensor | None = None) -> Tensor:
    """Compute the log-determinant WLD penalty.

    Args:
        h: Features of shape (N samples, M units).
        gamma: The kernel coefficient in S_nm = mean_j exp(-gamma (h_jn - h_jm)^2).
        eps: The constant added to the diagonal of S. It keeps the value finite with dead or duplicate units, each of
            which adds about -log(eps).
        mask: A tensor of shape (N,) that is nonzero for the rows to use. Unlike `h[mask]`, it causes no GPU
            synchronization.

    Returns:
        The scalar -log det(S + eps I).
    """
    return _compute_scaled_logdet(validate_features(h, pairwise=True), gamma, eps, -1.0, mask)


def wld_blocks(h: Tensor, gamma: float = 1.0, *, mask: Tensor | None = None) -> Tensor:
    """Compute the log-determinant WLD penalty over blocks of 16 units, at a cost that is linear in the layer width.

    The units are sorted by the alternating sum of their rows and partitioned into blocks in that order. The blocks
    therefore differ between batches, and similar units are usually in the same block.

    Args:
        h: Features of shape (N samples, M units).
        gamma: The kernel coefficient in S_nm = mean_j 1 / (1 + gamma (h_jn - h_jm)^2).
        mask: A tensor of shape (N,) that is nonzero for the rows to use. Unlike `h[mask]`, it causes no GPU
            synchronization.

    Returns:
        The sum of -log det(S + 0.001 I) over the blocks, as a scalar.

    Example:
        >>> wld_blocks(torch.tensor([[0.0, 1.0]]))
        tensor(0.2850)
    """
    h, gamma = validate_features(h), validate_positive("gamma", gamma)
    return apply_reduction(compute_block_logdet, h, gamma, row_data=validate_row_mask(mask, h))


def _compute_scaled_logdet(h: Tensor, gamma: float, eps: float, scale: float, mask: Tensor | None = None) -> Tensor:
    gamma, eps = validate_positive("gamma", gamma), validate_positive("eps", eps, allow_zero=True)
    with_grad = torch.is_grad_enabled()  # `h.requires_grad` is False under vmap, so it cannot be used here.
    row_mask = validate_row_mask(mask, h)
    return apply_reduction(compute_similarity_logdet, h, gamma, eps, scale, with_grad, row_data=row_mask)


def wld_det(h: Tensor, gamma: float = 10.0, eps: float = 1e-3, as_printed: bool = False) -> Tensor:
    """Compute the determinant WLD penalty, normalized by the unit count.

    Args:
        h: Features of shape (N samples, M units).
        gamma: The kernel coefficient in S_nm = mean_j exp(-gamma (h_jn - h_jm)^2).
        eps: The constant added to the diagonal of S, which keeps its determinant positive.
        as_printed: Whether to return the paper's -det(S), without `eps`. That value and its gradient vanish with a
            few dozen units or more, so a determinant below 1e-6 emits a warning.

    Returns:
        The scalar -det(S + eps I)^(1/M).
    """
    if not as_printed:
        return -_compute_scaled_logdet(validate_features(h, pairwise=True), gamma, eps, 1 / h.shape[1]).exp()
    similarity = rbf_similarity(h, gamma)
    factor, is_singular = torch.linalg.cholesky_ex(similarity.detach())
    if is_singular or factor.diagonal().prod().square() < 1e-6:
        warnings.warn(
            "det(S) is below 1e-6, so the gradient with as_printed=True vanishes. Use wld_logdet, or as_printed=False.",
            stacklevel=2,
        )
    # The determinant of a singular S is at its minimum of 0, where its gradient is also 0.
    return similarity.sum() * 0 if is_singular else -torch.linalg.det(similarity)


def activation_norm(h: Tensor, reduction: Reduction = "mean") -> Tensor:
    """Compute the squared L2 norm of each sample's features, reduced over the samples.

    Args:
        h: Features of shape (N samples, M units).
        reduction: "mean", or "sum" as in eq. 3.8 of Laakom's thesis.

    Returns:
        The mean or sum of the squared norms, as a scalar.

    Example:
        >>> activation_norm(torch.ones(4, 3))
        tensor(3.)
    """
    sum_of_squares = validate_features(h).square().sum()
    return sum_of_squares / len(h) if is_mean_reduction(reduction) else sum_of_squares


def wld_loss(
    h: Tensor,
    variant: Variant = "logdet",
    *,
    diversity_weight: float = 1e-3,
    norm_weight: float = 1e-3,
    gamma: float = 10.0,
    eps: float = 1e-3,
    reduction: Reduction = "mean",
    as_printed: bool = False,
) -> Tensor:
    """Compute the complete WLD-Reg term (eq. 3.8 of Laakom's thesis), to be added to the task loss.

    Args:
        h: Features of shape (N samples, M units).
        variant: The diversity penalty J: "direct", "det" or "logdet".
        diversity_weight: lambda_1. Set it to 0 for the control condition, which has only the norm term.
        norm_weight: lambda_2. The norm term prevents the layer from minimizing J by scaling up its activations.
        gamma: The kernel coefficient in S_nm = mean_j exp(-gamma (h_jn - h_jm)^2).
        eps: The constant added to the diagonal of S, which keeps its determinant positive.
        reduction: The reduction of the norm term over samples. "sum" is the published form, which grows with the
            batch size and can dominate the task loss.
        as_printed: Whether the "det" variant uses the paper's -det(S), which vanishes with a few dozen units or more.

    Returns:
        The scalar lambda_1 J + lambda_2 mean_j |h_j|^2.
    """
    match variant:
        case "direct":
            diversity_penalty = wld_direct(h, gamma)
        case "det":
            diversity_penalty = wld_det(h, gamma, eps, as_printed)
        case "logdet":
            diversity_penalty = wld_logdet(h, gamma, eps)
        case _:
            raise create_unknown_name_error("WLD variant", variant, ["direct", "det", "logdet"])
    return diversity_weight * diversity_penalty + norm_weight * activation_norm(h, reduction)
