"""Trace a forward pass to find the refittable layers, and the batch norm or residual addition that follows each."""

from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from unalike.tracing.interceptor import (
    OperationCall,
    OperationInterceptor,
    RunnableBatch,
    register_input_hook,
    register_output_hook,
    remove_hooks_on_exit,
)
from unalike.tracing.linear_layers import (
    RefittableLayer,
    ResidualConnection,
    extract_rows,
    find_linear_layers,
    get_layer_unit_axis,
    get_rounding_tolerance,
    matches_affine_map,
)
from unalike.tracing.operations import Category, Tracer, classify_operation


class _LayerOutput(NamedTuple):
    """The output of a linear layer as a (rows, units) matrix, with the index of the last event before it."""

    event_index: int
    layer_name: str
    rows: Tensor


class _ModuleEvent(NamedTuple):
    """The passage of a tensor through the "input" or "output" side of a module."""

    event_index: int
    module_name: str
    side: str


def _fit_unit_scales(layer_rows: Tensor, branch_rows: Tensor, tolerance: float) -> Tensor | None:
    """Return the per-unit slope of the affine map from `layer_rows` to `branch_rows`.

    Return None if the relative residual of the least-squares fit is not below `tolerance`.
    """
    if layer_rows.shape != branch_rows.shape or len(layer_rows) < 3:
        return None
    layer_rows, branch_rows = layer_rows - layer_rows.mean(0), branch_rows - branch_rows.mean(0)
    scale = (layer_rows * branch_rows).sum(0) / layer_rows.square().sum(0).clamp_min(1e-30)
    return scale if (branch_rows - scale * layer_rows).norm() < tolerance * branch_rows.norm() else None


class _StructureTracer:
    """Collects refittable layers and candidate residual connections during one forward pass."""

    def __init__(self, model: nn.Module) -> None:
        self.linear_layers = find_linear_layers(model)
        self.buffer_names_by_id = {id(buffer): name for name, buffer in model.named_buffers()}
        self.interceptor = OperationInterceptor(self.record_call)
        self.event_index = 0
        self.call_counts: Counter[str] = Counter()
        self.refittable_layers: dict[str, RefittableLayer] = {}
        #: Maps a tensor to the `_LayerOutput` of the last linear layer that it derives from.
        self.layer_outputs_by_tensor = WeakIdKeyDictionary()
        #: Maps the unmodified output tensor of a linear layer to the layer's name.
        self.layer_names_by_output = WeakIdKeyDictionary()
        #: Maps a tensor to its list of `_ModuleEvent`.
        self.events_by_tensor = WeakIdKeyDictionary()
        self.residual_candidates: dict[str, list[ResidualConnection]] = {}

    def record_module_event(self, name: str, side: str, value: Any) -> None:
        self.event_index += 1
        self.call_counts[name] += side == "input"
        if isinstance(value, Tensor):
            self.events_by_tensor.setdefault(value, []).append(_ModuleEvent(self.event_index, name, side))

    def record_module_output(self, name: str, inputs: Any, output: Any) -> None:
        with self.interceptor.pause_interception():
            module = self.linear_layers.get(name)
            if module is not None and isinstance(output, Tensor) and matches_affine_map(module, inputs, output):
                self.refittable_layers[name] = RefittableLayer(name)
                rows = extract_rows(output, get_layer_unit_axis(module)).clone()
                self.layer_outputs_by_tensor[output] = _LayerOutput(self.event_index, name, rows)
                self.layer_names_by_output[output] = name
        self.record_module_event(name, "output", output)

    def record_call(self, call: OperationCall) -> None:
        """Record `call` if it is a batch norm or a residual addition, and propagate its operands' source layer."""
        operands, output = call.input_tensors, call.outputs[0]
        category = classify_operation(call.name, Tracer.STRUCTURE)
        if category is Category.CHANNEL_NORM and call.first_argument in self.layer_names_by_output:
            layer = self.refittable_layers[self.layer_names_by_output[call.first_argument]]
            if get_layer_unit_axis(self.linear_layers[layer.name]) % output.ndim == 1:
                layer.running_mean_name = self.buffer_names_by_id.get(id(call.get_argument(1, "running_mean")))
        self.layer_names_by_output.pop(output, None)
        layer_outputs = self.layer_outputs_by_tensor
        traced_operands = [operand for operand in operands if operand in layer_outputs]
        if not traced_operands:
            return
        branch = max(traced_operands, key=lambda operand: layer_outputs[operand].event_index)
        if category is Category.ADD and len(operands) == 2 and operands[0].shape == operands[1].shape:
            skip = operands[1] if branch is operands[0] else operands[0]
            self.record_residual_addition(layer_outputs[branch], skip, output)
            layer_outputs.pop(output, None)
        elif output.numel() == branch.numel():
            layer_outputs[output] = layer_outputs[branch]

    def record_residual_addition(self, layer_output: _LayerOutput, skip: Tensor, residual_sum: Tensor) -> None:
        """If `residual_sum - skip` is affine in `layer_output`, record each earlier hook point that exposes `skip`."""
        earlier_events = [
            event for event in self.events_by_tensor.get(skip, []) if event.event_index <= layer_output.event_index
        ]
        for axis in (-1, 1)[: residual_sum.ndim]:
            branch_rows = extract_rows(residual_sum, axis) - extract_rows(skip, axis)
            scale = _fit_unit_scales(layer_output.rows, branch_rows, 10 * get_rounding_tolerance(residual_sum))
            if scale is not None:
                self.residual_candidates[layer_output.layer_name] = [
                    ResidualConnection(event.module_name, event.side, axis, scale) for event in reversed(earlier_events)
                ]
                return


def find_refittable_layers(model: nn.Module, batch: RunnableBatch) -> dict[str, RefittableLayer]:
    """Run `model` once on `batch`, and return its refittable layers by name, in execution order."""
    tracer = _StructureTracer(model)
    handles = []
    for name, module in model.named_modules():
        handles.append(register_input_hook(module, partial(tracer.record_module_event, name, "input")))
        handles.append(register_output_hook(module, partial(tracer.record_module_output, name)))
    with remove_hooks_on_exit(handles), torch.no_grad(), tracer.interceptor:
        batch.run_model(model)
    layers = {name: layer for name, layer in tracer.refittable_layers.items() if tracer.call_counts[name] == 1}
    for name, layer in layers.items():
        candidates = tracer.residual_candidates.get(name, [])
        layer.residual_connection = next(
            (candidate for candidate in candidates if tracer.call_counts[candidate.module_name] == 1), None
        )
    return layers
