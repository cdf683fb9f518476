"""Tests of loading .npy and .npz files."""

import numpy as np
import pytest

from tests.data.helpers import load_data
from unalike import InputError

LABELS = np.arange(20) % 2


def save_and_load_npz(tmp_path, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return load_data(str(tmp_path / "data.npz"))


@pytest.mark.parametrize(("shape", "expected"), [((8, 9), (1, 8, 9)), ((8, 9, 3), (3, 8, 9)), ((3, 8, 9), (3, 8, 9))])
def test_image_arrays_are_converted_to_channels_first(shape, expected, tmp_path):
    assert save_and_load_npz(tmp_path, X=np.zeros((20, *shape), np.uint8), y=LABELS).features.shape == (20, *expected)


def test_npz_test_split_and_class_names_are_loaded(tmp_path):
    x = np.arange(40.0).reshape(20, 2)
    data = save_and_load_npz(
        tmp_path, x_train=x, y_train=LABELS, x_test=x[:5], y_test=LABELS[:5], class_names=["no", "yes"]
    )
    assert (len(data), data.test_row_count, data.classes) == (25, 5, ["no", "yes"])


def test_npy_labels_are_read_from_a_column_or_a_second_file(tmp_path):
    np.save(tmp_path / "x.npy", np.c_[np.arange(20) / 3, LABELS])
    np.save(tmp_path / "y.npy", 1 - LABELS)
    assert load_data(str(tmp_path / "x.npy"), "1").labels.tolist() == LABELS.tolist()
    assert load_data(str(tmp_path / "x.npy"), str(tmp_path / "y.npy")).labels.tolist() == (1 - LABELS).tolist()


def test_one_hot_labels_are_converted_to_class_indices(tmp_path):
    assert save_and_load_npz(tmp_path, x=np.ones((20, 2)), y=np.eye(2)[LABELS]).labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.full((20, 2), np.nan), "y": LABELS}, "not finite"),
        ({"x": np.ones((19, 2)), "y": LABELS}, "19 rows"),
        ({"x": np.ones((20, 2)), "y": LABELS.astype(object)}, "Python objects"),
        ({"a": LABELS}, "no array named"),
    ],
)
def test_invalid_arrays_raise_input_error(arrays, message, tmp_path):
    with pytest.raises(InputError, match=message):
        save_and_load_npz(tmp_path, **arrays)
