"""Identify the module inputs and outputs at which hooks read a model's features."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from unalike.errors import InputError, create_unknown_name_error
from unalike.tracing.operations import DROPOUT_FUNCTION_NAMES

ModuleSide = Literal["input", "output"]
LayerSelection = str | nn.Module | Sequence[str | nn.Module]
TensorSelector = int | str | tuple[int | str, ...] | None
CallSelector = int | Literal["all"] | None

_DISPLAY_NAME_PATTERN = re.compile(r"(?P<module>.*?)(?P<input> \(input\))?(#(?P<call>[1-9]\d*))?")


@dataclass(frozen=True)
class HookPoint:
    """The input or the output of a module.

    Attached models are pickled with their hook points, so renaming a field requires a migration.

    Attributes:
        module: The qualified name of the module.
        at: Whether the features are the module's input or its output.
        at_dropout: Whether to read the input of the next dropout call instead, for features that no module returns.
        head: The name of the head that consumes the features, if this is the default layer.
        select: The index, key or path of the features inside a nested input or output.
        call: The zero-based index of the call, or "all", for a module that runs several times in a forward pass.
        label: The name by which the user selected the hook point, if it differs from `module`.
    """

    module: str
    at: ModuleSide
    at_dropout: bool = False
    head: str | None = None
    select: TensorSelector = None
    call: CallSelector = None
    label: str | None = None

    @property
    def name(self) -> str:
        """The name under which results and messages list the hook point."""
        return self.label or (self.module if self.head is None else self.head)

    def __str__(self) -> str:
        if self.head is None or self.head == self.module:
            return f"the {self.at} of {self.module!r}"
        return f"the input of {self.head!r}, before dropout"


def is_dropout(module_or_operation: nn.Module | str) -> bool:
    """Return whether a module, or a function identified by its name, is one of torch's dropouts."""
    if isinstance(module_or_operation, str):
        return module_or_operation in DROPOUT_FUNCTION_NAMES
    return isinstance(module_or_operation, _DropoutNd)


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the module inside any `torch.compile`, `DataParallel` and `DistributedDataParallel` wrappers of `model`.

    Raises:
        InputError: If `model` is not an `nn.Module`, or is a TorchScript module.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("model is a TorchScript module, which does not support hooks. Pass the unscripted model.")
    uncompiled_model = model._modules.get("_orig_mod")
    return model if uncompiled_model is None else unwrap_model(uncompiled_model)


def _parse_hook_point(name: str, modules_by_name: Mapping[str, nn.Module], defaults: HookPoint) -> HookPoint:
    """Parse a module name, or a display name of `inspect` such as "head (input)" or "relu#2"."""
    if name in modules_by_name:
        return replace(defaults, module=name)
    name_match = _DISPLAY_NAME_PATTERN.fullmatch(name)
    if name_match is None or name_match["module"] not in modules_by_name:
        raise create_unknown_name_error("layer", name, filter(None, modules_by_name))
    side = "input" if name_match["input"] else defaults.at
    call_selector = int(name_match["call"]) - 1 if name_match["call"] else defaults.call
    return replace(defaults, module=name_match["module"], at=side, call=call_selector, label=name)


def resolve_hook_points(
    model: nn.Module, layers: LayerSelection, at: ModuleSide | None, select: TensorSelector, call: CallSelector
) -> list[HookPoint]:
    """Return one hook point in `model` for each name or module in `layers`.

    `at`, `select` and `call` set the fields of the same names, and `at` defaults to "output". The suffixes " (input)"
    and "#2" of a name override `at` and `call`.
    """
    if at not in (None, "input", "output"):
        raise InputError(f'at must be "input" or "output", got {at!r}.')
    if not (call in (None, "all") or (isinstance(call, int) and call >= 0)):
        raise InputError(f'call must be a non-negative integer or "all", got {call!r}.')
    modules_by_name = dict(model.named_modules(remove_duplicate=False))
    defaults = HookPoint("", at or "output", select=select, call=call)
    hook_points = []
    for layer in layers if isinstance(layers, list | tuple) else [layers]:
        if isinstance(layer, nn.Module):
            name = next((name for name, module in modules_by_name.items() if module is layer), None)
            if name is None:
                raise InputError(f"The {type(layer).__name__} that was passed as a layer is not part of the model.")
        else:
            name = str(layer)
        hook_points.append(_parse_hook_point(name, modules_by_name, defaults))
    if not hook_points:
        raise InputError("The list of layers is empty. Pass at least one layer name or module.")
    return hook_points


@contextmanager
def disable_attention_fast_path() -> Iterator[None]:
    """Disable the fused path of torch's transformer layers, which replaces padded tensors by nested tensors."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
