"""The label-based disentanglement measure, LDM (Zhang, Hou and Song): D = TC(h) - TC(h | Y), in nats.

TC is the total correlation. D also equals sum_i I(h_i; Y) - I(h; Y), the units' redundant information about the label
minus their synergistic information, so it can be positive or negative. Rows with the label -100 are ignored.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from unalike.errors import InputError
from unalike.functional.validation import validate_features, validate_fraction, validate_labels
from unalike.kernels.autograd import apply_reduction
from unalike.kernels.gaussian import compute_total_correlations, encode_labels
from unalike.labels import IGNORE_INDEX


def ldm(h: Tensor, labels: Tensor, shrinkage: float = 0.1) -> Tensor:
    """Estimate the LDM under a Gaussian model of the features, which requires no critic network.

    The estimate is biased downwards for small batches, so use it for training and `ldm_probe` for measurement.

    Args:
        h: Features of shape (N samples, M units).
        labels: Class indices of shape (N,).
        shrinkage: The weight a of the identity matrix in each correlation matrix, from 0 to 1. It bounds the value.

    Returns:
        `total_correlation` minus `conditional_total_correlation`, as a scalar in nats.
    """
    h = validate_features(h)
    shrinkage = validate_fraction("shrinkage", shrinkage)
    return apply_reduction(compute_total_correlations, h, shrinkage, 1.0, -1.0, row_data=validate_labels(labels, h))


def total_correlation(h: Tensor, shrinkage: float = 0.1) -> Tensor:
    """Estimate the total correlation TC(h) under a Gaussian model of the features.

    Args:
        h: Features of shape (N samples, M units).
        shrinkage: The weight a of the identity matrix, from 0 to 1.

    Returns:
        The scalar -0.5 log det((1 - a) R + a I), where R is the correlation matrix of the units.

    Example:
        >>> total_correlation(torch.tensor([[1.0, 1.0], [-1.0, 1.0], [1.0, -1.0], [-1.0, -1.0]])).abs() < 1e-6
        tensor(True)
    """
    h = validate_features(h)
    return apply_reduction(compute_total_correlations, h, validate_fraction("shrinkage", shrinkage), 1.0, 0.0)


def conditional_total_correlation(h: Tensor, labels: Tensor, shrinkage: float = 0.1) -> Tensor:
    """Estimate the class-conditional total correlation TC(h | Y) under a Gaussian model of the features.

    Args:
        h: Features of shape (N samples, M units).
        labels: Class indices of shape (N,). Classes with a single row are ignored.
        shrinkage: The weight a of the identity matrix, from 0 to 1.

    Returns:
        The `total_correlation` of the pooled within-class covariance, as a scalar.
    """
    h = validate_features(h)
    shrinkage = validate_fraction("shrinkage", shrinkage)
    return apply_reduction(compute_total_correlations, h, shrinkage, 0.0, 1.0, row_data=validate_labels(labels, h))


def select_labeled_rows(h: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the labeled rows of `h`, their zero-based class indices, and the row count of each class."""
    h = validate_features(h)
    labels = validate_labels(labels, h)
    is_labeled = labels != IGNORE_INDEX
    return h[is_labeled], *encode_labels(labels[is_labeled])


def rf_statistic(h: Tensor, labels: Tensor) -> Tensor:
    """Compute the RF statistic, which is lower for better separated classes.

    RF is about 1 without a class signal and otherwise decreases as 1 / N, so compare values only at equal N.

    Args:
        h: Features of shape (N samples, M units).
        labels: Class indices of shape (N,).

    Returns:
        The within-class mean square divided by the between-class mean square, as a scalar.

    Example:
        >>> rf_statistic(torch.tensor([[0.0], [2.0], [4.0], [6.0]]), torch.tensor([0, 0, 1, 1]))
        tensor(0.1250)
    """
    h, class_indices, class_counts = select_labeled_rows(h, labels)
    if not 2 <= len(class_counts) < len(h):
        raise InputError(
            "rf_statistic requires at least two classes and more labeled rows than classes, "
            f"got {len(class_counts)} classes and {len(h)} rows."
        )
    z = h - h.mean(0)
    class_means = z.new_zeros(len(class_counts), z.shape[1]).index_add(0, class_indices, z) / class_counts[:, None]
    within_mean_square = (z - class_means[class_indices]).square().sum() / (len(z) - len(class_counts))
    return within_mean_square / ((class_counts[:, None] * class_means.square()).sum() / (len(class_counts) - 1))


def shuffled(h: Tensor, labels: Tensor | None = None, generator: torch.Generator | None = None) -> Tensor:
    """Permute the values of each unit independently. The result is differentiable with respect to `h`.

    Args:
        h: Features of shape (N samples, M units).
        labels: Class indices of shape (N,). If provided, values are permuted within each class.
        generator: The random number generator. The default is torch's global generator.

    Returns:
        An (N, M) sample from the product of the units' marginal, or class-conditional, distributions.
    """
    h = validate_features(h)
    # The keys are integers: float32 would round them away when added to a class index, and some devices lack float64.
    # They equal the leading 32 bits of a float64 `torch.rand` sample on the CPU.
    random_keys = torch.randint(2**53, h.shape[::-1], generator=generator, device=h.device) // 2**21
    if labels is None:
        return h.gather(0, random_keys.argsort(1).T)
    class_indices, _ = encode_labels(validate_labels(labels, h))
    order_by_class_and_key = (class_indices * 2**32 + random_keys).argsort(1).T
    return h.gather(0, order_by_class_and_key[class_indices.argsort().argsort()])


def js_divergence(joint_scores: Tensor, shuffled_scores: Tensor) -> Tensor:
    """Compute a critic's lower bound on the Jensen-Shannon divergence.

    Args:
        joint_scores: The critic's logits for samples from the joint distribution.
        shuffled_scores: The critic's logits for samples from `shuffled`.

    Returns:
        The lower bound in nats, as a scalar that is at most log 2.

    Example:
        >>> js_divergence(torch.zeros(3), torch.zeros(3))
        tensor(0.)
    """
    return math.log(2) - (softplus(-joint_scores).mean() + softplus(shuffled_scores).mean()) / 2
