"""Count the FLOPs of a forward pass by layer, including the fused operations that torch's counter omits.

Matrix products, convolutions and attention count 2 FLOPs per multiply-accumulate. Elementwise operations,
normalizations and lookups are not counted.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from unalike.tracing.interceptor import (
    OperationCall,
    OperationInterceptor,
    RunnableBatch,
    register_input_hook,
    register_output_hook,
    remove_hooks_on_exit,
)

_SPARSE_PRODUCT_NAMES = frozenset({"addmm", "bmm", "matmul", "mm", "sparse_addmm", "sparse_mm", "spmm"})


def count_attention_flops(
    query_shape: Sequence[int], key_shape: Sequence[int], value_shape: Sequence[int], *_: Any, **__: Any
) -> int:
    """Return the FLOPs of the two matrix products of scaled dot-product attention, for every query-key pair."""
    return 2 * math.prod(query_shape[:-1]) * key_shape[-2] * (query_shape[-1] + value_shape[-1])


def count_product_flops(left: Tensor, right: Tensor, output: Tensor) -> int:
    """Return the FLOPs of `output = left @ right`. Only the stored elements of a sparse operand count."""
    density = math.prod(
        operand._nnz() / max(1, operand.numel()) for operand in (left, right) if operand.layout != torch.strided
    )
    return round(2 * output.numel() * left.shape[-1] * density)


def _count_recurrent_flops(call: OperationCall) -> int:
    """Count a stack of recurrent layers, which applies each weight matrix once to every padded or packed row."""
    is_packed = isinstance(call.args[1], Tensor) and not call.args[1].is_floating_point()
    weights = call.args[3 if is_packed else 2]
    return 2 * math.prod(call.args[0].shape[:-1]) * sum(weight.numel() for weight in weights if weight.ndim == 2)


def _count_grouped_product_flops(call: OperationCall) -> int:
    """Count a grouped matrix product, in which each row, column or inner index belongs to one expert."""
    left, right = call.input_tensors[:2]
    if left.ndim == right.ndim == 2:  # The groups partition the inner axis, and each has its own output matrix.
        return 2 * left.numel() * right.shape[-1]
    return count_product_flops(left, right, call.outputs[0])


def _count_bilinear_flops(call: OperationCall) -> int:
    """Count the product of the first input with each output's matrix, and its dot product with the second input."""
    _, first_width, second_width = call.get_argument(2, "weight").shape
    return 2 * call.outputs[0].numel() * (first_width + 1) * second_width


def _count_row_product_flops(call: OperationCall) -> int:
    """Count an operation that reduces one row of its first operand for each output element."""
    return 2 * call.outputs[0].numel() * call.input_tensors[0].shape[-1]


def _count_accumulated_product_flops(call: OperationCall) -> int:
    """Count an operation that adds the product of its second and third operands to its first."""
    left, right = call.input_tensors[1:3]
    return 2 * left.numel() * (right.shape[-1] if right.ndim > 1 else 1)


#: Formulas by operation name. They replace the counts of the kernels that the operation dispatches to, which depend on
#: the device: an LSTM, for example, is one opaque kernel with oneDNN or cuDNN, and matrix products elsewhere.
_FORMULAS_BY_OPERATION: dict[str, Callable[[OperationCall], int]] = {
    **dict.fromkeys(("gru", "lstm", "rnn_relu", "rnn_tanh"), _count_recurrent_flops),
    **dict.fromkeys(("grouped_mm", "grouped_mm_fallback", "scaled_grouped_mm"), _count_grouped_product_flops),
    **dict.fromkeys(("cdist", "int_mm", "linear_dynamic", "linear_dynamic_fp16"), _count_row_product_flops),
    **dict.fromkeys(("addbmm", "addmm", "addmv", "baddbmm"), _count_accumulated_product_flops),
    "bilinear": _count_bilinear_flops,
    "conv_tbc": lambda call: 2 * call.outputs[0].numel() * math.prod(call.input_tensors[1].shape[:2]),
    "deform_conv2d": lambda call: 2 * call.outputs[0].numel() * math.prod(call.input_tensors[1].shape[1:]),
}
#: Formulas for the kernels that `matmul`, `einsum` and attention dispatch to, and that torch's counter lacks.
_FORMULAS_BY_KERNEL: dict[Any, Callable[..., int]] = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: count_attention_flops,
    torch.ops.aten.mv: lambda matrix_shape, *_, **__: 2 * math.prod(matrix_shape),
    torch.ops.aten.dot: lambda vector_shape, *_, **__: 2 * math.prod(vector_shape),
}


def _apply_formula(call: OperationCall) -> int | None:
    """Return the FLOPs of `call`, or None if the counts of its kernels are correct."""
    operands = call.input_tensors
    if call.name in _SPARSE_PRODUCT_NAMES and any(operand.layout != torch.strided for operand in operands):
        return count_product_flops(operands[-2], operands[-1], call.outputs[0])
    formula = _FORMULAS_BY_OPERATION.get(call.name)
    return None if formula is None else formula(call)


class _LayerFlopCounter:
    """Attributes the FLOPs that `kernel_counter` accumulates to the modules of `model`."""

    def __init__(self, model: nn.Module, kernel_counter: FlopCounterMode) -> None:
        self.kernel_counter, self.attributed_flops = kernel_counter, 0
        self.flops_by_layer: Counter[str] = Counter()
        self.module_stack = [""]
        self.owners_by_weight_id: dict[int, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.ndim > 1:
                self.owners_by_weight_id.setdefault(id(parameter), []).append(name.rpartition(".")[0])

    def attribute_flops(self, layer_name: str, formula_flops: int | None = None) -> None:
        """Add the FLOPs of the kernels since the previous call to `layer_name`, or `formula_flops` instead."""
        total_flops = self.kernel_counter.get_total_flops()
        self.flops_by_layer[layer_name] += (
            total_flops - self.attributed_flops if formula_flops is None else formula_flops
        )
        self.attributed_flops = total_flops

    def record_call(self, call: OperationCall) -> None:
        """Attribute `call` to the running module or, if it applies only other modules' weights, to their owner."""
        owner_names = [
            name
            for tensor in call.input_tensors
            for name in self.owners_by_weight_id.get(id(tensor if tensor._base is None else tensor._base), ())
        ]
        running_name = self.module_stack[-1]
        layer_name = owner_names[0] if owner_names and running_name not in owner_names else running_name
        self.attribute_flops(layer_name, _apply_formula(call))

    def enter_module(self, name: str, _: Any) -> None:
        self.module_stack.append(name)

    def exit_module(self, *_: Any) -> None:
        self.attribute_flops(self.module_stack.pop())


def count_layer_flops(model: nn.Module, batch: RunnableBatch) -> dict[str, int]:
    """Return the FLOPs of each module of `model` on `batch`, excluding those of its submodules.

    A module that runs without a counted operation has 0 FLOPs, and one that does not run is absent. The interceptor
    disables the fused paths of `nn.MultiheadAttention` and `nn.TransformerEncoder`, so their products are counted.
    """
    kernel_counter = FlopCounterMode(display=False, custom_mapping=_FORMULAS_BY_KERNEL)
    counter = _LayerFlopCounter(model, kernel_counter)
    handles = []
    for name, module in model.named_modules():
        handles.append(register_input_hook(module, partial(counter.enter_module, name)))
        handles.append(register_output_hook(module, counter.exit_module))
    with remove_hooks_on_exit(handles), torch.no_grad(), kernel_counter, OperationInterceptor(counter.record_call):
        batch.run_model(model)
    counter.attribute_flops("")
    return dict(counter.flops_by_layer)
