"""Select the activations that become rows of the inspection table, and name them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from unalike.batching.observation import ActivationRecord
from unalike.errors import InputError, format_names
from unalike.tracing.axis_roles import AxisTracer
from unalike.tracing.hook_points import HookPoint, LayerSelection, is_dropout, resolve_hook_points

#: A head consumes "features" and produces "scores". A model without a head produces an "output".
LayerRole = Literal["layer", "block", "hidden", "features", "scores", "output", "matrix"]

OUTPUT_NAME = "(output)"
# A model with more leaf modules is reported by block.
_MAX_LEAF_COUNT = 24
_CONTAINER_TYPES = (nn.ModuleList, nn.ModuleDict)


def _get_observable_children(module: nn.Module) -> dict[str, nn.Module]:
    """Return the children of `module` that receive activations.

    A parametrization receives weights, and `nn.MultiheadAttention` never calls its children.
    """
    if isinstance(module, nn.MultiheadAttention | nn.ParameterList | nn.ParameterDict):
        return {}
    children = dict(module.named_children())
    if is_parametrized(module):
        del children["parametrizations"]
    return children


def _get_observable_modules(model: nn.Module) -> dict[str, nn.Module]:
    modules = {"": model}
    for name, module in model.named_modules():
        parent_name, _, child_name = name.rpartition(".")
        if name and parent_name in modules and child_name in _get_observable_children(modules[parent_name]):
            modules[name] = module
    return modules


def _has_weight_matrix(module: nn.Module) -> bool:
    """Return whether `module` multiplies its input by a weight matrix. An adapter wrapper counts as one layer."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return False
    if is_parametrized(module) or hasattr(module, "base_layer"):
        return True
    weights = (parameter for name, parameter in module.named_parameters(recurse=False) if "weight" in name)
    return any(nn.parameter.is_lazy(weight) or weight.ndim > 1 for weight in weights)


def _is_descendant(name: str, ancestor_name: str) -> bool:
    return name.startswith(f"{ancestor_name}.")


def _filter_outermost(names: Iterable[str]) -> list[str]:
    names = list(names)
    return [name for name in names if not any(_is_descendant(name, ancestor_name) for ancestor_name in names)]


def _find_blocks(modules: dict[str, nn.Module], weighted_names: list[str]) -> list[str]:
    """Return the innermost modules that have several weighted layers and whose class repeats under numbered names."""
    sibling_groups = defaultdict(list)
    for name, module in modules.items():
        if not isinstance(module, _CONTAINER_TYPES) and sum(_is_descendant(key, name) for key in weighted_names) > 1:
            parent_name, _, child_name = name.rpartition(".")
            sibling_groups[parent_name, re.sub(r"\d+", "", child_name), type(module)].append(name)
    block_types = {module_type for (_, _, module_type), names in sibling_groups.items() if len(names) > 1}
    block_types -= {nn.Sequential}
    block_names = [
        name
        for (_, _, module_type), names in sibling_groups.items()
        if len(names) > 1 or module_type in block_types
        for name in names
    ]
    return [name for name in block_names if not any(_is_descendant(inner_name, name) for inner_name in block_names)]


def format_layer_name(activation: ActivationRecord) -> str:
    """Return the table's name for `activation`, such as "relu", "relu#2" for a second call, or "head (input)"."""
    hook_point = activation.hook_point
    if hook_point.label is not None and hook_point.call is not None:
        return hook_point.label
    name = hook_point.label or (hook_point.module if hook_point.at == "output" else f"{hook_point.module} (input)")
    return f"{name}#{activation.call_index + 1}" if activation.call_index else name


def _expand_name_suffix(name: str, module_names: Iterable[str]) -> str:
    """Return the full layer name if `name` is the suffix of exactly one module name, and `name` otherwise.

    The terminal table and the plots abbreviate long names to their suffixes.
    """
    suffix = re.sub(r"( \(input\))?(#\d+)?$", "", name)
    matches = [full_name for full_name in module_names if full_name == suffix or full_name.endswith(f".{suffix}")]
    return matches[0] + name[len(suffix) :] if len(matches) == 1 else name


