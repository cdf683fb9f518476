"""Propagate unit tags from the operands of a torch operation to its outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from unalike.tracing.flops import count_attention_flops, count_product_flops
from unalike.tracing.interceptor import OperationCall
from unalike.tracing.operations import Category
from unalike.tracing.unit_union_find import FIXED_UNIT, UnitUnionFind, align_tags, compact_tags


class UnsupportedOperationError(Exception):
    """No propagation rule supports the operation or its arguments."""


@dataclass
class PropagationRules:
    """The rules that couple the units of an operation's operands and compute the tags of its outputs.

    Attributes:
        union_find: The sets of coupled units, which the rules update.
        get_tags: Returns the tags of a tensor, or None if it contains no layer's units.
        set_tags: Assigns tags to a tensor.
        unit_dependent_flops: The FLOPs of each product between activations, with the tags of the units that they are
            proportional to. The rules append to it.
        bias_sources: Maps each untagged 4-D result of an elementwise operation to the operands with its head count.
    """

    union_find: UnitUnionFind
    get_tags: Callable[[Tensor], Tensor | None]
    set_tags: Callable[[Tensor, Tensor], None]
    unit_dependent_flops: list[tuple[float, Tensor]] = field(default_factory=list)
    bias_sources: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def propagate_tags(self, call: OperationCall, category: Category | None) -> Tensor | list[Tensor] | None:
        """Return the tags of all outputs of `call`, a list with the tags of each output, or None for no tags.

        Raises:
            UnsupportedOperationError: If `category` has no rule.
        """
        if category not in _RULES_BY_CATEGORY:
            raise UnsupportedOperationError(call.name)
        return _RULES_BY_CATEGORY[category](self, call)

    def resolve_channel_units(self, tensor: Tensor, axis: int) -> Tensor | None:
        """Merge the units of `tensor` along every axis except `axis`, and return the unit ID at each of its indices."""
        tags = self._merge_along_axes(tensor, [index for index in range(tensor.ndim) if index != axis % tensor.ndim])
        return None if tags is None else tags.flatten().expand(tensor.shape[axis])

    def _propagate_unary(self, call: OperationCall) -> Tensor | None:
        return self.get_tags(call.first_argument)

    def _propagate_elementwise(self, call: OperationCall) -> Tensor | None:
        operands, ndim = call.input_tensors, call.outputs[0].ndim
        tagged_operands = [
            (tags, operand.shape) for operand in operands if (tags := self.get_tags(operand)) is not None
        ]
        output_tags = self.union_find.combine_operands(tagged_operands, ndim)
        if output_tags is None:
            if ndim == 4 and all(operand is not call.outputs[0] for operand in operands):
                self.bias_sources[call.outputs[0]] = [
                    operand
                    for operand in operands
                    if operand.ndim == 4 and operand.shape[1] == call.outputs[0].shape[1]
                ]
            return None
        for operand in operands:
            # A constant that is sized by these units, such as T5's zero position bias, couples all layers that use it.
            is_untagged = operand.ndim == ndim and self.get_tags(operand) is None
            if is_untagged and output_tags.numel() > 1 and _is_broadcastable(output_tags.shape, operand.shape):
                self.set_tags(operand, output_tags)
        return output_tags

    def _expand_tags(self, tensor: Tensor) -> Tensor:
        """Return one unit ID for each element of `tensor`, which is `FIXED_UNIT` if the tensor has no tags."""
        tags = self.get_tags(tensor)
        return (torch.tensor(FIXED_UNIT, dtype=torch.int32) if tags is None else tags).expand(tensor.shape).contiguous()

    def _propagate_rearrangement(self, call: OperationCall) -> list[Tensor] | None:
        """Apply the operation to the tags, which rearranges them in the same way as the elements."""
        if self.get_tags(call.first_argument) is None:
            return None
        args = [_move_to_cpu(value) for value in call.args[1:]]
        kwargs = {name: _move_to_cpu(value) for name, value in call.kwargs.items() if name != "input"}
        output_tags = call.function(self._expand_tags(call.first_argument), *args, **kwargs)
        return [compact_tags(tags) for tags in ([output_tags] if isinstance(output_tags, Tensor) else output_tags)]

    def _propagate_concatenation(self, call: OperationCall) -> Tensor | None:
        operands = [operand for operand in call.get_argument(0, "tensors") if operand.numel()]
        axis = call.get_argument(1, "dim", call.kwargs.get("axis", 0))
        tagged_operands = [
            (compact_tags(self.union_find.find_roots(tags)), operand.shape)
            for operand in operands
            if (tags := self.get_tags(operand)) is not None
        ]
        if not tagged_operands:
            return None
        if call.name == "stack":
            return compact_tags(torch.stack([self._expand_tags(operand) for operand in operands], axis))
        # Concatenation along an axis other than the unit axis appends positions of the same units.
        if all(tags.shape[axis] == 1 and tags.numel() > 1 for tags, _ in tagged_operands):
            return self.union_find.combine_operands(tagged_operands, call.outputs[0].ndim)
        return compact_tags(torch.cat([self._expand_tags(operand) for operand in operands], axis))

    def _merge_along_axes(self, tensor: Tensor, axes: int | Sequence[int] | None) -> Tensor | None:
        """Merge the units of `tensor` along `axes`, or along all axes if `axes` is None, and return its tags."""
        if (tags := self.get_tags(tensor)) is None:
            return None
        if axes is None:
            axes = range(tags.ndim)
        return self.union_find.merge_along_axes(tags, [axes] if isinstance(axes, int) else axes)

    def _propagate_reduction(self, call: OperationCall) -> Tensor | None:
        axes = call.get_argument(1, "dim", call.kwargs.get("axis"))
        if isinstance(axes, Tensor):  # With two tensors, `max` and `min` are elementwise.
            return self._propagate_elementwise(call)
        tags = self._merge_along_axes(call.first_argument, None if isinstance(axes, bool) else axes)
        if tags is None or call.outputs[0].ndim == tags.ndim:
            return tags
        return tags.squeeze(axes) if call.outputs[0].ndim else tags.reshape(())

    def _propagate_softmax(self, call: OperationCall) -> Tensor | None:
        return self._merge_along_axes(call.first_argument, call.get_argument(1, "dim"))

    def _propagate_vector_norm(self, call: OperationCall) -> Tensor | None:
        return self._merge_along_axes(call.first_argument, call.get_argument(2, "dim", 1))

    def _propagate_layer_norm(self, call: OperationCall) -> Tensor | None:
        for weight in call.input_tensors[1:]:
            self.union_find.mark_fixed(self.get_tags(weight), "it scales a normalization layer")
        return self._merge_along_axes(call.first_argument, range(-len(call.get_argument(1, "normalized_shape")), 0))

    def _propagate_spatial(self, call: OperationCall) -> Tensor | None:
        """Propagate through pooling, resizing or padding, which couple units only along the axes that they act on."""
        if (tags := self.get_tags(call.first_argument)) is None:
            return None
        input_shape, output_shape = call.first_argument.shape, call.outputs[0].shape
        resized_axes = {axis for axis in range(len(input_shape)) if input_shape[axis] != output_shape[axis]}
        merged_axes = resized_axes if call.name == "pad" else resized_axes | set(range(2, len(input_shape)))
        return self.union_find.merge_along_axes(tags, merged_axes)

    def _propagate_per_channel(self, call: OperationCall) -> Tensor | None:
        """Propagate through a batch, instance or group norm or a PReLU, whose parameters have one entry per channel."""
        unit_ids = self.resolve_channel_units(call.first_argument, 1)
        if unit_ids is not None and call.name == "group_norm":
            self.union_find.merge_along_axes(unit_ids.reshape(call.get_argument(1, "num_groups"), -1), [1])
        for vector in call.input_tensors[1:]:
            if unit_ids is None:
                self.union_find.mark_fixed(self.get_tags(vector), "it scales the model's input")
            elif vector.numel() > 1 and (tags := self.get_tags(vector)) is not None:
                self.union_find.merge_units(unit_ids, tags)
        return None if unit_ids is None else align_tags(unit_ids, 1, call.first_argument.ndim)

    def _combine_heads(self, operands: Sequence[Tensor], output: Tensor) -> Tensor | None:
        """Return the tags of a batched matrix product, in which only the leading axes (the heads) are separable."""
        tagged_operands = []
        for operand in operands:
            if (tags := self._merge_along_axes(operand, [-2, -1])) is None:
                continue
            shape = list(operand.shape)
            # In grouped-query attention, several query heads share one key head and one value head.
            if operand.ndim > 2 and 1 < tags.shape[-3] < output.shape[-3]:
                tags = tags.repeat_interleave(output.shape[-3] // tags.shape[-3], -3)
                shape[-3] = output.shape[-3]
            tagged_operands.append((tags, shape))
        return self.union_find.combine_operands(tagged_operands, output.ndim)

    def _propagate_matmul(self, call: OperationCall) -> Tensor | None:
        (left, right), output = call.input_tensors[:2], call.outputs[0]
        if min(left.ndim, right.ndim) < 2:
            raise UnsupportedOperationError(call.name)
        if self.get_tags(left) is None:  # An adjacency or mask matrix combines rows and does not couple units.
            tags = self._merge_along_axes(right, [-2])
            tags = None if tags is None else tags[(None,) * (output.ndim - tags.ndim)]
        else:
            tags = self._combine_heads([left, right], output)
        if tags is not None:
            self.unit_dependent_flops.append((count_product_flops(left, right, output), tags))
        return tags

    def _propagate_attention(self, call: OperationCall) -> Tensor | None:
        query, key, value = (call.get_argument(index, name) for index, name in enumerate(("query", "key", "value")))
        mask = call.get_argument(3, "attn_mask")
        tags = self._combine_heads([query, key, value, *([] if mask is None else [mask])], call.outputs[0])
        if tags is not None:
            self.unit_dependent_flops.append((count_attention_flops(query.shape, key.shape, value.shape), tags))
            has_same_rank = mask is not None and mask.ndim == tags.ndim
            if has_same_rank and tags.numel() > 1 and _is_broadcastable(tags.shape, mask.shape):
                # T5 merges its shared zero position bias with the padding mask anew in each layer.
                for tensor in (mask, *self.bias_sources.get(mask, ())):
                    if tensor is mask or (
                        self.get_tags(tensor) is None and _is_broadcastable(tags.shape, tensor.shape)
                    ):
                        self.set_tags(tensor, tags)
        return tags


def _is_broadcastable(shape: Sequence[int], target_shape: Sequence[int]) -> bool:
    """Return whether `shape` broadcasts to `target_shape`, which has the same rank."""
    return all(size in (1, target_size) for size, target_size in zip(shape, target_shape, strict=True))


def _move_to_cpu(value: Any) -> Any:
    if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
        return tuple(map(_move_to_cpu, value))
    return value.cpu() if isinstance(value, Tensor) else value


_RULES_BY_CATEGORY: dict[Category | None, Callable[[PropagationRules, OperationCall], Tensor | list[Tensor] | None]] = {
    Category.COPY: PropagationRules._propagate_unary,
    Category.CAST: PropagationRules._propagate_unary,
    Category.DROPOUT: PropagationRules._propagate_unary,
    Category.UNARY: PropagationRules._propagate_unary,
    Category.ADD: PropagationRules._propagate_elementwise,
    Category.ELEMENTWISE: PropagationRules._propagate_elementwise,
    Category.RESHAPE: PropagationRules._propagate_rearrangement,
    Category.TRANSPOSE: PropagationRules._propagate_rearrangement,
    Category.INDEX: PropagationRules._propagate_rearrangement,
    Category.SELECT: PropagationRules._propagate_rearrangement,
    Category.GATHER: PropagationRules._propagate_rearrangement,
    Category.REARRANGE: PropagationRules._propagate_rearrangement,
    Category.STACK: PropagationRules._propagate_concatenation,
    Category.CONCATENATE: PropagationRules._propagate_concatenation,
    Category.REDUCTION: PropagationRules._propagate_reduction,
    Category.SOFTMAX: PropagationRules._propagate_softmax,
    Category.VECTOR_NORM: PropagationRules._propagate_vector_norm,
    Category.LAYER_NORM: PropagationRules._propagate_layer_norm,
    Category.CHANNEL_NORM: PropagationRules._propagate_per_channel,
    Category.PRELU: PropagationRules._propagate_per_channel,
    Category.RESAMPLE: PropagationRules._propagate_spatial,
    Category.PAD: PropagationRules._propagate_spatial,
    Category.MATMUL: PropagationRules._propagate_matmul,
    Category.ATTENTION: PropagationRules._propagate_attention,
    Category.FACTORY: lambda rules, call: None,
}
