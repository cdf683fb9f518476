"""Trace a model with torch.export, and read the conditions on input sizes under which the traced graph is valid."""

import keyword
import math
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition

from unalike.batching.outputs import find_named_tensors
from unalike.exporters.dimensions import Dimension, InputAxis
from unalike.serialization.signatures import FlatInputWrapper, InputSignature

# Upper bounds are found by bisection up to the first size. Other guards are tested at sizes up to the second.
_MAX_BOUNDED_SIZE, _MAX_SCANNED_SIZE = 2**24, 2**16


def _convert_to_identifier(name: str) -> str:
    identifier = re.sub(r"\W|^(?=\d)", "_", name)
    return f"{identifier}_" if keyword.iskeyword(identifier) else identifier


class KeywordModel(nn.Module):
    """A wrapper that accepts the tensors of `signature` by keyword, and returns the outputs of every dtype by name.

    Attributes:
        input_names: The keywords, in the order of `signature`.
    """

    def __init__(self, network: nn.Module, signature: InputSignature) -> None:
        super().__init__()
        self.wrapper = FlatInputWrapper(network, signature)
        self.input_names = [_convert_to_identifier(entry["name"]) for entry in signature]

        def forward(**inputs: Tensor) -> dict[str, Tensor]:
            outputs = find_named_tensors(self.wrapper.run_network([inputs[name] for name in self.input_names]))
            # The inputs and outputs of an ONNX graph share one namespace.
            return {f"{name}_output" if name in inputs else name: tensor for name, tensor in outputs.items()}

        # torch.export names the program's parameters after those of `forward`.
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in self.input_names]
        forward.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def trace_program(model: KeywordModel, inputs: dict[str, Tensor], dimensions: Sequence[Dimension]) -> ExportedProgram:
    """Trace `model` on `inputs` with `dimensions` as symbols. torch fixes those that the model uses as integers."""
    dynamic_shapes: dict[str, dict[int, Any]] = {name: {} for name in inputs}
    for dimension in dimensions:
        for input_index, axis in dimension.axes:
            dynamic_shapes[model.input_names[input_index]][axis] = Dim.AUTO
    # The default decompositions of recurrent layers unroll the sequence, which fixes its length.
    with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
        return torch.export.export(model, (), inputs, dynamic_shapes=dynamic_shapes)


class SizeConstraints:
    """The conditions on input sizes that tracing assumed. A .pt2 file checks them, and the ONNX exporter drops them.

    Args:
        program: The traced program.
        dimensions: The dimensions that were traced as symbols.

    Attributes:
        static_dimensions: The dimensions that tracing replaced with constants.
        max_sizes: The largest valid size of each dimension that has one.
    """

    def __init__(self, program: ExportedProgram, dimensions: Sequence[Dimension]) -> None:
        user_inputs = program.graph_signature.user_inputs
        placeholders = [node for node in program.graph.find_nodes(op="placeholder") if node.name in user_inputs]
        sizes: dict[InputAxis, Any] = {
            (input_index, axis): size.node
            for input_index, node in enumerate(placeholders)
            for axis, size in enumerate(node.meta["val"].shape)
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number
        }
        self.static_dimensions = [dimension for dimension in dimensions if not sizes.keys() >= set(dimension.axes)]
        self.max_sizes: dict[Dimension, int] = {}
        self._guards: list[Any] = []
        self._dimensions_by_symbol: dict[Any, Dimension] = {}
        if not sizes:
            return
        shape_env = next(iter(sizes.values())).shape_env
        self._guards = list(dict.fromkeys(guard.expr for guard in shape_env.guards))
        for dimension in dimensions:
            for size in (sizes[axis] for axis in dimension.axes if axis in sizes):
                self._dimensions_by_symbol[size._expr] = dimension  # `expr` would substitute equal symbols.
        for guard in self._guards:
            self._update_max_size(guard)

    def _update_max_size(self, guard: Any) -> None:
        """Lower `max_sizes` if `guard` is an upper bound on one dimension, such as `12 * size <= 1000`."""
        dimension, *other_dimensions = {self._dimensions_by_symbol.get(x) for x in guard.free_symbols} or {None}
        if dimension is None or other_dimensions or getattr(guard, "rel_op", "") not in ("<", "<=", ">", ">="):
            return
        sizes = range(dimension.size, self.max_sizes.get(dimension, dimension.size + _MAX_BOUNDED_SIZE) + 1)
        if self._violates_guard(guard, {dimension: sizes[-1]}):
            index = bisect_left(sizes, True, key=lambda size: self._violates_guard(guard, {dimension: size}))
            self.max_sizes[dimension] = sizes[max(0, index - 1)]

    def find_violations(self, dimensions: Sequence[Dimension]) -> list[Iterator[dict[Dimension, int]]]:
        """Return, for each guard on `dimensions`, an iterator over the sizes within `max_sizes` that violate it."""
        violations = []
        for guard in self._guards:
            dimensions_in_guard = {self._dimensions_by_symbol.get(symbol) for symbol in guard.free_symbols}
            if None not in dimensions_in_guard:
                violations.append(self._iter_violations(guard, [d for d in dimensions if d in dimensions_in_guard]))
        return violations

    def _iter_violations(self, guard: Any, dimensions: Sequence[Dimension]) -> Iterator[dict[Dimension, int]]:
        """Yield violations of `guard` that vary one of `dimensions` or all, the nearest to the traced sizes first."""
        centers = [
            *(abs(int(atom)) for atom in guard.atoms() if atom.is_Integer),
            *(factor * dimension.size for dimension in dimensions for factor in (1, 2, 3)),
            *(2**exponent for exponent in range(1, _MAX_SCANNED_SIZE.bit_length())),
        ]
        candidates = [
            {dimension: min(size, self.max_sizes.get(dimension, _MAX_SCANNED_SIZE)) for dimension in varied_dimensions}
            for size in sorted({max(2, center + offset) for center in centers for offset in (-1, 0, 1)})
            for varied_dimensions in dict.fromkeys([*((dimension,) for dimension in dimensions), tuple(dimensions)])
            if varied_dimensions
        ]
        candidates.sort(key=lambda sizes: sum(abs(math.log(size / d.size)) for d, size in sizes.items()))
        traced_sizes = {dimension: dimension.size for dimension in dimensions}
        yield from (traced_sizes | sizes for sizes in candidates if self._violates_guard(guard, sizes))

    def _violates_guard(self, guard: Any, sizes: dict[Dimension, int]) -> bool:
        values = {
            symbol: sizes.get(dimension, dimension.size) for symbol, dimension in self._dimensions_by_symbol.items()
        }
        try:
            return not guard.xreplace(values)
        except (ZeroDivisionError, AssertionError):  # An intermediate size is zero or negative.
            return False
