"""Tests of reading CSV, Parquet and Excel tables."""

import gzip

import numpy as np
import pandas as pd
import pytest

from tests.data.helpers import load_data
from unalike import InputError
from unalike.data import delimited, limits

ROWS = [
    ["id", "size", "town", "seen", "label"],
    *(
        [
            str(100 + i),
            f"{1000 * i + 0.25}",
            ["Köln", "Paris", ""][i % 3],
            f"2024-03-{i + 9:02}",
            ["NA", "01"][i % 2],
        ]
        for i in range(12)
    ),
]


def format_csv(rows=ROWS, delimiter=",", line_terminator="\n"):
    return "".join(delimiter.join(row) + line_terminator for row in rows)


def map_column(column_index, transform):
    return [
        ROWS[0],
        *(
            [*row[:column_index], transform(row[column_index], i), *row[column_index + 1 :]]
            for i, row in enumerate(ROWS[1:])
        ),
    ]


def write_file(tmp_path, content, name="table.csv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


VARIANTS = {
    "clean": format_csv(),
    "tabs": format_csv(delimiter="\t"),
    "windows": format_csv(line_terminator="\r\n").encode("cp1252"),
    "byte-order mark": format_csv().encode("utf-8-sig"),
    "utf-16": format_csv(delimiter="\t").encode("utf-16"),
    "decimal commas": format_csv(map_column(1, lambda cell, _: cell.replace(".", ",")), ";"),
    "thousands": format_csv(map_column(1, lambda cell, _: f'"{float(cell):,.2f}"')),
    "european thousands": format_csv(
        map_column(1, lambda cell, _: f"{float(cell):_.2f}".replace(".", ",").replace("_", ".")), ";"
    ),
    "title": "Survey, spring\n\n" + format_csv(),
    "padded title": "Survey,,,,\n,,,,\n" + format_csv(),
    "two-cell notes": "Exported,today\nBy,me,for,you\n" + format_csv(),
    "repeated header in capitals": format_csv([*ROWS[:5], [name.upper() for name in ROWS[0]], *ROWS[5:]]),
    "unnamed index": format_csv([["", *ROWS[0][1:]], *ROWS[1:]]),
    "blank rows": format_csv([*ROWS[:3], [""], [""] * 5, *ROWS[3:], [""]]),
    "repeated header": format_csv([*ROWS[:5], ROWS[0], *ROWS[5:]]),
    "trailing delimiter": format_csv([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "spaces": format_csv([[f" {cell} " for cell in row] for row in ROWS]),
    "case": format_csv(map_column(2, lambda cell, i: cell.upper() if i % 2 else cell)),
    "missing-value tokens": format_csv(map_column(2, lambda cell, _: cell or "N/A")),
    "day first": format_csv(map_column(3, lambda cell, _: f"{cell[8:]}/03/2024")),
    "month first": format_csv(map_column(3, lambda cell, _: f"3/{cell[8:]}/24")),
    "month names": format_csv(map_column(3, lambda cell, _: f"{cell[8:]} Mar 2024")),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("block_bytes", [64, 2**22])
def test_csv_variants_parse_to_the_same_dataset(variant, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", block_bytes)
    data = load_data(write_file(tmp_path, VARIANTS[variant]))
    assert [data.classes[label] for label in data.labels] == ["NA", "01"] * 6
    assert list(data.features) == ["size", "town", "seen"]
    assert data.features["size"].tolist() == [1000 * i + 0.25 for i in range(12)]
    assert data.features["town"].astype(object).fillna("").tolist() == ["köln", "paris", ""] * 4
    assert data.features["seen"].tolist() == [19791 + i for i in range(12)]


def test_gzip_training_file_and_reordered_test_file_parse_identically(tmp_path):
    train_path = write_file(tmp_path, gzip.compress(format_csv().encode()), "train.csv.gz")
    write_file(tmp_path, format_csv([row[::-1] for row in ROWS[:4]]), "test.csv")
    data = load_data(train_path, "LABEL", tmp_path / "test.csv")
    assert data.test_row_count == 3
    pd.testing.assert_frame_equal(data.features[12:].reset_index(drop=True), data.features[:3])


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_xlsx_and_parquet_match_csv(suffix, tmp_path):
    csv_data = load_data(write_file(tmp_path, format_csv()))
    frame = pd.DataFrame(ROWS[1:], columns=ROWS[0]).astype({"id": int, "size": float, "seen": "datetime64[s]"})
    path = tmp_path / f"table{suffix}"
    frame.to_excel(path, startrow=2, startcol=1, index=False) if suffix == ".xlsx" else frame.to_parquet(path)
    data = load_data(str(path))
    pd.testing.assert_frame_equal(data.features, csv_data.features)
    assert (data.classes, data.labels.tolist()) == (csv_data.classes, csv_data.labels.tolist())


@pytest.mark.parametrize(
    ("cells", "other_cell", "expected"),
    [
        (["$2.009", "7.816", "1.500"], "0.56", [2.009, 7.816, 1.5]),
        (["2.009", "7.816", "1.500"], "0,56", [2009, 7816, 1500]),
        (["1.200", "950", "12.500"], "4", [1200, 950, 12500]),
        (["1,200", "0,950", "12,500"], "4", [1.2, 0.95, 12.5]),
        (["08:15", "12:00:00", "23:30"], "4", [8.25, 12, 23.5]),
        (["Feb 1970", "1970-03", "9999-12-31"], "4", [31, 59, 2932896]),
    ],
)
def test_numbers_times_and_dates_are_parsed_in_semicolon_delimited_file(cells, other_cell, expected, tmp_path):
    rows = [["x", "other", "label"], *([cell, other_cell, label] for cell, label in zip(cells, "aba", strict=True))]
    assert load_data(write_file(tmp_path, format_csv(rows, ";"))).features["x"].tolist() == expected


def test_semicolon_inside_cells_is_not_detected_as_delimiter(tmp_path):
    assert list(load_data(write_file(tmp_path, "x,tags (a;b),label\n1,a;b,u\n2,c;d,v\n")).features) == [
        "x",
        "tags (a;b)",
    ]


def test_parquet_index_list_and_timedelta_columns_are_converted(tmp_path):
    columns = {"label": [*"ab"], "tags": [[1], [2, 3]], "wait": pd.to_timedelta([1, 2], "min")}
    pd.DataFrame(columns).set_index("label").to_parquet(tmp_path / "table.parquet")
    assert load_data(str(tmp_path / "table.parquet")).features.to_dict("list") == {"wait": [60, 120]}


def test_merged_labels_are_reported(tmp_path):
    data = load_data(write_file(tmp_path, format_csv(map_column(4, lambda _, i: ["cat", "dog", "dog", "DOG"][i % 4]))))
    assert data.classes == ["cat", "dog"]
    assert any("'DOG'" in note for note in data.notes)


def test_lines_above_csv_field_size_limit_are_parsed(tmp_path):
    names = [f"{'measurement' * 100}{i}" for i in range(150)]
    rows = [[*names, "label"], *([*["1.5"] * 150, label] for label in "ab")]
    assert list(load_data(write_file(tmp_path, format_csv(rows))).features) == names


def test_unlabeled_row_is_dropped_and_reported(tmp_path):
    data = load_data(write_file(tmp_path, format_csv([*ROWS, ["Total", "66003", "", "", ""]])))
    assert len(data) == 12
    assert any("row 14" in note for note in data.notes)


def test_short_labels_are_case_sensitive(tmp_path):
    assert load_data(write_file(tmp_path, format_csv(map_column(4, lambda _, i: "aA"[i % 2])))).classes == ["A", "a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_csv(map_column(3, lambda _, i: f"{i + 1}/02/2024")), "day-first or month-first"),
        (format_csv(map_column(1, lambda cell, i: "inf" if i == 4 else cell)), "'size' .* not finite: row 6"),
        (format_csv(map_column(4, lambda *_: "same")), "single class, 'same'"),
        (format_csv([*ROWS, [*ROWS[1], "extra"]]), "Row 14 .* more cells"),
        (format_csv([["size", *ROWS[0][1:]], *ROWS[1:]]), "more than one column named 'size'"),
        (format_csv([row[:4] for row in ROWS]), "--target"),
        (format_csv(map_column(2, lambda cell, i: {2: '"big', 6: 'small"'}.get(i, cell))), "quotation mark in row 4"),
        ("1,2,a\n3,4,b\n5,6,a\n", "no header"),
        (format_csv(ROWS[:1]), "no rows"),
        ("", "no rows"),
    ],
)
def test_invalid_tables_raise_input_error_with_the_cause(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_data(write_file(tmp_path, content))


def test_files_above_size_limits_raise_input_error(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 300)
    with pytest.raises(InputError, match="too large"):
        load_data(write_file(tmp_path, gzip.compress(format_csv(ROWS * 9).encode()), "big.csv.gz"))
    monkeypatch.setattr(limits, "MAX_VALUE_COUNT", 10)
    np.savez(tmp_path / "big.npz", x=np.ones((6, 2)), y=np.arange(6))
    with pytest.raises(InputError, match="too large"):
        load_data(str(tmp_path / "big.npz"))
