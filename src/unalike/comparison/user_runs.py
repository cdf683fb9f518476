"""The entry point of `compare_runs`, which tests methods in the user's own training loop."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.comparison.methods import DEFAULT_METHODS
from unalike.comparison.report import RunComparison
from unalike.comparison.verdict import BASELINE_METHOD
from unalike.devices import convert_to_numpy
from unalike.errors import InputError, create_unknown_name_error, format_names
from unalike.jobs.journal import Journal, ProgressCallback, TaskRecord
from unalike.jobs.output_directories import lock_output_directory
from unalike.jobs.tuning import FIRST_FINAL_SEED
from unalike.penalties import PENALTIES
from unalike.regularization import Attachment, attach
from unalike.seeding import use_seed_on_all_devices

#: A function that trains a model from a seed and returns its scores.
TrainingFunction = Callable[[int], Any]
MethodsArgument = str | Sequence[str] | Mapping[str, Callable[..., Any]] | None


def _run_with_method(run: Callable[..., Any], method_name: str, method: Callable[..., Any] | None, seed: int) -> Any:
    """Call `run` with `method` as its regularizer, and return the scores.

    A method that is never applied raises an error, because it would otherwise be reported as "no difference".
    """
    method_results = []

    def regularize(model: Any, *args: Any, **kwargs: Any) -> Any:
        if method is not None:
            method_results.append(method(model, *args, **kwargs))
        return model

    scores = run(seed, regularize)
    if method is not None and not method_results:
        raise InputError(f"run never called regularize(model), so {method_name} would be identical to the baseline.")
    attachment_stats = [result.stats for result in method_results if isinstance(result, Attachment)]
    gradient_counts = [count for stats in attachment_stats for key, count in stats.items() if key.endswith("pushes")]
    if attachment_stats and not any(gradient_counts):
        raise InputError(
            f"{method_name} never applied a penalty gradient. Call regularize before training, on the model instance "
            "that trains, in this process and in training mode."
        )
    return scores


def _resolve_methods(methods: MethodsArgument) -> Mapping[str, Callable[..., Any] | None]:
    """Return the function that applies each method to a model. The baseline comes first and maps to None."""
    if isinstance(methods, Mapping):
        if invalid_names := [name for name, method in methods.items() if not callable(method)]:
            raise InputError(
                "methods must map names to functions of the model, but the values for "
                f"{format_names(invalid_names)} are not callable."
            )
        return {BASELINE_METHOD: None, **methods}
    names = [methods] if isinstance(methods, str) else DEFAULT_METHODS if methods is None else methods
    for name in names:
        if name not in (BASELINE_METHOD, *PENALTIES):
            raise create_unknown_name_error("method", str(name), PENALTIES)
    return {BASELINE_METHOD: None} | {name: partial(attach, penalty=name) for name in names if name != BASELINE_METHOD}


def _create_training_functions(
    run: Callable[..., Any] | Mapping[str, TrainingFunction], methods: MethodsArgument
) -> dict[str, TrainingFunction]:
    """Return each method's training function, starting with the baseline's."""
    if callable(run):
        methods_by_name = _resolve_methods(methods)
        return {name: partial(_run_with_method, run, name, method) for name, method in methods_by_name.items()}
    if not (isinstance(run, Mapping) and all(map(callable, run.values())) and methods is None):
        raise InputError(
            "run must be a function run(seed, regularize), or a mapping of names to functions run(seed) "
            "with methods=None."
        )
    return {str(name): run[name] for name in sorted(run, key=lambda name: name != BASELINE_METHOD)}


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, Python and NumPy, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    try:
        with use_seed_on_all_devices(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _run_training(training_function: TrainingFunction, task: tuple[str, int]) -> TaskRecord:
    method_name, seed = task
    with _seed_global_generators(seed):
        raw_scores = training_function(seed)
    scores = convert_to_numpy(raw_scores)
    if scores.dtype.kind not in "biuf" or not scores.size or scores.squeeze().ndim > 1:
        shape_clause = f" of shape {scores.shape}" if scores.ndim else ""
        raise InputError(
            "A run must return a scalar or one number per test row, but "
            f"{method_name} returned {type(raw_scores).__name__}{shape_clause}."
        )
    if not np.isfinite(scores).all():
        raise InputError(f"{method_name} returned a score that is not finite on seed {seed}. Check for divergence.")
    return {"scores": scores.astype(float).ravel()}


def _encode_subjects(subjects: Any, row_count: int) -> Array | None:
    """Return each row's cluster index, or None if `subjects` is None."""
    if subjects is None:
        return None
    clusters, unique_subjects = pd.factorize(convert_to_numpy(subjects).ravel())
    if len(clusters) != row_count or len(unique_subjects) < 2 or (clusters < 0).any():
        raise InputError(
            f"subjects must have one non-missing value for each of the {row_count:,} scores of a run, and at least 2 "
            f"distinct values, got {len(clusters):,} values of which {len(unique_subjects):,} are distinct."
        )
    return clusters


