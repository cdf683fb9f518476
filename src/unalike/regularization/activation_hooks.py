"""Forward hooks that pass the tensor at each hook point to a `HookManager`."""

import weakref
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unalike.errors import InputError
from unalike.regularization.axis_inference import AxisDetector, get_enclosing_modules, get_hook_point_axes
from unalike.regularization.feature_rows import SequenceOrientation
from unalike.tracing.hook_points import HookPoint, is_dropout
from unalike.tracing.layouts import resolve_unit_axis


def _enable_hook_guards() -> None:
    """Make `torch.compile` guard on module hooks. By default it reuses graphs that were compiled without them."""
    from torch._dynamo import config

    # In torch 2.14 an assignment to the config is thread-local, and other threads read the entry's default.
    config_entry = config._config["skip_nnmodule_hook_guards"]  # type: ignore[attr-defined]
    if config_entry.default or config.skip_nnmodule_hook_guards:
        config_entry.default = config.skip_nnmodule_hook_guards = False
        torch.compiler.reset()


def _synchronize_hook_order(hooks: dict[int, Any]) -> None:
    """Reinsert the entries of the OrderedDict `hooks`, so that its underlying dict has the same order.

    `prepend=True` reorders only the OrderedDict, but the compiler of torch 2.11 indexes the underlying dict.
    """
    for hook_id in list(hooks):
        hooks[hook_id] = hooks.pop(hook_id)


def is_checkpoint_recomputation() -> bool:
    """Return whether gradient checkpointing is recomputing this forward pass during a backward pass."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def _describe_structure(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} tensor {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_describe_structure(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(_describe_structure, value)) + ")"
    return type(value).__name__


def _copy_with_item(container: Any, key: int | str, item: Any) -> Any:
    if isinstance(container, tuple):
        items = list(container)
        items[int(key)] = item
        return type(container)(*items) if hasattr(container, "_fields") else tuple(items)
    container = copy(container)
    container[key] = item
    return container


def _get_no_model() -> None:
    """Return None, as a dead weak reference does."""
    return None


class HookManager:
    """The owner of a set of hooks on a model.

    It references the model weakly. Copying or pickling the model also copies the manager.
    """

    def __init__(self, model: nn.Module, hook_points: list[HookPoint]) -> None:
        _enable_hook_guards()
        self._model_ref: Callable[[], nn.Module | None] = weakref.ref(model)
        self._is_forward_running = False
        self._hooks = [ActivationHook(self, index, model, point) for index, point in enumerate(hook_points)]
        self._handles = [
            model.register_forward_pre_hook(self._start_forward, with_kwargs=True, prepend=True),
            model.register_forward_hook(self._finish_forward, always_call=True),
        ]
        self._axis_detector = AxisDetector([hook.axes for hook in self._hooks])
        # A forward pass may start at any enclosing module, for example when a training step calls only the encoder.
        for module in dict.fromkeys(module for point in hook_points for module in get_enclosing_modules(model, point)):
            self._handles.append(module.register_forward_pre_hook(self._start_axis_tracing, prepend=True))
            _synchronize_hook_order(module._forward_pre_hooks)
        _synchronize_hook_order(model._forward_pre_hooks)
        config = getattr(model, "config", None)
        has_decoder = getattr(config, "is_encoder_decoder", False)
        self._mask_keyword = "decoder_attention_mask" if has_decoder else "attention_mask"

    def _is_active(self) -> bool:
        """Return whether the hooks should process the current forward pass."""
        raise NotImplementedError

    def _record_model_call(self, labels: Tensor | None, mask: Tensor | None) -> None:
        """Record the `labels` and the attention `mask` that the model received as keyword arguments."""
        raise NotImplementedError

    def _process_features(self, hook: "ActivationHook", features: Tensor) -> Tensor:
        """Return the tensor that replaces `features` in the rest of the forward pass."""
        raise NotImplementedError

    def _start_forward(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self._is_active():
            if getattr(model, "_is_replica", False):
                raise InputError(
                    "nn.DataParallel is not supported, because its threads would share the state of unalike's hooks. "
                    "Use DistributedDataParallel or a single device."
                )
            self._is_forward_running = True
            for hook in self._hooks:
                hook.call_count = 0
            labels, mask = kwargs.get("labels"), kwargs.get(self._mask_keyword)
            self._record_model_call(
                labels if isinstance(labels, Tensor) else None, mask if isinstance(mask, Tensor) else None
            )

    def _start_axis_tracing(self, module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling() and self._is_active() and not is_checkpoint_recomputation():
            self._axis_detector.start_tracing(module)

    def _finish_forward(self, *_: Any) -> None:
        self._is_forward_running = False
        for hook in self._hooks:
            hook.stop_dropout_interception()

    def remove(self) -> None:
        """Remove all of this object's hooks from the model."""
        for handle in self._handles + [handle for hook in self._hooks for handle in hook.handles]:
            handle.remove()
        self._handles = []
        self._axis_detector.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model_ref": self._model_ref()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _enable_hook_guards()
        model = state["_model_ref"]
        vars(self).update(state, _model_ref=_get_no_model if model is None else weakref.ref(model))


class _DropoutInterceptor(TorchFunctionMode):
    """A function mode that passes the input of the first dropout call to an `ActivationHook`."""

    def __init__(self, hook: "ActivationHook") -> None:
        super().__init__()
        self.hook: ActivationHook | None = hook

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.hook is not None and is_dropout(getattr(function, "__name__", "")):
            hook, self.hook = self.hook, None
            args = (hook.dispatch_features(args[0]), *args[1:])
        return function(*args, **(kwargs or {}))


