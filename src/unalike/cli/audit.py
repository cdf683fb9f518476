"""The `unalike audit` command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Option

from unalike.cli import model_options, options, terminal
from unalike.cli.argument_validation import PENALTY_NAMES, validate_data_paths, validate_names
from unalike.errors import InputError


def _reject_options(values_by_option: Mapping[str, object], cause: str) -> None:
    """Raise `InputError` with `cause` if any option in `values_by_option` has a value other than None."""
    if names := [name for name, value in values_by_option.items() if value is not None]:
        raise InputError(f"Cannot use {' or '.join(names)}. {cause}.")


def run_audit(
    data: options.DataArgument,
    target: options.TargetOption = None,
    task: options.TaskOption = None,
    column_kinds: options.ColumnKindOption = None,
    sheet: options.SheetOption = None,
    group_columns: options.GroupOption = None,
    model: Annotated[
        str | None,
        Option(
            help="A trained model to audit: a directory, a Hugging Face name, or a module:factory with --weights. Or a "
            "model to train repeatedly: mlp, cnn, linear, boosting, a timm name or a module:factory."
        ),
    ] = None,
    predictions: Annotated[
        list[str] | None, Option(help="A prediction column to audit, or one prediction file each for DATA and --test.")
    ] = None,
    test_path: Annotated[
        Path | None, Option("--test", help="The test set of a trained model, if DATA is its training set.")
    ] = None,
    factory: Annotated[str | None, Option(help="The module:factory that built the saved model, if any.")] = None,
    weights_path: model_options.WeightsOption = None,
    text_columns: model_options.TextColumnOption = None,
    preprocessing: model_options.PreprocessingOption = None,
    penalty: Annotated[str | None, Option(help="A diversity penalty to attach to the network in training.")] = None,
    training_sizes: Annotated[
        str | None, Option("--sizes", help="Comma-separated training set sizes. Default: three sizes, up to 4,000.")
    ] = None,
    run_count: Annotated[
        int | None, Option("--runs", help="The even number of training runs per size. Default: 40.")
    ] = None,
    draw_count: Annotated[
        int | None, Option("--draws", help="The number of independent resamples of the rows. Default: 1.")
    ] = None,
    data_directory: options.DataDirectoryOption = None,
    device: options.DeviceOption = "cpu",
    job_count: options.JobsOption = None,
    dask_address: options.DaskOption = None,
    output_path: options.OutputDirectoryOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Find the classes and subgroups on which a trained model or a training procedure has high error or overfits."""
    validate_data_paths(data, test_path, weights_path)
    validate_names("penalty", [penalty], PENALTY_NAMES)

    from unalike.auditing.api import DEFAULT_RUN_COUNT
    from unalike.auditing.classifiers import ClassifierOptions, is_trained_model
    from unalike.auditing.datasets import audit_dataset
    from unalike.auditing.files import audit_files
    from unalike.data.dataset import DataRequest
    from unalike.data.locations import SKLEARN_DATASET_NAMES, is_public_dataset
    from unalike.jobs.output_directories import REPORT_FILE_NAME, lock_output_directory
    from unalike.reporting.tables import format_table

    is_trained = bool(predictions) or is_trained_model(model, weights_path)
    classifier_options = {
        "--factory": factory,
        "--weights": weights_path,
        "--text-column": text_columns or None,
        "--preprocessing": preprocessing,
    }
    if is_trained:
        training_options = {
            "--penalty": penalty,
            "--sizes": training_sizes,
            "--runs": run_count,
            "--draws": draw_count,
            "--jobs": job_count,
            "--dask": dask_address,
        }
        _reject_options(
            training_options, "Some options require retraining, which the audit of a trained model does not do"
        )
    else:
        _reject_options(
            {"--test": test_path, **classifier_options},
            "Some options require a trained model, from --model DIRECTORY or --predictions",
        )
    if predictions:
        unused_options = {"--model": model, "--device": None if device == "cpu" else device, **classifier_options}
        _reject_options(unused_options, "With --predictions, no model runs")
    if not is_public_dataset(data) or data in SKLEARN_DATASET_NAMES:
        _reject_options({"--data-dir": data_directory}, f"{data} is not a public dataset that is downloaded")
    size_texts = options.parse_names(training_sizes)
    if not all(text.isdecimal() for text in size_texts):
        raise InputError(f"--sizes must be comma-separated integers, got {training_sizes!r}.")
    request = DataRequest(
        data,
        target,
        test_path,
        task,
        tuple(options.parse_names(group_columns)),
        data_dir=data_directory,
        column_kinds=options.parse_column_kinds(column_kinds),
        sheet=sheet,
    )
    with lock_output_directory(
        output_path,
        "audit",
        default_name="unalike-audit",
        overwrite=overwrite,
        inputs=[data, test_path, model if is_trained else None, *(predictions or ())],
    ) as output_directory:
        if is_trained:
            source = predictions or ClassifierOptions(
                str(model), factory, weights_path, tuple(text_columns or ()), preprocessing, device
            )
            result = audit_files(request, source)
            for note in result.notes:
                terminal.print_line(note)
        else:
            with (
                options.configure_workers(job_count, dask_address, device) as n_jobs,
                terminal.show_progress_bar("Training") as update_progress,
            ):
                result = audit_dataset(
                    request,
                    model,
                    penalty,
                    device,
                    terminal.print_line,
                    sizes=[int(text) for text in size_texts],
                    n_jobs=n_jobs,
                    progress=update_progress,
                    resume=output_directory,
                    runs=DEFAULT_RUN_COUNT if run_count is None else run_count,
                    draws=1 if draw_count is None else draw_count,
                )
        result.save(output_directory)
    for table in result.get_summary_tables():
        terminal.print_table(format_table(table))
    for line in [*result.findings, f"Report: {output_directory.path / REPORT_FILE_NAME}"]:
        terminal.print_line(line)
