"""Compare an exported file with its model on random inputs of many sizes."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import torch
from torch import Tensor

from unalike.errors import InputError
from unalike.exporters.dimensions import Dimension, Shapes, get_shapes
from unalike.exporters.formats import ExportedFile
from unalike.exporters.programs import KeywordModel
from unalike.serialization.signatures import create_random_inputs

_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-3, 1e-6
# Rounding can reorder nearly equal scores, which changes the indices and masks that are derived from them.
_MAX_INTEGER_MISMATCH_FRACTION = 0.01
# Larger magnitudes are fill values, such as the -1e9 of a masked logit, and must not widen the tolerance.
_MAX_REGULAR_MAGNITUDE = 1e8
# The product of the dynamic sizes in a test is at most this multiple of the traced one, or at most the constant.
_MAX_GROWTH_FACTOR, _MAX_SIZE_PRODUCT = 8, 4096
# The number of violations of one guard that are tried until the model accepts one.
_MAX_VIOLATION_COUNT = 8
_ANSI_CODE_PATTERN = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def format_error(error: BaseException) -> str:
    """Return the whole messages of `error` and its causes on one line, without ANSI codes."""
    messages: list[str] = []
    cause: BaseException | None = error
    while cause is not None:
        message = " ".join(_ANSI_CODE_PATTERN.sub("", str(cause)).split()) or type(cause).__name__
        if not any(message in earlier_message for earlier_message in messages):
            messages.append(message)
        cause = cause.__cause__
    return " Cause: ".join(messages).removesuffix(".") + "."


class ReferenceModel:
    """The model, as the source of the expected outputs on seeded random inputs."""

    def __init__(self, model: KeywordModel) -> None:
        self.model, self.signature = model, model.wrapper.signature

    def create_inputs(self, shapes: Shapes) -> dict[str, Tensor]:
        """Return new tensors by input name. Their values depend only on `shapes`."""
        return dict(zip(self.model.input_names, create_random_inputs(self.signature, shapes), strict=True))

    def compute_outputs(self, shapes: Shapes) -> dict[str, Tensor] | None:
        """Return the outputs for inputs of `shapes`, or None if the model rejects them."""
        try:
            return self.model(**self.create_inputs(shapes))
        except Exception:  # A model can reject a shape with any exception.
            return None

    def accepts_shapes(self, shapes: Shapes) -> bool:
        """Return whether the model runs on inputs of `shapes`."""
        return self.compute_outputs(shapes) is not None

    def format_shapes(self, shapes: Shapes) -> str:
        """Return the input names with `shapes`, as in "input_ids (3, 12)"."""
        return ", ".join(f"{name} {shape}" for name, shape in zip(self.model.input_names, shapes, strict=True))


class _OutputMismatchError(Exception):
    """An output of the file differs from the model's."""


def _compute_magnitude(tensor: Tensor) -> float:
    magnitudes = tensor.double().abs().flatten()
    regular_magnitudes = magnitudes[magnitudes < _MAX_REGULAR_MAGNITUDE]
    return float(regular_magnitudes.max()) if len(regular_magnitudes) else 0.0


def _compare_output(name: str, actual: Tensor, expected: Tensor, magnitude: float) -> float:
    """Return the maximum absolute difference, or raise `_OutputMismatchError` if it is large for `magnitude`."""
    # At a size of 1, `squeeze()` removes an axis that the traced graph keeps.
    if actual.squeeze().shape != expected.squeeze().shape:
        raise _OutputMismatchError(f"{name} has shape {tuple(actual.shape)} instead of {tuple(expected.shape)}")
    actual = actual.reshape(expected.shape)
    if not expected.is_floating_point():
        if (mismatch_count := int((actual != expected).sum())) > _MAX_INTEGER_MISMATCH_FRACTION * expected.numel():
            raise _OutputMismatchError(f"{name} differs in {mismatch_count} of {expected.numel()} elements")
        return 0.0
    relative_tolerance = max(_RELATIVE_TOLERANCE, 2 * torch.finfo(expected.dtype).eps)
    tolerance = relative_tolerance * magnitude + _ABSOLUTE_TOLERANCE
    differences = (actual - expected).abs()
    is_close = torch.isclose(actual, expected, rtol=relative_tolerance, atol=tolerance, equal_nan=True)
    if not is_close.all():
        difference = float(differences[~is_close].max())
        raise _OutputMismatchError(f"{name} differs by {difference:.2g}, above the tolerance of {tolerance:.2g}")
    return float(differences.nan_to_num(0.0).max()) if differences.numel() else 0.0


def _compare_outputs(
    actual_outputs: Mapping[str, Tensor], expected_outputs: Mapping[str, Tensor], magnitudes: Mapping[str, float]
) -> float:
    """Return the maximum difference. Each output has its own tolerance, so none is hidden by a larger one."""
    if actual_outputs.keys() != expected_outputs.keys():
        raise _OutputMismatchError(f"the outputs are {list(actual_outputs)} instead of {list(expected_outputs)}")
    return max(
        _compare_output(name, actual_outputs[name], expected, max(magnitudes[name], _compute_magnitude(expected)))
        for name, expected in expected_outputs.items()
    )


def _is_affordable(sizes: Mapping[Dimension, int]) -> bool:
    traced_product = math.prod(dimension.size for dimension in sizes)
    return math.prod(sizes.values()) <= max(_MAX_GROWTH_FACTOR * traced_product, _MAX_SIZE_PRODUCT)


