"""The gradient p of a penalty of z = h / rms(h), which is invariant to the scale of the features h."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from unalike.errors import InputError
from unalike.kernels.blocks import compute_block_logdet
from unalike.penalties import WLDBlocks

# The norm of p has two floors, below which p is not scaled up to full strength. The first applies to |p| |z|, the
# change of the penalty when the features change by their own norm.
_MIN_SENSITIVITY = 1e-2
# The second applies to the fraction of the gradient that is orthogonal to z, because the rest only rescales h.
_MIN_ORTHOGONAL_FRACTION = 1e-3
# A float32 sum of squares in this range has neither overflowed nor underflowed.
_MIN_SQUARED_NORM, _MAX_SQUARED_NORM = 1e-24, 1e24

#: A Python float on the CPU, where it is much faster. On other devices it is a tensor, which avoids synchronization.
Scalar = Any


class PenaltyGradient(NamedTuple):
    """The value of a penalty and its gradient, which is a new tensor. `gradient / divisor` has a norm of at most 1."""

    value: Tensor
    gradient: Tensor
    norm: Scalar
    #: The maximum of `norm` and its floors. It is finite only if `gradient` is finite.
    divisor: Scalar


def _compute_dot_product(x: Tensor, y: Tensor) -> Scalar:
    product = torch.dot(x.flatten(), y.flatten())
    return product.item() if product.is_cpu else product


def _clamp_min(value: Scalar, minimum: Scalar) -> Scalar:
    """Return the maximum of `value` and `minimum`, or NaN if `value` is NaN."""
    return value.clamp_min(minimum) if isinstance(value, Tensor) else max(value, minimum)


def _normalize_rms(h: Tensor, element_count: Scalar) -> Tensor:
    """Return a copy of `h` whose root mean square over `element_count` elements is 1."""
    if h.is_cpu and _MIN_SQUARED_NORM < (squared_norm := _compute_dot_product(h, h)) < _MAX_SQUARED_NORM:
        return h * (element_count / squared_norm) ** 0.5
    smallest_normal = torch.finfo(h.dtype).tiny
    z = h / h.abs().max().clamp_min_(smallest_normal)
    return z.div_((vector_norm(z) / element_count**0.5).clamp_min_(smallest_normal))


def _compute_value_and_gradient(
    penalty: Callable[..., Tensor], z: Tensor, *labels: Tensor, **penalty_kwargs: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the value of `penalty` at `z`, and its gradient as a new tensor."""
    if type(penalty) is WLDBlocks:  # On a small layer, the overhead of autograd would exceed the kernel's run time.
        return compute_block_logdet(z, penalty.gamma, penalty_kwargs.get("mask"))
    with torch.enable_grad():
        leaf = z.detach().requires_grad_()
        value = penalty(leaf, *labels, **penalty_kwargs)
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise InputError("penalty must return a scalar tensor that is differentiable with respect to the features.")
        (gradient,) = torch.autograd.grad(value, leaf)
    return value.detach(), gradient.clone(memory_format=torch.contiguous_format)


def compute_penalty_gradient(
    penalty: Callable[..., Tensor], h: Tensor, row_count: Scalar, *labels: Tensor, **penalty_kwargs: Tensor
) -> PenaltyGradient:
    """Return the gradient of penalty(h / rms(h)) with respect to `h`, up to a positive factor.

    `row_count` excludes the rows of `h` that a mask in `penalty_kwargs` excludes.
    """
    element_count = row_count * h.shape[1]
    z = _normalize_rms(h.contiguous(), element_count)
    value, p = _compute_value_and_gradient(penalty, z, *labels, **penalty_kwargs)
    # The chain rule through rms(h) subtracts the projection of p onto z.
    projection = _compute_dot_product(p, z) / element_count
    p = p.addcmul_(z, projection, value=-1) if isinstance(projection, Tensor) else p.sub_(z, alpha=projection)
    squared_norm = _compute_dot_product(p, p)
    norm, unprojected_norm = squared_norm**0.5, (squared_norm + projection * projection * element_count) ** 0.5
    divisor = _clamp_min(norm, unprojected_norm * _MIN_ORTHOGONAL_FRACTION)
    return PenaltyGradient(value, p, norm, _clamp_min(divisor, _MIN_SENSITIVITY / element_count**0.5))
