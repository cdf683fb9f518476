"""Measure the LDM with cross-validated linear probes."""

import torch
from torch import Tensor

from unalike.errors import InputError
from unalike.functional.disentanglement import select_labeled_rows
from unalike.kernels.precision import cast_to_float64

# The rows x units x classes logits are computed in blocks of this many elements.
_BLOCK_ELEMENTS = 2**21
# The within-class variance is at least this fraction of a unit's total variance.
_MIN_VARIANCE = 1e-6


def _solve_diagonal_plus_gram(rows: Tensor, diagonal: Tensor, right_hand_side: Tensor) -> Tensor:
    """Return (R'R + D)^-1 B, where R is `rows`, D is diag(`diagonal`) and B is `right_hand_side`.

    With fewer rows than units, the Woodbury identity avoids a units x units matrix.
    """
    if len(rows) >= len(diagonal):
        return torch.linalg.solve(rows.T @ rows + torch.diag(diagonal), right_hand_side)
    scaled_rows = rows / diagonal
    capacitance_matrix = scaled_rows @ rows.T + torch.diag(rows.new_ones(len(rows)))
    correction = scaled_rows.T @ torch.linalg.solve(capacitance_matrix, scaled_rows @ right_hand_side)
    return right_hand_side / diagonal[:, None] - correction


def _compute_probe_losses(
    train_z: Tensor, train_labels: Tensor, test_z: Tensor, test_labels: Tensor, prior: Tensor
) -> tuple[Tensor, Tensor]:
    """Fit one LDA probe per unit and one on all units, and return their summed cross-entropies on `test_z`."""
    sample_count, unit_count = train_z.shape
    class_counts = torch.bincount(train_labels, minlength=len(prior))
    means = train_z.new_zeros(len(prior), unit_count).index_add(0, train_labels, train_z) / class_counts[:, None]
    residuals = (train_z - means[train_labels]) / max(1, sample_count - len(prior)) ** 0.5
    variance = residuals.square().sum(0).clamp_min(_MIN_VARIANCE)
    shrinkage = unit_count / (unit_count + sample_count)
    weights = _solve_diagonal_plus_gram(
        (1 - shrinkage) ** 0.5 * residuals, shrinkage * variance + _MIN_VARIANCE, means.T
    )
    logits = test_z @ weights - 0.5 * (means.T * weights).sum(0) + prior.log()
    joint_loss = torch.nn.functional.cross_entropy(logits, test_labels, reduction="sum")

    slopes = means / variance
    intercepts = prior.log()[:, None] - 0.5 * means.square() / variance
    block_height = max(1, _BLOCK_ELEMENTS // means.numel())
    unit_losses = test_z.new_zeros(unit_count)
    for block, block_labels in zip(test_z.split(block_height), test_labels.split(block_height), strict=True):
        log_probabilities = torch.addcmul(intercepts, block[:, None], slopes).log_softmax(1)
        row_indices = torch.arange(len(block_labels), device=test_z.device)
        unit_losses = unit_losses - log_probabilities[row_indices, block_labels].sum(0)
    return unit_losses, joint_loss


def ldm_probe(h: Tensor, labels: Tensor) -> Tensor:
    """Estimate the LDM with linear probes. Use this estimator for measurement, and `ldm` for training.

    The probes are linear discriminant analysis (LDA) classifiers, scored by two-fold cross-validation on alternating
    rows of each class. The estimate does not saturate, but linear probes miss nonlinear structure such as XOR.

    Args:
        h: Features of shape (N samples, M units). N should be several times M.
        labels: Class indices of shape (N,). Classes with a single row are ignored.

    Returns:
        The scalar D = sum_i max(0, H(Y) - CE_i) - (H(Y) - CE_joint), in nats. CE_i is the cross-entropy of the probe
        on unit i, and CE_joint is that of the probe on all units.
    """
    unit_information, joint_information, _ = estimate_mutual_information(h, labels)
    return (unit_information - joint_information).to(torch.promote_types(h.dtype, torch.float32)).to(h.device)


def estimate_mutual_information(h: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the probes' estimates of sum_i I(h_i; Y) and I(h; Y), and the label entropy H(Y)."""
    h, class_indices, class_counts = select_labeled_rows(h, labels)
    if (class_counts > 1).sum() < 2:
        raise InputError("The probe estimator requires labels with at least two classes of at least two rows each.")
    is_usable = class_counts[class_indices] > 1
    h, class_indices, class_counts = select_labeled_rows(h[is_usable], class_indices[is_usable])
    h = cast_to_float64(h)
    z, class_indices, class_counts = h - h.mean(0), class_indices.to(h.device), class_counts.to(h.device)
    z = z / z.square().mean(0).clamp_min(torch.finfo(z.dtype).tiny).sqrt()
    prior = class_counts.double() / len(z)
    is_odd = class_indices.argsort(stable=True).argsort() % 2 == 1
    fold_losses = [
        _compute_probe_losses(z[is_train], class_indices[is_train], z[~is_train], class_indices[~is_train], prior)
        for is_train in (is_odd, ~is_odd)
    ]
    unit_losses, joint_loss = (sum(losses) / len(z) for losses in zip(*fold_losses, strict=True))
    entropy = torch.special.entr(prior).sum()
    return (entropy - unit_losses).clamp_min(0).sum(), entropy - joint_loss, entropy
