"""The table of torch operations, with the category of each operation and the tracers that recognize it.

The tracers do not all recognize the same operations. For an operation that its rows do not list, each has a default:

- `AXIS_ROLES` assumes that the operation broadcasts its operands and moves no axis.
- `COUPLED_UNITS` marks the units of the operands as fixed, so that they are never pruned.
- `STRUCTURE` passes a layer's output through the operation if it preserves the element count.
- `SYMBOLIC` assumes that the operation changes its input and applies no weight matrix.

Names are those of `get_operation_name`, so `add`, `add_` and `__add__` share a row. The exception is `SYMBOLIC`, which
keeps the underscores and therefore recognizes no in-place variant.
"""

import re
from collections.abc import Callable
from enum import StrEnum, auto
from functools import cache
from typing import Any


class Tracer(StrEnum):
    """A tracer that reads the table, named after its module."""

    AXIS_ROLES = auto()
    COUPLED_UNITS = auto()
    STRUCTURE = auto()
    SYMBOLIC = auto()


class Category(StrEnum):
    """A class of operations that treat the axes and the elements of their operands in the same way."""

    #: Returns the values of its first argument.
    COPY = auto()
    #: A copy that may read its dtype and device, but no values, from a second tensor.
    CAST = auto()
    DROPOUT = auto()
    RESHAPE = auto()
    TRANSPOSE = auto()
    INDEX = auto()
    #: Removes one axis by indexing it.
    SELECT = auto()
    GATHER = auto()
    #: Any other operation that only slices, repeats or reorders the elements of its first argument.
    REARRANGE = auto()
    APPEND_AXIS = auto()
    STACK = auto()
    CONCATENATE = auto()
    #: Computes each element from the same element of its first argument.
    UNARY = auto()
    ADD = auto()
    #: Any other operation that computes each element from the same element of its broadcast operands.
    ELEMENTWISE = auto()
    REDUCTION = auto()
    SOFTMAX = auto()
    VECTOR_NORM = auto()
    #: Normalizes with statistics and parameters along axis 1.
    CHANNEL_NORM = auto()
    LAYER_NORM = auto()
    PRELU = auto()
    #: Pools or resizes the axes after the channel axis.
    RESAMPLE = auto()
    PAD = auto()
    MATMUL = auto()
    #: Adds a matrix product to its first argument.
    BIASED_MATMUL = auto()
    EINSUM = auto()
    ATTENTION = auto()
    LINEAR = auto()
    EMBEDDING = auto()
    CONVOLUTION = auto()
    MULTI_HEAD_ATTENTION = auto()
    RECURRENT = auto()
    RECURRENT_CELL = auto()
    PACK_SEQUENCE = auto()
    UNPACK_SEQUENCE = auto()
    #: Creates a tensor that does not depend on the values of its template tensor.
    FACTORY = auto()
    #: Creates a tensor from data outside torch, which may derive from the model's inputs.
    FROM_DATA = auto()
    SIZE_QUERY = auto()


_AXES, _UNITS, _STRUCTURE, _SYMBOLIC = Tracer.AXIS_ROLES, Tracer.COUPLED_UNITS, Tracer.STRUCTURE, Tracer.SYMBOLIC

