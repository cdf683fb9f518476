"""Hash the rows of a dataset, to detect duplicate rows and to recognize a model's training data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from hashlib import blake2b, sha256
from itertools import pairwise
from typing import Any

import joblib
import numpy as np
import pandas as pd
import torch
from scipy import sparse

from unalike.arrays import Array
from unalike.data.dataset import Dataset, Examples
from unalike.data.images import ImageFiles


def _iter_row_bytes(x: Any) -> Iterator[bytes]:
    if sparse.issparse(x):
        x = x.tocsr().sorted_indices()
        return (x.indices[start:stop].tobytes() + x.data[start:stop].tobytes() for start, stop in pairwise(x.indptr))
    if isinstance(x, torch.Tensor):  # The tensor is viewed as bytes, because NumPy has no bfloat16.
        x = x.detach().cpu().reshape(len(x), -1).contiguous().view(torch.uint8).numpy()
    if isinstance(x, ImageFiles) or (isinstance(x, np.ndarray) and x.dtype != object):
        return (x[[i]].tobytes() for i in range(len(x)))
    return (joblib.hash(x[i]).encode() for i in range(len(x)))


def hash_rows(x: Any) -> Array:
    """Return a 64-bit hash of each row of `x`. Equal rows have equal hashes across containers of the same type."""
    if isinstance(x, Mapping):
        x = pd.DataFrame({name: hash_rows(values) for name, values in x.items()})
    if isinstance(x, pd.DataFrame | pd.Series):
        hashable_frame = pd.DataFrame(x).apply(lambda column: column.map(str) if column.dtype == object else column)
        return pd.util.hash_pandas_object(hashable_frame, index=False).to_numpy()
    return np.frombuffer(b"".join(blake2b(row, digest_size=8).digest() for row in _iter_row_bytes(x)), np.uint64)


def compute_rows_digest(features: Examples, rows: slice = slice(None)) -> str:
    """Return one digest of the `rows` of `features`, which does not depend on their order or on any file name."""
    if isinstance(features, ImageFiles):  # Hashing the files is faster than decoding them.
        row_digests = [sha256(path.read_bytes()).digest() for path in features.paths[rows]]
        return sha256(b"".join(sorted(row_digests))).hexdigest()
    return sha256(np.sort(hash_rows(features[rows])).tobytes()).hexdigest()


@dataclass(frozen=True)
class TrainingDataRecord:
    """The identity of the data that a model was trained on. It contains no value or hash of a single row."""

    #: The name of the file, the directory or the public dataset.
    name: str
    #: The possible numbers of training rows. The results of release 0.3.0 do not determine a single one.
    row_counts: tuple[int, ...]
    #: The result of `compute_rows_digest`, or None for a model that release 0.3.0 trained.
    digest: str | None = None

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "TrainingDataRecord":
        """Create the record of the rows of `dataset` that are not in its test set."""
        row_count = len(dataset) - dataset.test_row_count
        return cls(dataset.name, (row_count,), compute_rows_digest(dataset.features, slice(row_count)))

    def matches_rows(self, name: str, features: Examples, rows: slice) -> bool:
        """Return whether the `rows` of `features`, which were read from the source `name`, are the training rows."""
        if len(range(len(features))[rows]) not in self.row_counts:
            return False
        return name == self.name if self.digest is None else compute_rows_digest(features, rows) == self.digest
