"""Audit the training of a built-in model on a file or a named data set, for `unalike audit`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from unalike.auditing.api import audit
from unalike.auditing.learners import BuiltinLearner
from unalike.auditing.report import Audit
from unalike.auditing.rows import assign_clusters
from unalike.auditing.subjects import cluster_by_subject, get_requested_subjects
from unalike.data.dataset import DataRequest
from unalike.data.row_hashes import hash_rows
from unalike.data.sources import load_dataset
from unalike.data.splits import find_independent_groups, merge_groups
from unalike.data.targets import normalize_group_names
from unalike.errors import InputError
from unalike.penalties.registry import resolve_penalty
from unalike.training.supervised_run import Regularizers

_MAX_DEFAULT_TRAIN_SIZE, _MIN_DEFAULT_TRAIN_SIZE = 4000, 20
_PENALTY_STRENGTH = 0.3


def _choose_default_train_sizes(cluster_count: int) -> list[int]:
    max_size = min(cluster_count // 2, _MAX_DEFAULT_TRAIN_SIZE)
    return [max_size, *(size for size in (max_size // 4, max_size // 16) if size >= _MIN_DEFAULT_TRAIN_SIZE)]


def audit_dataset(
    request: DataRequest,
    model: str | None,
    penalty: str | None,
    device: str,
    log: Callable[[str], None],
    **audit_options: Any,
) -> Audit:
    """Load `request`, and audit the training of `model` by class and by annotation. `audit` gets `audit_options`."""
    resolve_penalty(penalty)
    dataset = load_dataset(request)
    if not dataset.classes:
        raise InputError(f"An audit requires class labels, but the target of {dataset.name} is continuous. See --task.")
    regularizers = Regularizers(penalty=penalty, strength=_PENALTY_STRENGTH if penalty else 0.0)
    learner = BuiltinLearner.from_name(dataset, model, regularizers, device)
    groups = {name: normalize_group_names(values) for name, values in dataset.annotations.items()}
    subjects = find_independent_groups(learner.dataset) if dataset.subjects else None
    # `find_independent_groups` skips a column with few subjects, even one that the user specified.
    if subjects is not None and (requested_names := get_requested_subjects(dataset.subjects, request.column_kinds)):
        requested_columns = {name: dataset.subjects[name] for name in requested_names}
        requested_subjects, _ = cluster_by_subject(requested_columns, requested_names)
        subjects = subjects if requested_subjects is None else merge_groups(subjects, requested_subjects)
    clusters = assign_clusters(hash_rows(learner.dataset.features), dataset.labels, subjects)
    audit_options["sizes"] = audit_options["sizes"] or _choose_default_train_sizes(clusters.max() + 1)
    notes = [
        f"Read {dataset.name}: {len(dataset):,} rows.",
        *dataset.notes,
        f"Model: {learner}, with default hyperparameters.",
    ]
    for note in notes:
        log(note)
    labels = np.array(dataset.classes)[dataset.labels]
    result = audit(learner, np.arange(len(dataset)), labels, groups, subjects=clusters, log=log, **audit_options)
    result.notes[:0] = notes
    result.title = f"Audit of {learner} on {dataset.name}"
    return result
