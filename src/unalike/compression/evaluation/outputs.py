"""The outputs that compression preserves: their types, their rows and the error between two models' rows."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unalike.batching.batch import Batch
from unalike.batching.outputs import extract_named_outputs, find_named_tensors
from unalike.compression.evaluation.column_statistics import ColumnStatistics, compute_column_statistics
from unalike.compression.evaluation.label_evidence import infer_label_types
from unalike.compression.evaluation.output_origins import trace_output_origins
from unalike.compression.evaluation.output_types import OUTPUT_KINDS, OutputEvidence, Task, infer_output_type
from unalike.compression.evaluation.readings import READINGS, Reading
from unalike.errors import InputError, create_unknown_name_error
from unalike.tracing.linear_layers import extract_rows

# This logit is low enough to have zero probability, and is still finite.
_MASKED_LOGIT = -1e4
# A sigmoid's output is clamped to this distance from 0 and 1, which float32 still resolves, before it is inverted.
_PROBABILITY_EPSILON = 1e-7

OutputSelector = Callable[[Any], Any]


class OutputRows(NamedTuple):
    """One output as a (rows, classes or features) matrix, and the index of the sample to which each row belongs."""

    values: Tensor
    sample_indices: Tensor


@dataclass(frozen=True)
class OutputSpec:
    """The type of one output tensor.

    Attributes:
        name: The name of the tensor.
        kind: One of `OUTPUT_KINDS`, "discrete" for integers and Booleans, or "unknown" if there is no evidence.
        axis: The axis of its classes or features.
        task: The task whose metrics describe the output.
        readings: The keys in `READINGS` of the readings under which the change is measured.
        evidence: A clause that states why the output has this type, such as "the labels are class indices".
        column_count: The number of columns of the tensor on the example batch.
        is_probability: Whether the tensor holds probabilities, which `extract_rows` converts to logits.
        has_probability_columns: Whether a sigmoid or a softmax produced any of the columns.
    """

    name: str
    kind: str
    axis: int
    task: Task = "unknown"
    readings: tuple[str, ...] = ()
    evidence: str = ""
    column_count: int = 1
    is_probability: bool = False
    has_probability_columns: bool = False

    @property
    def has_classes(self) -> bool:
        """Whether the rows are known to be the logits of mutually exclusive classes."""
        return self.kind in ("scores", "probabilities")

    def extract_rows(self, tensor: Tensor, batch: Batch) -> OutputRows:
        """Return the rows of `tensor` that are not padding in `batch`, with probabilities converted to logits."""
        if self.kind == "discrete":
            tensor = tensor[..., None]
        if tensor.ndim < 2:  # A model that squeezes its output also removes the sample axis of a single sample.
            tensor = tensor.reshape(-1, self.column_count)
        mask = batch.mask
        if mask is not None and self.task == "question_answering" and mask.shape == tensor.shape:
            tensor = tensor.masked_fill(~mask, _MASKED_LOGIT)  # The classes are the positions.
        if batch.time_first and tensor.ndim == 3:
            tensor = tensor.transpose(0, 1)
        rows = extract_rows(tensor, self.axis)
        sample_indices = torch.arange(len(rows), device=rows.device) * batch.size // max(1, len(rows))
        if mask is not None and mask.shape == tensor.movedim(self.axis, -1).shape[:-1] and not mask.all():
            rows, sample_indices = rows[mask.flatten()], sample_indices[mask.flatten()]
        if self.is_probability:
            is_distribution = self.has_classes and rows.shape[1] > 1
            rows = rows.clamp_min(1e-30).log() if is_distribution else rows.logit(_PROBABILITY_EPSILON)
        if self.has_classes and rows.shape[1] == 1:  # A binary output needs a column for the negative class.
            rows = torch.cat([torch.zeros_like(rows), rows], 1)
        return OutputRows(rows, sample_indices)

    def compute_statistics(self, rows_by_batch: Iterable[Tensor]) -> ColumnStatistics | None:
        """Return the statistics of the teacher's rows, or None, without iterating, if no reading requires them."""
        reading = next((READINGS[name] for name in self.readings if READINGS[name].uses_statistics), None)
        if reading is None:
            return None
        values_by_batch = (self._convert_rows(reading, rows) for rows in rows_by_batch)
        return compute_column_statistics(values_by_batch, self.has_probability_columns)

    def compute_errors(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None
    ) -> tuple[Tensor, Tensor]:
        """Return the errors and the normalizers under all readings, each with shape (rows, components)."""
        errors, normalizers = zip(
            *(
                reading.compute_errors(teacher_values, student_values, statistics, self.column_count)
                for reading, teacher_values, student_values in self._pair_rows(teacher_rows, student_rows)
            ),
            strict=True,
        )
        return torch.cat(errors, 1), torch.cat(normalizers, 1)

    def compute_loss(
        self, teacher_rows: Tensor, student_rows: Tensor, statistics: ColumnStatistics | None, temperature: float
    ) -> Tensor:
        """Return the sum of the distillation losses of all readings."""
        statistics = statistics and statistics.fit_column_count(teacher_rows.shape[1])
        losses = [
            reading.compute_loss(teacher_values, student_values, statistics, temperature)
            for reading, teacher_values, student_values in self._pair_rows(teacher_rows, student_rows)
        ]
        return torch.stack(losses).sum()

    def project_rows(self, rows: Tensor, statistics: ColumnStatistics | None, generator: torch.Generator) -> Tensor:
        """Return a random projection of `rows`, whose gradient points along directions that increase the change."""
        statistics = statistics and statistics.fit_column_count(rows.shape[1])
        projections = []
        for name in self.readings:
            values = self._convert_rows(READINGS[name], rows)
            # The rows reuse 64 draws, because drawing a vocabulary-sized vector for each token is slow.
            noise = torch.randn(min(len(rows), 64), rows.shape[1], generator=generator).to(rows)
            noise = noise[torch.arange(len(rows), device=rows.device) % max(1, len(noise))]
            directions = READINGS[name].scale_noise(noise, values.detach(), statistics)
            projections.append(values.flatten() @ directions.flatten())
        return torch.stack(projections).sum()

    def _convert_rows(self, reading: Reading, rows: Tensor) -> Tensor:
        """Return `rows` as `reading` expects them: as logits, or as the values that the model returned."""
        return rows.sigmoid() if self.is_probability and reading.uses_statistics else rows

    def _pair_rows(self, teacher_rows: Tensor, student_rows: Tensor) -> Iterable[tuple[Reading, Tensor, Tensor]]:
        for reading in (READINGS[name] for name in self.readings):
            yield reading, self._convert_rows(reading, teacher_rows), self._convert_rows(reading, student_rows)


