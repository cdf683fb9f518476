"""The implementation of `unalike inspect`, which loads models and data by name and writes the report."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from unalike.errors import InputError
from unalike.inspection.api import inspect
from unalike.inspection.report import Inspection, SideBySide
from unalike.jobs.output_directories import REPORT_FILE_NAME, lock_output_directory
from unalike.loading.api import is_saved_model, load_model_with_data
from unalike.loading.batch_sources import sample_indices, validate_sample_limit
from unalike.loading.labels import load_array_labels
from unalike.loading.numeric_inputs import is_array_file, read_array


@dataclass(frozen=True)
class ModelSource:
    """The command-line arguments that identify one model or embedding file."""

    name: str
    factory: str | None = None
    weights_path: Path | None = None


@dataclass(frozen=True)
class InspectionOptions:
    """The command-line options that apply to every model."""

    data: str | None
    target: str | None
    text_column: list[str] | None
    max_sample_count: int | None
    layers: list[str] | None
    estimate: bool
    device: str
    sheet: str | None = None
    preprocessing: str | None = None


def _format_shrink_command(source: ModelSource, data: str, options: InspectionOptions) -> str:
    """Return the `unalike shrink` command line for the same model and data."""
    values_by_flag = {
        "--model": source.factory,
        "--weights": source.weights_path,
        "--target": options.target,
        "--sheet": options.sheet,
        "--preprocessing": options.preprocessing,
        "--samples": options.max_sample_count,
        "--device": None if options.device == "cpu" else options.device,
    }
    arguments = [str(token) for flag, value in values_by_flag.items() if value is not None for token in (flag, value)]
    arguments += [token for name in options.text_column or () for token in ("--text-column", name)]
    return shlex.join(["unalike", "shrink", source.name, data, *arguments])


def _validate_embedding_options(source: ModelSource, options: InspectionOptions) -> None:
    """Raise `InputError` if an option that only a model uses was specified for the embedding file `source`."""
    values_by_flag = {
        "--model": source.factory,
        "--weights": source.weights_path,
        "--text-column": options.text_column,
        "--sheet": options.sheet,
        "--preprocessing": options.preprocessing,
        "--device": options.device != "cpu",
    }
    if flags := [flag for flag, value in values_by_flag.items() if value]:
        raise InputError(f"{source.name} contains embeddings and no model is run, so omit {' and '.join(flags)}.")


def _inspect_embedding_file(source: ModelSource, options: InspectionOptions) -> Inspection:
    _validate_embedding_options(source, options)
    path = source.name
    if options.data is not None and options.target is not None:
        raise InputError(
            f"The labels of {path} are specified twice, as DATA {options.data} and as --target {options.target}."
        )
    matrix = read_array(path)
    labels = load_array_labels(path, options.target or options.data)
    notes: list[str] = []
    # `inspect` rejects labels of another length, which sampling would conceal.
    if options.max_sample_count is not None and (labels is None or labels.shape[:1] == matrix.shape[:1]):
        validate_sample_limit(options.max_sample_count)
        indices, notes = sample_indices(len(matrix), options.max_sample_count, "rows")
        matrix, labels = matrix[indices], None if labels is None else labels[indices]
    inspection = inspect(matrix, labels, options.layers)
    inspection.notes += notes
    return inspection


def _inspect_model(source: ModelSource, options: InspectionOptions) -> Inspection:
    if options.data is None:
        raise InputError(f"DATA is required to run {source.name}. It is optional only for .npy or .npz embeddings.")
    model_with_data = load_model_with_data(
        source.name,
        options.data,
        factory=source.factory,
        weights=source.weights_path,
        column=options.text_column,
        target=options.target,
        device=options.device,
        max_samples=options.max_sample_count,
        sheet=options.sheet,
        preprocessing=options.preprocessing,
    )
    inspection = inspect(model_with_data.model, model_with_data.batches, options.layers, estimate=options.estimate)
    inspection.notes += model_with_data.notes
    inspection.class_names = model_with_data.classes
    has_other_labels = bool(model_with_data.classes) and not model_with_data.labels_index_outputs
    shrink_options = replace(options, target=None) if has_other_labels else options
    inspection.shrink_command = _format_shrink_command(source, options.data, shrink_options)
    return inspection


def _propagate_factory(sources: list[ModelSource]) -> list[ModelSource]:
    """Apply the first source's factory to those of `sources` that are saved models and have no factory."""
    first_source, factory = sources[0], sources[0].factory
    if not any(is_saved_model(source.name) and source.factory is None for source in sources[1:]):
        return sources
    return [
        first_source if is_saved_model(first_source.name) else replace(first_source, factory=None),
        *(replace(source, factory=factory) for source in sources[1:]),
    ]


def inspect_and_save(
    sources: list[ModelSource], options: InspectionOptions, output_path: Path | None, overwrite: bool
) -> tuple[dict[str, Inspection], Path]:
    """Inspect each of `sources` and save one report. Return the inspections by name, and the path of the report."""
    has_duplicate_names = len({source.name for source in sources}) < len(sources)
    inspections = {}
    inputs = [
        options.data,
        options.target,
        *(path for source in sources for path in (source.name, source.weights_path)),
    ]
    with lock_output_directory(
        output_path, Inspection.command_name, default_name="unalike-inspection", overwrite=overwrite, inputs=inputs
    ) as output_directory:
        for source in _propagate_factory(sources):
            name = str(source.weights_path) if has_duplicate_names and source.weights_path else source.name
            inspections[name] = (
                _inspect_embedding_file(source, options)
                if is_array_file(source.name)
                else _inspect_model(source, options)
            )
            inspections[name].name = name
        result = SideBySide(inspections) if len(inspections) > 1 else inspections[name]
        result.save(output_directory)
    return inspections, output_directory.path / REPORT_FILE_NAME
