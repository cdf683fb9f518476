"""`capture`, which exposes a layer's features with their autograd graph, for custom loss terms."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from unalike.errors import InputError, create_unknown_name_error
from unalike.regularization.activation_hooks import ActivationHook, HookManager, is_checkpoint_recomputation
from unalike.regularization.feature_rows import broadcast_labels, broadcast_mask
from unalike.regularization.head_detection import find_hook_points
from unalike.tracing.hook_points import (
    CallSelector,
    HookPoint,
    LayerSelection,
    ModuleSide,
    TensorSelector,
    disable_attention_fast_path,
    unwrap_model,
)


class Features(HookManager, Mapping[str, Tensor]):
    """A mapping from each captured layer's name to its (samples, units) features in the latest forward pass.

    A feature map or a sequence has one row per position, excluding padding. Several calls are concatenated.
    """

    def __init__(
        self, model: nn.Module, hook_points: list[HookPoint], unit_dim: int | None, mask: Tensor | None
    ) -> None:
        super().__init__(model, hook_points)
        self._unit_dim, self._explicit_mask = unit_dim, mask
        self._mask = mask
        #: For each hook point, the tensor and the unit axis of each captured call.
        self._captured_calls: list[list[tuple[Tensor, int]]] = [[] for _ in hook_points]
        self._has_graph = False

    def raw(self, name: str) -> list[Tensor]:
        """Return a layer's captured tensors in their original shape.

        Args:
            name: The name of a captured layer.

        Returns:
            One tensor for each selected call of the layer.
        """
        return [features for features, _ in self._get_captured_calls(name)]

    def labels(self, name: str, labels: Tensor) -> Tensor:
        """Broadcast and mask a batch's labels, so that they match the rows of `self[name]`.

        Args:
            name: The name of a captured layer.
            labels: The class indices, one per sample or per position.

        Returns:
            A one-dimensional tensor with one label per row.
        """
        orientation: Any = self._get_hook(name).orientation
        row_labels = []
        for features, row_mask in self._iter_features_and_masks(name):
            row_shape = tuple(features.shape[:-1])
            call_labels = broadcast_labels(orientation.align_axes(labels, row_shape), row_shape)
            row_labels.append(_select_rows(call_labels, row_mask).flatten())
        return _concatenate_calls(row_labels)

    def __getitem__(self, name: str) -> Tensor:
        calls = self._iter_features_and_masks(name)
        return _concatenate_calls([_select_rows(features, row_mask).flatten(0, -2) for features, row_mask in calls])

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return (hook.hook_point.name for hook in self._hooks)

    def __len__(self) -> int:
        return len(self._hooks)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the model and the captured tensors, so that a model copied inside `capture` has inactive hooks."""
        return super().__getstate__() | {"_model_ref": None, "_captured_calls": [[] for _ in self._hooks]}

    def _get_hook(self, name: str) -> ActivationHook:
        for hook in self._hooks:
            if hook.hook_point.name == name:
                return hook
        raise create_unknown_name_error("captured layer", name, self)

    def _get_captured_calls(self, name: str) -> list[tuple[Tensor, int]]:
        hook = self._get_hook(name)
        if not self._captured_calls[hook.index]:
            raise InputError(f"No features were captured: the forward pass did not reach {hook.hook_point}.")
        return self._captured_calls[hook.index]

    def _iter_features_and_masks(self, name: str) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield the features of each call of the layer `name`, with their unit axis last, and their row mask."""
        for tensor, unit_axis in self._get_captured_calls(name):
            features = tensor.movedim(unit_axis, -1)
            row_shape = tuple(features.shape[:-1])
            mask = self._get_hook(name).orientation.align_axes(self._mask, row_shape, is_mask=True)
            yield features, broadcast_mask(mask, row_shape, is_explicit=self._explicit_mask is not None)

    def _is_active(self) -> bool:
        if self._model_ref() is None or is_checkpoint_recomputation():
            return False
        # A forward pass without gradients must not overwrite the features that the loss is about to use.
        return torch.is_grad_enabled() or not self._has_graph or _is_in_reentrant_checkpoint()

    def _record_model_call(self, labels: Tensor | None, mask: Tensor | None) -> None:
        self._captured_calls = [[] for _ in self._hooks]
        self._mask = mask if self._explicit_mask is None else self._explicit_mask

    def _process_features(self, hook: ActivationHook, features: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self._validate_gradient_flow(hook, features)
        self._has_graph = torch.is_grad_enabled()
        previous_calls = self._captured_calls[hook.index] if hook.hook_point.call == "all" else []
        # The clone protects the captured tensor from subsequent in-place operations.
        current_call = features.clone(), hook.infer_unit_axis(features, self._unit_dim)
        self._captured_calls[hook.index] = [*previous_calls, current_call]
        return features

    def _validate_gradient_flow(self, hook: ActivationHook, features: Tensor) -> None:
        if _is_in_reentrant_checkpoint():
            raise InputError(
                f"No gradient can reach {hook.hook_point} inside a reentrant checkpoint. "
                "Pass use_reentrant=False, or use unalike.attach."
            )
        model = self._model_ref()
        is_training = model is not None and model.training and torch.is_grad_enabled()
        if is_training and not features.requires_grad and not torch._C._are_functorch_transforms_active():
            raise InputError(
                f"No gradient can reach {hook.hook_point}, because the preceding layers are frozen. "
                "To read the features without gradients, call capture under torch.no_grad()."
            )


def _is_in_reentrant_checkpoint() -> bool:
    """Return whether an autograd function's forward is running. Unlike `no_grad`, it also disables forward-mode AD."""
    if torch.compiler.is_compiling():
        return False
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _select_rows(values: Tensor, row_mask: Tensor | None) -> Tensor:
    return values if row_mask is None else values[row_mask]


def _concatenate_calls(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


@contextmanager
def capture(
    model: nn.Module,
    layer: LayerSelection | None = None,
    *,
    at: ModuleSide | None = None,
    unit_dim: int | None = None,
    select: TensorSelector = None,
    call: CallSelector = None,
    mask: Tensor | None = None,
) -> Iterator[Features]:
    """Capture a layer's features, with their autograd graph, from the forward pass inside a `with` block.

    Args:
        model: The module whose forward pass runs inside the block.
        layer: A module name, a module, or a list of them. The default is the input of the model's head, before any
            dropout.
        at: Whether to use the "output" (the default) or the "input" of a named layer.
        unit_dim: The unit axis. By default it is traced in the first forward pass: the channel axis of a feature map
            or the last axis of a sequence.
        select: The index or key of the tensor to use, or a tuple of them for nested containers, if the layer has
            several tensors.
        call: The zero-based index of the call to use, or "all", if the layer runs more than once in a forward pass.
        mask: A tensor that is non-zero for the samples or positions to keep. The default is the `attention_mask=`
            argument of the model's call.

    Yields:
        The `Features`, a mapping from layer names to (samples, units) tensors. It remains valid after the block.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1))
        >>> with capture(model, "1") as features:
        ...     _ = model(torch.randn(5, 3, 9, 9))
        >>> features["1"].shape
        torch.Size([5, 8])
    """
    model = unwrap_model(model)
    features = Features(model, find_hook_points(model, layer, at, select, call), unit_dim, mask)
    try:
        with disable_attention_fast_path():
            yield features
    finally:
        features.remove()
