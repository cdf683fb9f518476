"""Load datasets from NumPy .npy and .npz files."""

import math
from pathlib import Path
from typing import IO
from zipfile import ZipFile

import numpy as np
import pandas as pd
from numpy.lib import format as npy

from unalike.arrays import Array
from unalike.data import limits
from unalike.data.column_inference import infer_number_column
from unalike.data.columns import Column
from unalike.data.dataset import DataRequest, RawDataset, Table
from unalike.data.numerals import FileSeparators
from unalike.data.sheets import normalize_frame
from unalike.data.tables import build_from_tables
from unalike.errors import InputError, format_names

ARRAY_SUFFIXES = (".npz", ".npy")
_FEATURE_ARRAY_NAMES = ("x_train", "x", "features", "images", "data", "embeddings", "arr_0")
LABEL_ARRAY_NAMES = ("y_train", "y", "labels", "label", "target", "arr_1")
_SCHEMA_SAMPLE_SIZE = 1000


def _read_array(file: IO[bytes], source: object) -> Array:
    """Read an array in .npy format from `file`, after validating the dtype and the shape in its header."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(f"{source} contains Python objects. Save it with a numeric or string dtype.")
    limits.check_limit(source, "values", math.prod(shape), limits.MAX_VALUE_COUNT)
    limits.check_limit(source, "rows", shape[0] if shape else 0, limits.MAX_ROW_COUNT)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_npy(path: Path) -> Array:
    with path.open("rb") as file:
        return _read_array(file, path)


class NpzArchive:
    """An .npz file whose arrays are looked up by lowercase name and read on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with ZipFile(path) as archive:
            self.members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
        self.unread_members = set(self.members.values())

    def find_array(self, *names: str) -> Array | None:
        """Return the array of the first of `names` that the archive contains, or None."""
        member = next((self.members[name] for name in names if name in self.members), None)
        if member is None:
            return None
        self.unread_members.discard(member)
        with ZipFile(self.path) as archive, archive.open(member) as file:
            return _read_array(file, f"{member} in {self.path}")

    def require_array(self, *names: str) -> Array:
        """Return the array of the first of `names` that the archive contains, or raise `InputError`."""
        array = self.find_array(*names)
        if array is None:
            raise InputError(
                f"{self.path} has no array named {format_names(names)}. Its arrays are {format_names(self.members)}."
            )
        return array


def convert_to_features(x: Array, source: object, allow_missing: bool = False) -> pd.DataFrame | Array:
    """Convert `x` to a DataFrame if it has 1 or 2 axes, or to channels-first images if it has 3 or 4.

    NaN and infinite values raise `InputError` unless `allow_missing` is true.
    """
    if x.dtype.names:
        return normalize_frame(pd.DataFrame(x), source)
    if x.dtype.kind not in "biuf" or not 1 <= x.ndim <= 4 or not x.size:
        raise InputError(
            f"The features of {source} must be a non-empty numeric array with 1 to 4 axes, "
            f"got dtype {x.dtype} and shape {x.shape}."
        )
    limits.check_limit(source, "rows", len(x), limits.MAX_ROW_COUNT)
    if x.dtype.kind == "f" and not allow_missing:
        is_finite = np.isfinite(x).reshape(len(x), -1).all(1)
        if not is_finite.all():
            raise InputError(f"The features of {source} are not finite: row {is_finite.argmin()} has NaN or infinity.")
    if x.ndim <= 2:
        x = x.reshape(len(x), -1)
        limits.check_limit(source, "columns", x.shape[1], limits.MAX_COLUMN_COUNT)
        values = x.astype(np.result_type(x.dtype, np.float32), copy=False)
        return pd.DataFrame(values, columns=[str(i) for i in range(x.shape[1])], copy=False)
    x = x if x.dtype == np.uint8 else x.astype(np.float32, copy=False)
    if x.ndim == 3:
        return x[:, None]
    return x.transpose(0, 3, 1, 2) if x.shape[3] < x.shape[1] else x


def _convert_to_labels(y: Array, row_count: int, source: object) -> Array:
    """Convert `y` to a vector of `row_count` labels. One-hot rows become class indices."""
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    if y.shape not in ((row_count,), (row_count, 1)):
        raise InputError(f"{source} has {row_count:,} rows of features but labels of shape {y.shape}.")
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise InputError(f"The labels of {source} are not finite: row {np.isfinite(y).argmin()} has NaN or infinity.")
    return y.reshape(row_count).astype(str) if y.dtype.kind == "S" else y.reshape(row_count)


