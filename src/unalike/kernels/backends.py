"""Select the implementation of the RBF kernels for a tensor's device and dtype."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from unalike.errors import InputError, create_unknown_name_error
from unalike.kernels import blockwise

_BACKEND_MODULE_NAMES = {"torch": "blockwise", "triton": "triton_rbf"}
_cuda_config: dict[str, Any] = {"backend": blockwise}


def use_cuda_kernels(name: str) -> None:
    """Select the backend that computes the WLD penalties for float32 CUDA tensors.

    Args:
        name: "torch" for PyTorch operations, or "triton" for fused Triton kernels. The initial backend is "torch",
            because the Triton kernels have not been run on a GPU.

    Raises:
        InputError: If `name` is unknown, or Triton cannot be imported.
    """
    if name not in _BACKEND_MODULE_NAMES:
        raise create_unknown_name_error("kernel backend", name, _BACKEND_MODULE_NAMES)
    try:
        _cuda_config["backend"] = import_module(f"unalike.kernels.{_BACKEND_MODULE_NAMES[name]}")
    except ImportError as error:
        raise InputError(f"The Triton kernels cannot be imported: {error}.") from error


def select_backend(h: Tensor) -> Any:
    """Return the backend module for `h`.

    Every backend defines `compute_similarity`, `compute_similarity_gradient` and `compute_similarity_sum`.
    """
    if h.dtype != torch.float32:
        return blockwise
    if h.is_cpu:
        from unalike.kernels import cpu  # Imported lazily, because importing numba is slow.

        return cpu
    return _cuda_config["backend"] if h.is_cuda else blockwise
