"""Treat dense layers and convolutions uniformly, as a weight matrix that maps input rows to output rows."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CONVOLUTION_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class ResidualConnection:
    """The residual addition that consumes a layer's output: sum = skip + scale * output + constant.

    Attributes:
        module_name: The name of a module that receives or returns the skip tensor before the layer runs.
        side: Whether the skip tensor is the "input" or the "output" of that module.
        axis: The unit axis of the skip tensor.
        scale: The per-unit factor between the layer and the addition, such as that of a batch norm or a layer scale.
    """

    module_name: str
    side: str
    axis: int
    scale: Tensor


@dataclass
class RefittableLayer:
    """A linear layer that runs once per forward pass, so that its weights can be refitted by regression."""

    name: str
    #: The running-mean buffer of the batch norm that follows. It absorbs the intercept if the layer has no bias.
    running_mean_name: str | None = None
    residual_connection: ResidualConnection | None = None


def has_transposed_weight(module: nn.Module) -> bool:
    """Return whether `module` is the `Conv1D` of GPT-2, a dense layer whose weight has shape (inputs, outputs)."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def find_linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the dense layers and ungrouped convolutions whose weight is an untied floating-point `nn.Parameter`."""
    owner_counts = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    layers_by_name = {}
    for name, module in model.named_modules():
        is_convolution = isinstance(module, CONVOLUTION_TYPES) and module.groups == 1
        if is_convolution or isinstance(module, nn.Linear) or has_transposed_weight(module):
            weight = dict(module.named_parameters(recurse=False)).get("weight")
            if type(weight) is nn.Parameter and weight.is_floating_point() and owner_counts[id(weight)] == 1:
                layers_by_name[name] = module
    return layers_by_name


def get_weight_matrix(module: Any) -> Tensor:
    """Return the weight of `module` with shape (outputs, columns).

    A convolution has one column for each pair of an input channel and a kernel position.
    """
    weight = module.weight.detach()
    return weight.T if has_transposed_weight(module) else weight.flatten(1)


def replace_tensor(model: nn.Module, name: str, values: Tensor) -> None:
    """Replace the parameter or buffer `name` of `model` by `values`, cast to the same device and dtype.

    The previous tensor is not modified, because another model may share it.
    """
    module_name, _, attribute_name = name.rpartition(".")
    module = model.get_submodule(module_name)
    old_tensor = getattr(module, attribute_name)
    values = values.detach().to(old_tensor.device, old_tensor.dtype).contiguous()
    is_parameter = isinstance(old_tensor, nn.Parameter)
    setattr(module, attribute_name, nn.Parameter(values, old_tensor.requires_grad) if is_parameter else values)


def set_weight_matrix(module: Any, values: Tensor) -> None:
    """Replace the weight of `module` by `values`, which has the shape that `get_weight_matrix` returns."""
    replace_tensor(module, "weight", values.T if has_transposed_weight(module) else values.reshape(module.weight.shape))


def get_layer_unit_axis(module: nn.Module) -> int:
    """Return the unit axis of the input and the output of `module`, as a negative index."""
    return -1 - len(module.kernel_size) if isinstance(module, CONVOLUTION_TYPES) else -1


def extract_rows(tensor: Tensor, axis: int, row_indices: Tensor | None = None) -> Tensor:
    """Return `tensor` as a (rows, units) matrix in at least float32, where `axis` is its unit axis.

    If `row_indices` is not None, return only those rows.
    """
    units_last_tensor = tensor.movedim(axis, -1)
    if row_indices is None or units_last_tensor.ndim == 1:
        rows = units_last_tensor.reshape(-1, units_last_tensor.shape[-1])
    else:
        rows = units_last_tensor[torch.unravel_index(row_indices, units_last_tensor.shape[:-1])]
    return rows.to(torch.promote_types(rows.dtype, torch.float32))


def _compute_padding(module: Any) -> list[int]:
    """Return the padding of the convolution `module` in the format of `functional.pad`, with the last axis first."""
    padding: list[int] = []
    for axis, (kernel_size, dilation) in enumerate(zip(module.kernel_size, module.dilation, strict=True)):
        if isinstance(module.padding, str):
            total_padding = dilation * (kernel_size - 1) if module.padding == "same" else 0
        else:
            total_padding = 2 * module.padding[axis]
        padding = [total_padding // 2, total_padding - total_padding // 2, *padding]
    return padding


def extract_input_rows(module: Any, inputs: Tensor, row_indices: Tensor) -> Tensor:
    """Return the vectors that the weight matrix of `module` maps to the output rows at `row_indices`.

    For a convolution these are the flattened patches of `inputs`.
    """
    if not isinstance(module, CONVOLUTION_TYPES):
        return extract_rows(inputs, -1, row_indices)
    spatial_rank = len(module.kernel_size)
    windows = inputs if inputs.ndim == spatial_rank + 2 else inputs[None]
    if any(padding := _compute_padding(module)):
        padding_mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
        windows = functional.pad(windows, padding, padding_mode)
    for axis, (kernel_size, stride, dilation) in enumerate(
        zip(module.kernel_size, module.stride, module.dilation, strict=True)
    ):
        windows = windows.unfold(axis + 2, dilation * (kernel_size - 1) + 1, stride)[..., ::dilation]
    windows = windows.movedim(1, spatial_rank + 1)
    patches = windows[torch.unravel_index(row_indices, windows.shape[: spatial_rank + 1])].flatten(1)
    return patches.to(torch.promote_types(patches.dtype, torch.float32))


def matches_affine_map(module: Any, inputs: Tensor, output: Tensor) -> bool:
    """Return whether `output` equals the weight matrix of `module` times `inputs` plus its bias, on up to 8 rows."""
    row_count = output.numel() // output.shape[get_layer_unit_axis(module)]
    row_indices = torch.linspace(0, row_count - 1, min(row_count, 8), device=output.device).long()
    try:
        rows = extract_input_rows(module, inputs, row_indices)
        expected = rows @ get_weight_matrix(module).to(rows).T + (0 if module.bias is None else module.bias)
        actual = extract_rows(output, get_layer_unit_axis(module), row_indices)
        return bool((actual - expected).norm() <= get_rounding_tolerance(output) * actual.norm())
    except (RuntimeError, IndexError):
        return False


def get_rounding_tolerance(tensor: Tensor) -> float:
    """Return the relative error that rounding can cause between two computations of `tensor`.

    The tolerance is larger on CUDA, where matrix products may run in reduced precision.
    """
    return max(4 * torch.finfo(tensor.dtype).eps, 5e-3 if tensor.is_cuda else 1e-3)