#: Each row holds a category, the tracers that recognize it, and whitespace-separated regular expressions for the
#: operation names. A category has several rows where the tracers differ.
OPERATION_TABLE: tuple[tuple[Category, set[Tracer], str], ...] = (
    (Category.COPY, {_AXES, _UNITS, _SYMBOLIC}, "clone contiguous float"),
    (Category.COPY, {_AXES, _UNITS}, "bfloat16 data detach double half type"),
    (Category.COPY, {_UNITS}, "cpu cuda"),
    (Category.CAST, {_AXES, _UNITS, _SYMBOLIC}, "to type_as"),
    (Category.DROPOUT, {_AXES, _UNITS, _SYMBOLIC}, "alpha_dropout dropout dropout1d dropout2d dropout3d"),
    (Category.DROPOUT, {_AXES, _SYMBOLIC}, "feature_alpha_dropout"),
    (Category.DROPOUT, {_AXES}, ".*dropout.*"),
    (Category.RESHAPE, {_AXES, _UNITS, _SYMBOLIC}, "flatten reshape squeeze view"),
    (Category.RESHAPE, {_AXES, _UNITS}, "reshape_as unflatten unsqueeze view_as"),
    (Category.TRANSPOSE, {_AXES, _UNITS}, "T mT movedim permute swapaxes t transpose"),
    (Category.TRANSPOSE, {_AXES}, "moveaxis swapdims"),
    (Category.INDEX, {_AXES, _UNITS}, "getitem"),
    (Category.SELECT, {_AXES, _UNITS}, "select unbind"),
    (Category.GATHER, {_AXES, _UNITS}, "gather index_select"),
    (Category.GATHER, {_AXES}, "take_along_dim"),
    (
        Category.REARRANGE,
        {_UNITS},
        """chunk expand expand_as flip narrow pixel_shuffle repeat repeat_interleave roll split split_with_sizes
        tensor_split""",
    ),
    (Category.APPEND_AXIS, {_AXES}, "one_hot unfold"),
    (Category.STACK, {_AXES, _UNITS}, "stack"),
    (Category.CONCATENATE, {_UNITS}, "cat concat concatenate"),
    (
        Category.UNARY,
        {_UNITS},
        """abs celu cos elu erf exp gelu hardsigmoid hardswish hardtanh leaky_relu log log1p log_sigmoid mish nan_to_num
        neg reciprocal relu relu6 rrelu rsqrt selu sigmoid silu sin softplus softsign sqrt square tanh threshold""",
    ),
    (Category.ADD, {_UNITS, _STRUCTURE, _SYMBOLIC}, "add"),
    (Category.ADD, {_UNITS, _STRUCTURE}, "iadd"),
    (Category.ADD, {_UNITS}, "radd"),
    (
        Category.ELEMENTWISE,
        {_UNITS},
        """addcmul clamp clamp_max clamp_min clip div eq ge gt imul isinf isnan isub itruediv le lerp lt masked_fill
        maximum minimum mul ne pow rdiv rmul rpow rsub rtruediv sub true_divide truediv where""",
    ),
    (Category.REDUCTION, {_AXES, _UNITS}, "amax amin logsumexp max mean min std sum var"),
    (Category.REDUCTION, {_AXES}, "median norm prod"),
    (Category.SOFTMAX, {_UNITS}, "log_softmax softmax"),
    (Category.VECTOR_NORM, {_UNITS}, "normalize"),
    (Category.CHANNEL_NORM, {_AXES, _UNITS, _STRUCTURE}, "batch_norm"),
    (Category.CHANNEL_NORM, {_AXES, _UNITS}, "group_norm instance_norm"),
    (Category.LAYER_NORM, {_AXES, _UNITS}, "layer_norm rms_norm"),
    (Category.PRELU, {_UNITS}, "prelu"),
    (Category.RESAMPLE, {_UNITS}, "interpolate (?!.*unpool).*pool.*"),
    (Category.PAD, {_UNITS}, "pad"),
    (Category.MATMUL, {_AXES, _UNITS, _SYMBOLIC}, "matmul mm"),
    (Category.MATMUL, {_AXES, _UNITS}, "bmm sparse_mm"),
    (Category.MATMUL, {_AXES}, "spmm"),
    (Category.BIASED_MATMUL, {_AXES, _UNITS, _SYMBOLIC}, "addmm"),
    (Category.BIASED_MATMUL, {_AXES}, "baddbmm"),
    (Category.EINSUM, {_AXES, _SYMBOLIC}, "einsum"),
    (Category.ATTENTION, {_UNITS}, "scaled_dot_product_attention"),
    (Category.LINEAR, {_AXES, _UNITS, _SYMBOLIC}, "linear"),
    (Category.LINEAR, {_AXES}, "bilinear"),
    (Category.EMBEDDING, {_AXES, _UNITS}, "embedding"),
    (Category.EMBEDDING, {_AXES}, "embedding_bag"),
    (Category.CONVOLUTION, {_AXES, _UNITS}, "conv1d conv2d conv3d"),
    (Category.CONVOLUTION, {_AXES}, "conv_transpose1d conv_transpose2d conv_transpose3d"),
    (Category.MULTI_HEAD_ATTENTION, {_AXES}, "multi_head_attention_forward"),
    (Category.RECURRENT, {_AXES}, "gru lstm rnn_relu rnn_tanh"),
    (Category.RECURRENT_CELL, {_AXES}, "gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell"),
    (Category.PACK_SEQUENCE, {_AXES}, "pack_padded_sequence"),
    (Category.UNPACK_SEQUENCE, {_AXES}, "pad_packed_sequence"),
    (Category.FACTORY, {_AXES, _UNITS}, "new_empty new_full new_ones new_tensor new_zeros"),
    (Category.FACTORY, {_AXES}, "new_.*"),
    (Category.FACTORY, {_UNITS}, "empty_like full_like ones_like zeros_like"),
    (Category.FROM_DATA, {_AXES}, "as_tensor tensor"),
    (Category.SIZE_QUERY, {_SYMBOLIC}, "dim ndim numel shape size"),
)

#: The dropout functions that head detection recognizes. Hooks look names up here inside compiled code, where a call of
#: the cached `classify_operation` would make TorchDynamo warn.
DROPOUT_FUNCTION_NAMES = tuple(
    name
    for category, tracers, names in OPERATION_TABLE
    if category is Category.DROPOUT and _SYMBOLIC in tracers
    for name in names.split()
)
#: The categories whose result holds exactly the values of the first argument. For dropout this requires eval mode.
VALUE_PRESERVING_CATEGORIES = frozenset(
    {Category.COPY, Category.CAST, Category.DROPOUT, Category.RESHAPE, Category.TRANSPOSE}
)
#: The categories that multiply two operands, of which one may be a weight.
PRODUCT_CATEGORIES = frozenset({Category.MATMUL, Category.BIASED_MATMUL, Category.EINSUM})
#: The categories that always apply weights.
LAYER_CATEGORIES = frozenset(
    {
        Category.LINEAR,
        Category.EMBEDDING,
        Category.CONVOLUTION,
        Category.MULTI_HEAD_ATTENTION,
        Category.RECURRENT,
        Category.RECURRENT_CELL,
    }
)


def get_operation_name(function: Callable[..., Any], *, strip_underscores: bool = True) -> str:
    """Return the name under which the table lists the torch function, method or property getter `function`."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":  # The getter of a property, such as `Tensor.T`, is bound to the descriptor that has the name.
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    return name.strip("_") if strip_underscores else name


@cache
def classify_operation(name: str, tracer: Tracer) -> Category | None:
    """Return the category of the operation `name`, or None if `tracer` does not recognize it."""
    for category, tracers, patterns in OPERATION_TABLE:
        if tracer in tracers and re.fullmatch("|".join(patterns.split()), name):
            return category
    return None


def get_convolution_channel_axis(name: str) -> int:
    """Return the channel axis of the convolution `name`, such as "conv2d", as a negative index."""
    spatial_rank = int(name[-2])
    return -spatial_rank - 1
