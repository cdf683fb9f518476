"""Tests of loading public datasets, and of the cleanup of memory-mapped arrays."""

import gzip
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.utils import Bunch

from tests.data.helpers import load_data
from unalike import InputError
from unalike.reproductions import datasets


@pytest.fixture
def openml_queries(monkeypatch):
    """Mock `fetch_openml` to return nominal columns of numeric codes, and return the list of its queries."""
    rng, queries = np.random.default_rng(0), []
    codes = {name: pd.Categorical((rng.integers(30, size=300) * 3 + 10).astype(str)) for name in ("soil", "kind")}
    frame = pd.DataFrame({"x": rng.normal(size=300), **codes})

    def fetch_openml(as_frame, data_home, **query):
        queries.append(query)
        return Bunch(frame=frame, target=frame["kind"], details={"id": "61", "version": "2"})

    monkeypatch.setattr("sklearn.datasets.fetch_openml", fetch_openml)
    return queries


def test_openml_nominal_columns_remain_categorical(openml_queries):
    data = load_data("openml:plants")
    assert len(data.classes) == 30
    assert [column.kind for column in data.columns] == ["number", "category"]
    assert "dataset 61, version 2" in " ".join(data.notes)


def test_openml_dataset_is_selected_by_id_name_or_version(openml_queries):
    for name in ("61", "plants:2", "plants"):
        load_data(f"openml:{name}")
    assert openml_queries == [
        {"data_id": 61},
        {"name": "plants", "version": 2},
        {"name": "plants", "version": "active"},
    ]
    with pytest.raises(InputError, match="openml:NAME:VERSION"):
        load_data("openml:plants:latest")


@pytest.mark.parametrize("subdirectory", [".", "CIFAR-10", "cifar10"])
def test_cifar_is_loaded_from_jpeg_directories(subdirectory, tmp_path):
    for split in ("train", "test"):
        for class_index, name in enumerate(["cat", "ship"]):
            (directory := tmp_path / subdirectory / split / name).mkdir(parents=True)
            Image.new("RGB", (32, 32), (200 * class_index,) * 3).save(directory / "0.jpg")
    data = load_data("cifar10", data_dir=tmp_path)
    assert (data.features.shape, data.test_row_count, data.classes) == ((4, 3, 32, 32), 2, ["cat", "ship"])
    assert data.features.mean((1, 2, 3)).tolist() == [0, 200, 0, 200]
    if subdirectory == "cifar10":
        assert datasets.load_splits(datasets.DatasetSpec("cifar10", 2), (tmp_path,)).test.x.shape == (2, 3, 32, 32)


def test_reproduction_dataset_is_loaded_from_directory_with_its_name(tmp_path):
    (tmp_path / "madelon").mkdir()
    for split, row_count in (("train", 8), ("test", 3)):
        np.savez(tmp_path / f"madelon/madelon_{split}.npz", x=np.eye(row_count, 500), y=np.arange(row_count) % 2)
    assert datasets.load_splits(datasets.DatasetSpec("madelon", 8), (tmp_path,)).test.x.shape == (3, 500)


def test_idx_files_are_loaded_from_subdirectory(tmp_path):
    (directory := tmp_path / "fashion_mnist").mkdir()
    for split in ("train", "t10k"):
        for name, values in (("images-idx3", np.arange(8).reshape(2, 2, 2)), ("labels-idx1", np.arange(2))):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            (directory / f"{split}-{name}-ubyte.gz").write_bytes(
                gzip.compress(header + values.astype(np.uint8).tobytes())
            )
    assert load_data("fashion-mnist", data_dir=tmp_path).features.ravel().tolist() == 2 * list(range(8))


def test_temporary_file_is_removed_after_sigterm(tmp_path):
    program = (
        "import os, signal, sys, tempfile\nfrom unalike.data.memory_maps import allocate_temporary_array\n"
        "tempfile.tempdir = sys.argv[1]\narray = allocate_temporary_array((2**25,), 'u1')\n"
        "print(os.listdir(sys.argv[1]), flush=True)\nos.kill(os.getpid(), signal.SIGTERM)"
    )
    # The resource tracker inherits the pipes, so subprocess.run returns only after its cleanup.
    process = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert (process.returncode, "unalike-" in process.stdout) == (-signal.SIGTERM, True)
    assert not list(tmp_path.iterdir())
