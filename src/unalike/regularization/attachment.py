"""`attach`, which adds a penalty gradient at a model's layers in any training loop or trainer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from unalike.errors import InputError
from unalike.labels import IGNORE_INDEX
from unalike.penalties.penalty import Penalty
from unalike.penalties.registry import PenaltyLike, resolve_penalty
from unalike.regularization.activation_hooks import ActivationHook, HookManager
from unalike.regularization.gradient_injection import inject_penalty_gradient
from unalike.regularization.gradient_regularizer import (
    DEFAULT_MAX_ROWS,
    GradientRegularizer,
    describe_penalty,
    validate_strength,
)
from unalike.regularization.head_detection import find_hook_points
from unalike.regularization.inactivity import InactivityMonitor
from unalike.tracing.hook_points import (
    CallSelector,
    HookPoint,
    LayerSelection,
    ModuleSide,
    TensorSelector,
    unwrap_model,
)

_LabelsAndMask = tuple[Tensor | None, Tensor | None]


class Attachment(HookManager):
    """The handle that `attach` returns. The model keeps it alive, and `attachments(model)` retrieves it."""

    #: The labels that a trainer has removed from the model's arguments in order to compute the loss itself.
    _fallback_labels: Tensor | None = None

    def __init__(
        self,
        model: nn.Module,
        hook_points: list[HookPoint],
        regularizers: list[GradientRegularizer],
        unit_dim: int | None,
    ) -> None:
        super().__init__(model, hook_points)
        self._regularizers, self._unit_dim = regularizers, unit_dim
        self._pause_depth = 0
        self._keyword_inputs: _LabelsAndMask = None, None
        self._fed_inputs: _LabelsAndMask = None, None
        self._step_count_at_feed = 0
        # A causal language model receives the input tokens as labels, and shifts them by one position internally.
        self._is_causal_lm = any(
            type(module).__name__.endswith(("ForCausalLM", "LMHeadModel")) for module in model.modules()
        )
        self._inactivity_monitor = InactivityMonitor(self)

    @property
    def layers(self) -> list[str]:
        """The names of the regularized layers. The default layer has the name of the head that consumes it."""
        return [hook.hook_point.name for hook in self._hooks]

    @property
    def penalty(self) -> Callable[..., Tensor]:
        """The penalty. Its settings can be changed at any time, as in `attachment.penalty.gamma = 5`."""
        return self._regularizers[0].penalty

    @property
    def strength(self) -> float:
        """The norm of the penalty gradient as a fraction of the task gradient's norm. It can be set at any time."""
        return self._regularizers[0].strength

    @strength.setter
    def strength(self, value: float) -> None:
        for regularizer in self._regularizers:
            regularizer.strength = validate_strength(value)

    @property
    def stats(self) -> dict[str, float]:
        """The statistics of the regularized backward passes.

        `pushes` is their count. For the latest one, `penalty` is the penalty's value, `rows` is the number of rows
        used, and `relative_push` is the ratio of the penalty gradient's norm to the task gradient's norm. With several
        layers, each key is prefixed with the layer's name and a slash.
        """
        stats = {}
        for layer_name, regularizer in zip(self.layers, self._regularizers, strict=True):
            prefix = f"{layer_name}/" if len(self._regularizers) > 1 else ""
            for key, value in {"pushes": regularizer.step_count, **regularizer.last_stats}.items():
                stats[prefix + key] = value.item() if isinstance(value, Tensor) else value
        return stats

    def feed(self, labels: Tensor | None = None, mask: Tensor | None = None) -> None:
        """Set the labels or the mask of the next batch, before its forward pass.

        They remain in effect until the penalty gradient of that batch has been applied.

        Args:
            labels: The class indices, one per sample or per position. Rows with the label -100 are excluded.
            mask: A tensor that is non-zero for the samples or positions to use, and zero for padding.
        """
        labels, mask = (None if values is None else torch.as_tensor(values) for values in (labels, mask))
        self._fed_inputs = labels, mask
        self._step_count_at_feed = sum(self._get_step_counts())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Disable the penalty gradient within a `with` block, for saliency maps, adversarial attacks or sampling."""
        self._adjust_pause_depth(+1)
        try:
            yield
        finally:
            self._adjust_pause_depth(-1)

    def state_dict(self) -> dict[str, Any]:
        """Return the state that is required to resume training exactly.

        Returns:
            For each layer name, the step count that seeds row subsampling and the state of the penalty's critics.
        """
        return {
            layer_name: regularizer.state_dict()
            for layer_name, regularizer in zip(self.layers, self._regularizers, strict=True)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state of an attachment.

        Args:
            state: The result of `state_dict` of an attachment with the same layers and the same penalty.
        """
        if list(state) != self.layers:
            raise InputError(f"state has the layers {list(state)}, but this attachment has the layers {self.layers}.")
        for layer_name, regularizer in zip(self.layers, self._regularizers, strict=True):
            regularizer.load_state_dict(state[layer_name])

    def remove(self) -> None:
        """Remove the hooks, which restores the model to its state before `attach`."""
        super().remove()
        self._inactivity_monitor.stop_monitoring()
        self._adjust_pause_depth(+1)

    def __repr__(self) -> str:
        hook_points = " and ".join(str(hook.hook_point) for hook in self._hooks)
        status = "removed" if not self._handles else f"pushes={sum(self._get_step_counts())}"
        return f"Attachment({describe_penalty(self.penalty)} on {hook_points}, strength={self.strength}, {status})"

    def __getstate__(self) -> dict[str, Any]:
        batch_state = {"_keyword_inputs": (None, None), "_fed_inputs": (None, None), "_fallback_labels": None}
        return super().__getstate__() | batch_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._handles:  # A copy that was created inside `paused()` would otherwise remain paused permanently.
            self._adjust_pause_depth(-self._pause_depth)

    @contextmanager
    def _use_fallback_labels(self, labels: Tensor | None) -> Iterator[None]:
        """Use `labels` for every call of the model within the block that has no `labels=` argument."""
        self._fallback_labels = labels
        try:
            yield
        finally:
            self._fallback_labels = None

    def _adjust_pause_depth(self, increment: int) -> None:
        self._pause_depth += increment
        for regularizer in self._regularizers:
            regularizer.is_paused = self._pause_depth > 0

    def _is_active(self) -> bool:
        model = self._model_ref()
        if model is None or not model.training or self._pause_depth or not torch.is_grad_enabled():
            return False
        # In torch 2.11, `torch.compiler.is_exporting()` also returns True under `torch.compile`.
        is_exporting = getattr(torch.compiler, "_is_exporting_flag", False)
        return not (is_exporting or torch.jit.is_tracing())  # type: ignore[attr-defined]

    def _start_forward(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._inactivity_monitor.on_forward()
        super()._start_forward(model, args, kwargs)

    def _record_model_call(self, labels: Tensor | None, mask: Tensor | None) -> None:
        labels = self._fallback_labels if labels is None else labels
        if labels is not None and self._is_causal_lm:
            labels = nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORE_INDEX)
        self._keyword_inputs = labels, mask
        if not torch.compiler.is_compiling() and self._step_count_at_feed != sum(self._get_step_counts()):
            self._fed_inputs = None, None

    def _process_features(self, hook: ActivationHook, features: Tensor) -> Tensor:
        labels, mask = self._fed_inputs
        unit_axis = hook.infer_unit_axis(features, self._unit_dim)
        row_shape = (*features.shape[:unit_axis], *features.shape[unit_axis + 1 :])
        return inject_penalty_gradient(
            features,
            self._regularizers[hook.index],
            unit_axis,
            hook.orientation.align_axes(self._keyword_inputs[0] if labels is None else labels, row_shape),
            hook.orientation.align_axes(self._keyword_inputs[1] if mask is None else mask, row_shape, is_mask=True),
            is_explicit_mask=mask is not None,
            is_functional_training=self._is_functional_training(features),
        )

    def _is_functional_training(self, features: Tensor) -> bool:
        """Return whether `torch.func` is differentiating with respect to the parameters, rather than the inputs."""
        if torch.compiler.is_compiling():
            return False
        is_tracked = torch._C._functorch.is_gradtrackingtensor
        model = self._model_ref()
        return is_tracked(features) and model is not None and any(map(is_tracked, model.parameters()))

    def _get_step_counts(self) -> list[int]:
        return [regularizer.step_count for regularizer in self._regularizers]

    def _get_model_if_enabled(self) -> nn.Module | None:
        return None if self._pause_depth or not self.strength else self._model_ref()

    def _describe_inactive_layer(self, layer_index: int) -> str:
        hook = self._hooks[layer_index]
        return f"{hook.hook_point}: {self._find_inactivity_cause(hook)}"

    def _find_inactivity_cause(self, hook: ActivationHook) -> str:
        model = self._model_ref()
        if model is None or not hook.is_registered_on(model):
            return "that module has been replaced. Call attach after modifying the model"
        if not model.training:
            return "the model is in eval mode. Call model.train()"
        if skip_reason := self._regularizers[hook.index].skip_reason:
            return skip_reason
        if hook.hook_point.call != "all" and hook.call_count <= (hook.hook_point.call or 0):
            return "that layer is never called, its hooks are skipped, or the preceding layers are frozen"
        return "no gradient passes through it. The preceding layers may be frozen, or its output may be unused"


