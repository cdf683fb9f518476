"""Reference implementations of the formulas, as float64 loops over units that autograd differentiates.

They use no code from unalike. Each has the name of its counterpart in `unalike.functional`, by which tests look it up.
"""

from itertools import permutations

import torch


def compute_similarity(h, gamma=10.0):
    return torch.stack([torch.exp(-gamma * (h[:, [n]] - h) ** 2).mean(0) for n in range(h.shape[1])])


def get_off_diagonal(matrix):
    return matrix[~torch.eye(len(matrix), dtype=torch.bool)]


def compute_covariance(h, correction=0):
    centered_h = h - h.mean(0)
    return torch.stack([(centered_h[:, [n]] * centered_h).sum(0) for n in range(h.shape[1])]) / (len(h) - correction)


def wld_direct(h, gamma=10.0):
    return get_off_diagonal(compute_similarity(h, gamma)).sum()


def wld_logdet(h, gamma=10.0, eps=1e-3):
    return -torch.logdet(compute_similarity(h, gamma) + eps * torch.eye(h.shape[1], dtype=h.dtype))


def wld_blocks(h, gamma=1.0):
    unit_order = sorted(range(h.shape[1]), key=lambda n: float(h.detach()[::2, n].sum() - h.detach()[1::2, n].sum()))
    penalty_sum = 0
    for start in range(0, len(unit_order), 16):
        block = h[:, unit_order[start : start + 16]]
        similarity_rows = [(1 / (1 + gamma * (block[:, [n]] - block) ** 2)).mean(0) for n in range(block.shape[1])]
        penalty_sum = penalty_sum - torch.logdet(
            torch.stack(similarity_rows) + 1e-3 * torch.eye(len(similarity_rows), dtype=h.dtype)
        )
    return penalty_sum


def wld_det(h, gamma=10.0, eps=1e-3):
    return -torch.exp(-wld_logdet(h, gamma, eps) / h.shape[1])


def decov(h):
    return 0.5 * (get_off_diagonal(compute_covariance(h)) ** 2).sum()


def ae_covariance(h):
    return (get_off_diagonal(compute_covariance(h)) ** 2).sum()


def squared_correlation(h, eps=1e-6):
    stds = (h.var(0, correction=0) + eps).sqrt()
    return (get_off_diagonal(compute_covariance(h) / stds / stds[:, None]) ** 2).sum()


def codebook_correlation(codebook):
    return squared_correlation(codebook.T, 1e-6 / codebook.shape[1])


def ebm_spread(h):
    return -torch.stack([1 - row.sum() ** 2 / (len(row) * (row**2).sum()) for row in h if row.any()]).mean()


def vcreg(h):
    covariance = compute_covariance(h, correction=1)
    variance_term = (1 - (covariance.diagonal() + 1e-4).sqrt()).relu().mean()
    return variance_term + 0.04 * (get_off_diagonal(covariance) ** 2).sum() / len(covariance)


def coding_rate(h):
    unit_rows = torch.stack([row / row.norm() for row in h])
    return -0.5 * torch.logdet(torch.eye(h.shape[1]) + h.shape[1] / (len(h) * 0.5) * unit_rows.T @ unit_rows)


def total_correlation(h, shrinkage=0.1):
    identity = torch.eye(h.shape[1], dtype=h.dtype)
    covariance = compute_covariance(h) + 1e-5 * identity
    stds = covariance.diagonal().sqrt()
    return -0.5 * torch.logdet((1 - shrinkage) * covariance / stds / stds[:, None] + shrinkage * identity)


def conditional_total_correlation(h, labels, shrinkage=0.1):
    class_features = [h[labels == label] for label in labels.unique()]
    return total_correlation(
        torch.cat([features - features.mean(0) for features in class_features if len(features) > 1]), shrinkage
    )


def ldm(h, labels, shrinkage=0.1):
    return total_correlation(h, shrinkage) - conditional_total_correlation(h, labels, shrinkage)


def compute_cosines(weight):
    return torch.stack([a @ b / (a.norm() * b.norm()) for a, b in permutations(weight, 2)])


def weight_cosine(weight):
    return -(1 - compute_cosines(weight)).sum()


def weight_angles(weight):
    angles = compute_cosines(weight).abs().arccos()
    return angles.var(correction=0) - angles.mean()


def orthoreg(weight):
    return torch.log(1 + torch.exp(10 * (compute_cosines(weight) - 1))).sum()


def weight_redundancy(weight):
    return 0.5 * sum(c**2 for c in compute_cosines(weight) if abs(c) > 0.5)


def wld_loss(h):
    return 1e-3 * wld_logdet(h) + 1e-3 * (h**2).sum() / len(h)


@torch.enable_grad()
def compute_value_and_grad(function, h, *args):
    h = h.detach().clone().requires_grad_()
    value = function(h, *args)
    # An upstream gradient other than 1 verifies that backward multiplies by it.
    (grad,) = torch.autograd.grad(-2.5 * value, h)
    return value.detach(), grad / -2.5


def compute_regularized_gradient(g, h, penalty=wld_blocks, strength=0.3):
    """Return the gradient that `attach` should propagate for the task gradient `g` of the features `h`."""
    _, penalty_gradient = compute_value_and_grad(lambda x: penalty(x / x.square().mean().sqrt()), h.double())
    return (g + strength * g.norm() / penalty_gradient.norm() * penalty_gradient).to(g.dtype)


def compute_relative_error(actual, expected):
    """Return the error of `actual` relative to `expected`, in the Frobenius norm."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-12))
