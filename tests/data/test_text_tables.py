"""Tests of the formats, headers and column selection of tables of texts."""

import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

from unalike import InputError
from unalike.data.texts import read_text_rows, read_texts

TEXTS = ['"Well," he said, and left', "a slow; long film", "Total waste of time", 'the 12" record is worn', "NA"]
LABELS = ["pos", "neg", "pos", "neg", "pos"]
FRAME = pd.DataFrame({"text": TEXTS, "label": LABELS})
JSON_LINES = FRAME.to_json(orient="records", lines=True)
UNQUOTED_TSV = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in zip(TEXTS, LABELS, strict=True))


@pytest.fixture(autouse=True)
def _temporary_working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", JSON_LINES.encode()),
        ("rows.NDJSON", JSON_LINES.replace("\n", "\r\n\r\n").replace('"text"', '"Text"', 1).encode("utf-8-sig")),
        ("rows.jsonl.gz", gzip.compress(JSON_LINES.encode(), mtime=0)),
        ("quoted.tsv", FRAME.to_csv(sep="\t", index=False).encode()),
        ("unquoted.tsv", UNQUOTED_TSV.encode()),
        ("excel.txt", FRAME.to_csv(sep="\t", index=False).encode("utf-16")),
        ("titled.csv", ("Reviews\n\n" + FRAME.to_csv(sep=";", index=False) + ";\n").encode()),
        ("headerless.csv", FRAME.to_csv(index=False, header=False).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_table_formats_have_the_same_texts_and_labels(name, content):
    Path(name).write_bytes(content)
    texts, table = read_text_rows(name)
    assert (texts, table.cells.iloc[:, 1].tolist()) == (TEXTS, LABELS)
    assert table.notes[0] == f"The texts are the column {table.cells.columns[0]!r} of {name}."


@pytest.mark.parametrize("header", [False, ["text"], ["Customer feedback"]])
@pytest.mark.parametrize(("name", "delimiter"), [("rows.csv", ","), ("rows.tsv", "\t")])
def test_single_column_keeps_every_row_and_its_punctuation(header, name, delimiter):
    FRAME[["text"]].to_csv(name, sep=delimiter, index=False, header=header)
    assert read_texts(name) == TEXTS


def test_utf_8_symbols_are_not_read_as_windows_1252():
    prices = [*(f"${amount},a" for amount in range(39)), "€40,b"]
    Path("prices.txt").write_text("\n".join(prices), encoding="utf-8")
    assert read_texts("prices.txt") == prices
    Path("prices.txt").write_text("\n".join(TEXTS), encoding="utf-16-le")
    with pytest.raises(InputError, match="null characters"):
        read_texts("prices.txt")


def test_headerless_workbook_has_numbered_columns():
    FRAME.to_excel("rows.xlsx", index=False, header=False)
    texts, table = read_text_rows("rows.xlsx", "1", target="2")
    assert (texts, table.cells["2"].tolist()) == (TEXTS, LABELS)


def test_dates_and_categories_are_not_selected_beside_unspaced_text():
    texts = [f"今天的天气非常好我们去公园{letter}" for letter in "东南西北中上下左"]
    columns = {"created": "Mon Apr 06 22:19:45 PDT 2009", "day": "Jan 5, 2024", "intent": "card is not working"}
    pd.DataFrame(columns | {"内容": texts}).to_csv("rows.csv", index=False)
    assert read_texts("rows.csv") == texts


def test_conventional_name_beside_longer_texts_is_ambiguous():
    pd.DataFrame({"query": list("abcde"), "address": TEXTS}).to_csv("rows.csv", index=False)
    with pytest.raises(InputError, match="several text columns: 'query', 'address'"):
        read_texts("rows.csv")
    assert read_texts("rows.csv", ["address", "query"]) == list(zip(TEXTS, "abcde", strict=True))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (JSON_LINES + '{"text": "cut', {}, "Line 6 of rows.jsonl is not valid JSON"),
        ('["a", "b"]\n', {}, "Line 1 of rows.jsonl is a list"),
        (json.dumps({"messages": [{"role": "user"}]}), {"column": "messages"}, "a list or a record in row 1"),
        (JSON_LINES, {"column": ["text", "Text"]}, "'text' twice"),
        (JSON_LINES, {"column": ["text", "label", "text"]}, "or two for text pairs"),
        (JSON_LINES, {"column": "text", "target": "text"}, "both name"),
        (JSON_LINES, {"sheet": "first"}, "not a workbook"),
    ],
)
def test_invalid_rows_and_options_are_named(content, options, message):
    Path("rows.jsonl").write_text(content)
    with pytest.raises(InputError, match=message):
        read_text_rows("rows.jsonl", **options)
