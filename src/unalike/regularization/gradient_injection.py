"""The identity function whose backward pass adds the penalty gradient to the task gradient g of the features h."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from unalike.errors import InputError
from unalike.kernels.operators import TransformableFunction, apply_function, register_operator
from unalike.regularization.feature_rows import broadcast_mask
from unalike.regularization.gradient_regularizer import REGULARIZER_REGISTRY, GradientRegularizer

_RESHAPE_NODE_PREFIXES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Alias")


@register_operator(fake_implementation=lambda g, *_: torch.empty_like(g))
def _regularize_gradient(
    g: Tensor, h: Tensor, labels: Tensor | None, mask: Tensor | None, registry_id: Tensor, unit_axis: int
) -> Tensor:
    regularizer = REGULARIZER_REGISTRY.get(int(registry_id))
    if regularizer is None:
        return g.clone()
    # Operators run with autograd disabled. `inference_mode(False)` enables it again, to differentiate the penalty.
    with torch.inference_mode(False), torch.no_grad():
        if unit_axis == g.ndim - 1:  # On a small layer, even the overhead of creating views is measurable.
            gradient = regularizer(g, h, labels, mask)
        else:
            gradient = regularizer(g.movedim(unit_axis, -1), h.movedim(unit_axis, -1), labels, mask)
            gradient = gradient.movedim(-1, unit_axis)
    # Compiled code assumes the strides of the fake implementation's result.
    return gradient if gradient.stride() == g.stride() else torch.empty_like(g).copy_(gradient)


class _PenaltyGradientFunction(TransformableFunction):
    @staticmethod
    def forward(
        h: Tensor,
        labels: Tensor | None,
        mask: Tensor | None,
        regularizer: GradientRegularizer,
        unit_axis: int,
        is_functional_training: bool,
    ) -> Tensor:
        # The clone protects the saved features from subsequent in-place operations.
        return h.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.regularizer, ctx.unit_axis, ctx.is_functional_training = inputs[3:]

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        # Grad mode is enabled here under create_graph=True, where the caller requires the exact derivative.
        if torch.is_grad_enabled() and not ctx.is_functional_training:
            return g, None, None, None, None, None
        h, labels, mask = ctx.saved_tensors
        registry_id = ctx.regularizer.registry_id
        gradient = _regularize_gradient(g.detach(), h.detach(), labels, mask, registry_id, ctx.unit_axis)
        if ctx.is_functional_training:  # Adding zero keeps the result differentiable with respect to g.
            gradient = gradient + (g - g.detach())
        return gradient, None, None, None, None, None


def _has_penalty_gradient(features: Tensor) -> bool:
    """Return whether `features` is an output of `inject_penalty_gradient`, or a reshaped one."""
    node: Any = features.grad_fn
    while node is not None and node.name().startswith(_RESHAPE_NODE_PREFIXES):
        node = node.next_functions[0][0]
    return node is not None and node.name() == "_PenaltyGradientFunctionBackward"


def _exclude_from_checkpoint() -> AbstractContextManager[Any]:
    """Return a context in which saved tensors are not added to an enclosing checkpoint's recomputation list.

    The recomputation must save the same tensors as the original forward pass. That would fail if the attachment were
    added, removed or paused between the two.
    """
    if torch.compiler.is_compiling() or torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return nullcontext()
    # The pack hook clones, because autograd does not detect in-place changes to a tensor that is saved through hooks.
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor)


def inject_penalty_gradient(
    features: Tensor,
    regularizer: GradientRegularizer,
    unit_axis: int,
    labels: Tensor | None,
    mask: Tensor | None,
    *,
    is_explicit_mask: bool,
    is_functional_training: bool = False,
) -> Tensor:
    """Return a copy of `features` whose gradient passes through `regularizer` in the backward pass.

    Set `is_functional_training` if `torch.func.grad` is training the model. It always uses create_graph=True, which
    otherwise disables the penalty gradient.
    """
    if not torch.compiler.is_compiling() and _has_penalty_gradient(features):
        raise InputError(
            "These features already receive a penalty gradient, which a second attach or diversify would double."
        )
    row_shape = tuple(size for axis, size in enumerate(features.shape) if axis != unit_axis)
    labels = labels if regularizer.needs_labels else None
    row_mask = broadcast_mask(mask, row_shape, is_explicit=is_explicit_mask)
    with _exclude_from_checkpoint():
        return apply_function(
            _PenaltyGradientFunction, features, labels, row_mask, regularizer, unit_axis, is_functional_training
        )