def attach(
    model: nn.Module,
    layer: LayerSelection | None = None,
    penalty: PenaltyLike = None,
    *,
    strength: float = 0.3,
    at: ModuleSide | None = None,
    sync: bool = False,
    unit_dim: int | None = None,
    select: TensorSelector = None,
    call: CallSelector = None,
    max_rows: int = DEFAULT_MAX_ROWS,
) -> Attachment:
    """Add a diversity penalty's gradient at a layer whenever the model trains.

    The task gradient g at the layer becomes g + strength * (|g| / |p|) * p, where p is the gradient of the penalty of
    the features divided by their root mean square. The model's outputs, loss and state dict do not change.

    Args:
        model: The module to regularize.
        layer: A module name, a module, or a list of them. The default is the input of the model's head, before any
            dropout. The penalty gradient of each layer is scaled relative to that layer's g.
        penalty: A name in `unalike.penalties.PENALTIES`, a penalty module, or any function that maps a
            (samples, units) tensor to a scalar. The default is "wld-blocks".
        strength: The norm of the penalty gradient as a fraction of |g|. Values of 1 or more add little and slow
            convergence.
        at: Whether to use the "output" (the default) or the "input" of a named layer.
        sync: Whether to use the rows of all distributed ranks. Every rank must then run every backward pass.
        unit_dim: The unit axis. By default it is traced in the first forward pass: the channel axis of a feature map
            or the last axis of a sequence.
        select: The index or key of the tensor to use, or a tuple of them for nested containers, if the layer has
            several tensors.
        call: The zero-based index of the call to use, or "all", if the layer runs more than once in a forward pass.
        max_rows: The maximum number of rows (samples or positions) per step. Larger batches are subsampled.

    Returns:
        The `Attachment`, which controls the regularization and reports its statistics.

    Raises:
        InputError: If an argument is invalid, the model has no unique head, or the layer already has an attachment.

    Example:
        >>> model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 3))
        >>> attach(model)
        Attachment(WLDBlocks(gamma=1.0) on the input of '2', strength=0.3, pushes=0)
    """
    model = unwrap_model(model)
    first_penalty = resolve_penalty(penalty)
    hook_points = find_hook_points(model, layer, at, select, call)
    _validate_unique_hook_points(model, hook_points)
    penalties = [first_penalty, *(_copy_penalty(first_penalty) for _ in hook_points[1:])]
    regularizers = [GradientRegularizer(layer_penalty, strength, max_rows, sync) for layer_penalty in penalties]
    return Attachment(model, hook_points, regularizers, unit_dim)


