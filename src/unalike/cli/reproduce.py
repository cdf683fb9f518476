"""The `unalike reproduce` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unalike.cli import options, terminal
from unalike.cli.argument_validation import EXPERIMENT_NAMES, validate_names
from unalike.errors import InputError


def run_reproduce(
    name: Annotated[str | None, Argument(help="The experiment to run. Omit it to list the experiments.")] = None,
    scale: Annotated[str, Option(help="smoke (a smoke test), cpu (minutes on a CPU) or paper (full scale).")] = "cpu",
    data_directories: Annotated[
        list[Path] | None,
        Option("--data-dir", help="A directory that contains datasets by name, such as mnist.npz. Repeatable."),
    ] = None,
    device: options.DeviceOption = "cpu",
    use_bfloat16: Annotated[bool, Option("--bf16", help="Train under bfloat16 autocast.")] = False,
    job_count: options.JobsOption = None,
    dask_address: options.DaskOption = None,
    output_path: options.OutputDirectoryOption = None,
    overwrite: options.OverwriteOption = False,
) -> None:
    """Run an experiment from the papers, and compare the measured results with the published ones."""
    validate_names("experiment", [name], EXPERIMENT_NAMES)
    for directory in data_directories or ():
        if not directory.is_dir():
            raise InputError(f"--data-dir must be an existing directory, got {directory}.")

    from unalike.jobs.output_directories import REPORT_FILE_NAME, lock_output_directory
    from unalike.reproductions import html_report, report
    from unalike.reproductions.catalog import EXPERIMENTS
    from unalike.reproductions.jobs import ExperimentContext
    from unalike.reproductions.runner import run_experiment

    if name is None:
        for experiment in EXPERIMENTS.values():
            scales = "cpu, paper" if experiment.cpu_design else "paper"
            terminal.print_line(f"{experiment.name:<25}{scales:<12}{experiment.title} ({experiment.sources})")
        return
    experiment = EXPERIMENTS[name]
    experiment.get_design(scale)  # Rejects an unsupported scale before the output directory is created.
    absolute_directories = tuple(directory.resolve() for directory in data_directories or ())
    context = ExperimentContext(scale == "smoke", absolute_directories, device, use_bfloat16)
    with (
        lock_output_directory(
            output_path, "reproduce", default_name=f"unalike-{name}-{scale}", overwrite=overwrite
        ) as output_directory,
        options.configure_workers(job_count or (1 if context.is_smoke_test else None), dask_address, device) as n_jobs,
        terminal.show_progress_bar("Training") as update_progress,
    ):
        measurements, run_metadata = run_experiment(
            experiment, scale, context, n_jobs, output_directory, update_progress
        )
        results = html_report.build_results(experiment, scale, measurements, run_metadata)
        output_directory.publish(html_report.render_files(experiment, measurements, results), results)
    for title, rows in report.build_tables(experiment, results).items():
        terminal.print_line(title, "bold")
        terminal.print_table([[cell.replace("`", "") for cell in row[1:]] for row in rows])
    summary_lines = [report.format_summary(experiment, results), f"Report: {output_directory.path / REPORT_FILE_NAME}"]
    for line in [*report.describe_setup(experiment, results), *summary_lines]:
        terminal.print_line(line.replace("`", ""))