def compare_runs(
    run: Callable[..., Any] | Mapping[str, TrainingFunction],
    methods: MethodsArgument = None,
    *,
    seeds: int = 5,
    controls: str | Sequence[str] = (),
    metric: str = "score",
    higher_is_better: bool = True,
    subjects: Any = None,
    n_jobs: int | None = None,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    progress: ProgressCallback | None = None,
) -> RunComparison:
    """Run a training function with and without each method, on the same seeds, and test the score differences.

    Args:
        run: A function `(seed, regularize)` that builds a model, calls `regularize(model)`, trains, and returns one
            score per test row or a scalar. `regularize` accepts the options of `attach`, and is a no-op for the
            baseline. Alternatively, a mapping of names to functions `(seed)`, whose baseline is "plain" if that key
            exists, and otherwise the first entry.
        methods: The names of the penalties to attach, or a mapping of names to functions that modify the model.
            Defaults to wld-blocks, wld-logdet, wld-direct and decov. The baseline ("plain") always runs.
        seeds: The number of runs per method. torch, NumPy and `random` are seeded before each run. A verdict requires
            at least 2.
        controls: The names of methods, such as one that adds dropout, that the other methods must also beat.
        metric: The name of the score in reports.
        higher_is_better: Whether a higher score is better. Pass False for a loss or an error rate.
        subjects: Each test row's subject, such as a patient, if subjects can have several rows.
        n_jobs: joblib's worker count. `joblib.parallel_config` can select a Dask cluster.
        out: The output directory, from which an interrupted call resumes. By default, nothing is written.
        overwrite: Whether to replace an earlier result in `out`.
        progress: A callback that receives the finished and total run counts.

    Returns:
        The verdict and each method's scores.

    Example:
        ```python
        def run(seed, regularize):
            model = regularize(build_model(seed))
            train_model(model, seed)
            return model.eval()(x_test).argmax(1) == y_test

        print(unalike.compare_runs(run, ["wld-blocks", "decov"]))
        ```
    """
    training_functions = _create_training_functions(run, methods)
    controls = [controls] if isinstance(controls, str) else list(controls)
    non_baseline_names = list(training_functions)[1:]
    for name in controls:
        if name not in non_baseline_names:
            raise create_unknown_name_error("method", name, non_baseline_names)
    if not set(non_baseline_names) - set(controls):
        raise InputError("There is nothing to compare. Pass a method other than the baseline and the controls.")
    if not isinstance(seeds, int) or seeds < 1:
        raise InputError(f"seeds is the number of runs per method, and must be an integer >= 1, got {seeds!r}.")
    # Tasks are ordered by seed, so that a method that raises an error does so early.
    tasks = [(name, FIRST_FINAL_SEED + i) for i in range(seeds) for name in training_functions]
    directory_lock = nullcontext() if out is None else lock_output_directory(out, "compare_runs", overwrite=overwrite)
    with directory_lock as output_directory:
        journal = Journal(output_directory, training_functions, n_jobs, progress, len(tasks), single_threaded=False)
        records = journal.run_tasks(_run_training, tasks, lambda task: training_functions[task[0]])
        run_scores = [record["scores"] for record in records]
        if len(row_counts := sorted(set(map(len, run_scores)))) > 1:
            raise InputError(
                f"Every run must score the same test rows, but the runs returned from {row_counts[0]:,} to "
                f"{row_counts[-1]:,} scores. If the rows differ between runs, return the mean score."
            )
        scores = {name: np.stack(run_scores[i :: len(training_functions)]) for i, name in enumerate(training_functions)}
        clusters = _encode_subjects(subjects, row_counts[0])
        comparison = RunComparison(scores, controls, metric, higher_is_better, clusters)
        if output_directory:
            comparison.save(output_directory)
    return comparison
