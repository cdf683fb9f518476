"""Export a saved model as a single ONNX or torch.export file, and verify it against the model."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from os import PathLike
from pathlib import Path
from statistics import quantiles
from time import perf_counter
from typing import Any

import torch
from torch import nn

from unalike.errors import InputError, import_optional_module
from unalike.exporters.dimensions import Dimension, Shapes, find_dynamic_dimensions, get_shapes
from unalike.exporters.formats import ExportedFile, InferenceFunction, serialize_onnx, serialize_pt2
from unalike.exporters.programs import KeywordModel, trace_program
from unalike.exporters.result import ExportResult
from unalike.exporters.verification import ReferenceModel, Verification, format_error
from unalike.inference.predictor import Predictor
from unalike.inference.standalone import StandaloneModel
from unalike.jobs.files import write_atomically
from unalike.serialization.signatures import InputSignature
from unalike.serialization.storage import load
from unalike.tracing.hook_points import disable_attention_fast_path

# Protobuf limits an ONNX file with embedded weights to 2 GB. The remainder is reserved for the graph.
_MAX_ONNX_WEIGHT_BYTES = 2**31 - 2**24
_HALF_PRECISION_DTYPES = ("float16", "bfloat16")
_MIN_RUN_COUNT, _MIN_TIMING_SECONDS = 7, 0.2


@contextmanager
def _configure_torch_for_export() -> Iterator[None]:
    """Suppress the exporters' warnings, which concern their internals, and disable the fused attention path.

    That path cannot be traced, and its outputs at padded positions differ from those of the regular path.
    """
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        # Standard error is redirected because a failed trace prints its graph.
        with disable_attention_fast_path(), warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _prepare_for_onnx(network: nn.Module, signature: InputSignature, notes: list[str]) -> InputSignature:
    """Convert a half-precision `network` to float32 in place, and return its new signature."""
    import_optional_module("onnxscript", "onnx")
    dtypes = {str(parameter.dtype).removeprefix("torch.") for parameter in network.parameters()}
    if half_dtypes := sorted(dtypes.intersection(_HALF_PRECISION_DTYPES)):
        network.float()
        signature = [
            entry | {"dtype": "float32"} if entry["dtype"] in _HALF_PRECISION_DTYPES else entry for entry in signature
        ]
        notes.append(
            f"The file uses float32 for the model's {' and '.join(half_dtypes)} weights, inputs and outputs, because "
            "ONNX Runtime lacks half-precision CPU kernels. A .pt2 file keeps the dtype."
        )
    if sum(parameter.nbytes for parameter in network.parameters()) > _MAX_ONNX_WEIGHT_BYTES:
        raise InputError("The weights exceed the 2 GB limit of an ONNX file. Export this model as .pt2.")
    return signature


def _list_output_names(reference: ReferenceModel, shapes: Shapes) -> list[str]:
    """Return the model's output names, or raise `InputError` if random inputs of `shapes` cannot verify them."""
    problem = f"Cannot verify an export on random inputs of the shapes {reference.format_shapes(shapes)}"
    remedy = "Export unalike.load(directory).network with torch.export and your own inputs."
    try:
        outputs = reference.model(**reference.create_inputs(shapes))
    except Exception as error:  # A model can reject its inputs with any exception.
        raise InputError(f"{problem}. The model raises: {format_error(error)} {remedy}") from error
    if not outputs:
        raise InputError(f"{problem}: the model returns no tensor. {remedy}")
    for name, tensor in outputs.items():
        if tensor.numel() and tensor.isnan().all():
            raise InputError(f"{problem}: the model's output {name!r} is NaN. {remedy}")
    return list(outputs)


def _create_verified_file(
    reference: ReferenceModel, dimensions: list[Dimension], is_onnx: bool, metadata: Mapping[str, str], notes: list[str]
) -> tuple[ExportedFile, Verification, list[Dimension], list[str]]:
    """Export the model, and fix dimensions until the file is valid. Each fixed dimension adds a message to `notes`.

    Returns:
        The file, its verification, its dynamic dimensions and its output names.
    """
    model, signature = reference.model, reference.signature
    while True:
        shapes = get_shapes(signature, {dimension: dimension.size for dimension in dimensions})
        output_names = _list_output_names(reference, shapes)
        try:
            program = trace_program(model, reference.create_inputs(shapes), dimensions)
            if is_onnx:
                file = serialize_onnx(program, model.input_names, output_names, dimensions, metadata)
            else:
                file = serialize_pt2(program, dimensions, metadata)
            reasons = dict.fromkeys(file.constraints.static_dimensions, "the model uses that size as a Python integer")
            if not reasons:
                verification = Verification(file, reference, dimensions)
                if not (reasons := verification.invalid_dimensions):
                    return file, verification, dimensions, output_names
        except InputError:
            raise
        except Exception as error:  # The exporters' exceptions have no common base class.
            # The lengths of token sequences are the last to be fixed.
            candidates = [dimension for dimension in dimensions if not dimension.is_batch]
            candidates = [d for d in candidates if d.axes[0][1] not in signature[d.axes[0][0]]["vary"]] or candidates
            if not candidates:
                remedy = " Try a .pt2 file, which supports more operators." if is_onnx else ""
                raise InputError(f"torch cannot export this model: {format_error(error)}{remedy}") from error
            reasons = dict.fromkeys(candidates, "the exporter fails when it is dynamic")
        # Fixing the other dimensions can make the graph valid for every batch size.
        reasons = {dimension: reason for dimension, reason in reasons.items() if not dimension.is_batch} or reasons
        for dimension, reason in reasons.items():
            input_index, axis = dimension.axes[0]
            subject = f"axis {axis} of {model.input_names[input_index]}"
            if dimension.is_batch:
                raise InputError(
                    f"The exported graph is only valid for some batch sizes ({subject}), so no file was written: "
                    f"{reason}. In the model's forward, use x.shape[0] for len(x), and do not branch or loop on it."
                )
            notes.append(f"The file fixes {subject} at {signature[input_index]['shape'][axis]}, because {reason}.")
        dimensions = [dimension for dimension in dimensions if dimension not in reasons]


