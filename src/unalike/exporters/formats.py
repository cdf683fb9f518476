"""Serialize a traced program as the content of an ONNX or .pt2 file, and load that content to run it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from unalike.errors import import_optional_module
from unalike.exporters.dimensions import Dimension
from unalike.exporters.programs import SizeConstraints

#: A function from keyword inputs to named outputs.
InferenceFunction = Callable[..., Mapping[str, Tensor]]


@dataclass(frozen=True)
class ExportedFile:
    """A file that has not been written yet.

    Attributes:
        content: The bytes of the file.
        run_model: A function that runs `content`.
        constraints: The conditions on input sizes that its graph assumes.
        checks_guards: Whether the file raises an error for all sizes that violate `constraints`.
    """

    content: bytes
    run_model: InferenceFunction
    constraints: SizeConstraints
    checks_guards: bool


def serialize_pt2(
    program: ExportedProgram, dimensions: Sequence[Dimension], metadata: Mapping[str, str]
) -> ExportedFile:
    """Return `program` as a .pt2 file without stack traces, with each item of `metadata` as an extra file."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    torch.export.save(program, buffer := BytesIO(), extra_files=dict(metadata))
    content = buffer.getvalue()
    return ExportedFile(
        content, torch.export.load(BytesIO(content)).module(), SizeConstraints(program, dimensions), checks_guards=True
    )


def _clear_debug_information(message: Any) -> None:
    """Clear the metadata and docstrings, which contain stack traces, in the protobuf `message` and its descendants."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None and field.is_repeated:
            for child in getattr(message, field.name):
                _clear_debug_information(child)
        elif field.message_type is not None and message.HasField(field.name):
            _clear_debug_information(getattr(message, field.name))


def _rename_conflicting_values(model: Any) -> None:
    """Rename each intermediate value of the onnx_ir `model` that has the name of an input or output."""
    interface_values = {*model.graph.inputs, *model.graph.outputs}
    interface_names = {value.name for value in interface_values}
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.name in interface_names and value not in interface_values:
            value.name += "/intermediate"


def _insert_size_checks(model: Any, max_sizes: Mapping[Dimension, int]) -> None:
    """Make the onnx_ir `model` fail on an input that exceeds `max_sizes`.

    ONNX has no assertion operator, so the input is reshaped to its own shape, clipped to `max_sizes`.
    """
    ir = import_optional_module("onnxscript", "onnx").ir
    max_sizes_by_axis = {axis: size for dimension, size in max_sizes.items() for axis in dimension.axes}
    for input_index in sorted({input_index for input_index, _ in max_sizes_by_axis}):
        value = model.graph.inputs[input_index]
        consumers, prefix = list(value.uses()), f"{value.name}_exceeds_max_size"
        max_shape = [max_sizes_by_axis.get((input_index, axis), 2**62) for axis in range(len(value.shape))]
        limit = ir.node("Constant", [], {"value": ir.tensor(np.array(max_shape, np.int64))})
        shape = ir.node("Shape", [value])
        clipped_shape = ir.node("Min", [shape.outputs[0], limit.outputs[0]])
        check = ir.node("Reshape", [value, clipped_shape.outputs[0]], name=prefix)
        nodes = [limit, shape, clipped_shape, check]
        for node in nodes:
            node.outputs[0].name = f"{prefix}_{node.op_type}"
        model.graph.insert_before(model.graph[0], nodes)
        for consumer, operand_index in consumers:
            consumer.replace_input_with(operand_index, check.outputs[0])


def serialize_onnx(
    program: ExportedProgram,
    input_names: Sequence[str],
    output_names: Sequence[str],
    dimensions: Sequence[Dimension],
    metadata: Mapping[str, str],
) -> ExportedFile:
    """Return `program` as an ONNX file that runs in ONNX Runtime on the CPU.

    Args:
        program: The traced program.
        input_names: The names of its inputs, in order.
        output_names: The names of its outputs, in order.
        dimensions: The dimensions that were traced as symbols.
        metadata: The only metadata that the file will contain.
    """
    onnx_program: Any = torch.onnx.export(
        program, input_names=input_names, output_names=output_names, dynamo=True, verbose=False
    )
    constraints = SizeConstraints(program, dimensions)  # The conversion decomposes operators, which adds guards.
    _rename_conflicting_values(onnx_program.model)
    _insert_size_checks(onnx_program.model, constraints.max_sizes)
    model_proto = onnx_program.model_proto
    _clear_debug_information(model_proto)
    for key, value in metadata.items():
        model_proto.metadata_props.add(key=key, value=value)
    content = model_proto.SerializeToString()
    onnxruntime = import_optional_module("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Errors are raised as well as logged, and verification expects some.
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Spinning threads would slow PyTorch's runs.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run_session(**inputs: Tensor) -> dict[str, Tensor]:
        arrays = session.run(list(output_names), {name: tensor.numpy() for name, tensor in inputs.items()})
        return {name: torch.from_numpy(array) for name, array in zip(output_names, arrays, strict=True)}

    return ExportedFile(content, run_session, constraints, checks_guards=False)
