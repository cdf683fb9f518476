"""The entry point of `compare`, which tests diversity methods against a tuned baseline on the user's data."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path

import pandas as pd

from unalike.comparison.protocol import run_comparison
from unalike.comparison.report import Comparison
from unalike.comparison.setup import ComparisonOptions, ComparisonSetup
from unalike.data.dataset import DataRequest
from unalike.data.locations import is_data_source
from unalike.data.sources import load_dataset
from unalike.data.splits import TIME_SPLIT_PREFIX
from unalike.jobs.journal import ProgressCallback
from unalike.jobs.output_directories import lock_output_directory


def _load_setup(request: DataRequest, options: ComparisonOptions, log: Callable[[str], None]) -> ComparisonSetup:
    """Load the data set, with the annotation columns and the reuse data set that `options` names."""
    if isinstance(options.reuse, str) and is_data_source(options.reuse):
        reuse_request = DataRequest(options.reuse, task="classification", data_dir=request.data_dir)
        options = replace(options, reuse=load_dataset(reuse_request, fallback_target=request.target))
    excluded_columns = [options.reuse] if isinstance(options.reuse, str) else []
    if options.split_by:
        excluded_columns.append(options.split_by.removeprefix(TIME_SPLIT_PREFIX))
    dataset = load_dataset(
        replace(request, annotations=(*options.groups, *excluded_columns), excluded_columns=tuple(excluded_columns))
    )
    for note in [f"Read {dataset.name}: {len(dataset):,} rows.", *dataset.notes]:
        log(note)
    setup = ComparisonSetup(dataset, options)
    for note in setup.dataset.notes[len(dataset.notes) :] + setup.split_plan.notes:
        log(note)
    return setup


def compare(
    data: str | PathLike[str] | pd.DataFrame,
    target: str | None = None,
    *,
    test: str | PathLike[str] | pd.DataFrame | None = None,
    task: str | None = None,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
    metric: str | None = None,
    methods: str | Sequence[str] | None = None,
    seeds: int = 5,
    model: str | None = None,
    frozen: bool = False,
    image_size: int | None = None,
    label_noise: float = 0.0,
    groups: str | Sequence[str] = (),
    reuse: str | PathLike[str] | None = None,
    split_by: str | None = None,
    data_dir: str | PathLike[str] | None = None,
    device: str = "cpu",
    n_jobs: int | None = None,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
    log: Callable[[str], None] | None = None,
) -> Comparison:
    """Test whether feature diversity beats a tuned baseline and standard regularizers on a data set.

    Args:
        data: A DataFrame, a table file, a .npz or .npy file, an image directory, or a data set name such as "digits".
        target: The column to predict. Defaults to the column named label, target, class or y.
        test: A test set in the same format as `data`. By default, test rows are held out from `data`.
        task: "classification" or "regression". By default it is inferred, and reported in the notes.
        columns: Type overrides by column name: "number", "category", "date", "subject", "ignore", "date:day-first",
            "date:month-first", "number:decimal-comma" or "number:decimal-point".
        sheet: The sheet to read from a workbook. Defaults to the visible sheet with the most data.
        metric: "accuracy", "balanced-accuracy", "auc" or "r2".
        methods: The diversity methods. Defaults to wld-blocks, wld-logdet, wld-direct and decov. The baseline
            ("plain") and the controls always run.
        seeds: The number of final runs per method. A verdict requires at least 2.
        model: "mlp", "cnn", a timm model name, or "module:factory". Defaults to "mlp" for tables and "cnn" for images.
        frozen: Whether to freeze a timm model and train an MLP on its features.
        image_size: The side length, in pixels, to which images are resized.
        label_noise: The fraction of training and validation labels to corrupt.
        groups: The columns by which generalization gaps are reported.
        reuse: A second label column or data set, on which each method's frozen features are evaluated.
        split_by: A column of groups that must not cross splits, a date column, or "time:COLUMN".
        data_dir: The directory that contains a named public data set.
        device: The torch device to train on.
        n_jobs: joblib's worker count. `joblib.parallel_config` can select a Dask cluster.
        out: The output directory, from which an interrupted call resumes. By default, nothing is written.
        overwrite: Whether to replace an earlier result in `out`.
        progress: A callback that receives the finished and total run counts.
        log: A callback, such as `print`, that receives each note on the data before training starts.

    Returns:
        The verdict, each method's scores, and the recommended model.

    Example:
        ```python
        comparison = unalike.compare("data.csv", target="diagnosis", out="run")
        predictions = comparison.model.predict(new_rows)
        ```
    """
    options = ComparisonOptions(
        methods=[methods] if isinstance(methods, str) else methods,
        seed_count=seeds,
        label_noise=label_noise,
        metric=metric,
        model=model,
        frozen=frozen,
        image_size=image_size,
        groups=[groups] if isinstance(groups, str) else groups,
        split_by=split_by,
        reuse=None if reuse is None else fspath(reuse),
        device=device,
    )
    request = DataRequest(
        fspath(data) if isinstance(data, PathLike) else data,
        target,
        test=Path(test) if isinstance(test, str | PathLike) else test,
        task=task,
        data_dir=None if data_dir is None else Path(data_dir),
        column_kinds=columns or {},
        sheet=sheet,
    )
    directory_lock = (
        nullcontext()
        if out is None
        else lock_output_directory(out, "compare", overwrite=overwrite, inputs=[data, test])
    )
    with directory_lock as output_directory:
        setup = _load_setup(request, options, log or (lambda _: None))
        runs, predictor = run_comparison(setup, n_jobs=n_jobs, output_directory=output_directory, progress=progress)
        comparison = Comparison(runs, predictor)
        if output_directory:
            comparison.save(output_directory)
    return comparison
