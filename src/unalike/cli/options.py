"""The options that several commands have in common, and the functions that interpret them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unalike.errors import InputError, import_optional_module

DataArgument = Annotated[
    str,
    Argument(
        help="A table (CSV, TSV, Parquet, xlsx), an .npz or .npy file, an image directory, or a dataset name such as "
        "digits."
    ),
]
TargetOption = Annotated[str | None, Option("--target", help="The target column. Default: label, target, class or y.")]
TaskOption = Annotated[
    str | None, Option("--task", help="classification or regression. Default: inferred from the target, and printed.")
]
GroupOption = Annotated[
    list[str] | None,
    Option("--group", help="A subgroup column, such as sex, by which to report generalization gaps. Repeatable."),
]
ColumnKindOption = Annotated[
    list[str] | None,
    Option(
        "--column",
        help="NAME=KIND, to set a column's type: number, category, date, subject, ignore, date:day-first, "
        "date:month-first, number:decimal-comma or number:decimal-point. Repeatable.",
    ),
]
SheetOption = Annotated[
    str | None, Option("--sheet", help="The worksheet to read. Default: the visible one with the most data.")
]
DataDirectoryOption = Annotated[Path | None, Option("--data-dir", help="The directory of a named public dataset.")]
DeviceOption = Annotated[str, Option("--device", help="The torch device, such as cpu or cuda.")]
FactoryOption = Annotated[str | None, Option("--model", help="The module:factory that built the saved model, if any.")]
JobsOption = Annotated[
    int | None, Option("--jobs", help="The number of parallel runs. Default: one per core, up to 8, or 1 on a GPU.")
]
DaskOption = Annotated[str | None, Option("--dask", help="The address of a Dask scheduler to use instead of --jobs.")]
OutputDirectoryOption = Annotated[
    Path | None, Option("--out", help="The output directory. Repeating an interrupted command resumes in it.")
]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace an existing result.")]

# Each worker process imports torch, which uses about 0.5 GB.
_MAX_DEFAULT_WORKER_COUNT = 8


def parse_names(values: list[str] | str | None) -> list[str]:
    """Return the unique names in `values`, which come from a repeatable or comma-separated option."""
    text = values if isinstance(values, str) else ",".join(values or ())
    return list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def parse_column_kinds(values: list[str] | None) -> dict[str, str]:
    """Return the kinds in the NAME=KIND `values` of --column, by name. A name may contain commas and equals signs."""
    kinds_by_name: dict[str, str] = {}
    for value in values or ():
        name, _, kind = (token.strip() for token in value.rpartition("="))
        if not (name and kind):
            raise InputError(f"--column must have the form NAME=KIND, such as zip=category, got {value!r}.")
        if kinds_by_name.setdefault(name, kind) != kind:
            raise InputError(f"--column assigns two kinds to {name!r}: {kinds_by_name[name]} and {kind}.")
    return kinds_by_name


@contextmanager
def configure_workers(job_count: int | None, dask_address: str | None, device: str) -> Iterator[int]:
    """Select the joblib backend within the block, validate `device` on its workers, and yield joblib's `n_jobs`."""
    import joblib

    from unalike.jobs.workers import validate_worker_device

    if job_count is not None and job_count < 1:
        raise InputError(f"--jobs must be at least 1, got {job_count}.")
    if dask_address is None:
        validate_worker_device(device)
        yield job_count or (min(joblib.cpu_count(), _MAX_DEFAULT_WORKER_COUNT) if device == "cpu" else 1)
        return
    try:
        client = import_optional_module("distributed", "dask").Client(dask_address, timeout=10)
    except OSError as error:
        raise InputError(f"Cannot reach a Dask scheduler at {dask_address}.") from error
    with client, joblib.parallel_config("dask"):
        validate_worker_device(device)
        yield -1
