"""Tests of reading texts from text files and tables."""

import gzip

import pandas as pd
import pytest

from unalike import InputError
from unalike.data.texts import read_texts

TEXTS = ["Where is my card, please?", "It was in Köln,\nand then, sadly, lost", 'He said "no" to me']


def test_non_empty_lines_are_read_from_gzip_file(tmp_path):
    (tmp_path / "notes.txt.gz").write_bytes(gzip.compress("\ufeffone, two\r\n\r\n  \r\n Köln \r\nNA".encode()))
    assert read_texts(tmp_path / "notes.txt.gz") == ["one, two", "Köln", "NA"]


@pytest.mark.parametrize("name", ["table.csv", "table.csv.gz", "table.parquet"])
def test_text_column_is_inferred_or_selected_by_name(name, tmp_path):
    frame = pd.DataFrame({"label": ["lost card", "other", "other", "other"], "text": [*TEXTS, None]})
    (frame.to_parquet if name.endswith("parquet") else frame.to_csv)(tmp_path / name, index=False)
    assert read_texts(tmp_path / name) == TEXTS
    assert read_texts(tmp_path / name, "Label") == frame["label"].tolist()


def test_ambiguous_empty_and_missing_files_raise_input_error(tmp_path):
    pd.DataFrame({"question": TEXTS, "answer": TEXTS}).to_csv(tmp_path / "pairs.csv", index=False)
    (tmp_path / "blank.txt").write_text("\n \n")
    for name, message in {
        "pairs.csv": "'question', 'answer'",
        "blank.txt": "no text",
        "missing.txt": "no file",
    }.items():
        with pytest.raises(InputError, match=message):
            read_texts(tmp_path / name)
