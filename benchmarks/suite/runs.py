"""Train and score one configuration of the suite, and select the best configuration of a method."""

import time
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from benchmarks.suite.methods import Method
from benchmarks.suite.tasks import TASKS, load_task_data
from unalike import systems
from unalike.comparison.transfer import ReuseTask, compute_reuse_scores
from unalike.data.preprocessing import MatrixInputs
from unalike.generalization import class_gaps
from unalike.jobs.tuning import TUNING_SEED
from unalike.seeding import use_seed

#: Settings within this many points of a method's best accuracy are candidates for selection by reuse score.
ACCURACY_TOLERANCE = 0.5
#: The step limit of a run with a non-default batch size.
MAX_STEP_COUNT = 2500


class LabelSmoothingClassifier(systems.Classifier):
    smoothing = 0.0

    def loss(self, x, y):
        return nn.functional.cross_entropy(self(x), y, label_smoothing=self.smoothing)


@dataclass(frozen=True)
class TrainingConfig:
    """One training run. `baseline` is an entry of BASELINE_GRID, or None to skip training."""

    task: str
    baseline: tuple | None
    method: Method
    seed: int = TUNING_SEED
    batch_size: int | None = None
    width: int | None = None


def _train_system(system, task, data, config, bf16):
    (train_indices, validation_indices, _), method = data.splits, config.method
    system.smoothing = method.smoothing
    rate_factor, weight_decay = config.baseline
    # The learning rate scales with the square root of the batch size.
    learning_rate = task.learning_rate * rate_factor * ((config.batch_size or task.batch_size) / task.batch_size) ** 0.5
    penalty = method.penalty and method.penalty()
    epoch_count = (
        min(task.epochs, round(MAX_STEP_COUNT * config.batch_size / len(train_indices)))
        if config.batch_size
        else task.epochs
    )
    schedule = systems.Schedule(epoch_count, config.batch_size or task.batch_size, learning_rate, weight_decay)
    options = {"penalty": penalty, "weight": method.weight}
    if task.goal != "reuse":  # Early stopping is the standard remedy for overfitting, so the baseline uses it.
        options["validate"] = lambda system: system.accuracy(
            data.x[validation_indices], data.labels[validation_indices]
        )
    systems.fit_together(
        [system],
        data.x[train_indices],
        data.labels[train_indices],
        seeds=[config.seed],
        schedule=schedule,
        bf16=bf16,
        **options,
    )


def run_training(shared_input, config):
    """Return accuracies in percent, on the validation split for the tuning seed and on the test split otherwise."""
    directories, bf16 = shared_input
    task = TASKS[config.task]
    data, start = load_task_data(task, directories), time.process_time()
    torch.set_flush_denormal(True)
    with use_seed(config.seed), warnings.catch_warnings(action="ignore"):
        class_count = int(data.labels[data.splits[0]].max()) + 1
        size_options = {"width": config.width} if config.width else {}
        system = LabelSmoothingClassifier(
            task.network(data.x.shape[1:], class_count, config.method.dropout, **size_options)
        )
        if config.baseline is not None:
            _train_system(system, task, data, config, bf16 and task.network.__name__ != "build_mlp")
    split_name, split_index = ("validation", 1) if config.seed == TUNING_SEED else ("test", 2)
    evaluation_indices = data.splits[split_index]
    predictions = system.predict(data.x[evaluation_indices]).numpy()
    metrics = {"accuracy": 100 * np.mean(predictions == data.labels[evaluation_indices])}
    if data.reuse:
        scores = compute_reuse_scores(
            system.eval(), ReuseTask(MatrixInputs(data.x), data.fine_labels, data.reuse[0], data.reuse[split_index])
        )
        metrics |= {name: 100 * is_correct.mean() for name, is_correct in scores.items()}
    elif class_count >= 50 and split_name == "test":
        train_indices = data.splits[0]
        train_predictions = system.predict(data.x[train_indices]).numpy()
        table = class_gaps(
            train_predictions, data.labels[train_indices], predictions, data.labels[evaluation_indices]
        ).table
        metrics |= {"class gaps": 100 * table["gap"], "class errors": 100 * table["test_error"]}
    metrics["seconds"] = time.process_time() - start
    return {name: np.asarray(value) for name, value in metrics.items()}


def find_best_accuracy_index(records):
    """Return the index of the record with the highest validation accuracy."""
    return int(np.argmax([record["accuracy"] for record in records]))


def find_best_reuse_index(records):
    """Return the index of the best probe score among the records whose accuracy is near the highest."""
    accuracy, probe = (np.array([record[name] for record in records]) for name in ("accuracy", "probe"))
    return int(np.where(accuracy >= accuracy.max() - ACCURACY_TOLERANCE, probe, -np.inf).argmax())
