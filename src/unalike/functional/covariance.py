"""Penalties on the covariance between units."""

import torch
from torch import Tensor

from unalike.functional.validation import validate_features, validate_positive
from unalike.kernels.autograd import apply_reduction
from unalike.kernels.covariance import center_columns, compute_hinged_energy, compute_offdiagonal_energy
from unalike.kernels.gaussian import compute_gram_logdet


def decov(h: Tensor) -> Tensor:
    """Compute the DeCov penalty (Cogswell et al., 2016).

    Args:
        h: Features of shape (N samples, M units). Covariances are normalized by N.

    Returns:
        Half the sum of the squared covariances between different units, as a scalar.

    Example:
        >>> decov(torch.tensor([[1.0, -1.0], [-1.0, 1.0]]))
        tensor(1.)
    """
    return 0.5 * apply_reduction(compute_offdiagonal_energy, validate_features(h))


def ae_covariance(h: Tensor, as_printed: bool = False) -> Tensor:
    """Compute the autoencoder bottleneck penalty (Laakom et al., 2024).

    Args:
        h: Bottleneck activations of shape (N samples, M units). The covariance C is normalized by N.
        as_printed: Whether to sum C_ij without squaring, as in eq. 3.12 of Laakom's thesis. That form is unbounded
            below and rewards negated copies of a unit, so training with it diverges.

    Returns:
        The sum of C_ij^2 over i != j, which is twice `decov`, as a scalar.

    Example:
        >>> ae_covariance(torch.tensor([[1.0, -1.0], [-1.0, 1.0]]), as_printed=True)
        tensor(-2.)
    """
    if not as_printed:
        return apply_reduction(compute_offdiagonal_energy, validate_features(h))
    z = center_columns(validate_features(h))
    return (z.sum(1).square().sum() - z.square().sum()) / len(z)


def squared_correlation(h: Tensor, eps: float = 1e-6) -> Tensor:
    """Compute the sum of the squared correlations between different units.

    A dead unit contributes 0, so apply this penalty to linear activations.

    Args:
        h: Features of shape (N samples, M units).
        eps: The constant added to each variance.

    Returns:
        The penalty, as a scalar.
    """
    z = center_columns(validate_features(h))
    inverse_stds = (z.square().mean(0) + validate_positive("eps", eps, allow_zero=True)).rsqrt()
    return apply_reduction(compute_offdiagonal_energy, z * inverse_stds)


def codebook_correlation(codebook: Tensor, eps: float = 1e-6, as_printed: bool = False) -> Tensor:
    """Compute the Bag-of-Features codebook penalty (Laakom et al., 2022).

    Args:
        codebook: Codewords of shape (K codewords, D channels).
        eps: The constant added to each centered codeword's squared norm, which keeps the penalty finite for a
            constant codeword.
        as_printed: Whether to omit `eps`, as the paper does.

    Returns:
        The sum of the squared correlations between different codewords, as a scalar. For K > D - 1, its minimum is
        at least K^2 / (D - 1) - K.
    """
    codebook = validate_features(codebook)
    return squared_correlation(codebook.T, 0.0 if as_printed else eps / codebook.shape[1])


def vcreg(h: Tensor, variance_weight: float = 1.0, covariance_weight: float = 0.04) -> Tensor:
    """Compute the VCReg penalty (Zhu et al., 2023) on standard deviations below 1 and on covariances.

    Args:
        h: Features of shape (N samples, M units). The covariance C is normalized by N - 1.
        variance_weight: The weight of the variance term, mean_i max(0, 1 - sqrt(C_ii + 1e-4)).
        covariance_weight: The weight of the covariance term, the sum of C_ij^2 / M over i != j.

    Returns:
        The weighted sum of the two terms, as a scalar.
    """
    h = validate_features(h)
    sample_count, unit_count = h.shape
    degrees_of_freedom = max(1, sample_count - 1)
    covariance_weight = validate_positive("covariance_weight", covariance_weight, allow_zero=True)
    energy_weight = covariance_weight * (sample_count / degrees_of_freedom) ** 2 / unit_count
    hinge_weight = validate_positive("variance_weight", variance_weight, allow_zero=True)
    return apply_reduction(compute_hinged_energy, h, hinge_weight, energy_weight)


def coding_rate(h: Tensor, distortion: float = 0.5) -> Tensor:
    """Compute the negative coding rate (Yu et al., 2020).

    Args:
        h: Features of shape (N samples, M units). An all-zero row contributes nothing.
        distortion: The squared distortion, eps^2.

    Returns:
        The scalar -0.5 log det(I + M / (N eps^2) Z'Z), where Z is `h` with its rows normalized to unit norm.
    """
    h = validate_features(h)
    scale = (h.shape[1] / (len(h) * validate_positive("distortion", distortion))) ** 0.5
    return -0.5 * apply_reduction(compute_gram_logdet, scale * normalize_rows(h))


def normalize_rows(rows: Tensor) -> Tensor:
    """Return `rows` scaled to unit L2 norm. An all-zero row remains zero and receives no gradient."""
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return rows / norms.masked_fill(norms == 0, torch.inf)
