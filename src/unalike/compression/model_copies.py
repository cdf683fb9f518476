"""Copies of a model that share its weights, from which the teacher and the students are made."""

from typing import Any

from torch import nn

from unalike.errors import InputError
from unalike.regularization import detach
from unalike.serialization.shrunk_model import copy_module


def copy_with_shared_parameters(model: nn.Module) -> nn.Module:
    """Return a copy of `model` whose parameters share storage with the model's and do not require gradients."""
    return copy_module(model, lambda parameter: nn.Parameter(parameter.detach(), False))


def create_teacher(model: nn.Module) -> nn.Module:
    """Return a weight-sharing copy of `model` that can be hooked, without its attachments or a key-value cache."""
    if any(type(module).__module__.startswith("torch.jit") for module in model.modules()):
        raise InputError("model contains a TorchScript module, which cannot be pruned. Pass the unscripted model.")
    if meta_name := next((name for name, parameter in model.named_parameters() if parameter.is_meta), None):
        raise InputError(
            f"The parameter {meta_name!r} is on the meta device, so it is offloaded or was never loaded. Load the "
            "entire model into memory, without a device_map that offloads to the disk or the CPU."
        )
    if not any(parameter.is_floating_point() for parameter in model.parameters()):
        raise InputError("model has no floating-point parameters. Shrink a model before you quantize it.")
    teacher = copy_with_shared_parameters(model)
    detach(teacher)
    for module in teacher.modules():
        if getattr(getattr(module, "config", None), "use_cache", False):  # A cache would retain every layer's keys.
            module.config.use_cache = False  # type: ignore[union-attr]
    return teacher


def finalize_student(student: nn.Module, model: nn.Module) -> None:
    """Stop `student` from sharing storage with the user's `model`, and restore `requires_grad` and `use_cache`."""
    source_parameters = dict(model.named_parameters(remove_duplicate=False))
    shared_pointers = {parameter.data_ptr() for parameter in source_parameters.values()}
    for name, parameter in student.named_parameters():
        if parameter.data_ptr() in shared_pointers:
            parameter.data = parameter.data.clone()
        parameter.grad = None
        parameter.requires_grad_(source_parameters[name].requires_grad)
    source_modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in student.named_modules():
        source_config: Any = getattr(source_modules[name], "config", None)
        if hasattr(source_config, "use_cache") and hasattr(module, "config"):
            module.config.use_cache = source_config.use_cache
