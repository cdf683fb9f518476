"""Load public datasets by name, through scikit-learn or torchvision or from a local directory."""

import gzip
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.data.arrays import build_from_arrays
from unalike.data.dataset import DataRequest, RawDataset, Table
from unalike.data.image_directories import load_image_directory
from unalike.data.images import IMAGE_SUFFIXES, ImageFiles
from unalike.data.locations import OPENML_PREFIX, SKLEARN_DATASET_NAMES, TORCHVISION_CLASS_NAMES
from unalike.data.sheets import normalize_frame
from unalike.data.tables import build_from_tables
from unalike.errors import InputError, import_optional_module


def _matches_dataset_name(path: Path, name: str) -> bool:
    return re.sub(r"[\W_]", "", path.name).casefold() == name.replace("-", "")


def _read_idx(path: Path) -> Array:
    """Read `path` in MNIST's IDX format: the axis count in byte 3, the big-endian axis lengths, then uint8 values."""
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(content, ">u4", content[3], 4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape).copy()


def _load_idx_directory(name: str, directory: Path) -> RawDataset:
    paths_by_split = [
        [sorted(directory.glob(f"{split}-{array_name}?idx?-ubyte*")) for array_name in ("images", "labels")]
        for split in ("train", "t10k")
    ]
    if not all(image_paths and label_paths for image_paths, label_paths in paths_by_split):
        raise InputError(f"{directory} must contain all four IDX files of {name}: train and t10k images and labels.")
    splits = [(_read_idx(image_paths[0]), _read_idx(label_paths[0])) for image_paths, label_paths in paths_by_split]
    return build_from_arrays(name, splits)


def _load_image_dataset(name: str, data_directory: Path | None) -> RawDataset:
    """Load `name` from `data_directory` or a subdirectory named after it. If that is None, download it."""
    candidate_directories = []
    if data_directory is not None:
        subdirectories = sorted(path for path in data_directory.glob("*/") if _matches_dataset_name(path, name))
        candidate_directories = [*subdirectories, data_directory]
    for directory in candidate_directories:
        if name.endswith("mnist") and any(directory.glob("train-images?idx3-ubyte*")):
            return _load_idx_directory(name, directory)
        if any(path.suffix.lower() in IMAGE_SUFFIXES for path in directory.glob("train/*/*")):
            dataset = load_image_directory(DataRequest(str(directory)))
            channel_count, image_size = (1, 28) if name.endswith("mnist") else (3, 32)
            files = replace(cast(ImageFiles, dataset.features), size=(image_size, image_size))
            return replace(dataset, features=files.decode_all()[:, :channel_count])
    dataset_class = getattr(import_optional_module("torchvision.datasets", "images"), TORCHVISION_CLASS_NAMES[name])
    root = data_directory or Path.home() / ".cache/unalike"
    try:
        splits = [dataset_class(root, is_train, download=data_directory is None) for is_train in (True, False)]
    except (RuntimeError, OSError) as error:
        if data_directory:
            raise InputError(f"Cannot find {name} in {data_directory}.") from error
        raise InputError(f"Cannot download {name}. Pass a directory that contains it with --data-dir.") from error
    split_arrays = [(np.asarray(split.data), np.asarray(split.targets)) for split in splits]
    return build_from_arrays(name, split_arrays, np.array(splits[0].classes))


def _load_sklearn_bunch(name: str, data_directory: Path | None) -> Any:
    from sklearn import datasets

    if not name.startswith(OPENML_PREFIX):
        return getattr(datasets, f"load_{name.replace('-', '_')}")(as_frame=True)
    name_or_id, _, version = name.removeprefix(OPENML_PREFIX).partition(":")
    if not name_or_id or (version and (name_or_id.isdecimal() or not version.isdecimal())):
        raise InputError(f"An OpenML dataset must be openml:NAME, openml:NAME:VERSION or openml:ID, got {name}.")
    query = (
        {"data_id": int(name_or_id)}
        if name_or_id.isdecimal()
        else {"name": name_or_id, "version": int(version) if version else "active"}
    )
    return datasets.fetch_openml(**query, as_frame=True, data_home=data_directory)


def load_public_features(name: str) -> pd.DataFrame | Array:
    """Return all rows of the public dataset `name` for inference, as a DataFrame or as channels-last images."""
    if name in TORCHVISION_CLASS_NAMES:
        return np.asarray(_load_image_dataset(name, None).features).transpose(0, 2, 3, 1)
    return _load_sklearn_bunch(name, None).frame


def load_public_dataset(request: DataRequest) -> RawDataset:
    """Load the scikit-learn, torchvision or OpenML dataset `request.data`. Nominal OpenML columns stay categorical."""
    name = request.data
    if request.test is not None:
        raise InputError(f"--test cannot be used with the public dataset {name}.")
    if name in TORCHVISION_CLASS_NAMES:
        if request.target is not None or request.annotations or request.column_kinds:
            raise InputError(f"The image dataset {name} has no columns, so options that name a column do not apply.")
        return _load_image_dataset(name, request.data_dir)
    bunch = _load_sklearn_bunch(name, request.data_dir)
    table = Table(normalize_frame(bunch.frame, name), name)
    if name.startswith(OPENML_PREFIX):
        table.notes.append(f"Loaded OpenML dataset {bunch.details['id']}, version {bunch.details['version']}.")
    default_target = bunch.target.name if isinstance(bunch.target, pd.Series) else None
    dataset = build_from_tables(replace(request, target=request.target or default_target), lambda *_: table)
    if name in SKLEARN_DATASET_NAMES and request.target is None and "target_names" in bunch:
        dataset.class_names = bunch.target_names
    return dataset
