"""Inference of the unit axis and the batch axis at a hook point, from the first forward pass that reaches it."""

from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.utils.hooks import RemovableHandle

from unalike.errors import InputError
from unalike.tracing import layouts
from unalike.tracing.axis_roles import AxisTracer
from unalike.tracing.hook_points import HookPoint, ModuleSide

#: A unit axis (1 or -1) and the unit count along it.
AxisWidth = tuple[int, int]

# Tracing slows a forward pass, so it stops after this many passes that do not reach the hook point in eager mode.
_MAX_TRACE_ATTEMPTS = 8


def _get_layer_width(module: nn.Module, side: ModuleSide) -> AxisWidth | None:
    if isinstance(module, nn.Linear):
        return -1, module.in_features if side == "input" else module.out_features
    if isinstance(module, _ConvNd):
        return 1, module.in_channels if side == "input" else module.out_channels
    if isinstance(module, _NormBase):
        return 1, module.num_features
    if isinstance(module, nn.GroupNorm):
        return 1, module.num_channels
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return -1, module.normalized_shape[-1]
    return None


def _get_boundary_width(module: nn.Module, side: ModuleSide) -> AxisWidth | None:
    """Return the width on one `side` of `module`, recursing into `nn.Sequential`, whose execution order is known."""
    if not isinstance(module, nn.Sequential):
        return _get_layer_width(module, side)
    children = list(module) if side == "input" else list(module)[::-1]
    nearest_layer = next((child for child in children if next(child.parameters(), None) is not None), None)
    return None if nearest_layer is None else _get_boundary_width(nearest_layer, side)


def get_enclosing_modules(model: nn.Module, hook_point: HookPoint) -> list[nn.Module]:
    """Return the module of `hook_point` and its ancestors, from the innermost one to `model`."""
    path = hook_point.module.split(".") if hook_point.module else []
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]


def _collect_declared_widths(model: nn.Module, hook_point: HookPoint) -> list[list[AxisWidth]]:
    """Return the widths that the layers declare, grouped by their distance from `hook_point` in ascending order."""
    modules = get_enclosing_modules(model, hook_point)
    groups = [[_get_boundary_width(modules[0], hook_point.at)]]
    for child, parent in zip([None, *modules], modules, strict=False):
        if child is not None and isinstance(parent, nn.Sequential):
            preceding_layers = list(parent)[: list(parent).index(child)] if child in list(parent) else []
            groups.append([_get_boundary_width(nn.Sequential(*preceding_layers), "output")])
        side = hook_point.at if child is None else "output"
        groups.append([_get_layer_width(module, side) for module in parent.modules()])
    return [list(dict.fromkeys(filter(None, group))) for group in groups]


class HookPointAxes:
    """The axes that tracing has detected at one hook point.

    Compiled code cannot be traced, and falls back to the widths that the layers declare.
    """

    def __init__(self, model: nn.Module, hook_point: HookPoint) -> None:
        self.hook_point = hook_point
        self.declared_widths = _collect_declared_widths(model, hook_point)
        #: The distinct (ndim, unit axis, unit count) triples of the traced tensors.
        self.traced_shapes: list[tuple[int, int, int]] = []
        #: Whether sequences are (time, batch). Before the first trace, the layers' `batch_first` determines it.
        self.is_time_first = any(
            getattr(module, "batch_first", True) is False for module in model.get_submodule(hook_point.module).modules()
        )
        self.remaining_attempts = _MAX_TRACE_ATTEMPTS

    def update_from_trace(self, features: Tensor, tracer: AxisTracer) -> int | None:
        """Record the traced axes of `features`, and return their unit axis, or None if no layer produced one."""
        layout = tracer[features].layout
        unit_axis = layouts.find_unit_axis(layout)
        if unit_axis is not None:
            traced_shape = features.ndim, unit_axis, features.shape[unit_axis]
            if traced_shape not in self.traced_shapes:
                self.traced_shapes.append(traced_shape)
        sample_axes = [index for index, axis in enumerate(layout) if layouts.has_role(axis, layouts.SAMPLE)]
        if len(layout) == 3 and sample_axes:
            self.is_time_first = sample_axes[0] > 0
        # If the calls of a shared module have different unit axes at the same ndim, only tracing distinguishes them.
        ndim_axis_pairs = {(ndim, axis) for ndim, axis, _ in self.traced_shapes}
        self.remaining_attempts = _MAX_TRACE_ATTEMPTS if len(ndim_axis_pairs) > len(dict(ndim_axis_pairs)) else 0
        return unit_axis

    def lookup_unit_axis(self, features: Tensor) -> int | None:
        """Return the unit axis of untraced `features`, or None if no traced shape or declared width matches."""
        if features.ndim < 3:
            return None
        for ndim, axis, unit_count in self.traced_shapes:
            if ndim == features.ndim and features.shape[axis] == unit_count:
                return axis
        if self.traced_shapes and not torch.compiler.is_compiling():  # The model has changed, so trace it again.
            self.remaining_attempts = max(self.remaining_attempts, 1)
        for sign in (1, -1):  # The second iteration handles a layer whose output has been transposed.
            for group in self.declared_widths:
                matching_axes = [sign * axis for axis, unit_count in group if features.shape[sign * axis] == unit_count]
                if 1 in matching_axes and -1 in matching_axes:
                    raise InputError(
                        f"The unit axis of {self.hook_point} is ambiguous in a compiled forward pass: axis 1 and the "
                        f"last axis of shape {tuple(features.shape)} both match a layer's width. Set unit_dim."
                    )
                if matching_axes:
                    return matching_axes[0] % features.ndim
        return None