class LayerSelector:
    """A policy that decides, during each forward pass, which activations become table rows.

    Attributes:
        hook_points: The module inputs and outputs to observe.
        aliases: The row name for each unselected name of a selected tensor. For example, a stage returns the same
            tensor as its last block.
    """

    #: Layers up to this width are measured on all rows, and wider layers on a sample of the rows.
    max_exact_unit_count = 2048

    def __init__(self, hook_points: Iterable[HookPoint]) -> None:
        self.hook_points = list(dict.fromkeys(hook_points))
        self.aliases: dict[str, str] = {}
        # Both mappings cover only the current forward pass.
        self._names_by_identity: dict[object, str] = {}
        self._unselected_identities: dict[str, object] = {}

    def select_activation(self, activation: ActivationRecord, tracer: AxisTracer) -> LayerRole | None:
        """Return the role of `activation`, or None if it does not become a row."""
        role = self._infer_role(activation, tracer)
        if role is None:
            self._unselected_identities[format_layer_name(activation)] = activation.tensor_record.identity
        else:
            self._names_by_identity.setdefault(activation.tensor_record.identity, format_layer_name(activation))
        return role

    def finish_forward_pass(self) -> None:
        """Add the current forward pass's aliases to `aliases`, and reset the per-pass state."""
        self.aliases |= {
            name: self._names_by_identity[identity]
            for name, identity in self._unselected_identities.items()
            if identity in self._names_by_identity
        }
        self._names_by_identity, self._unselected_identities = {}, {}

    def validate_coverage(self, observed_hook_points: set[HookPoint]) -> None:
        """Raise `InputError` if a layer that the user requested has no entry in `observed_hook_points`."""

    def _infer_role(self, activation: ActivationRecord, tracer: AxisTracer) -> LayerRole | None:
        raise NotImplementedError

    def _is_new_tensor(self, activation: ActivationRecord) -> bool:
        """Return whether a weighted layer produced the tensor of `activation` and no row contains it yet."""
        record = activation.tensor_record
        return bool(record.producers) and record.identity not in self._names_by_identity


class _LeafSelector(LayerSelector):
    """Selects each leaf module's output, and weighted layers' inputs that no module returned, as after `F.relu`."""

    def __init__(self, leaf_names: list[str], weighted_names: list[str]) -> None:
        output_points = [HookPoint(name, "output") for name in leaf_names]
        super().__init__([*output_points, *(HookPoint(name, "input") for name in weighted_names)])

    def _infer_role(self, activation: ActivationRecord, tracer: AxisTracer) -> LayerRole | None:
        return "layer" if activation.hook_point.at == "output" or self._is_new_tensor(activation) else None


class _BlockSelector(LayerSelector):
    """Selects each block's output and hidden units, the inputs of layers outside the blocks, and the model's output."""

    # Exact moments for this many wide layers would cost more than the forward pass.
    max_exact_unit_count = 512

    def __init__(self, modules: dict[str, nn.Module], weighted_names: list[str]) -> None:
        self.block_names = _find_blocks(modules, weighted_names)
        self.block_by_module = {
            name: block_name for block_name in self.block_names for name in modules if _is_descendant(name, block_name)
        }
        #: For each block, the number of weighted calls that preceded its latest invocation.
        self.entry_call_counts: dict[str, int] = {}
        input_points = [HookPoint(name, "input") for name in self.block_names + weighted_names]
        output_points = [HookPoint(name, "output") for name in modules if name and name not in self.block_by_module]
        super().__init__([*input_points, *output_points, HookPoint("", "output", label=OUTPUT_NAME)])

    def _infer_role(self, activation: ActivationRecord, tracer: AxisTracer) -> LayerRole | None:
        name, is_output = activation.hook_point.module, activation.hook_point.at == "output"
        if is_output and name in self.block_names:
            return "block"
        if name in self.block_names:
            self.entry_call_counts[name] = len(tracer.input_producers)
        if not self._is_new_tensor(activation):
            return None
        if is_output:
            return None if name else "output"
        if name not in self.block_by_module:
            return "layer"
        # The residual stream has a producer before the block, whereas hidden units are produced inside it.
        entry_call_count = self.entry_call_counts.get(self.block_by_module[name], 0)
        return "hidden" if min(activation.tensor_record.producers) >= entry_call_count else None