def _list_test_sizes(dimensions: Sequence[Dimension], max_sizes: Mapping[Dimension, int]) -> list[dict[Dimension, int]]:
    """Return sizes from 1 to 4 times the traced size: for each dimension alone, and then for all together.

    Even multiples pass through strided layers, and odd sizes expose rounding. Long inputs have one sample, to
    save time.
    """
    single_sample = {dimension: 1 for dimension in dimensions if dimension.is_batch}
    test_sizes = [
        (single_sample if size > dimension.size and not dimension.is_batch else {})
        | {dimension: min(size, max_sizes.get(dimension, size))}
        for dimension in dimensions
        for size in (1, dimension.size // 2, (dimension.size // 2) | 1, 2 * dimension.size + 1, 4 * dimension.size)
    ]
    for factor in (0.5, 2):
        sizes = {d: 2 if d.is_batch else max(2, int(factor * d.size)) for d in dimensions}
        test_sizes.append({dimension: min(size, max_sizes.get(dimension, size)) for dimension, size in sizes.items()})
    return test_sizes


class Verification:
    """Runs a file and its model at regular sizes, and at sizes that violate the assumptions of the file's graph.

    Args:
        file: The exported file.
        reference: The model.
        dimensions: The dimensions that are dynamic in the file.

    Attributes:
        difference: The maximum absolute difference of the floating-point outputs, over `verified_shapes`.
        verified_shapes: The input shapes at which the outputs matched, starting with the traced ones.
        rejected_shapes: The input shapes that the model accepts, and for which the file raises an error.
        invalid_dimensions: The dimensions that must be fixed, each with the reason.

    Raises:
        InputError: The outputs differ at the traced sizes.
    """

    def __init__(self, file: ExportedFile, reference: ReferenceModel, dimensions: Sequence[Dimension]) -> None:
        self._file, self._reference = file, reference
        self._traced_sizes = {dimension: dimension.size for dimension in dimensions}
        shapes = get_shapes(reference.signature, self._traced_sizes)
        expected_outputs = reference.model(**reference.create_inputs(shapes))
        self._magnitudes = {name: _compute_magnitude(tensor) for name, tensor in expected_outputs.items()}
        actual_outputs = file.run_model(**reference.create_inputs(shapes))
        try:
            self.difference = _compare_outputs(actual_outputs, expected_outputs, self._magnitudes)
        except _OutputMismatchError as error:
            raise InputError(
                f"The exported model's outputs differ from the original's, so no file was written: {error}. Remove "
                "any randomness from the model's forward in eval mode, or export it in the other format."
            ) from None
        self.verified_shapes = [shapes]
        self.rejected_shapes: list[Shapes] = []
        self.invalid_dimensions: dict[Dimension, str] = {}
        self._is_accepted_by_shapes = {shapes: True}
        for violations in file.constraints.find_violations(dimensions):
            self._verify_guard(violations)
        for sizes in _list_test_sizes(dimensions, file.constraints.max_sizes):
            if _is_affordable(self._traced_sizes | sizes):
                self._verify_sizes(sizes)
        for dimension in dimensions:
            input_index, axis = dimension.axes[0]
            if {shapes[input_index][axis] for shapes in self.verified_shapes} == {dimension.size}:
                self.invalid_dimensions.setdefault(dimension, "the file did not run at any other size")

    def _verify_guard(self, violations: Iterable[dict[Dimension, int]]) -> None:
        """Compare the outputs at the first of `violations` that the model accepts. Most guards do not affect them."""
        for index, sizes in enumerate(islice(violations, _MAX_VIOLATION_COUNT)):
            if _is_affordable(self._traced_sizes | sizes):
                if self._verify_sizes(sizes):
                    return
            elif index == 0 and not self._file.checks_guards:
                self._invalidate_dimensions(sizes, "the model takes another branch, which is too large to verify")
                return

    def _verify_sizes(self, sizes: dict[Dimension, int]) -> bool:
        """Compare the outputs at `sizes` and record the result. Return False if the model rejects `sizes`."""
        reference, shapes = self._reference, get_shapes(self._reference.signature, self._traced_sizes | sizes)
        if shapes in self._is_accepted_by_shapes or sizes.keys() & self.invalid_dimensions.keys():
            return self._is_accepted_by_shapes.get(shapes, True)
        expected_outputs = reference.compute_outputs(shapes)
        self._is_accepted_by_shapes[shapes] = expected_outputs is not None
        if expected_outputs is None:
            return False
        try:
            actual_outputs = self._file.run_model(**reference.create_inputs(shapes))
        except Exception:  # The runtimes' exceptions have no common base class.
            self.rejected_shapes.append(shapes)
            return True
        try:
            self.difference = max(self.difference, _compare_outputs(actual_outputs, expected_outputs, self._magnitudes))
            self.verified_shapes.append(shapes)
        except _OutputMismatchError as error:
            self._invalidate_dimensions(sizes, str(error))
        return True

    def _invalidate_dimensions(self, sizes: dict[Dimension, int], reason: str) -> None:
        """Record that the file is invalid at `sizes`. A batch dimension is the cause only if `sizes` has no other."""
        shapes = get_shapes(self._reference.signature, self._traced_sizes | sizes)
        for dimension in [dimension for dimension in sizes if not dimension.is_batch] or sizes:
            self.invalid_dimensions.setdefault(dimension, f"for {self._reference.format_shapes(shapes)}, {reason}")
