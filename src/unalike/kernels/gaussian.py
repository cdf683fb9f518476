"""Log-determinants of shrinkage covariance estimates, computed from the smaller of the two Gram matrices."""

import math

import torch
from torch import Tensor

from unalike.errors import InputError
from unalike.kernels import cholesky
from unalike.kernels.covariance import center_columns
from unalike.kernels.precision import cast_to_float64
from unalike.labels import IGNORE_INDEX

# The jitter is added to each variance, so that the correlations of a dead unit are defined.
_JITTER = 1e-5
# With less shrinkage, float32 rounding would erase the identity matrix that is added to the Gram matrix.
_MIN_FLOAT32_SHRINKAGE = 1e-2


def compute_gram_logdet(v: Tensor) -> tuple[Tensor, Tensor]:
    """Return log det(I + V'V) and its gradient with respect to `v`."""
    is_wide = v.shape[0] <= v.shape[1]
    gram = v @ v.T if is_wide else v.T @ v
    gram.diagonal().add_(1)
    logdet, inverse = cholesky.compute_logdet(gram, with_inverse=True) or (None, None)
    if logdet is None or inverse is None:  # I + V'V is positive definite, so `v` must be non-finite.
        return v.new_full((), math.nan), torch.full_like(v, math.nan)
    return logdet, 2 * (inverse @ v if is_wide else v @ inverse)


def _compute_total_correlation(z: Tensor, sample_count: int | Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """Return -0.5 log det R and its gradient with respect to the centered features `z`.

    R = (1 - a) corr(Z'Z / sample_count + jitter I) + a I, where a is `shrinkage`. R is a diagonal matrix plus a matrix
    of the rank of Z, so the matrix determinant lemma applies.
    """
    variance = z.square().sum(0) / sample_count
    shrunk_variance, total_variance = shrinkage * variance + _JITTER, variance + _JITTER
    scale = ((1 - shrinkage) / sample_count / shrunk_variance).sqrt()
    v = z * scale
    logdet, v_grad = compute_gram_logdet(v)
    variance_grad = shrinkage / shrunk_variance * (1 - 0.5 * (v_grad * v).sum(0)) - 1 / total_variance
    grad = v_grad.mul_(-0.5 * scale).addcmul_(z, variance_grad / sample_count, value=-1)
    return -0.5 * (logdet + (shrunk_variance / total_variance).log().sum()), grad


def encode_labels(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the zero-based class index of each row, and the row count of each class."""
    if labels.is_floating_point() and not torch.equal(labels, labels.round()):
        raise InputError("labels must be class indices, but some values are not integers.")
    _, class_indices, class_counts = labels.unique(return_inverse=True, return_counts=True)
    return class_indices, class_counts


def compute_total_correlations(
    h: Tensor, shrinkage: float, marginal_weight: float, conditional_weight: float, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `marginal_weight` * TC(h) + `conditional_weight` * TC(h | Y) for Gaussian features, and its gradient."""
    if labels is not None and not (is_labeled := labels != IGNORE_INDEX).all():
        value, grad = h.new_zeros(()), torch.zeros_like(h)
        if is_labeled.any():
            value, grad[is_labeled] = compute_total_correlations(
                h[is_labeled], shrinkage, marginal_weight, conditional_weight, labels[is_labeled]
            )
        return value, grad
    z = center_columns(cast_to_float64(h) if shrinkage < _MIN_FLOAT32_SHRINKAGE else h)
    terms = [(marginal_weight, z, len(z))] if marginal_weight else []
    if labels is not None:
        class_indices, class_counts = encode_labels(labels.to(z.device))
        class_means = z.new_zeros(len(class_counts), z.shape[1]).index_add_(0, class_indices, z) / class_counts[:, None]
        # The residual of a singleton class is zero, so excluding it from the sample count excludes it entirely.
        residual_count = max(1, len(z) - int((class_counts == 1).sum()))
        terms.append((conditional_weight, z - class_means[class_indices], residual_count))
    value, grad = z.new_zeros(()), torch.zeros_like(z)
    for weight, residuals, sample_count in terms:
        term_value, term_grad = _compute_total_correlation(residuals, sample_count, shrinkage)
        value.add_(term_value, alpha=weight)
        grad.add_(term_grad, alpha=weight)
    return value.to(h.dtype).to(h.device), grad.to(h.dtype).to(h.device)
