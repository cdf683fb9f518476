"""`diversify`, which adds a penalty gradient at a tensor that is not the input or output of a module."""

import torch
from torch import Tensor, distributed

from unalike.errors import InputError
from unalike.penalties import LDMCritics
from unalike.penalties.registry import PenaltyLike, resolve_penalty
from unalike.regularization.gradient_injection import inject_penalty_gradient
from unalike.regularization.gradient_regularizer import DEFAULT_MAX_ROWS, GradientRegularizer
from unalike.tracing.layouts import resolve_unit_axis


class _StatelessRegularizer(GradientRegularizer):
    """A regularizer for a single call of `diversify`, which has no step count to seed row subsampling."""

    def _get_sampling_seed(self, h: Tensor, row_mask: Tensor, sync: bool) -> int:
        """Return a checksum of the features `h`. It is an integer sum, and thus independent of the split into ranks."""
        leading_bits = h.to(torch.bfloat16).view(torch.int16)
        checksum = leading_bits.sum(-1, dtype=torch.int64)[row_mask].sum()
        if sync:
            distributed.all_reduce(checksum)
        return int(checksum)


def _create_regularizer(penalty: PenaltyLike, strength: float, max_rows: int, sync: bool) -> GradientRegularizer:
    penalty_function = resolve_penalty(penalty)
    if isinstance(penalty, str) and isinstance(penalty_function, LDMCritics):
        raise InputError(
            f"penalty={penalty!r} has trainable state, but diversify keeps no state between calls. "
            "Create one unalike.penalties.LDMCritics() for this tensor, and pass it at every step."
        )
    return _StatelessRegularizer(penalty_function, strength, max_rows, sync)


# A compiled graph holds only the `registry_id` of its regularizer, so this list holds the strong reference.
_COMPILED_REGULARIZERS: list[GradientRegularizer] = []


@torch.compiler.assume_constant_result
def _create_compiled_regularizer(
    penalty: PenaltyLike, strength: float, max_rows: int, sync: bool
) -> GradientRegularizer:
    _COMPILED_REGULARIZERS.append(_create_regularizer(penalty, strength, max_rows, sync))
    return _COMPILED_REGULARIZERS[-1]


def diversify(
    tensor: Tensor,
    penalty: PenaltyLike = None,
    *,
    strength: float = 0.3,
    labels: Tensor | None = None,
    mask: Tensor | None = None,
    unit_dim: int | None = None,
    max_rows: int = DEFAULT_MAX_ROWS,
    sync: bool = False,
) -> Tensor:
    """Add a diversity penalty's gradient to the gradient that flows back through a tensor.

    Unlike `attach`, it has no training mode: it applies whenever gradients are enabled.

    Args:
        tensor: The features: a (samples, units) matrix, a sequence or a feature map.
        penalty: A name in `unalike.penalties.PENALTIES`, a penalty module or a function. The default is "wld-blocks".
            Pass critics as an `LDMCritics` instance, which keeps their weights between calls.
        strength: The norm of the penalty gradient as a fraction of the task gradient's norm.
        labels: The class indices, one per sample or per position, if the penalty needs them. Rows with the label -100
            are excluded.
        mask: A tensor that is non-zero for the samples or positions to use, and zero for padding.
        unit_dim: The unit axis. The default is the channel axis of a feature map or the last axis of a sequence.
        max_rows: The maximum number of rows (samples or positions). Larger batches are subsampled.
        sync: Whether to use the rows of all distributed ranks. Every rank must then run every backward pass.

    Returns:
        A tensor with the values of `tensor`. The rest of the forward pass must use it instead of `tensor`.

    Example:
        >>> pooled = torch.randn(32, 8, requires_grad=True)
        >>> torch.equal(diversify(pooled), pooled)
        True
    """
    if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
        raise InputError(f"tensor must be a floating-point tensor, got {getattr(tensor, 'dtype', type(tensor))}.")
    create_regularizer = _create_compiled_regularizer if torch.compiler.is_compiling() else _create_regularizer
    regularizer = create_regularizer(penalty, strength, max_rows, sync)
    if not torch.is_grad_enabled():
        return tensor
    unit_axis = resolve_unit_axis(tensor, unit_dim)
    return inject_penalty_gradient(tensor, regularizer, unit_axis, labels, mask, is_explicit_mask=True)
