"""Locate the papers' datasets and split them into training, validation and test rows."""

import math
import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.data.dataset import DataRequest, Dataset
from unalike.data.images import IMAGE_SUFFIXES, ImageFiles, find_images
from unalike.data.sources import load_dataset
from unalike.errors import InputError, format_names


class _DatasetInfo(NamedTuple):
    row_shape: tuple[int, ...]
    #: 0 for a regression target.
    class_count: int
    #: The name under which `unalike.data` can download the dataset.
    download_name: str | None = None
    #: The number of trailing rows that form the test set, if the dataset is a single table.
    test_row_count: int = 0
    #: The subdirectory that torchvision creates in its root directory.
    torchvision_directory: str | None = None


_DATASETS = {
    "mnist": _DatasetInfo((1, 28, 28), 10, "mnist", torchvision_directory="MNIST/raw"),
    "fashion-mnist": _DatasetInfo((1, 28, 28), 10, "fashion-mnist", torchvision_directory="FashionMNIST/raw"),
    "cifar10": _DatasetInfo((3, 32, 32), 10, "cifar10", torchvision_directory="cifar-10-batches-py"),
    "cifar100": _DatasetInfo((3, 32, 32), 100, "cifar100", torchvision_directory="cifar-100-python"),
    "isolet": _DatasetInfo((617,), 26, "openml:isolet", test_row_count=1559),
    "madelon": _DatasetInfo((500,), 2, "openml:madelon", test_row_count=600),
    "p53": _DatasetInfo((5408,), 2),
    "imagenet": _DatasetInfo((3, 224, 224), 1000),
    "mini-imagenet": _DatasetInfo((3, 84, 84), 100),
    "utkface": _DatasetInfo((3, 64, 64), 0),
}
_DATA_SUFFIXES = {".csv", ".tsv", ".parquet", ".xlsx", ".npz"}
_UTKFACE_AGES = range(21, 61)
_SYNTHETIC_SPLIT_SIZES = (16, 8, 16)
#: Synthetic images are small, to make ResNet-50 steps fast. Sizes above 32 stay above it, to keep the ImageNet stem.
_SYNTHETIC_IMAGE_SIZES = {32: 16, 64: 36, 84: 36, 224: 36}
_SYNTHETIC_CLASS_COUNT = 4


@dataclass(frozen=True)
class DatasetSpec:
    """A fixed random sample of the dataset `name`. If `test_count` is None, all test rows are used."""

    name: str
    train_count: int
    validation_count: int = 0
    test_count: int | None = None

    @property
    def values_per_row(self) -> int:
        """The number of scalar values in one input row."""
        return math.prod(_DATASETS[self.name].row_shape)

    @property
    def random_guess_error(self) -> float:
        """The error of a random prediction in percent, assuming balanced classes."""
        return 100 - 100 / _DATASETS[self.name].class_count


class Split(NamedTuple):
    """Inputs and targets. Images are uint8, and table columns are min-max scaled with the training rows' range."""

    x: Any
    y: Array


