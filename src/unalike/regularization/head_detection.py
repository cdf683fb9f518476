"""Detection of the default layer, which is the input of the model's only head before any dropout."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from unalike.errors import InputError, format_names
from unalike.tracing.hook_points import (
    CallSelector,
    HookPoint,
    LayerSelection,
    ModuleSide,
    TensorSelector,
    is_dropout,
    resolve_hook_points,
)
from unalike.tracing.symbolic import SymbolicNode, SymbolicTrace, join_module_path, trace_symbolically

_LINEAR_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_HEAD_NAMES = {"classification_head", "classifier", "fc", "head", "lm_head", "score"}


@dataclass
class _CallFrame:
    """A call of a submodule within the trace of the module named `caller_name`."""

    caller_name: str
    trace: SymbolicTrace
    call_node: SymbolicNode


@dataclass
class _OutputLayer:
    """The last module with parameters before a model output, and the call stack from the model to that module."""

    name: str
    is_head: bool
    call_stack: list[_CallFrame]


def _find_ancestors(
    nodes: Iterable[SymbolicNode], is_boundary: Callable[[SymbolicNode], bool] = lambda _: False
) -> list[SymbolicNode]:
    """Return `nodes` and their transitive inputs in breadth-first order, without expanding boundary nodes."""
    ancestors = list(nodes)
    visited_nodes = set(ancestors)
    for node in ancestors:
        new_nodes = [] if is_boundary(node) else [source for source in node.inputs if source not in visited_nodes]
        visited_nodes.update(new_nodes)
        ancestors.extend(new_nodes)
    return ancestors


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _is_headless_transformer(module: Any) -> bool:
    """Return whether `module` is a Transformers base model, whose pooler would otherwise be detected as a head."""
    is_base_model = hasattr(module, "get_output_embeddings") and getattr(module, "base_model", None) is module
    return is_base_model and module.get_output_embeddings() is None


class _HeadDetector:
    """A search for the output layers of `model` in symbolic traces of its training mode or its eval mode."""

    def __init__(self, model: nn.Module, training: bool) -> None:
        self.model, self.training = model, training

    def find_output_layers(self, name: str, call_stack: list[_CallFrame]) -> list[_OutputLayer]:
        """Return the output layers of the submodule `name`, which the model reaches through `call_stack`."""
        module: Any = self.model.get_submodule(name)
        if hasattr(module, "get_base_model"):  # This is PEFT's model wrapper.
            return self.find_output_layers(self._get_module_name(module.get_base_model()), call_stack)
        if hasattr(module, "original_module") and hasattr(module, "modules_to_save"):  # This is PEFT's trainable copy.
            copies = list(module.get_submodule("modules_to_save").values())
            if len(copies) == 1 and not isinstance(copies[0], _LINEAR_TYPES):
                return self.find_output_layers(self._get_module_name(copies[0]), call_stack)
            return [_OutputLayer(name, True, call_stack)]
        if isinstance(module, _LINEAR_TYPES) or hasattr(module, "base_layer"):
            return [_OutputLayer(name, True, call_stack)]
        if _is_headless_transformer(module):
            return [_OutputLayer(name, False, call_stack)]
        child_names = [child_name for child_name, child in module.named_children() if _has_parameters(child)]
        if not child_names:
            return [_OutputLayer(name, self._is_custom_linear_layer(module, name), call_stack)]
        traces = trace_symbolically(module, name, self.training)
        if not traces:  # A LightningModule, for example, need not define `forward`.
            if len(child_names) > 1:
                child_names = [child_name for child_name in child_names if child_name in _HEAD_NAMES]
            # Without a trace, it is unknown whether a sibling dropout precedes the head.
            if len(child_names) != 1 or any(map(is_dropout, module.children())):
                return [_OutputLayer(name, False, [])]
            return self.find_output_layers(join_module_path(name, child_names[0]), [])
        if name and any(self._is_adapter(trace) for trace in traces):
            return [_OutputLayer(name, True, call_stack)]
        layers_by_name: dict[str, _OutputLayer] = {}
        for trace in traces:
            for node in self._find_last_weighted_nodes(trace):
                if node.operation == "weight":
                    layers_by_name.setdefault(name, _OutputLayer(name, bool(name), call_stack))
                elif node.module_name not in layers_by_name:
                    frame = _CallFrame(name, trace, node)
                    for layer in self.find_output_layers(node.module_name, [*call_stack, frame]):
                        layers_by_name.setdefault(layer.name, layer)
        return list(layers_by_name.values())

    def _get_module_name(self, module: nn.Module) -> str:
        return next(name for name, submodule in self.model.named_modules() if submodule is module)

    def _is_custom_linear_layer(self, module: nn.Module, name: str) -> bool:
        """Return whether `module` is user-defined and applies a weight matrix, as a cosine classifier does."""
        is_user_defined = not type(module).__module__.startswith("torch.nn")
        traces = trace_symbolically(module, name, self.training) if is_user_defined else []
        return any(node.operation == "weight" for trace in traces for node in _find_ancestors(trace.outputs))

    def _is_weighted_module(self, node: SymbolicNode) -> bool:
        return node.operation == "module" and _has_parameters(self.model.get_submodule(node.module_name))

    def _find_last_weighted_nodes(self, trace: SymbolicTrace) -> list[SymbolicNode]:
        """Return the last nodes with parameters of each output, except for outputs that are intermediate features."""

        def is_boundary(node: SymbolicNode) -> bool:
            return self._is_weighted_module(node) or node.is_matrix_product

        nodes_by_output = []
        for output in trace.outputs:
            ancestors = _find_ancestors([output], is_boundary)
            matmul_nodes = [node for node in ancestors if is_boundary(node) and not self._is_weighted_module(node)]
            matmul_ancestors = _find_ancestors(matmul_nodes, self._is_weighted_module)
            weight_nodes = [node for node in matmul_ancestors if node.operation == "weight"]
            operand_nodes = weight_nodes or filter(self._is_weighted_module, matmul_ancestors)
            nodes_by_output.append([*filter(self._is_weighted_module, ancestors), *operand_nodes])
        input_nodes = (source for nodes in nodes_by_output for node in nodes for source in node.inputs)
        intermediate_nodes = set(_find_ancestors(input_nodes))
        return [node for nodes in nodes_by_output if not intermediate_nodes.issuperset(nodes) for node in nodes]

    def _is_adapter(self, trace: SymbolicTrace) -> bool:
        """Return whether `trace` adds a term to a linear layer on its input, as a custom LoRA module does."""
        return any(
            node.operation == "module"
            and isinstance(self.model.get_submodule(node.module_name), _LINEAR_TYPES)
            and [source.operation for source in node.inputs] == ["input"]
            for output in trace.outputs
            if output.operation == "add"
            for node in output.inputs
        )

    def find_dropout_input(self, call_stack: list[_CallFrame]) -> HookPoint | None:
        """Return the input of the first of the consecutive dropouts that precede the head, or None if there is none."""
        if not call_stack or not call_stack[-1].call_node.inputs:
            return None
        hook_point = None
        *outer_frames, frame = call_stack
        node = frame.call_node.inputs[0]
        while True:
            module = self.model.get_submodule(node.module_name) if node.operation == "module" else None
            if node.operation == "input" and outer_frames:
                frame = outer_frames.pop()
                node = frame.call_node
            elif is_dropout(module or node.operation):
                hook_point = _create_dropout_hook_point(node, frame)
            elif module is not None and not isinstance(module, nn.Identity | nn.Flatten):
                has_dropout = any(map(is_dropout, module.modules()))
                traces = trace_symbolically(module, node.module_name, self.training) if has_dropout else []
                if not traces or len(traces[0].outputs) != 1:
                    return hook_point
                outer_frames.append(replace(frame, call_node=node))
                frame, node = _CallFrame(node.module_name, traces[0], node), traces[0].outputs[0]
                continue
            elif module is None and not node.preserves_features:
                return hook_point
            if not node.inputs:
                return hook_point
            node = node.inputs[0]


def _create_dropout_hook_point(dropout_node: SymbolicNode, frame: _CallFrame) -> HookPoint:
    """Return a hook point for the input of `dropout_node`, anchored at the nearest module that is called once."""

    def is_called_once(node: SymbolicNode) -> bool:
        return node.operation == "module" and frame.trace.called_modules.count(node.module_name) == 1

    if is_called_once(dropout_node):
        return HookPoint(dropout_node.module_name, "input")
    source = next(filter(is_called_once, _find_ancestors(dropout_node.inputs)), None)
    if source is None:
        return HookPoint(frame.caller_name, "input", at_dropout=True)
    return HookPoint(source.module_name, "output", at_dropout=source is not dropout_node.inputs[0])


def find_default_hook_point(model: nn.Module) -> HookPoint:
    """Return the input of the head of `model`, or raise InputError with the candidates if the head is not unique."""
    detector = _HeadDetector(model, training=True)
    output_layers = detector.find_output_layers("", [])
    if len(output_layers) > 1:  # Exclude auxiliary heads, which do not run in eval mode.
        eval_layer_names = {layer.name for layer in _HeadDetector(model, training=False).find_output_layers("", [])}
        output_layers = [layer for layer in output_layers if layer.name in eval_layer_names] or output_layers
    if len(output_layers) == 1 and output_layers[0].is_head and output_layers[0].name:
        head = output_layers[0]
        hook_point = detector.find_dropout_input(head.call_stack) or HookPoint(head.name, "input")
        return replace(hook_point, head=head.name)
    head_names = [layer.name for layer in output_layers if layer.is_head and layer.name]
    if len(head_names) > 1:
        raise InputError(
            f"{type(model).__name__} has several heads: {format_names(head_names)}. "
            f'Specify one, as in attach(model, "{head_names[0]}", at="input").'
        )
    linear_names = [name for name, module in model.named_modules() if name and isinstance(module, _LINEAR_TYPES)]
    candidates = dict.fromkeys([*linear_names[:-4:-1], *(name for name, _ in model.named_children())])
    raise InputError(
        f"Found no single head that produces the output of {type(model).__name__}. "
        f"Specify layer=, or call unalike.diversify on a tensor. Candidates: {format_names(candidates) or 'none'}."
    )


def find_hook_points(
    model: nn.Module, layers: LayerSelection | None, at: ModuleSide | None, select: TensorSelector, call: CallSelector
) -> list[HookPoint]:
    """Return the hook points that the arguments of `attach` or `capture` specify."""
    if layers is not None:
        return resolve_hook_points(model, layers, at, select, call)
    if at not in (None, "input") or select is not None:
        raise InputError(f'at="output" and select= require a named layer, got layer=None, {at=} and {select=}.')
    return [replace(find_default_hook_point(model), call=call)]