def _resolve_layer(model: nn.Module, layer: str | nn.Module) -> Iterator[HookPoint]:
    """Yield the hook points for `layer`, which is a module, a name, a name suffix or a glob pattern."""
    modules = _get_observable_modules(model)
    if layer == OUTPUT_NAME:
        yield HookPoint("", "output", label=OUTPUT_NAME)
    elif isinstance(layer, str) and layer not in modules and re.search(r"[*?\[]", layer):
        pattern = layer.removesuffix(" (input)")
        callable_names = (name for name, module in modules.items() if name and not isinstance(module, _CONTAINER_TYPES))
        matches = _filter_outermost(name for name in callable_names if fnmatchcase(name, pattern))
        if not matches:
            raise InputError(f"No layer matches {layer!r}. The model has {format_names(filter(None, modules))}.")
        yield from resolve_hook_points(model, [name + layer[len(pattern) :] for name in matches], None, None, None)
    else:
        layer = _expand_name_suffix(layer, modules) if isinstance(layer, str) else layer
        yield from resolve_hook_points(model, [layer], None, None, None)


class _ExplicitSelector(LayerSelector):
    """Selects the layers that the user passed as `layers`."""

    def __init__(self, model: nn.Module, layers: LayerSelection) -> None:
        requested_layers: list[Any] = list(layers) if isinstance(layers, list | tuple) else [layers]
        if not requested_layers:
            raise InputError("layers is empty. Pass at least one layer, or None for the default selection.")
        #: The hook points of each requested name or pattern, at least one of which must be observed.
        self.points_by_request: dict[str, list[HookPoint]] = {}
        for layer in requested_layers:
            points = list(_resolve_layer(model, layer))
            self.points_by_request[layer if isinstance(layer, str) else points[0].name] = points
        all_points = [point for points in self.points_by_request.values() for point in points]
        all_call_keys = {(point.module, point.at) for point in all_points if point.call is None}
        super().__init__(
            point for point in all_points if point.call is None or (point.module, point.at) not in all_call_keys
        )

    def _infer_role(self, activation: ActivationRecord, tracer: AxisTracer) -> LayerRole | None:
        if activation.hook_point.call not in (None, activation.call_index):
            return None
        return "layer" if activation.hook_point.module else "output"

    def validate_coverage(self, observed_hook_points: set[HookPoint]) -> None:
        hooked_points = {
            name: set(points).intersection(self.hook_points) for name, points in self.points_by_request.items()
        }
        missing_names = [
            name for name, points in hooked_points.items() if points and observed_hook_points.isdisjoint(points)
        ]
        if missing_names:
            raise InputError(
                f"No activations were recorded for {format_names(missing_names)}: never called, or the result is not "
                "a floating-point batch."
            )


def create_layer_selector(model: nn.Module, layers: LayerSelection | None) -> LayerSelector:
    """Return a selector for `layers`. If it is None, select every layer of a small model or a large model's blocks."""
    if layers is not None:
        return _ExplicitSelector(model, layers)
    modules = _get_observable_modules(model)
    weighted_names = _filter_outermost(name for name, module in modules.items() if name and _has_weight_matrix(module))
    leaf_names = [
        name
        for name, module in modules.items()
        if (
            not _get_observable_children(module)
            or _has_weight_matrix(module)
            or (name and list(module.parameters(recurse=False)))
        )
        and not (is_dropout(module) or isinstance(module, nn.Identity | nn.Flatten))
    ]
    if len(leaf_names) <= _MAX_LEAF_COUNT:
        return _LeafSelector(leaf_names, weighted_names)
    return _BlockSelector(modules, weighted_names)
