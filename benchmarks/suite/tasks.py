"""The suite's tasks. The held-out tasks share no data set with the others, and are never used for development."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.suite.networks import (
    build_cnn,
    build_minilm,
    build_mlp,
    build_resnet18,
    build_transformer,
    tokenize_texts,
)
from unalike.data.dataset import DataRequest
from unalike.data.images import ImageFiles
from unalike.data.sources import load_dataset
from unalike.data.splits import corrupt_labels

#: The row counts for fitting the reuse probes and for validation. A test split has up to twice the latter.
PROBE_ROW_COUNT, EVALUATION_ROW_COUNT = 3000, 2000
PRESPLIT_TABLE_NAMES = ("isolet", "letter", "madelon", "shuttle")
DATA_FILES = {
    "cifar10": ["cifar10_subset.npz"],
    "cifar100": ["cifar100_subset.npz"],
    "mnist": ["mnist.npz"],
    "flowers": ["flowers"],
    "diamonds": ["tables/diamonds.csv.gz"],
    "spambase": ["tables/spambase.csv.gz"],
    **{
        name: [f"tables/{name}_{split_name}.csv.gz" for split_name in ("train", "test")]
        for name in PRESPLIT_TABLE_NAMES
    },
}


@dataclass(frozen=True)
class Task:
    """A benchmark task.

    With `reuse="unseen"`, training uses the first `seen_class_count` classes and the probes use the others. With
    `reuse="fine"`, training uses the coarse labels and the probes use the fine labels.
    """

    data: str
    network: Callable
    goal: str
    row_count: int
    epochs: int
    learning_rate: float = 1e-2
    batch_size: int = 128
    noise: float = 0.0
    reuse: str | None = None
    seen_class_count: int = 0
    is_held_out: bool = False


TASKS = {
    "cifar10-unseen": Task(
        "cifar10", build_cnn, "reuse", row_count=4000, epochs=14, learning_rate=3e-2, reuse="unseen", seen_class_count=5
    ),
    "isolet-unseen": Task("isolet", build_mlp, "reuse", row_count=2400, epochs=25, reuse="unseen", seen_class_count=13),
    "mnist-coarse": Task("mnist", build_mlp, "reuse", row_count=6000, epochs=12, reuse="fine"),
    "cifar10-resnet18": Task(
        "cifar10",
        build_resnet18,
        "reuse",
        row_count=1500,
        epochs=3,
        learning_rate=1e-3,
        batch_size=64,
        reuse="unseen",
        seen_class_count=5,
    ),
    "banking77-minilm": Task(
        "banking77",
        build_minilm,
        "reuse",
        row_count=1000,
        epochs=2,
        learning_rate=2e-4,
        batch_size=32,
        reuse="unseen",
        seen_class_count=20,
    ),
    "cifar10-noise": Task("cifar10", build_cnn, "noise", row_count=6000, epochs=10, learning_rate=3e-2, noise=0.4),
    "mnist-noise": Task("mnist", build_mlp, "noise", row_count=6000, epochs=12, noise=0.4),
    "isolet-noise": Task("isolet", build_mlp, "noise", row_count=4800, epochs=15, noise=0.4),
    "banking77-transformer": Task("banking77", build_transformer, "clean", row_count=5000, epochs=8),
    "mnist-few": Task("mnist", build_mlp, "clean", row_count=500, epochs=60),
    "madelon": Task("madelon", build_mlp, "clean", row_count=1600, epochs=20),
    "cifar100-coarse": Task(
        "cifar100", build_cnn, "reuse", row_count=6000, epochs=10, learning_rate=3e-2, reuse="fine"
    ),
    "letter-unseen": Task("letter", build_mlp, "reuse", row_count=5000, epochs=20, reuse="unseen", seen_class_count=13),
    "fashion-noise": Task("fashion-mnist", build_mlp, "noise", row_count=6000, epochs=12, noise=0.4),
    "letter-noise": Task("letter", build_mlp, "noise", row_count=8000, epochs=15, noise=0.4),
    "cifar100": Task("cifar100", build_cnn, "clean", row_count=6000, epochs=10, learning_rate=3e-2),
    "fashion-few": Task("fashion-mnist", build_mlp, "clean", row_count=1000, epochs=40),
    "digits-unseen": Task(
        "digits", build_mlp, "reuse", row_count=500, epochs=40, reuse="unseen", seen_class_count=5, is_held_out=True
    ),
    "diamonds-cut": Task("diamonds", build_mlp, "clean", row_count=4000, epochs=15, is_held_out=True),
    "spambase": Task("spambase", build_mlp, "clean", row_count=1000, epochs=30, is_held_out=True),
    "shuttle-noise": Task("shuttle", build_mlp, "noise", row_count=4000, epochs=12, noise=0.4, is_held_out=True),
    "sst2-transformer": Task(
        "sst2", build_transformer, "clean", row_count=4000, epochs=4, learning_rate=3e-3, is_held_out=True
    ),
    "flowers": Task("flowers", build_cnn, "clean", row_count=600, epochs=20, batch_size=64, is_held_out=True),
}


def _load_sentences(name, data_directory):
    split_tables = [
        pd.read_csv(data_directory / f"text/{name}_{split_name}.csv.gz") for split_name in ("train", "test")
    ]
    table = pd.concat(split_tables)
    codes, classes = pd.factorize(table["label"], sort=True)
    # The classes are shuffled because similar classes have adjacent names.
    labels = np.random.default_rng(0).permutation(len(classes))[codes]
    return tokenize_texts(table["text"]), labels, None, np.arange(len(table)) >= len(split_tables[0])


def _convert_to_array(features):
    if isinstance(features, ImageFiles):
        features = ImageFiles(features.paths, (32, 32)).decode_all()
    if isinstance(features, pd.DataFrame):
        features = pd.get_dummies(features.loc[:, features.nunique() > 1])
    return np.asarray(features, np.float32)


@cache
def load_arrays(name, directories):
    """Return the inputs, fine labels, coarse labels and test mask. Without a predefined split, 25% is for testing."""
    data_directory, fashion_mnist_directory = map(Path, directories)
    if name in ("banking77", "sst2"):
        return _load_sentences(name, data_directory)
    files = [data_directory / file for file in DATA_FILES.get(name, ())]
    if files:
        test = files[1] if len(files) > 1 else None
        dataset = load_dataset(DataRequest(str(files[0]), target="cut" if name == "diamonds" else None, test=test))
    else:
        dataset = load_dataset(DataRequest(name, data_dir=fashion_mnist_directory if name == "fashion-mnist" else None))
    x, is_test = _convert_to_array(dataset.features), np.arange(len(dataset)) >= len(dataset) - dataset.test_row_count
    if not dataset.test_row_count:
        is_test = np.random.default_rng(1).random(len(dataset)) < 0.25
    deviation = x[~is_test].std(0)
    x = x / 255 if x.ndim == 4 else (x - x[~is_test].mean(0)) / np.where(deviation > 0, deviation, 1)
    coarse_labels = dataset.labels % 5
    if name == "cifar100":
        with np.load(files[0]) as arrays:
            coarse_labels = np.concatenate([arrays["coarse_train"], arrays["coarse_test"]])
    return x, dataset.labels, coarse_labels, is_test


@dataclass(frozen=True)
class TaskData:
    """A task's arrays. `splits` and `reuse` each contain the training, validation and test indices."""

    x: np.ndarray
    labels: np.ndarray
    splits: list
    fine_labels: np.ndarray
    reuse: list | None


@cache
def load_task_data(task, directories):
    """Split the data of `task`. Label noise applies to the training and validation labels."""
    x, fine_labels, coarse_labels, is_test = load_arrays(task.data, directories)
    order = np.random.default_rng(0).permutation(len(x))

    def split_rows(is_eligible, train_count):
        pool, test = (order[is_eligible[order] & (is_test[order] == is_test_split)] for is_test_split in (False, True))
        validation = pool[-min(EVALUATION_ROW_COUNT, len(pool) // 5) :]
        return [pool[: min(train_count, len(pool) - len(validation))], validation, test[: 2 * EVALUATION_ROW_COUNT]]

    is_seen = fine_labels < task.seen_class_count if task.reuse == "unseen" else np.ones(len(x), bool)
    labels = (coarse_labels if task.reuse == "fine" else fine_labels).astype(np.int64)
    labels = np.where(
        is_test, labels, corrupt_labels(labels, task.noise, 1)
    )  # Seed 0 would hit the first rows of `order`.
    reuse = task.reuse and split_rows(~is_seen if task.reuse == "unseen" else is_seen, PROBE_ROW_COUNT)
    return TaskData(x, labels, split_rows(is_seen, task.row_count), fine_labels, reuse)