def infer_array_schema(frame: pd.DataFrame) -> list[Column]:
    """Return one number column for each column of `frame`, which was converted from an array."""
    return [infer_number_column(name, values, FileSeparators()) for name, values in frame[:_SCHEMA_SAMPLE_SIZE].items()]


def build_from_arrays(
    source: object, splits: list[tuple[Array, Array]], class_names: Array | None = None
) -> RawDataset:
    """Build a dataset from `splits`: a (features, labels) pair for training, and optionally one for testing."""
    shapes = [x.shape[1:] for x, _ in splits]
    if shapes[0] != shapes[-1]:
        raise InputError(f"The training rows of {source} have shape {shapes[0]}, but its test rows have {shapes[-1]}.")
    features = convert_to_features(np.concatenate([x for x, _ in splits]) if len(splits) > 1 else splits[0][0], source)
    target = pd.Series(np.concatenate([_convert_to_labels(y, len(x), source) for x, y in splits]))
    if isinstance(features, pd.DataFrame):
        schema, note = infer_array_schema(features), f"Each row has {features.shape[1]:,} numeric features."
    else:
        schema, note = [], "The images have {} channel(s) of {} x {} pixels.".format(*features.shape[1:])
    return RawDataset(features, target, len(target) - len(splits[0][0]), schema, [note], class_names=class_names)


def _load_npz(request: DataRequest) -> RawDataset:
    """Load `x` and `y`, or `x_train` and `y_train` with an optional `x_test` and `y_test`.

    The arrays of `request.annotations` follow the same naming scheme.
    """
    train_archive = NpzArchive(Path(request.data))
    test_archive = (
        NpzArchive(request.test) if request.test else train_archive if "x_test" in train_archive.members else None
    )

    def read_splits(*names: str) -> list[Array]:
        stem = names[0].lower().removesuffix("_train")
        train_names = (f"{stem}_train", stem, *names[1:])
        splits = [train_archive.require_array(*train_names)]
        if test_archive:
            splits.append(test_archive.require_array(f"{stem}_test", *(train_names if request.test else ())))
        return splits

    feature_splits = read_splits(*_FEATURE_ARRAY_NAMES)
    is_default_target = request.target in (None, "y", "y_train")
    label_splits = read_splits(*LABEL_ARRAY_NAMES) if is_default_target else read_splits(str(request.target))
    class_names = train_archive.find_array("class_names") if is_default_target else None
    dataset = build_from_arrays(request.data, list(zip(feature_splits, label_splits, strict=True)), class_names)
    for name in request.annotations:
        source = f"{name} in {request.data}"
        annotation_splits = [
            _convert_to_labels(values, len(x), source)
            for values, x in zip(read_splits(name), feature_splits, strict=True)
        ]
        dataset.annotations[name] = pd.Series(np.concatenate(annotation_splits), name=name)
    if train_archive.unread_members:
        unused_names = sorted(name.removesuffix(".npy") for name in train_archive.unread_members)
        dataset.notes.append(f"Arrays not used: {format_names(unused_names)}.")
    return dataset


def _load_npy(request: DataRequest) -> RawDataset:
    """Load features whose labels are in a second .npy file, or a table whose target is a field or a column index."""
    if request.target is not None and request.target.lower().endswith(".npy"):
        if request.test or request.annotations:
            raise InputError(
                f"--target {request.target} cannot be combined with a test file or with annotation columns. "
                "Store all arrays in one .npz file."
            )
        return build_from_arrays(request.data, [(_read_npy(Path(request.data)), _read_npy(Path(request.target)))])

    def read_array_table(path: Path, *_: object) -> Table:
        frame = convert_to_features(_read_npy(path), path)
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"{path} contains images. Specify their label file, as in --target labels.npy.")
        return Table(frame, path)

    return build_from_tables(request, read_array_table)


def load_arrays(request: DataRequest) -> RawDataset:
    """Load the .npz or .npy file that `request.data` names."""
    if request.column_kinds and any(
        str(name).lower().endswith(suffix) for name, suffix in ((request.data, ".npz"), (request.target, ".npy"))
    ):
        raise InputError(f"--column applies to a table, but {request.data} contains arrays without column names.")
    return _load_npz(request) if request.data.lower().endswith(".npz") else _load_npy(request)


def read_array_features(path: Path) -> Array | pd.DataFrame:
    """Read the features in `path`. In an .npz file, the training features take precedence over `x_test`."""
    is_npy = path.suffix.lower() == ".npy"
    x = _read_npy(path) if is_npy else NpzArchive(path).require_array(*_FEATURE_ARRAY_NAMES, "x_test")
    return convert_to_features(x, path) if x.dtype.names else x