def _copy_penalty(penalty: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Copy a penalty module for another layer, because it may have trainable state. The copy shares `settings`."""
    memo = {id(penalty.settings): penalty.settings} if isinstance(penalty, Penalty) else {}
    return deepcopy(penalty, memo) if isinstance(penalty, nn.Module) else penalty


def _validate_unique_hook_points(model: nn.Module, hook_points: list[HookPoint]) -> None:
    """Raise InputError if one of `hook_points` duplicates another one or that of an existing attachment."""
    hooked_modules = [
        (attached_model.get_submodule(hook.hook_point.module), hook.hook_point)
        for attachment in attachments(model)
        if (attached_model := attachment._model_ref()) is not None
        for hook in attachment._hooks
        if hook.is_registered_on(attached_model)
    ]
    for new_point in hook_points:
        module = model.get_submodule(new_point.module)
        for hooked_module, existing_point in hooked_modules:
            are_calls_indexed = isinstance(new_point.call, int) and isinstance(existing_point.call, int)
            is_same_call = new_point.call == existing_point.call or not are_calls_indexed
            is_same_tensor = (new_point.at, new_point.select) == (existing_point.at, existing_point.select)
            if hooked_module is module and is_same_call and is_same_tensor:
                raise InputError(f"There is already an attachment on {new_point}. Remove it, or set its strength.")
        hooked_modules.append((module, new_point))


def attachments(model: nn.Module) -> list[Attachment]:
    """Return the attachments on a model and its submodules.

    Args:
        model: The module to search. A copied or unpickled model has its own attachments.

    Returns:
        The attachments, in the order of `model.modules()`.
    """
    hook_owners = (
        getattr(hook, "__self__", None)
        for module in unwrap_model(model).modules()
        for hooks in (module._forward_pre_hooks, module._forward_hooks)
        for hook in hooks.values()
    )
    managers = (owner.manager if isinstance(owner, ActivationHook) else owner for owner in hook_owners)
    return list(dict.fromkeys(manager for manager in managers if isinstance(manager, Attachment)))


def detach(model: nn.Module) -> None:
    """Remove every attachment from a model and its submodules.

    Args:
        model: The module to restore.
    """
    for attachment in attachments(model):
        attachment.remove()