@dataclass(frozen=True)
class DatasetSplits:
    """The rows that a `DatasetSpec` selects. `origin` names the file or download that they came from."""

    train: Split
    validation: Split
    test: Split
    class_count: int
    origin: str

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one input row."""
        return tuple(self.train.x.shape[1:])


def _find_dataset_paths(name: str, data_directories: tuple[Path, ...]) -> list[Path]:
    """Return the files and directories that match `name`, such as cifar10.npz, cifar10_full.npz or isolet_train.csv."""
    pattern = re.compile(rf"{re.escape(name)}([_.].*)?", re.IGNORECASE)
    for directory in data_directories:
        for candidates in ([directory.resolve()], directory.glob("*"), directory.glob("*/*")):
            if matches := sorted(path for path in candidates if pattern.fullmatch(path.name)):
                # Matching data files inside a matching directory take precedence over that directory.
                nested_matches = (path for match in matches for path in match.glob("*") if pattern.fullmatch(path.name))
                return sorted(path for path in nested_matches if set(path.suffixes) & _DATA_SUFFIXES) or matches
    return []


def _load_utkface(directory: Path) -> Dataset:
    """Load the images in `directory` whose file name starts with an age in `_UTKFACE_AGES`."""
    prefixes = {path: path.name.split("_")[0] for path in find_images(directory)[0]}
    ages = {
        path: int(prefix) for path, prefix in prefixes.items() if prefix.isdecimal() and int(prefix) in _UTKFACE_AGES
    }
    return Dataset(directory.name, ImageFiles(tuple(ages)), np.array(list(ages.values()), float), [])


def _has_split_image_directories(directory: Path) -> bool:
    """Return whether `directory` contains images in the layout split/class/image."""
    return any(path.suffix.lower() in IMAGE_SUFFIXES for path in directory.glob("*/*/*"))


@lru_cache(maxsize=4)
def _load_named_dataset(name: str, data_directories: tuple[Path, ...]) -> Dataset:
    dataset_info, paths = _DATASETS[name], _find_dataset_paths(name, data_directories)
    download_name, subdirectory = dataset_info.download_name, dataset_info.torchvision_directory
    torchvision_roots = [root for root in data_directories if subdirectory and (root / subdirectory).is_dir()]
    if torchvision_roots:
        request = DataRequest(name, data_dir=torchvision_roots[0])
    elif not paths and download_name:
        request = DataRequest(download_name)
    elif not paths:
        raise InputError(f"{name} cannot be downloaded. Store it under that name in a directory passed as --data-dir.")
    elif name == "utkface":
        return _load_utkface(paths[0])
    elif paths[0].is_dir() and download_name and not _has_split_image_directories(paths[0]):
        request = DataRequest(download_name, data_dir=paths[0])
    else:
        test_paths = [path for path in paths if "_test." in path.name]
        train_path = next((path for path in paths if path not in test_paths), paths[0])
        test_path = test_paths[0] if test_paths and train_path not in test_paths else None
        request = DataRequest(str(train_path), test=test_path, task="classification")
    dataset = load_dataset(request)
    origin = f"{dataset.name} with {request.test.name}" if request.test else dataset.name
    return replace(dataset, name=origin, test_row_count=dataset.test_row_count or dataset_info.test_row_count)


def _select_rows(features: Any, row_indices: Array, row_shape: tuple[int, ...]) -> Any:
    """Return the rows `row_indices` of `features`. Image files of up to 100 pixels in height are decoded in advance."""
    if not isinstance(features, ImageFiles):
        return features[row_indices]
    images = ImageFiles(tuple(features.paths[index] for index in row_indices), (row_shape[1], row_shape[2]))
    return images if row_shape[1] > 100 or not len(row_indices) else images.decode_all()


@lru_cache(maxsize=4)
def load_splits(spec: DatasetSpec, data_directories: tuple[Path, ...]) -> DatasetSplits:
    """Load the rows of `spec` from the first of `data_directories` that contains the dataset, or download them."""
    dataset, dataset_info = _load_named_dataset(spec.name, data_directories), _DATASETS[spec.name]
    features, labels = dataset.features, dataset.labels
    is_complete = np.ones(len(labels), bool)
    if isinstance(features, pd.DataFrame):
        features = features.select_dtypes("number").dropna(axis=1, how="all").to_numpy(np.float32)
        is_complete = np.isfinite(features).all(1)
    expected_layout = dataset_info.row_shape, dataset_info.class_count
    if not isinstance(features, ImageFiles) and (features.shape[1:], len(dataset.classes)) != expected_layout:
        raise InputError(
            f"{dataset.name} is not {spec.name}: it has rows of shape {features.shape[1:]} and "
            f"{len(dataset.classes)} classes, not {dataset_info.row_shape} and {dataset_info.class_count}. Its classes "
            f"are {format_names(dataset.classes)}."
        )
    shuffled_indices = np.random.default_rng(0).permutation(np.flatnonzero(is_complete))
    required_count = spec.train_count + spec.validation_count
    if dataset.test_row_count:
        is_test = shuffled_indices >= len(labels) - dataset.test_row_count
    else:
        is_test = np.arange(len(shuffled_indices)) >= required_count
    if (~is_test).sum() < required_count or not is_test.any():
        raise InputError(
            f"This scale requires {required_count:,} rows of {spec.name} and a test set, but {dataset.name} has "
            f"{(~is_test).sum():,} training rows and {is_test.sum():,} test rows."
        )
    train_indices, validation_indices = np.split(shuffled_indices[~is_test][:required_count], [spec.train_count])
    test_indices = shuffled_indices[is_test][: spec.test_count]
    if len(dataset_info.row_shape) == 1:
        features = np.asarray(features)
        low, high = features[train_indices].min(0), features[train_indices].max(0)
        features = (features - low) / np.where(high > low, high - low, 1)
    train, validation, test = (
        Split(_select_rows(features, indices, dataset_info.row_shape), labels[indices])
        for indices in (train_indices, validation_indices, test_indices)
    )
    return DatasetSplits(train, validation, test, len(dataset.classes), dataset.name)


def create_synthetic_splits(spec: DatasetSpec) -> DatasetSplits:
    """Create small splits in the format of `spec`, whose rows are noise around one random prototype per class."""
    dataset_info, rng = _DATASETS[spec.name], np.random.default_rng(spec.train_count)
    channel_count, *image_size = dataset_info.row_shape
    row_shape = (channel_count, *(_SYNTHETIC_IMAGE_SIZES.get(length, length) for length in image_size))
    prototypes = rng.random((_SYNTHETIC_CLASS_COUNT, *row_shape), np.float32)
    class_count = min(dataset_info.class_count, _SYNTHETIC_CLASS_COUNT)
    splits = []
    for row_count in _SYNTHETIC_SPLIT_SIZES:
        y = np.arange(row_count) % (class_count or _SYNTHETIC_CLASS_COUNT)
        x = (prototypes[y] + rng.random((row_count, *row_shape), np.float32)) / 2
        splits.append(Split(x if x.ndim == 2 else (255 * x).astype(np.uint8), y if class_count else y + 30.0))
    return DatasetSplits(splits[0], splits[1], splits[2], class_count, "synthetic data")
