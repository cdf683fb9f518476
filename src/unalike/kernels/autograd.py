"""Dispatch a reduction to its kernel and connect the kernel's closed-form gradient to autograd."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unalike.kernels import cholesky
from unalike.kernels.backends import select_backend
from unalike.kernels.blocks import compute_block_logdet
from unalike.kernels.covariance import compute_hinged_energy, compute_offdiagonal_energy
from unalike.kernels.gaussian import compute_gram_logdet, compute_total_correlations
from unalike.kernels.operators import TransformableFunction, apply_function, register_operator
from unalike.kernels.precision import cast_to_float64

# An eps of at least this value per unit exceeds the float32 rounding error of the factorization of S.
_MIN_FLOAT32_EPS_PER_UNIT = 1e-7
# At this distance, in multiples of 1 / sqrt(gamma), the RBF kernel is below 1e-300.
_MASKED_UNIT_SPACING = 32.0


def _exclude_masked_rows(h: Tensor, row_mask: Tensor | None, gamma: float) -> tuple[Tensor, Tensor | None]:
    """Exclude the rows where `row_mask` is False without changing the shape of `h`.

    The units of an excluded row are spaced so far apart that their kernel values are 0. The second result is the
    factor that converts a mean over all rows to a mean over the selected rows, or None without a mask.
    """
    if row_mask is None:
        return h, None
    spaced_row = torch.arange(h.shape[1], dtype=h.dtype, device=h.device) * (_MASKED_UNIT_SPACING / math.sqrt(gamma))
    return torch.where(row_mask[:, None], h, spaced_row), len(h) / row_mask.sum().clamp_min(1).to(h.dtype)


def compute_similarity_sum(h: Tensor, gamma: float, row_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the sum of the off-diagonal entries of S, and its gradient with respect to `h`."""
    h, mask_scale = _exclude_masked_rows(h, row_mask, gamma)
    value, grad = select_backend(h).compute_similarity_sum(h, gamma)
    return (value, grad) if mask_scale is None else (value * mask_scale, grad.mul_(mask_scale))


def compute_similarity_logdet(
    h: Tensor, gamma: float, eps: float, scale: float, with_grad: bool, row_mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `scale` * log det(S + eps I) and its gradient, which is uninitialized unless `with_grad` is True."""

    def compute_in_float64() -> tuple[Tensor, Tensor]:
        h_float64 = cast_to_float64(h)
        device_mask = None if row_mask is None else row_mask.to(h_float64.device)
        value, grad = compute_similarity_logdet(h_float64, gamma, eps, scale, with_grad, device_mask)
        return value.to(h), grad.to(h)

    # On the CPU, a failed factorization is retried below. On other devices, that check would synchronize the host.
    if not h.is_cpu and h.dtype == torch.float32 and eps < _MIN_FLOAT32_EPS_PER_UNIT * h.shape[1]:
        return compute_in_float64()
    backend = select_backend(h)
    masked_h, mask_scale = _exclude_masked_rows(h, row_mask, gamma)
    matrix = backend.compute_similarity(masked_h, gamma)
    if mask_scale is not None:
        matrix.mul_(mask_scale).fill_diagonal_(1)
    matrix.diagonal().add_(eps)
    logdet_and_inverse = cholesky.compute_logdet(matrix, with_grad)
    if logdet_and_inverse is None:
        if not masked_h.isfinite().all():
            return h.new_full((), math.nan), h.new_full(h.shape, math.nan)
        if h.dtype == torch.float64:
            return h.new_full((), -math.inf * scale), h.new_full(h.shape, math.nan)
        return compute_in_float64()
    value, inverse = logdet_and_inverse[0].mul_(scale), logdet_and_inverse[1]
    if inverse is None or not with_grad:
        return value, h.new_empty(h.shape)
    grad = backend.compute_similarity_gradient(masked_h, inverse, gamma, 2 * scale)
    return value, grad if mask_scale is None else grad.mul_(mask_scale)


ReductionKernel = Callable[..., tuple[Tensor, Tensor]]
_REDUCTION_KERNELS = (
    compute_similarity_sum,
    compute_similarity_logdet,
    compute_block_logdet,
    compute_offdiagonal_energy,
    compute_hinged_energy,
    compute_gram_logdet,
    compute_total_correlations,
)
# An operator schema accepts a string argument but not a function.
_KERNELS_BY_NAME: dict[str, ReductionKernel] = {kernel.__name__: kernel for kernel in _REDUCTION_KERNELS}


@register_operator(fake_implementation=lambda h, *_: (h.new_empty(()), h.new_empty(h.shape)))
def _run_reduction(
    h: Tensor, row_data: Tensor | None, kernel_name: str, scalar_arguments: list[float]
) -> tuple[Tensor, Tensor]:
    arguments = scalar_arguments if row_data is None else [*scalar_arguments, row_data]
    return _KERNELS_BY_NAME[kernel_name](h.detach().contiguous(), *arguments)


@register_operator(fake_implementation=lambda h, _: h.new_empty(h.shape[1], h.shape[1]))
def _run_similarity_forward(h: Tensor, gamma: float) -> Tensor:
    return select_backend(h).compute_similarity(h, gamma)


@register_operator(fake_implementation=lambda h, *_: h.new_empty(h.shape))
def _run_similarity_backward(h: Tensor, grad_output: Tensor, gamma: float) -> Tensor:
    return select_backend(h).compute_similarity_gradient(h, grad_output + grad_output.mT, gamma, 1.0)


class _FirstOrderGradient(TransformableFunction):
    """Mark a closed-form gradient, so that differentiating it raises an error instead of returning zero."""

    @staticmethod
    def forward(grad: Tensor, *dependencies: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise NotImplementedError("This unalike penalty has a first derivative only: double backward is not supported.")


class _ReductionFunction(TransformableFunction):
    """A scalar reduction whose kernel also returns the gradient, so that backward does not need the features."""

    @staticmethod
    def forward(
        h: Tensor, row_data: Tensor | None, kernel_name: str, scalar_arguments: list[float]
    ) -> tuple[Tensor, Tensor]:
        return _run_reduction(h, row_data, kernel_name, scalar_arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, _: Any) -> Any:
        if grad_output is None:
            return None, None, None, None
        value, grad = ctx.saved_tensors
        if torch.is_grad_enabled():
            grad = apply_function(_FirstOrderGradient, grad, value)
        return grad_output * grad, None, None, None


class _SimilarityFunction(TransformableFunction):
    @staticmethod
    def forward(h: Tensor, gamma: float) -> Tensor:
        return _run_similarity_forward(h, gamma)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        h, ctx.gamma = inputs
        ctx.save_for_backward(h)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Any:
        (h,) = ctx.saved_tensors
        grad = _run_similarity_backward(h.detach(), grad_output.detach(), ctx.gamma)
        return apply_function(_FirstOrderGradient, grad, h, grad_output) if torch.is_grad_enabled() else grad, None


def apply_reduction(
    kernel: ReductionKernel, h: Tensor, *scalar_arguments: float, row_data: Tensor | None = None
) -> Tensor:
    """Return the value of `kernel(h, *scalar_arguments)`, differentiable with respect to `h`.

    `row_data` holds the labels or the row mask, and is passed as the kernel's last argument.
    """
    return apply_function(_ReductionFunction, h, row_data, kernel.__name__, list(scalar_arguments))[0]


def compute_similarity(h: Tensor, gamma: float) -> Tensor:
    """Return the differentiable matrix S, where S_nm is the mean over samples of exp(-gamma (h_n - h_m)^2)."""
    return apply_function(_SimilarityFunction, h, gamma)
