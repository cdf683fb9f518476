"""Tests of loading and decoding image directories."""

import gzip

import numpy as np
import pytest
from PIL import Image

from unalike import InputError
from unalike.data.dataset import DataRequest
from unalike.data.sources import load_dataset

PIXELS = np.random.default_rng(0).integers(256, size=(60, 80), dtype=np.uint8)
PIXELS[:10] = 255
GRAYSCALE_IMAGE = Image.fromarray(PIXELS)


def save_with_exif_rotation(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    GRAYSCALE_IMAGE.rotate(90, expand=True).save(path, exif=exif)


def save_with_transparency(path):
    rgba = np.dstack([PIXELS] * 3 + [np.full_like(PIXELS, 255)])
    rgba[:10] = 0
    Image.fromarray(rgba).save(path)


@pytest.mark.parametrize(
    "save_image",
    [
        GRAYSCALE_IMAGE.save,
        save_with_exif_rotation,
        save_with_transparency,
        GRAYSCALE_IMAGE.convert("P").save,
        Image.fromarray(PIXELS.astype(np.uint16) * 257).save,
    ],
    ids=["grayscale", "rotated", "transparent", "palette", "16-bit"],
)
def test_image_modes_and_orientations_decode_to_the_same_pixels(save_image, tmp_path):
    for directory_name in ("NA", "01", ".thumbnails", "__MACOSX"):
        (tmp_path / directory_name).mkdir()
        GRAYSCALE_IMAGE.convert("RGB").save(tmp_path / directory_name / "image.PNG")
    save_image(tmp_path / "NA/image.PNG")
    for non_image_name in ("LICENSE.txt", "01/Thumbs.db", "01/._image.png"):
        (tmp_path / non_image_name).write_text("no image")
    data = load_dataset(DataRequest(str(tmp_path)))
    assert data.classes == ["01", "NA"]
    assert np.array_equal(*data.features[[0, 1]])
    assert np.array_equal(data.features.decode_all(), data.features[[0, 1]])
    assert "Thumbs.db" in data.notes[0]


def test_split_directories_load_lazily_and_corrupt_image_raises_on_decode(tmp_path):
    for directory_name in ("training/a", "training/b", "testing/b"):
        (tmp_path / directory_name).mkdir(parents=True)
        (tmp_path / directory_name / "x.jpg").write_text("damaged")
    data = load_dataset(DataRequest(str(tmp_path)))
    assert (data.labels.tolist(), data.test_row_count) == ([0, 1, 1], 1)
    with pytest.raises(InputError, match=r"Cannot read the image .*x\.jpg"):
        data.features[[0]]


def test_public_dataset_is_loaded_from_data_directory(tmp_path):
    for split in ("train", "t10k"):
        for array_name, array in (
            ("images-idx3", PIXELS[:12, :5].reshape(4, 3, 5)),
            ("labels-idx1", np.uint8([0, 1, 0, 1])),
        ):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{array_name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    data = load_dataset(DataRequest("fashion-mnist", data_dir=tmp_path))
    assert (data.features.shape, data.test_row_count) == ((8, 1, 3, 5), 4)
    with pytest.raises(InputError, match="Cannot find cifar10"):
        load_dataset(DataRequest("cifar10", data_dir=tmp_path))