@dataclass(frozen=True)
class OutputReader:
    """Extracts the outputs that `specs` describe from the teacher or a student, after applying `select_output`."""

    specs: Sequence[OutputSpec]
    select_output: OutputSelector

    @property
    def cost_exponent(self) -> float:
        """The exponent with which the change grows in a squared error: 1 for variances, and 0.5 for probabilities."""
        return 1.0 if all(READINGS[name].uses_statistics for name in self.specs[0].readings) else 0.5

    def select_tensors(self, model_output: Any) -> list[Tensor]:
        """Return the tensor in `model_output` for each floating-point output."""
        tensors_by_name = find_named_tensors(self.select_output(model_output))
        return [tensors_by_name[spec.name] for spec in self.specs if spec.kind != "discrete"]

    def compute_rows(self, model: nn.Module, batch: Batch) -> list[OutputRows]:
        """Run `model` on `batch`, and return the rows for each spec."""
        tensors_by_name = find_named_tensors(self.select_output(batch.run_model(model)))
        return [spec.extract_rows(tensors_by_name[spec.name], batch) for spec in self.specs]


def validate_finite_outputs(teacher_rows: Tensor) -> None:
    """Raise `InputError` if `teacher_rows` contains NaN or infinity."""
    if not teacher_rows.detach().sum().isfinite():
        raise InputError("The model's outputs on this data are not all finite. Check the data and the weights for NaN.")


def _is_input(tensor: Tensor, batch: Batch) -> bool:
    return any(
        isinstance(array, Tensor) and array.dtype == tensor.dtype and torch.equal(array, tensor)
        for _, array in batch.inputs
    )


def create_output_reader(
    model: nn.Module,
    example: Batch,
    select_output: OutputSelector | None,
    kind: str | None,
    batches: Sequence[Batch] = (),
) -> OutputReader:
    """Run `model` on `example`, and return a reader of its outputs.

    Args:
        model: The teacher.
        example: A small batch.
        select_output: A function that selects the tensors to preserve from the model's return value, or None for all.
        kind: The type of every output, or None to infer each one's.
        batches: The batches whose labels are evidence of the types.
    """
    if kind is not None and kind not in OUTPUT_KINDS:
        raise create_unknown_name_error("kind", kind, OUTPUT_KINDS)
    selector = select_output or (lambda model_output: model_output)

    @torch.no_grad()
    def run_model(batch: Batch) -> dict[str, Tensor]:
        return find_named_tensors(selector(batch.run_model(model)))

    selected_output, get_origin = trace_output_origins(model, example, selector)
    outputs = {name: (tensor, get_origin(tensor)) for name, tensor in extract_named_outputs(selected_output).items()}
    for tensor, _ in outputs.values():
        validate_finite_outputs(tensor.float())
    evidence = [OutputEvidence(name, *output, None, model, example) for name, output in outputs.items()]
    # The model runs on more samples only if their labels can decide the type of an output.
    needs_predictions = any(infer_output_type(output, kind).kind == "unknown" for output in evidence)
    label_types = infer_label_types(
        {name: (tensor, origin.axis) for name, (tensor, origin) in outputs.items()},
        example,
        batches,
        run_model if needs_predictions else None,
    )
    specs = [
        OutputSpec(
            name=output.name,
            axis=output.origin.axis,
            column_count=output.column_count,
            has_probability_columns=output.origin.has_probability_columns,
            **infer_output_type(replace(output, label_type=label_types.get(output.name)), kind)._asdict(),
        )
        for output in evidence
    ]
    specs += [
        OutputSpec(name, "discrete", -1, readings=("equality",), evidence=f"its dtype is {tensor.dtype}")
        for name, tensor in find_named_tensors(selected_output).items()
        if tensor.ndim and not tensor.is_floating_point() and not _is_input(tensor, example)
    ]
    return OutputReader(specs, selector)
