"""The `unalike compare` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from unalike.cli import options, terminal
from unalike.cli.argument_validation import METHOD_NAMES, validate_data_paths, validate_names
from unalike.training.metric_names import normalize_metric_name


def run_compare(
    data: options.DataArgument = "digits",
    target: options.TargetOption = None,
    test_path: Annotated[Path | None, Option("--test", help="The test set. Default: rows held out from DATA.")] = None,
    task: options.TaskOption = None,
    column_kinds: options.ColumnKindOption = None,
    sheet: options.SheetOption = None,
    metric: Annotated[str | None, Option(help="The metric: accuracy, balanced-accuracy, auc or r2.")] = None,
    methods: Annotated[
        str | None, Option(help="Comma-separated regularizers. Default: wld-blocks,wld-logdet,wld-direct,decov.")
    ] = None,
    seed_count: Annotated[int, Option("--seeds", help="The number of final runs per method.")] = 5,
    model: Annotated[str | None, Option(help="The architecture: mlp, cnn, a timm name or a module:factory.")] = None,
    is_frozen: Annotated[
        bool, Option("--frozen", help="Freeze the timm model, and train an MLP on its features.")
    ] = False,
    image_size: Annotated[int | None, Option(help="The height and width, in pixels, to resize images to.")] = None,
    label_noise: Annotated[float, Option(help="The fraction of training and validation labels to corrupt.")] = 0.0,
    group_columns: options.GroupOption = None,
    transfer_target: Annotated[
        str | None, Option("--reuse", help="A second label column or dataset on which to evaluate feature transfer.")
    ] = None,
    split_by: Annotated[
        str | None, Option(help="A column for a grouped split, or a date column or time:COLUMN for a temporal split.")
    ] = None,
    data_directory: options.DataDirectoryOption = None,
    device: options.DeviceOption = "cpu",
    job_count: options.JobsOption = None,
    dask_address: options.DaskOption = None,
    output_path: options.OutputDirectoryOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Compare diversity regularizers with tuned baselines on your data, and save the recommended model."""
    method_names = None if methods is None else options.parse_names(methods.lower())
    validate_data_paths(data, test_path)
    validate_names("method", method_names or (), METHOD_NAMES)
    metric = None if metric is None else normalize_metric_name(metric)

    from unalike.comparison import text_report
    from unalike.comparison.api import compare
    from unalike.jobs.output_directories import REPORT_FILE_NAME, lock_output_directory

    with (
        lock_output_directory(
            output_path,
            "compare",
            default_name="unalike-results",
            overwrite=overwrite,
            inputs=[data, test_path, transfer_target],
        ) as output_directory,
        options.configure_workers(job_count, dask_address, device) as n_jobs,
        terminal.show_progress_bar("Training") as update_progress,
    ):
        comparison = compare(
            data,
            target,
            test=test_path,
            task=task,
            columns=options.parse_column_kinds(column_kinds),
            sheet=sheet,
            metric=metric,
            methods=method_names,
            seeds=seed_count,
            model=model,
            frozen=is_frozen,
            image_size=image_size,
            label_noise=label_noise,
            groups=options.parse_names(group_columns),
            reuse=transfer_target,
            split_by=split_by,
            data_dir=data_directory,
            device=device,
            n_jobs=n_jobs,
            out=output_directory,
            progress=update_progress,
            log=terminal.print_line,
        )
    results = comparison.to_dict()
    for line in text_report.format_protocol(results):
        terminal.print_line(line)
    terminal.print_table(text_report.format_score_table(results))
    if results["reuse"]:
        terminal.print_table(text_report.format_reuse_table(results))
    terminal.print_line(comparison.verdict.text, "bold")
    for line in [*text_report.format_conclusions(results), f"Report: {output_directory.path / REPORT_FILE_NAME}"]:
        terminal.print_line(line)
