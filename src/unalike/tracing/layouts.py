"""Represent the role of each tensor axis, and infer the roles after an operation.

A layout is a tuple of axes, and an axis is a tuple of factors in row-major order: flattening (samples, positions)
yields one axis with two factors. An axis whose role cannot be inferred has the role `OTHER`. In every inference
function, `shape` is the shape of the operation's result.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from unalike.errors import InputError

SAMPLE, UNIT, OTHER = "sample", "unit", "other"
#: The role of sequence steps that are not attributed to a specific input. Callers may define additional roles.
STEP = "step"


class AxisFactor(NamedTuple):
    """One of the dimensions that were flattened into an axis."""

    role: str
    size: int


Axis = tuple[AxisFactor, ...]
Layout = tuple[Axis, ...]
Shape = Sequence[int]


def create_axis(role: str, size: int) -> Axis:
    """Return an axis that consists of a single factor."""
    return (AxisFactor(role, size),)


def create_unknown_layout(shape: Shape) -> Layout:
    """Return a layout in which every axis of `shape` has the role `OTHER`."""
    return tuple(create_axis(OTHER, size) for size in shape)


def get_axis_size(axis: Axis) -> int:
    """Return the product of the factor sizes of `axis`."""
    return math.prod(factor.size for factor in axis)


def has_role(axis: Axis, role: str) -> bool:
    """Return whether any factor of `axis` has `role`."""
    return any(factor.role == role for factor in axis)


def find_unit_axis(layout: Layout) -> int | None:
    """Return the index of the last axis that has only unit factors, else of the last that has any, else None."""
    candidates = [index for index, axis in enumerate(layout) if has_role(axis, UNIT)]
    unit_only_axes = [index for index in candidates if all(role == UNIT or size == 1 for role, size in layout[index])]
    if len(layout) > 3 and unit_only_axes == list(range(1, len(layout))):
        return 1  # A vector of units was reshaped into a feature map, whose channels are the units.
    return max(unit_only_axes or candidates, default=None)


def assign_unit_axis(layout: Layout, index: int) -> Layout:
    """Return a copy of `layout` in which the axis at `index` is the only unit axis."""
    axes = [tuple(AxisFactor(OTHER if role == UNIT else role, size) for role, size in axis) for axis in layout]
    axes[index] = create_axis(UNIT, get_axis_size(layout[index]))
    return tuple(axes)


def resize_axes(axes: Sequence[Axis | None], shape: Shape) -> Layout:
    """Return `axes` with the sizes of `shape`, where None denotes an unknown axis.

    A resized axis keeps its role if it has only one. A resized sample axis becomes `OTHER`, because its indices no
    longer correspond to the samples of the batch.
    """
    resized_axes = []
    for axis, size in zip(axes, shape, strict=True):
        if axis is None or get_axis_size(axis) != size:
            roles = {OTHER if factor.role == SAMPLE else factor.role for factor in axis or ()}
            axis = create_axis(roles.pop() if len(roles) == 1 else OTHER, size)
        resized_axes.append(axis)
    return tuple(resized_axes)


def broadcast_layouts(operands: Sequence[Layout], shape: Shape) -> Layout:
    """Return the layout after an operation that moves no axis, such as an addition, activation, pooling or `cat`."""
    broadcastable_layouts = [layout for layout in operands if len(layout) <= len(shape)]
    axes = []
    for index in range(-len(shape), 0):
        candidates = [
            layout[index]
            for layout in broadcastable_layouts
            if len(layout) >= -index and any(factor.role != OTHER for factor in layout[index])
        ]
        equal_size_axes = [axis for axis in candidates if get_axis_size(axis) == shape[index]]
        # A single unit that is broadcast along an axis, such as a gate, does not make that axis a unit axis.
        non_singleton_axes = [axis for axis in candidates if get_axis_size(axis) > 1]
        axes.append(next(iter(equal_size_axes + non_singleton_axes), None))
    return resize_axes(axes, shape)


def extend_layout(source: Layout, shape: Shape) -> Layout:
    """Return the layout after an operation that appends trailing axes, as an embedding does, or removes them."""
    return resize_axes([*source, *[None] * len(shape)][: len(shape)], shape)


def reshape_layout(source: Layout, shape: Shape) -> Layout:
    """Regroup the factors of `source`, in the same order, into the axes of `shape`."""
    factors = [factor for axis in source for factor in axis if factor != (OTHER, 1)]
    axes: list[Axis] = []
    for index, size in enumerate(shape):
        axis: list[AxisFactor] = []
        remaining_size = size
        while factors and (remaining_size > 1 or factors[0].size == 1):
            role, factor_size = factors[0]
            is_next_axis_singleton = tuple(shape[index + 1 : index + 2]) == (1,)
            if remaining_size == 1 and factor_size == 1 and (axis or size > 1) and is_next_axis_singleton:
                break  # This singleton factor belongs to the next axis.
            if remaining_size % factor_size == 0:
                axis.append(factors.pop(0))
                remaining_size //= factor_size
            elif factor_size % remaining_size == 0:
                role = OTHER if role == SAMPLE else role
                axis.append(AxisFactor(role, remaining_size))
                factors[0] = AxisFactor(role, factor_size // remaining_size)
                remaining_size = 1
            else:
                return (*axes, *create_unknown_layout(shape[index:]))
        axes.append(tuple(axis) or create_axis(OTHER, size))
    return tuple(axes)


def infer_layout_by_probing(
    source: Layout, function: Any, args: Any, kwargs: dict[str, Any], template: Tensor, shape: Shape
) -> Layout:
    """Return the layout after the transposition or reduction `function(tensor, *args, **kwargs)`.

    The function is called on a probe tensor with the dtype of `template`. Axis i of the probe has size i + 2, so each
    size in the result identifies an axis of `source`.
    """
    probe_result = function(template.new_ones((), device="cpu").expand(*range(2, len(source) + 2)), *args, **kwargs)
    probe_shape = (probe_result if isinstance(probe_result, Tensor) else probe_result[0]).shape
    return resize_axes([source[size - 2] if size > 1 else None for size in probe_shape], shape)


def infer_indexing_layout(source: Layout, index: Any, shape: Shape) -> Layout:
    """Return the layout of `tensor[index]` for a tensor with the layout `source`."""

    def count_indexed_axes(indexer: Any) -> int:
        if indexer is None or indexer is Ellipsis:
            return 0
        return indexer.ndim if str(getattr(indexer, "dtype", "")).endswith("bool") else 1

    indexers = list(index) if isinstance(index, tuple) else [index]
    ellipsis_axis_count = len(source) - sum(map(count_indexed_axes, indexers))
    remaining_axes = list(source)
    axes: list[Axis | None] = []
    advanced_index_positions = set()
    for indexer in indexers:
        axis_count = ellipsis_axis_count if indexer is Ellipsis else count_indexed_axes(indexer)
        indexed_axes = [remaining_axes.pop(0) for _ in range(axis_count)]
        if indexer is None:
            axes.append(None)
        elif indexer is Ellipsis or isinstance(indexer, slice):
            axes += indexed_axes
        elif isinstance(indexer, list | tuple) or getattr(indexer, "ndim", 0) > 0:
            advanced_index_positions.add(len(axes))
    axes += remaining_axes
    # The axes of adjacent advanced indices replace the indexed axes. Those of separated ones move to the front.
    insertion_index = advanced_index_positions.pop() if len(advanced_index_positions) == 1 else 0
    axes[insertion_index:insertion_index] = [None] * (len(shape) - len(axes))
    return resize_axes(axes, shape)


def infer_matmul_layout(left: Layout, right: Layout, shape: Shape) -> Layout:
    """Return the layout of the matrix product of operands with the layouts `left` and `right`."""
    if len(left) < 2 or len(right) < 2:
        return extend_layout(left, shape)
    return (*broadcast_layouts([left[:-2], right[:-2]], shape[:-2]), left[-2], right[-1])


def infer_einsum_layout(equation: str, operands: Sequence[Layout], shape: Shape) -> Layout:
    """Return the layout of `einsum(equation, ...)` for operands with the layouts `operands`."""

    def expand_subscripts(term: str, ndim: int) -> list[str]:
        prefix, _, suffix = term.partition("...")
        return [*prefix, *map(str, range(len(prefix) + len(suffix) - ndim, 0)), *suffix]

    input_terms, output_term = equation.replace(" ", "").split("->")
    layouts_by_subscript: dict[str, list[Layout]] = {}
    for term, layout in zip(input_terms.split(","), operands, strict=True):
        for subscript, axis in zip(expand_subscripts(term, len(layout)), layout, strict=True):
            layouts_by_subscript.setdefault(subscript, []).append((axis,))
    return tuple(
        broadcast_layouts(layouts_by_subscript[subscript], [size])[0]
        for subscript, size in zip(expand_subscripts(output_term, len(shape)), shape, strict=True)
    )


def resolve_unit_axis(features: Tensor, unit_dim: int | None) -> int:
    """Return `unit_dim` as a non-negative axis index of `features`.

    If `unit_dim` is None, return the channel axis of a feature map (4 or more axes), and otherwise the last axis.
    """
    ndim = features.ndim
    if ndim < 2:
        raise InputError(f"features must have a sample axis and a unit axis, got shape {tuple(features.shape)}.")
    if unit_dim is not None:
        if not -ndim <= unit_dim < ndim:
            raise InputError(f"unit_dim={unit_dim} is out of range for shape {tuple(features.shape)}.")
        return unit_dim % ndim
    return 1 if ndim > 3 else ndim - 1