# `capture` creates new hooks at every step. This cache limits its tracing to the first step.
_AXES_CACHE: WeakKeyDictionary[nn.Module, WeakKeyDictionary[nn.Module, dict[HookPoint, HookPointAxes]]] = (
    WeakKeyDictionary()
)


def get_hook_point_axes(model: nn.Module, hook_point: HookPoint) -> HookPointAxes:
    """Return the cached `HookPointAxes` of `hook_point` in `model`, creating it on first use."""
    axes_by_module = _AXES_CACHE.setdefault(model, WeakKeyDictionary())
    axes_by_hook_point = axes_by_module.setdefault(model.get_submodule(hook_point.module), {})
    if hook_point not in axes_by_hook_point:
        axes_by_hook_point[hook_point] = HookPointAxes(model, hook_point)
    return axes_by_hook_point[hook_point]


def _is_compiled(module: nn.Module) -> bool:
    """Return whether any part of `module` runs compiled, in which case tracing would trigger a recompilation."""
    if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
        return True
    return any(
        submodule._compiled_call_impl is not None or "_orig_mod" in submodule._modules for submodule in module.modules()
    )


class AxisDetector:
    """The controller that runs an `AxisTracer` on forward passes until the axes of all hook points are known."""

    def __init__(self, hook_point_axes: list[HookPointAxes]) -> None:
        self.hook_point_axes = hook_point_axes
        self.tracer: AxisTracer | None = None
        self._stop_handle: RemovableHandle | None = None
        self._thread_id = 0

    def start_tracing(self, module: nn.Module) -> None:
        """Trace the next call of `module`, unless an enclosing call is being traced or no attempts remain."""
        if self.tracer is not None:
            return
        self.close()
        if not any(axes.remaining_attempts for axes in self.hook_point_axes):
            return
        for axes in self.hook_point_axes:
            axes.remaining_attempts = max(0, axes.remaining_attempts - 1)
        if not _is_compiled(module):
            self.tracer, self._thread_id = AxisTracer(module), get_ident()
            # The hook is registered only while tracing, because compiled code would guard on its identity.
            self._stop_handle = module.register_forward_hook(self.stop_tracing, always_call=True)
            self.tracer.__enter__()

    def stop_tracing(self, *_: Any) -> None:
        """Exit the tracer if the current thread entered it."""
        if self.tracer is not None and self._thread_id == get_ident():
            self.tracer.__exit__(None, None, None)
            self.tracer = None

    def close(self) -> None:
        """Stop tracing and remove the `stop_tracing` hook, which cannot remove itself while torch handles an error."""
        self.stop_tracing()
        if self._stop_handle is not None:
            self._stop_handle.remove()
            self._stop_handle = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tracer": None}
