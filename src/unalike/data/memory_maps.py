"""Allocate large arrays as memory-mapped temporary files, which worker processes read without copying."""

import math
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from joblib.externals.loky.backend import resource_tracker
from numpy.typing import DTypeLike, NDArray

_MIN_MEMORY_MAP_BYTES = 2**25


def _remove_directory(directory: str) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    if not Path(directory).exists():
        resource_tracker.unregister(directory, "folder")


def allocate_temporary_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialized array of `shape` and `dtype`.

    From `_MIN_MEMORY_MAP_BYTES` upward it is backed by a temporary file, which is deleted when the array is collected.
    """
    if math.prod(shape) * np.dtype(dtype).itemsize < _MIN_MEMORY_MAP_BYTES:
        return np.empty(shape, dtype)
    directory = tempfile.mkdtemp(prefix="unalike-")
    # joblib's resource tracker outlives this process and its workers. It deletes the directory if the process is
    # killed, and on Windows, which cannot delete a file while it is mapped.
    resource_tracker.register(directory, "folder")
    array = np.memmap(Path(directory, "values"), dtype, "w+", shape=shape)
    weakref.finalize(array, _remove_directory, directory)
    return array