def _name_dimensions(dimensions: Sequence[Dimension]) -> dict[Dimension, str]:
    """Return "batch" or "size" for each of `dimensions`, with a number if several share that name."""
    names: dict[Dimension, str] = {}
    for prefix, is_batch in (("batch", True), ("size", False)):
        members = sorted((d for d in dimensions if d.is_batch == is_batch), key=lambda dimension: dimension.axes)
        names |= {d: f"{prefix}_{index}" if len(members) > 1 else prefix for index, d in enumerate(members, 1)}
    return names


def _measure_latency_quartiles(
    functions: Sequence[InferenceFunction], reference: ReferenceModel, shapes: Shapes
) -> list[list[float]]:
    """Return the three quartiles of each function's latency. They run alternately, after one warm-up run."""
    durations_by_function: list[list[float]] = [[] for _ in functions]
    inputs, deadline = reference.create_inputs(shapes), perf_counter() + _MIN_TIMING_SECONDS
    while len(durations_by_function[0]) <= _MIN_RUN_COUNT or perf_counter() < deadline:
        for function, durations in zip(functions, durations_by_function, strict=True):
            start_time = perf_counter()
            function(**inputs)
            durations.append(perf_counter() - start_time)
    return [quantiles(durations[1:], method="inclusive") for durations in durations_by_function]


@torch.no_grad()
def export_network(
    network: nn.Module, signature: InputSignature, output_path: Path, legend: Mapping[str, Any] | None = None
) -> ExportResult:
    """Export `network`, and write the file only if its outputs match those of `network`.

    Args:
        network: A module on the CPU. For ONNX, half-precision weights are converted to float32 in place.
        signature: The description of its inputs.
        output_path: The file to write. Its suffix selects the format.
        legend: Data to embed in the file as JSON, under the key "legend". It specifies the size of each input axis
            except the batch axis, so those axes are fixed.
    """
    is_onnx = output_path.suffix == ".onnx"
    metadata = {} if legend is None else {"legend": json.dumps(legend)}
    notes: list[str] = []
    if is_onnx:
        signature = _prepare_for_onnx(network, signature, notes)
    reference = ReferenceModel(model := KeywordModel(network, signature).eval())
    with _configure_torch_for_export():
        dimensions = find_dynamic_dimensions(signature, reference.accepts_shapes)
        dimensions = [dimension for dimension in dimensions if legend is None or dimension.is_batch]
        file, verification, dimensions, outputs = _create_verified_file(reference, dimensions, is_onnx, metadata, notes)
    names = _name_dimensions(dimensions)
    notes += [f"The file requires {names[d]} <= {size}." for d, size in file.constraints.max_sizes.items()]
    if verification.rejected_shapes:
        shapes = reference.format_shapes(verification.rejected_shapes[0])
        notes.append(f"The file raises an error for some shapes that the model accepts, such as {shapes}.")
    timed_shapes = verification.verified_shapes[0]
    with warnings.catch_warnings(action="ignore"):
        pytorch, exported = _measure_latency_quartiles([model, file.run_model], reference, timed_shapes)
    write_atomically(output_path, file.content)
    return ExportResult(
        output_path,
        model.input_names,
        outputs,
        verification.difference,
        (pytorch[1], exported[1]),
        latency_quartiles=((pytorch[0], pytorch[2]), (exported[0], exported[2])),
        timed_inputs=reference.format_shapes(timed_shapes),
        shapes=dict(zip(model.input_names, get_shapes(signature, names), strict=True)),
        verified_shape_count=len(verification.verified_shapes),
        notes=notes,
    )


def export(
    folder: str | PathLike[str],
    out: str | PathLike[str],
    *,
    model: str | nn.Module | Callable[..., nn.Module] | None = None,
    overwrite: bool = False,
) -> ExportResult:
    """Export a saved model as one file that runs without unalike, and verify it against the model.

    Args:
        folder: The directory that `shrink` or `compare` saved. A model's numeric preprocessing is exported with it.
        out: The output path, which ends in .onnx, or in .pt2 for `torch.export.load`.
        model: The factory or the original model for a custom class, as in `load`.
        overwrite: Whether to replace `out` if it exists.

    Returns:
        An `ExportResult` with the input names and shapes, the output names, the maximum difference and the latencies.
    """
    output_path = Path(out)
    if output_path.suffix not in (".onnx", ".pt2"):
        raise InputError(f"The output file name must end in .onnx or .pt2, got {output_path.name!r}.")
    if output_path.exists() and not overwrite:
        raise InputError(f"{output_path} already exists. Choose another --out, or add --overwrite.")
    if not output_path.parent.is_dir():
        raise InputError(f"Cannot write {output_path.name}: the directory {output_path.parent} does not exist.")
    loaded_model = load(folder, model)
    if isinstance(loaded_model, Predictor):
        standalone_model = StandaloneModel(loaded_model)
        return export_network(standalone_model, standalone_model.signature, output_path, standalone_model.legend)
    if loaded_model.signature is None:
        raise InputError("This model has inputs other than tensors. Export its network with torch.export.")
    return export_network(loaded_model.network, loaded_model.signature, output_path)
