"""The `unalike predict` and `unalike embed` commands, which run a saved model on new rows."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unalike.cli import options, terminal
from unalike.cli.argument_validation import validate_data_paths, validate_model_directory

ModelDirectoryArgument = Annotated[Path, Argument(metavar="folder", help="The output directory of unalike compare.")]
OutputFileOption = Annotated[Path, Option("--out", help="The output file: .csv, .tsv, .parquet, .xlsx or .npy.")]
ColumnFormatOption = Annotated[
    list[str] | None,
    Option(
        "--column",
        help="NAME=KIND, for a column whose format differs from the training data: date:day-first, date:month-first, "
        "number:decimal-comma or number:decimal-point. Repeatable.",
    ),
]


def run_predict(
    model_directory: ModelDirectoryArgument,
    data: options.DataArgument,
    output_path: OutputFileOption,
    include_probabilities: Annotated[bool, Option("--proba", help="Also write the class probabilities.")] = False,
    sheet: options.SheetOption = None,
    column_formats: ColumnFormatOption = None,
    factory: options.FactoryOption = None,
    device: options.DeviceOption = "cpu",
    overwrite: options.OverwriteOption = False,
) -> None:
    """Write a saved model's prediction for each row of DATA, in order."""
    validate_model_directory(model_directory)
    validate_data_paths(data)

    from unalike.inference.file_prediction import predict_file
    from unalike.serialization.storage import load_predictor

    messages = predict_file(
        load_predictor(model_directory, factory, device),
        data,
        output_path,
        "probabilities" if include_probabilities else "predictions",
        sheet=sheet,
        column_formats=options.parse_column_kinds(column_formats),
        overwrite=overwrite,
    )
    for message in messages:
        terminal.print_line(message)


def run_embed(
    model_directory: ModelDirectoryArgument,
    data: options.DataArgument,
    output_path: OutputFileOption,
    sheet: options.SheetOption = None,
    column_formats: ColumnFormatOption = None,
    factory: options.FactoryOption = None,
    device: options.DeviceOption = "cpu",
    overwrite: options.OverwriteOption = False,
) -> None:
    """Write a saved model's embedding (the input of its head) for each row of DATA, in order."""
    validate_model_directory(model_directory)
    validate_data_paths(data)

    from unalike.inference.file_prediction import predict_file
    from unalike.serialization.storage import load_predictor

    messages = predict_file(
        load_predictor(model_directory, factory, device),
        data,
        output_path,
        "embeddings",
        sheet=sheet,
        column_formats=options.parse_column_kinds(column_formats),
        overwrite=overwrite,
    )
    for message in messages:
        terminal.print_line(message)
