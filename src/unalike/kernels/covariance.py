"""The off-diagonal energy (the sum of squared off-diagonal covariances), computed from the smaller Gram matrix."""

from torch import Tensor

# Below this fraction of the total energy, subtracting the diagonal causes catastrophic cancellation.
_MIN_OFFDIAGONAL_FRACTION = 0.05
# The covariance matrix is computed in blocks of this many elements.
_BLOCK_ELEMENTS = 2**22


def center_columns(h: Tensor) -> Tensor:
    """Subtract each unit's mean. The first row is subtracted first, so that a large offset does not round the mean."""
    shifted_h = h - h[:1]
    return shifted_h - shifted_h.mean(0)


def compute_offdiagonal_energy(h: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of C_ij^2 over i != j and its gradient, where the covariance C is normalized by N."""
    return _compute_centered_energy(center_columns(h))


def compute_hinged_energy(h: Tensor, hinge_weight: float, energy_weight: float) -> tuple[Tensor, Tensor]:
    """Return the VCReg penalty and its gradient.

    The penalty is `hinge_weight` times the mean of max(0, 1 - sqrt(C_ii + 1e-4)), with variances normalized by N - 1,
    plus `energy_weight` times the off-diagonal energy.
    """
    z, degrees_of_freedom = center_columns(h), max(1, len(h) - 1)
    energy, grad = _compute_centered_energy(z)
    stds = z.square().sum(0).div_(degrees_of_freedom).add_(1e-4).sqrt_()
    hinge_grad_scales = (stds < 1) / stds * (-hinge_weight / degrees_of_freedom / len(stds))
    value = hinge_weight * (1 - stds).relu_().mean() + energy_weight * energy
    return value, grad.mul_(energy_weight).addcmul_(z, hinge_grad_scales)


def _compute_centered_energy(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return the off-diagonal energy of the centered features `z`, and its gradient."""
    sample_count, unit_count = z.shape
    if sample_count < unit_count:
        gram = z @ z.T
        diagonal = z.square().sum(0)
        total_energy = gram.square().sum()
        energy = total_energy - diagonal.square().sum()
        if energy >= _MIN_OFFDIAGONAL_FRACTION * total_energy:
            scale = 4 / sample_count**2
            return energy / sample_count**2, z.mul(diagonal).addmm_(gram, z, beta=-scale, alpha=scale)
    grad, energy = z.new_empty(sample_count, unit_count), z.new_zeros(())
    block_width = max(1, _BLOCK_ELEMENTS // unit_count)
    for start in range(0, unit_count, block_width):
        block = z.T[start : start + block_width] @ z
        block.diagonal(start).zero_()
        energy += block.square().sum()
        grad[:, start : start + block_width] = z @ block.T
    return energy / sample_count**2, grad.mul_(4 / sample_count**2)
