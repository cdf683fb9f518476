"""Tests of mixed units, serial dates, totals at inference time, and unusual media files."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from unalike import InputError
from unalike.data.columns import Column
from unalike.data.dataset import DataRequest
from unalike.data.images import find_images, open_image
from unalike.data.sources import load_dataset, load_features

SCHEMA = [Column("rating", "category"), Column("amount", "number")]
DATA_ROWS = "".join(f"good,{amount}\n" for amount in range(1, 13))


def load_column(tmp_path, name, cells, **options):
    pd.DataFrame({name: cells, "label": ["a", "b"] * (len(cells) // 2)}).to_csv(tmp_path / "rows.csv", index=False)
    return load_dataset(DataRequest(str(tmp_path / "rows.csv"), **options))


@pytest.mark.parametrize(("first", "second"), [("{}.5 kg", "{}00 g"), ("${}", "€{}"), ("{} min", "{} h")])
@pytest.mark.parametrize("second_count", [1, 20])
def test_mixed_units_are_rejected_with_their_rows(tmp_path, first, second, second_count):
    cells = [(second if index >= 40 - second_count else first).format(index + 1) for index in range(40)]
    with pytest.raises(InputError, match=rf"'size' mixes units: .* in row 2, and .* in row {42 - second_count}\."):
        load_column(tmp_path, "size", cells)
    assert load_column(tmp_path, "size", cells, column_kinds={"size": "category"}).columns[0].kind == "category"


@pytest.mark.parametrize("cells", [["6 months", "1 year"], [f"{row}{seat}" for row in range(4) for seat in "ABGT"]])
def test_codes_and_few_quantities_remain_categories(tmp_path, cells):
    assert load_column(tmp_path, "plan", cells * 20).columns[0].kind == "category"


@pytest.mark.parametrize(("name", "serial_count"), [("OrderDate", 40), ("shipped", 20), ("shipped", 39)])
def test_serial_days_are_dates(tmp_path, name, serial_count):
    # Serial day 45292 is 2024-01-01, which is day 19723 since 1970.
    dates = pd.date_range("2024-01-01", periods=40).strftime("%Y-%m-%d")
    dataset = load_column(tmp_path, name, [*range(45292, 45292 + serial_count), *dates[serial_count:]])
    assert dataset.columns[0].kind == "date"
    assert dataset.features[name].tolist() == list(range(19723, 19763))


def test_numbers_in_the_serial_range_remain_numbers(tmp_path):
    assert load_column(tmp_path, "update_cost", [45000, 52000] * 20).columns[0].kind == "number"
    with pytest.raises(InputError, match="contains dates, but it is read as numbers"):
        load_features(pd.DataFrame({"amount": pd.date_range("2024-01-01", periods=2)}), SCHEMA[1:])


def test_inference_drops_trailing_totals_and_rejects_subtotals(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text(f"rating,amount\n{DATA_ROWS},\nTotal,78\n")
    features, notes = load_features(path, SCHEMA)
    assert features["amount"].tolist() == list(range(1, 13))
    assert notes == [f"Dropped as totals or averages: row 15 of {path}."]
    path.write_text(f"rating,amount\n{DATA_ROWS}Subtotal,78\n{DATA_ROWS}")
    with pytest.raises(InputError, match=r"Row 14 of .* contains totals"):
        load_features(path, SCHEMA)
    path.write_text(f"rating,amount\n{DATA_ROWS}Average,3\n")
    assert len(load_features(path, SCHEMA, categories={"good", "average"})[0]) == 13


def test_16_bit_pgm_is_rescaled(tmp_path):
    (tmp_path / "scan.pgm").write_bytes(b"P5 3 1 65535\n" + np.array([0, 257 * 100, 65535], ">u2").tobytes())
    assert np.asarray(open_image(tmp_path / "scan.pgm", 3))[0, :, 0].tolist() == [0, 100, 255]
    Image.fromarray(np.ones((2, 2), np.int32)).save(tmp_path / "scan.tif")
    with pytest.raises(InputError, match="32-bit"):
        open_image(tmp_path / "scan.tif", 2)


def test_audio_directory_is_named_as_audio(tmp_path):
    (tmp_path / "speech.WAV").write_bytes(b"RIFF")
    with pytest.raises(InputError, match=r"audio files \(\.wav\)"):
        find_images(tmp_path)
