"""Tracing of the operation and the library model that produced each output tensor, and of the axis of its columns."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from unalike.batching.batch import Batch
from unalike.batching.outputs import find_named_tensors
from unalike.tracing.interceptor import OperationCall, OperationInterceptor, register_output_hook, remove_hooks_on_exit
from unalike.tracing.operations import (
    VALUE_PRESERVING_CATEGORIES,
    Category,
    Tracer,
    classify_operation,
    get_convolution_channel_axis,
)

#: The operations whose result has the type of their first argument, since they only select or average its values.
_TYPE_PRESERVING_CATEGORIES = VALUE_PRESERVING_CATEGORIES | {
    Category.INDEX,
    Category.SELECT,
    Category.GATHER,
    Category.REARRANGE,
    Category.RESAMPLE,
}
_TYPE_PRESERVING_REDUCTIONS = ("mean", "amax", "max")
_PROBABILITY_OPERATIONS = ("softmax", "sigmoid", "special_expit")
_LIBRARY_MODULE_PATTERN = re.compile(r"(timm|torchvision|diffusers)\.models\.|transformers\.modeling_utils")


@dataclass(frozen=True)
class OutputOrigin:
    """How a tensor was computed.

    Attributes:
        operation: The last operation that did more than select, move or average values. It is "linear" for any matrix
            product, "convolution" for any convolution, and "cat" if tensors of different origins were joined.
        axis: The axis of the columns, as a negative index.
        has_probability_columns: Whether a sigmoid or a softmax contributed to the tensor after the last layer.
        module: The outermost Transformers, timm, torchvision or Diffusers model that returned these values, if any.
        key: The name under which `module` returned them.
    """

    operation: str = ""
    axis: int = -1
    has_probability_columns: bool = False
    module: nn.Module | None = None
    key: str = ""


def _follow_axis(axis: int, source: Tensor, result: Tensor, category: Category | None) -> int:
    """Return the axis of `result` that corresponds to the negative `axis` of `source`."""
    if source.ndim < -axis or not result.ndim or source.layout != torch.strided or result.layout != torch.strided:
        return -1
    result_axes, size = range(-1, -result.ndim - 1, -1), source.shape[axis]
    if category is Category.RESHAPE:
        # The axis that has the same number of elements after it is the innermost part of the original axis.
        inner_count = math.prod(source.shape[axis:][1:])
        candidates = [index for index in result_axes if math.prod(result.shape[index:][1:]) == inner_count]
        return next((index for index in candidates if (result.shape[index] > 1) == (size > 1)), -1)
    if category is Category.TRANSPOSE or (category in (Category.INDEX, Category.SELECT) and result._base is not None):
        # A view keeps the stride of each axis. Axes of size 1 share their stride with another axis.
        candidates = [index for index in result_axes if result.stride(index) == source.stride(axis)]
        matches = [index for index in candidates if result.shape[index] == size]
        if matches and (category is Category.TRANSPOSE or result.ndim != source.ndim):
            return matches[0]
    if result.ndim >= source.ndim:
        return axis
    is_channel_axis = axis != -1 and axis + source.ndim == 1 and result.ndim > 1 and result.shape[1] == size
    return 1 - result.ndim if is_channel_axis else -1


def _get_dim_argument(call: OperationCall, result: Tensor, default: int) -> int:
    """Return the `dim` argument of a softmax, a concatenation or a stack as a negative axis of `result`."""
    dim = call.get_argument(1, "dim")
    return (dim if isinstance(dim, int) else default) % result.ndim - result.ndim


class _OriginTracer:
    """Records the origin of each floating-point tensor that is alive during a forward pass."""

    def __init__(self) -> None:
        self._origins = WeakIdKeyDictionary()

    def get_origin(self, tensor: Tensor) -> OutputOrigin:
        origin: OutputOrigin = self._origins.get(tensor, OutputOrigin())
        return origin

    def get_output_origin(self, tensor: Tensor) -> OutputOrigin:
        """Return the origin of an output, whose first axis holds the samples even after a matrix was transposed."""
        origin = self.get_origin(tensor)
        return origin if -origin.axis < tensor.ndim else replace(origin, axis=-1)

    def record_operation(self, call: OperationCall) -> None:
        for result in call.outputs:
            if result.is_floating_point() and result.ndim and (origin := self._derive_origin(call, result)):
                self._origins[result] = origin

    def record_module_output(self, module: nn.Module, _: Any, output: Any) -> None:
        for key, tensor in find_named_tensors(output).items():
            self._origins[tensor] = replace(self.get_origin(tensor), module=module, key=key)

    def _derive_origin(self, call: OperationCall, result: Tensor) -> OutputOrigin | None:
        """Return the origin of `result`, or None if no layer's output contributes to it."""
        category = classify_operation(call.name, Tracer.COUPLED_UNITS)
        category = category or classify_operation(call.name, Tracer.AXIS_ROLES)
        if category is Category.CONVOLUTION:
            return OutputOrigin("convolution", get_convolution_channel_axis(call.name))
        if category in (Category.LINEAR, Category.BIASED_MATMUL, Category.MATMUL, Category.EINSUM):
            # A product into maps, such as masks from queries and pixels, has its channels before the pixels.
            is_map = category is Category.EINSUM and result.ndim > 3
            return OutputOrigin("linear", 1 - result.ndim if is_map else -1)
        if category in (Category.RECURRENT, Category.RECURRENT_CELL, Category.EMBEDDING):
            return OutputOrigin(call.name)
        sources = [tensor for tensor in call.input_tensors if tensor in self._origins]
        if not sources:
            return None
        origins = [self.get_origin(source) for source in sources]
        source, origin = sources[0], origins[0]
        axis = _follow_axis(origin.axis, source, result, category)
        has_probabilities = call.name in _PROBABILITY_OPERATIONS or any(
            source_origin.has_probability_columns for source_origin in origins
        )
        if category is Category.SOFTMAX:
            return OutputOrigin(call.name, _get_dim_argument(call, result, axis), has_probabilities)
        if category in (Category.CONCATENATE, Category.STACK):
            dim = _get_dim_argument(call, result, 0)
            if category is Category.STACK:
                axis = -1 if dim == -1 else axis - (axis <= dim)
            is_uniform = len(sources) == len(call.input_tensors) and len({item.operation for item in origins}) == 1
            return OutputOrigin(origin.operation if is_uniform else "cat", axis, has_probabilities)
        if category in _TYPE_PRESERVING_CATEGORIES or call.name in _TYPE_PRESERVING_REDUCTIONS:
            has_same_columns = source.ndim >= -origin.axis and source.shape[origin.axis] == result.shape[axis]
            return replace(origin, axis=axis, module=origin.module if has_same_columns else None)
        return OutputOrigin(call.name, axis, has_probabilities)