class ActivationHook:
    """The forward hook or forward pre-hook at one hook point."""

    def __init__(self, manager: HookManager, index: int, model: nn.Module, hook_point: HookPoint) -> None:
        self.manager, self.index, self.hook_point = manager, index, hook_point
        self.axes = get_hook_point_axes(model, hook_point)
        self.orientation = SequenceOrientation(self.axes.is_time_first)
        self.call_count = 0
        self.dropout_interceptor: _DropoutInterceptor | None = None
        module = model.get_submodule(hook_point.module)
        if hook_point.at == "input":
            self.handles = [module.register_forward_pre_hook(self.on_input, with_kwargs=True)]
        else:
            self.handles = [module.register_forward_hook(self.on_output, prepend=module is model)]
        if hook_point.at_dropout and hook_point.head is not None:
            head = model.get_submodule(hook_point.head)
            self.handles.append(head.register_forward_pre_hook(self.stop_dropout_interception))

    def infer_unit_axis(self, features: Tensor, unit_dim: int | None) -> int:
        """Return the unit axis of `features`: `unit_dim` if it is set, otherwise the axis that tracing detected."""
        tracer = None if torch.compiler.is_compiling() else self.manager._axis_detector.tracer
        traced_axis = None
        if tracer is not None:
            was_time_first = self.axes.is_time_first
            traced_axis = self.axes.update_from_trace(features, tracer)
            if self.axes.is_time_first != was_time_first:
                self.orientation.set_time_first(self.axes.is_time_first)
        if unit_dim is None and features.ndim > 2:
            unit_dim = self.axes.lookup_unit_axis(features) if traced_axis is None else traced_axis
        return resolve_unit_axis(features, unit_dim)

    def is_registered_on(self, model: nn.Module) -> bool:
        """Return whether the hooked module is still a submodule of `model`."""
        hooks = self.handles[0].hooks_dict_ref()
        return any(hooks is module._forward_hooks or hooks is module._forward_pre_hooks for module in model.modules())

    def on_input(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._should_process_call():
            return None
        if self.hook_point.select is not None:
            is_keyword = isinstance(self.hook_point.select, str)
            return (args, self._process_value(kwargs)) if is_keyword else (self._process_value(args), kwargs)
        if args:
            return (self._process_value(args[0]), *args[1:]), kwargs
        first_keyword = next(iter(kwargs))
        return args, {**kwargs, first_keyword: self._process_value(kwargs[first_keyword])}

    def on_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._process_value(output) if self._should_process_call() else None

    def _should_process_call(self) -> bool:
        """Increment `call_count`, and return whether `hook_point.call` selects the current call of the module."""
        call = self.hook_point.call
        if not self.manager._is_active():
            return False
        # A compiled checkpoint region cannot contain a side effect such as incrementing a counter.
        if call == "all" or (call is None and (torch.compiler.is_compiling() or not self.manager._is_forward_running)):
            return True
        if not self.manager._is_forward_running:
            raise InputError(
                f"call={call} indexes the calls within the model's forward pass, but {self.hook_point.module!r} ran "
                "outside it or was recomputed by gradient checkpointing. Set layer= to a module that runs once."
            )
        self.call_count += 1
        if call is None and self.call_count > 1:
            raise InputError(
                f"The layer {self.hook_point.module!r} was called twice in one forward pass. "
                'Select one call with call=0 or call=1, or all calls with call="all".'
            )
        return self.call_count - 1 == (call or 0)

    def _process_value(self, value: Any) -> Any:
        if self.hook_point.at_dropout:
            self.stop_dropout_interception()
            self.dropout_interceptor = _DropoutInterceptor(self)
            self.dropout_interceptor.__enter__()
            return value
        select = self.hook_point.select
        key_path = () if select is None else select if isinstance(select, tuple) else (select,)
        return self._replace_nested_tensor(value, key_path)

    def _replace_nested_tensor(self, value: Any, key_path: tuple[int | str, ...]) -> Any:
        """Return a copy of the container `value` in which the manager has processed the tensor at `key_path`."""
        if not key_path:
            return self.dispatch_features(value)
        key = key_path[0]
        if isinstance(value, Mapping):
            key = list(value)[key] if isinstance(key, int) and key not in value and key < len(value) else key
            is_valid_key = key in value
        else:
            is_valid_key = isinstance(value, tuple | list) and isinstance(key, int) and -len(value) <= key < len(value)
        if not is_valid_key:
            raise InputError(
                f"select={self.hook_point.select!r} is not a valid index into {self.hook_point}: "
                f"{_describe_structure(value)}."
            )
        return _copy_with_item(value, key, self._replace_nested_tensor(value[key], key_path[1:]))

    def dispatch_features(self, value: Any) -> Tensor:
        """Validate that `value` is a floating-point tensor, and return the manager's replacement for it."""
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            raise InputError(
                f"Expected a floating-point tensor, but {self.hook_point} is {_describe_structure(value)}. "
                "Specify one tensor with select=, or another module with layer=."
            )
        return self.manager._process_features(self, value)

    def stop_dropout_interception(self, *_: Any) -> None:
        if self.dropout_interceptor is not None:
            self.dropout_interceptor.__exit__(None, None, None)
            self.dropout_interceptor = None
