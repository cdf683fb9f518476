"""Trace a forward pass to find the units, parameter slices and FLOPs that are coupled under pruning."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from unalike.tracing.interceptor import (
    OperationCall,
    OperationInterceptor,
    RunnableBatch,
    register_input_hook,
    register_output_hook,
    remove_hooks_on_exit,
)
from unalike.tracing.linear_layers import (
    find_linear_layers,
    get_layer_unit_axis,
    get_weight_matrix,
    has_transposed_weight,
)
from unalike.tracing.operations import LAYER_CATEGORIES, Category, Tracer, classify_operation
from unalike.tracing.unit_propagation import PropagationRules, UnsupportedOperationError
from unalike.tracing.unit_union_find import FIXED_UNIT, UnitUnionFind, align_tags

#: A parameter or buffer that is not a layer's weight matrix gets one unit ID per element, up to this element count.
_MAX_TAGGED_ELEMENT_COUNT = 2**20


@dataclass
class LinearLayerRecord:
    """The input unit IDs, the output unit IDs and the FLOPs of one call of a linear layer."""

    input_units: Tensor
    output_units: Tensor
    flops: float


@dataclass
class CouplingTrace:
    """The coupling between units that one forward pass revealed."""

    union_find: UnitUnionFind
    #: The linear layers by name, in execution order.
    linear_layers: dict[str, LinearLayerRecord] = field(default_factory=dict)
    #: The name and the tags of each parameter or buffer. A linear layer's weight has one entry for each of two axes.
    state_tags: list[tuple[str, Tensor]] = field(default_factory=list)
    #: The FLOPs of each operation outside the linear layers, with the tags of the units that they are proportional to.
    unit_dependent_flops: list[tuple[float, Tensor]] = field(default_factory=list)
    #: For each module name, the unit IDs of the tensors that its `forward` computes outside its submodules.
    units_by_module: dict[str, list[Tensor]] = field(default_factory=dict)
    #: The unit IDs of the terms of each residual addition, before the addition coupled them.
    residual_units: list[Tensor] = field(default_factory=list)


class _CouplingTracer:
    """Builds a `CouplingTrace` from the intercepted operations of one forward pass."""

    def __init__(self, model: nn.Module, refittable_names: Collection[str]) -> None:
        self.trace = CouplingTrace(UnitUnionFind())
        self.union_find, self.refittable_names = self.trace.union_find, refittable_names
        self.rules = PropagationRules(self.union_find, self.get_tags, self.set_tags, self.trace.unit_dependent_flops)
        self.tags_by_tensor = WeakIdKeyDictionary()
        self.layers_by_weight_id = {
            id(module.weight): (name, module) for name, module in find_linear_layers(model).items()
        }
        named_state = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        owner_counts = Counter(id(tensor) for _, tensor in named_state)
        #: The names of the untied parameters and buffers.
        self.state_names_by_id = {id(tensor): name for name, tensor in named_state if owner_counts[id(tensor)] == 1}
        #: The number of operations that read each of these tensors, excluding embedding lookups.
        self.use_counts: Counter[int] = Counter()
        self.embedding_units_by_id: dict[int, Tensor] = {}
        self.module_stack = [""]
        #: Maps each tensor that was the first argument of a module to True.
        self.module_inputs = WeakIdKeyDictionary()

    def set_tags(self, tensor: Tensor, tags: Tensor) -> None:
        self.tags_by_tensor[tensor] = tags

    def get_tags(self, tensor: Tensor) -> Tensor | None:
        """Return the tags of `tensor`. A parameter or buffer is allocated units at its first use."""
        is_untagged_state = tensor not in self.tags_by_tensor and id(tensor) in self.state_names_by_id
        if is_untagged_state and tensor.is_floating_point() and 1 < tensor.numel() <= _MAX_TAGGED_ELEMENT_COUNT:
            self.tags_by_tensor[tensor] = self.union_find.allocate_units(tensor.numel()).reshape(tensor.shape)
            self.trace.state_tags.append((self.state_names_by_id[id(tensor)], self.tags_by_tensor[tensor]))
        return self.tags_by_tensor.get(tensor)

    def record_weight_axis(self, weight: Tensor, axis: int, unit_ids: Tensor) -> None:
        """Record that the slices of `weight` along `axis` belong to `unit_ids`."""
        self.trace.state_tags.append((self.state_names_by_id[id(weight)], align_tags(unit_ids, axis, weight.ndim)))

    def record_call(self, call: OperationCall) -> None:
        """Tag the outputs of `call` or, if no rule supports it, mark the units of its operands as fixed."""
        self.use_counts.update(id(tensor) for tensor in call.input_tensors if id(tensor) in self.state_names_by_id)
        category = classify_operation(call.name, Tracer.COUPLED_UNITS)
        if category is Category.ADD:
            self.record_residual_units(call.input_tensors)
        tags: Tensor | list[Tensor] | None
        try:
            is_layer = category in LAYER_CATEGORIES or category is Category.BIASED_MATMUL
            tags = self.trace_weighted_call(call, category) if is_layer else None
            tags = self.rules.propagate_tags(call, category) if tags is None else tags
        except (UnsupportedOperationError, RuntimeError, IndexError, TypeError):  # No rule supports these arguments.
            tags = None
            reason = f"its units are passed to {call.name}, which has no pruning rule"
            if category in (Category.LINEAR, Category.CONVOLUTION):
                reason = f"its consumer {self.module_stack[-1] or call.name} has a tied, parametrized or custom weight"
            for tensor in call.input_tensors:
                self.union_find.mark_fixed(self.tags_by_tensor.get(tensor), reason)
        tags_per_output = tags if isinstance(tags, list) else [tags] * len(call.outputs)
        for output, output_tags in zip(call.outputs, tags_per_output, strict=True):
            if output_tags is None:
                self.tags_by_tensor.pop(output, None)
            else:
                self.tags_by_tensor[output] = output_tags
                self.trace.units_by_module.setdefault(self.module_stack[-1], []).append(output_tags.unique())

    def record_residual_units(self, terms: list[Tensor]) -> None:
        """Record the units of the `terms` of an addition if one of them is a skip connection around a module."""
        if len(terms) == 2 and terms[0].shape == terms[1].shape and any(term in self.module_inputs for term in terms):
            self.trace.residual_units += [
                self.union_find.find_roots(self.tags_by_tensor[term]).unique()
                for term in terms
                if term in self.tags_by_tensor
            ]

    def trace_weighted_call(self, call: OperationCall, category: Category | None) -> Tensor | None:
        """Return the output tags of an operation that applies a weight matrix, or None if it is not prunable."""
        if category is Category.BIASED_MATMUL:
            bias, inputs, weight = call.input_tensors[:3]
        else:
            inputs, weight, bias = call.first_argument, call.get_argument(1, "weight"), call.get_argument(2, "bias")
        output = call.outputs[0]
        if id(weight) not in self.state_names_by_id:
            return None
        if category is Category.EMBEDDING:
            if id(weight) not in self.embedding_units_by_id:
                self.embedding_units_by_id[id(weight)] = self.union_find.allocate_units(weight.shape[1])
                self.record_weight_axis(weight, 1, self.embedding_units_by_id[id(weight)])
            self.use_counts[id(weight)] -= 1
            return align_tags(self.embedding_units_by_id[id(weight)], -1, output.ndim)
        if id(weight) in self.layers_by_weight_id:
            axis = get_layer_unit_axis(self.layers_by_weight_id[id(weight)][1])
            output_units = self.trace_linear_layer(inputs, weight, output)
        elif category is Category.CONVOLUTION and (group_count := call.get_argument(6, "groups", 1)) > 1:
            axis = 1 - weight.ndim
            output_units = self.trace_grouped_convolution(inputs, weight, output, group_count)
        else:
            return None
        if bias is not None and (bias_tags := self.get_tags(bias)) is not None:
            self.union_find.merge_units(output_units, bias_tags)
        return align_tags(output_units, axis, output.ndim)

    def resolve_input_units(self, inputs: Tensor, axis: int) -> Tensor:
        """Return the unit ID at each index of `axis`, which is `FIXED_UNIT` if `inputs` has no tags."""
        unit_ids = self.rules.resolve_channel_units(inputs, axis)
        return torch.full((inputs.shape[axis],), FIXED_UNIT, dtype=torch.int32) if unit_ids is None else unit_ids

    def trace_linear_layer(self, inputs: Tensor, weight: Tensor, output: Tensor) -> Tensor:
        """Record a call of the linear layer that owns `weight`, and return the IDs of its output units."""
        name, module = self.layers_by_weight_id[id(weight)]
        input_units = self.resolve_input_units(inputs, get_layer_unit_axis(module))
        output_units = self.union_find.allocate_units(len(get_weight_matrix(module)))
        if name not in self.refittable_names:
            self.union_find.mark_fixed(input_units, f"its consumer {name} is reused or is not a standard linear layer")
        if previous_call := self.trace.linear_layers.get(name):
            self.union_find.mark_fixed(torch.cat([output_units, previous_call.output_units]), "it runs more than once")
            return output_units
        self.record_weight_axis(weight, int(has_transposed_weight(module)), output_units)
        self.record_weight_axis(weight, int(not has_transposed_weight(module)), input_units)
        flops = 2.0 * output.numel() * get_weight_matrix(module).shape[1]
        self.trace.linear_layers[name] = LinearLayerRecord(input_units, output_units, flops)
        return output_units

    def trace_grouped_convolution(self, inputs: Tensor, weight: Tensor, output: Tensor, group_count: int) -> Tensor:
        """Couple the input and output channels of each group, and return the unit ID of each output channel."""
        input_units = self.resolve_input_units(inputs, 1 - weight.ndim)
        group_units = self.union_find.merge_along_axes(input_units.reshape(group_count, -1), [1])
        output_units = group_units.expand(group_count, len(weight) // group_count).flatten()
        self.record_weight_axis(weight, 0, output_units)
        self.trace.unit_dependent_flops.append((2.0 * output.numel() * weight[0].numel(), output_units))
        return output_units

    def mark_reused_weights_fixed(self) -> None:
        """Fix the units of every weight that a second operation reads, since slicing it would change that operation."""
        state_names = self.state_names_by_id
        reused_names = {state_names[key] for key in self.layers_by_weight_id if self.use_counts[key] > 1}
        reused_names |= {state_names[key] for key in self.embedding_units_by_id if self.use_counts[key] > 0}
        for name, tags in self.trace.state_tags:
            if name in reused_names:
                self.union_find.mark_fixed(tags, f"{name} is used more than once")

    def enter_module(self, name: str, first_argument: Any) -> None:
        self.module_stack.append(name)
        if isinstance(first_argument, Tensor):
            self.module_inputs[first_argument] = True

    def exit_module(self, *_: Any) -> None:
        self.module_stack.pop()


def trace_coupled_units(
    model: nn.Module,
    batch: RunnableBatch,
    refittable_names: Collection[str],
    select_outputs: Callable[[Any], list[Tensor]],
) -> CouplingTrace:
    """Run `model` once on `batch`, and return the coupling between its units.

    Args:
        model: A model in eval mode.
        batch: Example inputs. A small batch is sufficient.
        refittable_names: The names of the layers that can be refitted to fewer input units.
        select_outputs: Maps the model's output to the tensors whose shape must not change.
    """
    tracer = _CouplingTracer(model, refittable_names)
    handles = []
    for name, module in model.named_modules():
        handles.append(register_input_hook(module, partial(tracer.enter_module, name)))
        handles.append(register_output_hook(module, tracer.exit_module))
    with remove_hooks_on_exit(handles), torch.no_grad(), OperationInterceptor(tracer.record_call):
        outputs = select_outputs(batch.run_model(model))
    tracer.mark_reused_weights_fixed()
    for output in outputs:
        tracer.union_find.mark_fixed(tracer.tags_by_tensor.get(output), "")
    return tracer.trace