def _is_library_model(module: nn.Module) -> bool:
    if not any(_LIBRARY_MODULE_PATTERN.match(base.__module__) for base in type(module).__mro__):
        return False
    is_torchvision_model = type(module).__module__.startswith("torchvision.") and (
        hasattr(module, "fc") or hasattr(module, "classifier") or hasattr(module, "heads") or hasattr(module, "head")
    )
    return is_torchvision_model or hasattr(module, "config") or hasattr(module, "pretrained_cfg")


def trace_output_origins(
    model: nn.Module, batch: Batch, select_output: Callable[[Any], Any]
) -> tuple[Any, Callable[[Tensor], OutputOrigin]]:
    """Return `select_output` of the output of `model` on `batch`, and a function that returns each tensor's origin."""
    tracer = _OriginTracer()
    handles = [
        register_output_hook(module, partial(tracer.record_module_output, module))
        for module in model.modules()
        if _is_library_model(module)
    ]
    with torch.no_grad(), remove_hooks_on_exit(handles), OperationInterceptor(tracer.record_operation):
        model_output = batch.run_model(model)
        if callable(get_base_model := getattr(model, "get_base_model", None)):  # PEFT bypasses that model's hooks.
            tracer.record_module_output(get_base_model(), None, model_output)
        return select_output(model_output), tracer.get_output_origin
