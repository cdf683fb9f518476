"""The `unalike shrink` and `unalike export` commands."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unalike.cli import model_options, options, terminal
from unalike.cli.argument_validation import validate_data_paths, validate_model_directory


def run_shrink(
    model: model_options.ModelArgument,
    data: model_options.DataArgument,
    flops_fraction: Annotated[
        float | None, Option("--flops", help="The fraction of the FLOPs to keep, such as 0.25.")
    ] = None,
    max_change: Annotated[
        float | None,
        Option(help="The maximum divergence from the original model's outputs, instead of --flops. Default: 0.02."),
    ] = None,
    distill: Annotated[
        bool, Option(help="Distill the original model into the pruned one, if that reduces the divergence.")
    ] = True,
    uniform: Annotated[bool, Option("--uniform", help="Allow only widths that from_pretrained can load.")] = False,
    width_multiple: Annotated[int, Option("--multiple", help="Round pruned widths to multiples of this number.")] = 8,
    output_kind: Annotated[
        str | None,
        Option(
            "--kind",
            help="The output type: scores, probabilities, multi_label, values or embedding. Default: inferred.",
        ),
    ] = None,
    target: model_options.TargetOption = None,
    text_column: model_options.TextColumnOption = None,
    max_sample_count: model_options.SamplesOption = None,
    sheet: options.SheetOption = None,
    preprocessing: model_options.PreprocessingOption = None,
    factory: options.FactoryOption = None,
    weights_path: model_options.WeightsOption = None,
    seed: Annotated[int, Option(help="The seed that selects the held-out samples of the calibration data.")] = 0,
    device: options.DeviceOption = "cpu",
    output_path: Annotated[
        Path | None, Option("--out", help="The output directory for the pruned model. Default: unalike-shrunk.")
    ] = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Prune the units that are redundant on your calibration data, and save a smaller model. No labels are needed."""
    validate_data_paths(data, weights_path)

    from unalike.compression.api import validate_arguments
    from unalike.compression.command import shrink_and_save
    from unalike.jobs.output_directories import REPORT_FILE_NAME, lock_output_directory
    from unalike.loading.api import load_model_with_data

    validate_arguments(flops_fraction, max_change, width_multiple, distill, None)
    with lock_output_directory(
        output_path,
        "shrink",
        default_name="unalike-shrunk",
        overwrite=overwrite,
        inputs=[model, data, weights_path, target],
    ) as output_directory:
        model_with_data = load_model_with_data(
            model,
            data,
            factory=factory,
            weights=weights_path,
            column=text_column,
            target=target,
            device=device,
            max_samples=max_sample_count,
            sheet=sheet,
            preprocessing=preprocessing,
        )
        model_with_data.check_accuracy_labels(target)
        result = shrink_and_save(
            model_with_data,
            output_directory,
            flops=flops_fraction,
            max_change=max_change,
            distill=distill,
            uniform=uniform,
            multiple=width_multiple,
            kind=output_kind,
            seed=seed,
        )
    for index, line in enumerate(str(result).splitlines()):
        terminal.print_line(line, None if index else "bold")
    terminal.print_line(f"Report: {output_directory.path / REPORT_FILE_NAME}")
    if result.status != "ok":
        return
    export_command = ["unalike", "export", str(output_directory.path), "--out", "model.onnx"]
    if factory_name := factory or (model if weights_path else None):
        export_command += ["--model", factory_name]
    terminal.print_line(f"Next: {shlex.join(export_command)}")


def run_export(
    model_directory: Annotated[
        Path, Argument(metavar="folder", help="The output directory of unalike shrink or unalike compare.")
    ],
    output_path: Annotated[Path, Option("--out", help="The output file: .onnx, or .pt2 for torch.export.")] = Path(
        "model.onnx"
    ),
    factory: options.FactoryOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Export a saved model as one ONNX or torch.export file that runs without unalike."""
    validate_model_directory(model_directory)

    from unalike.exporters.api import export

    for line in str(export(model_directory, output_path, model=factory, overwrite=overwrite)).splitlines():
        terminal.print_line(line)
