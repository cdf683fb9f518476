"""Repeat the training runs of `compare` and `audit` sequentially in skorch, extrapolating from every fifth run."""

from dataclasses import replace

import numpy as np
import torch
from measure import time_once
from skorch import NeuralNetClassifier
from skorch.dataset import Dataset
from skorch.helper import predefined_split

import unalike
from unalike.models.networks import build_mlp
from unalike.training.supervised import create_default_schedule
from unalike.training.supervised_run import Regularizers

SAMPLING_STRIDE = 5
AUDIT_RUN_COUNT = 40


def fit_in_skorch(x, y, train_indices, validation_indices, schedule, regularizers):
    """Fit one network. The norm term, the lasso, the rate decay and best-epoch selection are omitted."""
    module = build_mlp(x.shape[1:], int(y.max()) + 1, regularizers.dropout)
    if regularizers.strength:
        unalike.attach(module, penalty=regularizers.penalty, strength=regularizers.strength)
    estimator = NeuralNetClassifier(
        module,
        criterion=torch.nn.CrossEntropyLoss(label_smoothing=regularizers.label_smoothing),
        optimizer=torch.optim.AdamW,
        optimizer__fused=True,
        optimizer__weight_decay=schedule.weight_decay,
        lr=schedule.learning_rate,
        max_epochs=schedule.epochs,
        batch_size=schedule.batch_size,
        iterator_train__shuffle=True,
        train_split=None
        if validation_indices is None
        else predefined_split(Dataset(x[validation_indices], y[validation_indices])),
        verbose=0,
    )
    return estimator.fit(x[train_indices], y[train_indices])


def time_comparison_in_skorch(comparison):
    """Return the seconds that skorch needs to train the networks of `comparison`."""
    trials, problems = list(comparison.runs.trial_records), comparison.runs.setup.problems

    def train_trial(trial, settings):
        problem = problems[trial.fold_index]
        x, y, split = problem.inputs.values, problem.targets.astype(np.int64), problem.split
        fit_in_skorch(x, y, split.train, split.validation, **vars(settings))

    timed_trials = trials[::SAMPLING_STRIDE]
    for trial in timed_trials:  # This warm-up loads the imports and kernels.
        train_trial(trial, replace(trial.settings, schedule=replace(trial.settings.schedule, epochs=1)))
    return (
        time_once(lambda: [train_trial(trial, trial.settings) for trial in timed_trials])
        * len(trials)
        / len(timed_trials)
    )


def time_audit_in_skorch(frame):
    """Return the seconds that skorch needs to train on random halves of `frame` and predict all its rows."""
    x, y = frame.drop(columns="label").to_numpy(np.float32), frame["label"].to_numpy(copy=True)
    schedule, rng = create_default_schedule(x.shape[1:], len(y) // 2), np.random.default_rng(0)
    training_subsets = [rng.permutation(len(y))[: len(y) // 2] for _ in range(AUDIT_RUN_COUNT // SAMPLING_STRIDE)]
    return SAMPLING_STRIDE * time_once(
        lambda: [
            fit_in_skorch(x, y, train_indices, None, schedule, Regularizers()).predict(x)
            for train_indices in training_subsets
        ]
    )
