"""Fingerprint a model's structure and configuration, excluding the values of its trainable parameters."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from unalike.jobs.fingerprints import compute_fingerprint

_BASE_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


def _describe_tensors(module: nn.Module) -> dict[str, Any]:
    """Return the parameters and buffers of `module` by name, with trainable ones reduced to their shape and dtype.

    Trainable parameters may be randomly initialized, so their values, and those of any copies, must not be hashed.
    """
    named_tensors: list[tuple[str, Tensor]] = [
        *module.named_buffers(recurse=False),
        *module.named_parameters(recurse=False),
    ]
    tensors = {name: tensor for name, tensor in named_tensors if not nn.parameter.is_lazy(tensor)}
    trainable_tensors = [tensor for tensor in tensors.values() if tensor.requires_grad]

    def is_trainable_or_copy(tensor: Tensor) -> bool:
        return tensor.requires_grad or (tensor.layout == torch.strided and any(map(tensor.equal, trainable_tensors)))

    return {
        name: f"{tensor.shape} {tensor.dtype}" if is_trainable_or_copy(tensor) else tensor
        for name, tensor in tensors.items()
    }


def compute_module_fingerprints(model: nn.Module) -> dict[str, str]:
    """Return a fingerprint of each submodule's class, attributes, buffers and parameters, by qualified name."""
    fingerprints = {}
    for module_name, module in model.named_modules():
        for name, value in (vars(module) | _describe_tensors(module) | {"__class__": type(module)}).items():
            if name not in _BASE_MODULE_ATTRIBUTES and not isinstance(value, RemovableHandle):
                fingerprints[f"{module_name}.{name}".lstrip(".")] = compute_fingerprint(value)
    return fingerprints
