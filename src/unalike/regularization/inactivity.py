"""Detection of attachments that apply no penalty gradient although their model is training."""

import threading
import warnings
import weakref
from functools import cache
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

# After the first penalty gradient, some optimizer steps without one are normal, such as a small final batch.
_MAX_INACTIVE_STEPS = 50
# This many parameter updates indicate training in a loop that uses no torch optimizer.
_MAX_INACTIVE_UPDATES = 3


class NotPushedWarning(UserWarning):
    """The warning that a model is training, but no penalty gradient is applied."""


class _MonitoredAttachment(Protocol):
    """The methods of `Attachment` that an `InactivityMonitor` calls."""

    def _get_step_counts(self) -> list[int]:
        """Return the number of regularized backward passes of each layer."""

    def _get_model_if_enabled(self) -> nn.Module | None:
        """Return the model, or None if the attachment is paused or its strength is 0."""

    def _describe_inactive_layer(self, layer_index: int) -> str:
        """Return the hook point of a layer and the most likely cause of its inactivity."""


class InactivityMonitor:
    """A counter of the training steps without a penalty gradient, which warns at most once per attachment."""

    def __init__(self, attachment: _MonitoredAttachment) -> None:
        self.attachment = attachment
        self.previous_step_counts: list[int] = []
        self.inactive_step_count = 0
        self.parameter_versions: set[int] = set()
        _register_optimizer_hook()
        with _MONITORS_LOCK:
            _ACTIVE_MONITORS.add(self)

    def __reduce__(self) -> Any:
        return InactivityMonitor, (self.attachment,)

    def stop_monitoring(self) -> None:
        with _MONITORS_LOCK:
            _ACTIVE_MONITORS.discard(self)

    def on_forward(self) -> None:
        """Detect parameter updates that no optimizer made, before a forward pass with gradients enabled."""
        step_counts = self.attachment._get_step_counts()
        if all(step_counts) or self not in _ACTIVE_MONITORS:
            return
        model = self.attachment._get_model_if_enabled()
        if model is None:
            return
        self.parameter_versions.add(sum(parameter._version for parameter in model.parameters()))
        if len(self.parameter_versions) > _MAX_INACTIVE_UPDATES:
            self._warn_inactive([index for index, step_count in enumerate(step_counts) if not step_count])

    def on_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Count the step as inactive if `optimizer` updated the model and a layer's step count has not changed."""
        step_counts, previous_counts = self.attachment._get_step_counts(), self.previous_step_counts
        self.previous_step_counts = step_counts
        inactive_indices = [
            index
            for index, step_count in enumerate(step_counts)
            if step_count == (previous_counts[index] if previous_counts else 0)
        ]
        if not inactive_indices:
            self.inactive_step_count = 0
            return
        model = self.attachment._get_model_if_enabled()
        if model is None:
            return
        updated_parameters = {
            parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.grad is not None
        }
        if not updated_parameters.isdisjoint(model.parameters()):
            self.inactive_step_count += 1
            if self.inactive_step_count >= _MAX_INACTIVE_STEPS or not all(step_counts):
                self._warn_inactive(inactive_indices)

    def _warn_inactive(self, layer_indices: list[int]) -> None:
        self.stop_monitoring()
        causes = "; or at ".join(map(self.attachment._describe_inactive_layer, layer_indices))
        message = f"The model is training, but unalike applies no penalty gradient at {causes}."
        warnings.warn(message, NotPushedWarning, stacklevel=2)


_ACTIVE_MONITORS: weakref.WeakSet[InactivityMonitor] = weakref.WeakSet()
# One thread may call `attach` while another thread's optimizer iterates over the monitors.
_MONITORS_LOCK = threading.Lock()


def _notify_monitors(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        with _MONITORS_LOCK:
            monitors = list(_ACTIVE_MONITORS)
        for monitor in monitors:
            monitor.on_optimizer_step(optimizer)


@cache
def _register_optimizer_hook() -> None:
    # The hook is global, because a hook on the model could not detect that the model's hooks do not run.
    register_optimizer_step_post_hook(_notify_monitors)
