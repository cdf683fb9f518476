"""The `unalike inspect` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unalike.cli import model_options, options, terminal
from unalike.cli.argument_validation import validate_data_paths
from unalike.errors import InputError


def run_inspect(
    model: Annotated[str, Argument(help=f"{model_options.MODEL_HELP} Or an .npy or .npz file of embeddings.")],
    data: Annotated[str | None, Argument(help=f"{model_options.DATA_HELP} For embeddings, optional labels.")] = None,
    target: model_options.TargetOption = None,
    text_column: model_options.TextColumnOption = None,
    max_sample_count: model_options.SamplesOption = None,
    sheet: options.SheetOption = None,
    preprocessing: model_options.PreprocessingOption = None,
    layers: Annotated[
        str | None,
        Option(help="Comma-separated layer names or glob patterns. Default: all layers, or a large model's blocks."),
    ] = None,
    estimate: Annotated[bool, Option(help="Estimate the fraction of FLOPs that shrink would prune.")] = True,
    factory: options.FactoryOption = None,
    weights_path: model_options.WeightsOption = None,
    second_model: Annotated[str | None, Option("--beside", help="A second model to compare side by side.")] = None,
    second_factory: Annotated[
        str | None, Option("--beside-model", help="--model for the second model, if it differs.")
    ] = None,
    second_weights_path: Annotated[
        Path | None, Option("--beside-weights", help="--weights for the second model.")
    ] = None,
    device: options.DeviceOption = "cpu",
    output_path: options.OutputDirectoryOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Report each layer's dead units, duplicate units and collapse on your data, and estimate the prunable FLOPs."""
    # For embeddings in an .npz file, DATA may be the key of another array in that file instead of a path.
    validate_data_paths(None if model.lower().endswith(".npz") else data, weights_path, second_weights_path)
    if second_model is None and (second_factory or second_weights_path):
        raise InputError("--beside-model and --beside-weights require --beside, which names the second model.")

    from unalike.inspection.command import InspectionOptions, ModelSource, inspect_and_save
    from unalike.inspection.report import SideBySide
    from unalike.inspection.summary import format_main_table
    from unalike.reporting.tables import format_table

    sources = [ModelSource(model, factory, weights_path)]
    if second_model is not None:
        sources.append(ModelSource(second_model, second_factory, second_weights_path))
    layer_names = options.parse_names(layers) or None
    inspection_options = InspectionOptions(
        data, target, text_column, max_sample_count, layer_names, estimate, device, sheet, preprocessing
    )
    inspections, report_path = inspect_and_save(sources, inspection_options, output_path, overwrite)
    for name, inspection in inspections.items():
        terminal.print_line(name, "bold")
        for line in inspection.format_summary():
            terminal.print_line(line)
        terminal.print_table(format_table(format_main_table(inspection, compact=True)))
    for line in SideBySide(inspections).format_summary():
        terminal.print_line(line)
    terminal.print_line(f"Report: {report_path}")
