"""Trace a forward pass to find the role of each tensor axis and the layers that produced each tensor."""

import math
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor, nn

from unalike.tracing import layouts
from unalike.tracing.interceptor import OperationCall, OperationInterceptor
from unalike.tracing.layouts import SAMPLE, STEP, UNIT, Axis, Layout, Shape
from unalike.tracing.operations import (
    LAYER_CATEGORIES,
    PRODUCT_CATEGORIES,
    VALUE_PRESERVING_CATEGORIES,
    Category,
    Tracer,
    classify_operation,
    get_convolution_channel_axis,
)


@dataclass(frozen=True)
class TensorRecord:
    """The layout and the provenance of one tensor."""

    layout: Layout
    #: False for a tensor that is computed only from weights and constants.
    depends_on_input: bool = True
    #: The indices of the last weighted calls that contributed to the tensor. It is empty before the first layer.
    producers: frozenset[int] = frozenset()
    #: A token shared by tensors with the same values, such as a tensor and its transpose. A memory address cannot
    #: serve as the token, because the allocator reuses addresses.
    identity: object = field(default_factory=object)


class AxisTracer:
    """A context manager that maps each tensor computed in its block to a `TensorRecord`.

    It references tensors weakly. A weighted call is an operation that applies weights to an input-dependent tensor,
    and weighted calls are indexed in execution order.

    Attributes:
        input_producers: For each weighted call, the producers of its operands.
        consumed_producers: The weighted calls whose result a later weighted call consumed. The others are heads.
        sequence_axes: The time axis and the sample axis of the input of each torch sequence layer that ran.
    """

    def __init__(self, model: nn.Module) -> None:
        self._records: dict[int, tuple[weakref.ref[Tensor], TensorRecord]] = {}
        self._buffer_ids = {id(buffer) for buffer in model.buffers()}
        self._exit_stack = ExitStack()
        self.input_producers: list[frozenset[int]] = []
        self.consumed_producers: set[int] = set()
        self.sequence_axes: list[tuple[Axis, Axis]] = []

    def __enter__(self) -> Self:
        # The interceptor references this tracer, so it exists only inside the block to avoid a reference cycle.
        self._exit_stack.enter_context(OperationInterceptor(self._record_call, max_depth=math.inf))
        return self

    def __exit__(self, *_: Any) -> None:
        self._exit_stack.close()

    def __contains__(self, tensor: Tensor) -> bool:
        entry = self._records.get(id(tensor))
        return entry is not None and entry[0]() is tensor

    def __getitem__(self, tensor: Tensor) -> TensorRecord:
        if tensor not in self:
            is_weight = isinstance(tensor, nn.Parameter) or id(tensor) in self._buffer_ids
            self[tensor] = TensorRecord(layouts.create_unknown_layout(tensor.shape), depends_on_input=not is_weight)
        return self._records[id(tensor)][1]

    def __setitem__(self, tensor: Tensor, record: TensorRecord) -> None:
        self._records[id(tensor)] = weakref.ref(tensor), record

    def _record_call(self, call: OperationCall) -> None:
        """Store a record for each output of `call`."""
        operands = call.input_tensors
        if any(tensor.is_nested or nn.parameter.is_lazy(tensor) for tensor in operands + call.outputs):
            return
        category = classify_operation(call.name, Tracer.AXIS_ROLES)
        records = [self[tensor] for tensor in operands]
        # Dropout counts as value-preserving because identities are compared only in eval mode.
        preserves_values = category in VALUE_PRESERVING_CATEGORIES and bool(records)
        if preserves_values:
            records = records[:1]
        depends_on_input = any(record.depends_on_input for record in records) or category is Category.FROM_DATA
        producers = frozenset[int]().union(*(record.producers for record in records))
        has_weights = category in LAYER_CATEGORIES or (
            category in PRODUCT_CATEGORIES and not all(record.depends_on_input for record in records[-2:])
        )
        if has_weights and depends_on_input:
            self.consumed_producers |= producers
            self.input_producers.append(producers)
            producers = frozenset([len(self.input_producers) - 1])
        for output_index, output in enumerate(call.outputs):
            try:
                layout = self._infer_layout(call, category, records, output_index, output.shape)
            except (ValueError, LookupError, TypeError, RuntimeError):  # No rule supports this overload.
                layout = layouts.create_unknown_layout(output.shape)
            if preserves_values:
                self[output] = TensorRecord(layout, depends_on_input, producers, records[0].identity)
                continue
            self[output] = TensorRecord(layout, depends_on_input, producers)
            # An in-place operation on a view also modifies the base tensor.
            if operands and output is operands[0] and (base := output._base) is not None:
                base_record = self[base]
                self[base] = TensorRecord(
                    base_record.layout,
                    base_record.depends_on_input or depends_on_input,
                    base_record.producers | producers,
                )

    def _infer_layout(
        self,
        call: OperationCall,
        category: Category | None,
        records: list[TensorRecord],
        output_index: int,
        shape: Shape,
    ) -> Layout:
        """Return the layout of the output of `call` at `output_index`, from the `records` of the operands."""
        if not records or category is Category.FACTORY:
            return layouts.create_unknown_layout(shape)
        source, args, operands = records[0].layout, call.args, call.input_tensors
        match category:
            case Category.RESHAPE:
                return layouts.reshape_layout(source, shape)
            case Category.TRANSPOSE | Category.REDUCTION if category is Category.TRANSPOSE or len(operands) == 1:
                return layouts.infer_layout_by_probing(source, call.function, args[1:], call.kwargs, operands[0], shape)
            case Category.INDEX:
                return layouts.infer_indexing_layout(source, args[1], shape)
            case Category.SELECT | Category.STACK:
                dim = call.get_argument(1, "dim", 0)
                axes: list[Axis | None] = list(source)
                if category is Category.STACK:
                    axes.insert(dim % len(shape), layouts.create_axis(STEP, len(operands)))
                else:
                    del axes[dim]
                return layouts.resize_axes(axes, shape)
            case Category.MATMUL | Category.BIASED_MATMUL:
                left, right = records[-2:]
                layout = layouts.infer_matmul_layout(left.layout, right.layout, shape)
                is_right_weight_matrix = not right.depends_on_input and len(right.layout) >= 2
                return layouts.assign_unit_axis(layout, -1) if is_right_weight_matrix else layout
            case Category.EINSUM:
                return layouts.infer_einsum_layout(args[0], list(map(_get_einsum_operand_layout, records)), shape)
            case Category.RECURRENT | Category.RECURRENT_CELL | Category.MULTI_HEAD_ATTENTION | Category.PACK_SEQUENCE:
                return self._infer_sequence_layout(category, args, source, output_index, shape)
            case Category.UNPACK_SEQUENCE if output_index == 0:
                roles = [SAMPLE, STEP] if args[2] else [STEP, SAMPLE]
                return _infer_layer_layout(tuple(map(layouts.create_axis, roles, shape)), shape)
            case Category.GATHER:  # The axis roles of the index tensor do not apply to the result.
                return layouts.resize_axes(source, shape)
            case Category.LINEAR | Category.EMBEDDING:
                return _infer_layer_layout(source, shape)
            case Category.CONVOLUTION:
                return _infer_layer_layout(source, shape, get_convolution_channel_axis(call.name))
            case Category.CHANNEL_NORM:
                return layouts.assign_unit_axis(source, 1)
            case Category.LAYER_NORM:
                # A normalized_shape with several axes does not identify the unit axis.
                spans_multiple_axes = not isinstance(args[1], int) and len(args[1]) > 1
                return source if spans_multiple_axes else layouts.assign_unit_axis(source, -1)
        if len(shape) < len(source):
            return layouts.extend_layout(source[:1], shape)
        if category is Category.APPEND_AXIS:
            return layouts.extend_layout(source, shape)
        return layouts.broadcast_layouts([record.layout for record in records], shape)

    def _infer_sequence_layout(
        self, category: Category, args: Any, source: Layout, output_index: int, shape: Shape
    ) -> Layout:
        """Return an output layout of a torch sequence layer, whose `batch_first` argument gives the sample axis."""
        if category is Category.RECURRENT_CELL:
            self.sequence_axes.append(((), source[0]))
            return _infer_layer_layout(source, shape)
        if len(source) < 3 and category is not Category.PACK_SEQUENCE:  # The input is packed or unbatched.
            return layouts.assign_unit_axis(layouts.create_unknown_layout(shape), -1)
        is_batch_first = category is not Category.MULTI_HEAD_ATTENTION and args[-1] is True
        sample_axis = 0 if is_batch_first else 1
        if output_index == 0:
            self.sequence_axes.append((source[1 - sample_axis], source[sample_axis]))
        if not any(layouts.has_role(axis, SAMPLE) for axis in source):
            source = _assign_sample_axis(source, sample_axis)
        if category is Category.RECURRENT and output_index > 0:  # The final state has shape (layers, samples, units).
            return layouts.assign_unit_axis(layouts.resize_axes([None, source[sample_axis], None], shape), -1)
        if category is Category.PACK_SEQUENCE or output_index > 0:
            return layouts.create_unknown_layout(shape)
        return _infer_layer_layout(source, shape)


def _infer_layer_layout(source: Layout, shape: Shape, unit_axis: int = -1) -> Layout:
    """Return the output layout of a layer that keeps the leading axes of `source` and has units along `unit_axis`."""
    return layouts.assign_unit_axis(layouts.extend_layout(source, shape), unit_axis)


def _assign_sample_axis(layout: Layout, index: int) -> Layout:
    return (*layout[:index], layouts.create_axis(SAMPLE, layouts.get_axis_size(layout[index])), *layout[index + 1 :])


def _get_einsum_operand_layout(record: TensorRecord) -> Layout:
    """Return the layout of `record`, with every axis of a weight treated as a unit axis."""
    if record.depends_on_input:
        return record.layout
    return tuple(layouts.create_axis(UNIT, layouts.get_axis_size(axis)) for axis in record.layout)
