"""A 512-bit SIMD vector type for numba, with float32 or float64 lanes.

LLVM splits a vector into the registers that the processor has. Explicit vectors keep short and odd-sized loops at full
speed, where the auto-vectorizer emits scalar remainder loops, and they compile much faster.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, overload, register_model

_VECTOR_BITS = 512
# This flag allows fused multiply-add. Operations are not reordered, and NaN still propagates.
_FASTMATH_FLAGS = ("contract",)


class SimdVectorType(types.Type):
    """The numba type of one vector with elements of `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lane_count = _VECTOR_BITS // dtype.bitwidth
        super().__init__(f"SimdVector({dtype})")


@register_model(SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


def _emit_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data_pointer = context.make_array(array_type)(context, builder, array).data
    llvm_type = context.get_value_type(SimdVectorType(array_type.dtype))
    return builder.bitcast(builder.gep(data_pointer, [offset]), llvm_type.as_pointer())


def _emit_shuffle(builder: Any, vector: Any, lane_indices: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(lane_indices))(lane_indices))


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: SimdVectorType) -> Any:
    if value_type == vector_type:
        return value
    scalar = context.cast(builder, value, value_type, vector_type.dtype)
    vector = builder.insert_element(context.get_value_type(vector_type)(None), scalar, ir.IntType(32)(0))
    return _emit_shuffle(builder, vector, [0] * vector_type.lane_count)


@intrinsic
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """Load the vector that starts `offset` elements into the contiguous `array`, without a bounds check."""

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, array, *args), align=4)

    return SimdVectorType(array.dtype)(array, types.intp), emit_ir


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` at `offset` elements into the contiguous `array`, without a bounds check."""

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _emit_vector_pointer(context, builder, array, *args[:2]), align=4)

    return types.void(array, types.intp, vector), emit_ir


@intrinsic
def transpose_tile(
    _: Any, source: Any, source_offset: Any, source_stride: Any, target: Any, target_offset: Any, target_stride: Any
) -> Any:
    """Copy the transpose of a square tile, one vector wide, to `target`. Offsets and strides are in elements."""
    lane_count = SimdVectorType(source.dtype).lane_count
    half_count = lane_count // 2
    interleave_orders = [
        [lane + operand_offset for lane in range(start, start + half_count) for operand_offset in (0, lane_count)]
        for start in (0, half_count)
    ]

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> None:
        def emit_row_pointers(array_type: Any, array: Any, start: Any, stride: Any) -> list[Any]:
            offsets = (builder.add(start, builder.mul(stride, stride.type(row))) for row in range(lane_count))
            return [_emit_vector_pointer(context, builder, array_type, array, offset) for offset in offsets]

        vectors = [builder.load(pointer, align=4) for pointer in emit_row_pointers(source, *args[:3])]
        masks = [ir.VectorType(ir.IntType(32), lane_count)(order) for order in interleave_orders]
        # Each interleaving round rotates the bits of an entry's (row, column) index by one, until the two are swapped.
        for _round in range(half_count.bit_length()):
            vectors = [
                builder.shuffle_vector(vectors[i], vectors[i + half_count], mask)
                for i in range(half_count)
                for mask in masks
            ]
        for vector, pointer in zip(vectors, emit_row_pointers(target, *args[3:]), strict=True):
            builder.store(vector, pointer, align=4)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit_ir


@intrinsic
def make_zero_vector(_: Any, array: Any) -> Any:
    """Return a vector of zeros with the element type of `array`."""
    vector_type = SimdVectorType(array.dtype)
    return vector_type(array), lambda context, *_: context.get_value_type(vector_type)(None)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", right, left), right, left)


def _make_lane_reduction(emit_operation: Any) -> Any:
    """Return an intrinsic that reduces a vector to a scalar by repeatedly combining its two halves."""

    @intrinsic
    def reduce_lanes(_: Any, vector: Any) -> Any:
        def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
            value, half_count = args[0], vector.lane_count // 2
            while half_count:
                low_lanes, high_lanes = list(range(half_count)), list(range(half_count, 2 * half_count))
                value = emit_operation(
                    builder, _emit_shuffle(builder, value, low_lanes), _emit_shuffle(builder, value, high_lanes)
                )
                half_count //= 2
            return builder.extract_element(value, ir.IntType(32)(0))

        return vector.dtype(vector), emit_ir

    return reduce_lanes


reduce_sum = _make_lane_reduction(lambda builder, left, right: builder.fadd(left, right))
reduce_max = _make_lane_reduction(_emit_maximum)


@intrinsic
def compute_maximum(_: Any, left: Any, right: Any) -> Any:
    """Return the lane-wise maximum of two vectors. A NaN in `right` is ignored."""
    return left(left, right), lambda _, builder, __, args: _emit_maximum(builder, *args)


@intrinsic
def apply_relu_mask(_: Any, activations: Any, vector: Any) -> Any:
    """Return `vector` with zeros in the lanes where `activations` <= 0."""

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        zero = args[0].type(None)
        return builder.select(builder.fcmp_ordered("<=", args[0], zero), zero, args[1])

    return vector(activations, vector), emit_ir


def _register_binary_operator(python_operator: Any, instruction: str) -> None:
    """Overload `python_operator` with the LLVM `instruction`, for a vector and either a vector or a scalar."""

    @intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> Any:
        def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
            right_vector = _emit_broadcast(context, builder, args[1], right, left)
            return getattr(builder, instruction)(args[0], right_vector, flags=_FASTMATH_FLAGS)

        return left(left, right), emit_ir

    @overload(python_operator)
    def select_implementation(left: Any, right: Any) -> Any:
        def apply_operator(left: Any, right: Any) -> Any:
            return apply_instruction(left, right)

        return apply_operator if isinstance(left, SimdVectorType) else None


_register_binary_operator(operator.add, "fadd")
_register_binary_operator(operator.sub, "fsub")
_register_binary_operator(operator.mul, "fmul")
_register_binary_operator(operator.truediv, "fdiv")

# A least-squares fit of 2^f on [-1/2, 1/2] at Chebyshev points that is exact at 0, with the highest power first.
_EXP2_COEFFICIENTS = (0.00132186725, 0.00967169794, 0.0555089295, 0.24022238, 0.693146856, 1.0)
# Adding this constant leaves the rounded exponent in the low bits of a float32.
_ROUNDING_BIAS = 1.5 * 2**23
# Results with a lower exponent are flushed to zero, because later products would be denormal and slow.
_MIN_EXPONENT = -60.0


@intrinsic
def compute_exp2(_: Any, vector: Any, scale: Any) -> Any:
    """Return 2^(vector * scale) with a relative error of 2e-7, for float32 lanes where vector * scale <= 0."""

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        x, scale_vector = args[0], _emit_broadcast(context, builder, args[1], scale, vector)
        integer_type = ir.VectorType(ir.IntType(32), vector.lane_count)

        def make_constant(value: float) -> Any:
            return x.type([value] * vector.lane_count)

        def emit_multiply_add(a: Any, b: Any, c: Any) -> Any:
            signature = ir.FunctionType(x.type, [x.type] * 3)
            return builder.call(get_or_insert_function(builder.module, signature, "llvm.fmuladd.v16f32"), [a, b, c])

        biased_exponent = emit_multiply_add(x, scale_vector, make_constant(_ROUNDING_BIAS))
        fraction = emit_multiply_add(x, scale_vector, builder.fsub(make_constant(_ROUNDING_BIAS), biased_exponent))
        value = make_constant(_EXP2_COEFFICIENTS[0])
        for coefficient in _EXP2_COEFFICIENTS[1:]:
            value = emit_multiply_add(value, fraction, make_constant(coefficient))
        exponent = builder.shl(builder.bitcast(biased_exponent, integer_type), integer_type([23] * vector.lane_count))
        value = builder.bitcast(builder.add(builder.bitcast(value, integer_type), exponent), x.type)
        is_in_range = builder.fcmp_ordered(">", biased_exponent, make_constant(_ROUNDING_BIAS + _MIN_EXPONENT))
        return builder.select(is_in_range, value, make_constant(0.0))

    return vector(vector, scale), emit_ir
