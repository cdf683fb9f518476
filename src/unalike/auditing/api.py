"""The entry point of `audit`, for a trained model or a training algorithm."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from unalike.auditing.report import ModelAudit, TrainingAudit
from unalike.auditing.retraining import SupersampleExperiment, run_supersamples
from unalike.auditing.rows import (
    assign_clusters,
    build_group_frame,
    count_rows,
    is_fitted,
    validate_labels,
)
from unalike.auditing.trained_model import audit_predictions, predict_split
from unalike.data.row_hashes import hash_rows
from unalike.errors import InputError
from unalike.generalization.supersamples import MIN_RECOMMENDED_RUN_COUNT
from unalike.jobs.journal import ProgressCallback

DEFAULT_RUN_COUNT = 40
_MAX_DEFAULT_TRAIN_SIZE = 25_000


def _resolve_train_sizes(requested_sizes: int | Sequence[int] | None, row_count: int, cluster_count: int) -> list[int]:
    """Validate `requested_sizes`, and cap each at half of `cluster_count`, the number of independent rows."""
    if cluster_count < 4:
        raise InputError(f"An audit requires at least 4 independent rows or subjects, got {cluster_count}.")
    sizes = np.ravel(min(row_count // 2, _MAX_DEFAULT_TRAIN_SIZE) if requested_sizes is None else requested_sizes)
    if not len(sizes) or not all(2 <= size <= row_count // 2 for size in sizes):
        raise InputError(f"sizes must be from 2 to {row_count // 2:,}, half of the rows, got {sizes.tolist()}.")
    return sorted({min(int(size), cluster_count // 2) for size in sizes})


def audit(
    learner: Any,
    X: Any = None,
    y: Any = None,
    groups: Any = None,
    *,
    test: Sequence[Any] | None = None,
    subjects: Any = None,
    sizes: int | Sequence[int] | None = None,
    runs: int = DEFAULT_RUN_COUNT,
    draws: int = 1,
    seed: int = 0,
    n_jobs: int | None = None,
    resume: str | PathLike[str] | None = None,
    progress: ProgressCallback | None = None,
    log: Callable[[str], None] | None = None,
) -> ModelAudit | TrainingAudit:
    """Find the classes and groups on which a classifier fails or overfits.

    With `test`, audit a trained model without modifying it. Without `test`, audit a training algorithm: train the
    learner repeatedly on halves of the data, and also bound the expected generalization gaps. The parameters from
    `sizes` onward apply only to the second mode.

    Args:
        learner: With `test`: an object with `predict`, the result of `unalike.load`, a torch module that returns
            logits, a function from rows to labels, or None if the rows are the predictions. Without `test`: a
            scikit-learn classifier, or a function `(X_train, y_train, X) -> predicted labels`. Each run's seed is
            passed to an unset `random_state`, to torch, and to the function's `seed` parameter if it has one.
        X: The training rows, as an array, a DataFrame, a sparse matrix or a list. With `test`, they are required only
            for the generalization gaps.
        y: The class labels of `X`.
        groups: One group attribute for each row of `X`, or a DataFrame of several attributes.
        test: `(X, y)`, `(X, y, groups)` or `(X, y, groups, subjects)` for rows that the model was not trained on.
        subjects: Each row's subject, such as a patient, if subjects can have several rows. By default, duplicate rows
            count as one subject.
        sizes: The training set sizes. Defaults to one size: half of the rows, up to 25,000.
        runs: The number of training runs per supersample, which must be even. Sampling noise adds up to about
            1.5 / sqrt(runs) to a bound.
        draws: The number of supersamples (sets of row pairs) to draw at each size.
        seed: The seed of the row pairs, the membership masks and the training runs.
        n_jobs: joblib's worker count. `joblib.parallel_config` can select a Dask cluster.
        resume: A directory that caches finished runs, from which an interrupted call resumes.
        progress: A callback that receives the finished and total run counts.
        log: A callback that receives a description of the runs before they start. Defaults to printing to stderr.

    Returns:
        A `ModelAudit` if `test` is passed, and otherwise a `TrainingAudit`.

    Example:
        ```python
        result = unalike.audit(model, X_train, y_train, X_train["sex"], test=(X_test, y_test, X_test["sex"]))
        print(result.worst["sex"])
        ```
    """
    if test is not None:
        if not isinstance(test, tuple | list) or not 2 <= len(test) <= 4:
            raise InputError("test must be (X, y), (X, y, groups) or (X, y, groups, subjects).")
        if sizes is not None or resume is not None or (runs, draws) != (DEFAULT_RUN_COUNT, 1):
            raise InputError("sizes, runs, draws and resume apply to retraining, and cannot be combined with test=.")
        has_training_rows = any(argument is not None for argument in (X, y, groups))
        if subjects is not None and not has_training_rows:
            raise InputError(
                "subjects describes the training rows X, but X is None. For the test rows, pass "
                "test=(X, y, groups, subjects)."
            )
        train_split = predict_split("training", learner, X, y, groups, subjects) if has_training_rows else None
        return audit_predictions(predict_split("test", learner, *test), train_split)
    if X is None:
        raise InputError("Pass X and y to audit a training algorithm, or test=(X, y) to audit a trained model.")
    X = X.tocsr() if hasattr(X, "tocsr") else X
    row_count = count_rows(X)
    labels, group_frame = validate_labels(y, row_count), build_group_frame(groups, row_count)
    class_indices, classes = pd.factorize(labels, sort=True)
    clusters = assign_clusters(hash_rows(X), class_indices, subjects)
    experiment = SupersampleExperiment(learner, X, class_indices, classes, clusters, runs, draws, seed)
    cluster_count = int(clusters.max()) + 1
    train_sizes = _resolve_train_sizes(sizes, row_count, cluster_count)

    size_text = ", ".join(f"{size:,}" for size in train_sizes)
    notes = [f"This audit trains new models: {runs} runs on each of {draws} draw(s), with {size_text} training rows."]
    if cluster_count < row_count:
        notes.append(
            f"The {row_count:,} rows contain {cluster_count:,} subjects or distinct rows. "
            "A draw samples at most one row from each."
        )
    for note in notes:
        (log or partial(print, file=sys.stderr))(note)
    if hasattr(learner, "__sklearn_tags__") and is_fitted(learner):
        warnings.warn(
            "learner is already fitted, but the audit retrains clones of it. "
            "To audit the fitted model, pass test=(X_test, y_test).",
            stacklevel=2,
        )
    if runs < MIN_RECOMMENDED_RUN_COUNT:
        notes.append(f"With only {runs} runs, noise dominates the bounds. Use at least {MIN_RECOMMENDED_RUN_COUNT}.")
        (log or partial(warnings.warn, stacklevel=2))(notes[-1])
    runs_by_size = run_supersamples(experiment, train_sizes, n_jobs, resume, progress)
    return TrainingAudit(experiment, runs_by_size, group_frame, notes)
