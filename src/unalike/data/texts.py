"""Read texts for a language model from a text file, or from one or two columns of a table."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import pandas as pd

from unalike.data import cells
from unalike.data.column_inference import is_date_column
from unalike.data.dataset import Table
from unalike.data.delimited import get_format_suffix, open_text
from unalike.data.header import find_column
from unalike.data.locations import check_paths_exist
from unalike.data.sources import translate_read_errors, validate_sheet_option
from unalike.data.tables import DEFAULT_TARGET_NAMES, TABLE_SUFFIXES, drop_rows, get_column, read_table
from unalike.data.text_headers import TEXT_COLUMN_NAMES, count_words
from unalike.errors import InputError, format_names

#: One model input: a text, or a pair of texts.
type Text = str | tuple[str, ...]

# Labels and names average fewer words per cell than this.
_MIN_MEAN_WORD_COUNT = 3
# Timestamps and codes have a larger fraction of digits than this.
_MAX_DIGIT_FRACTION = 0.3
# A column of categories has a smaller fraction of distinct values than this.
_MIN_DISTINCT_FRACTION = 0.5
_MAX_HEADER_LENGTH = 1000


def _is_prose(texts: list[str]) -> bool:
    characters = "".join(texts)
    is_digit_fraction_low = sum(map(str.isdigit, characters)) <= _MAX_DIGIT_FRACTION * len(characters)
    return is_digit_fraction_low and sum(map(count_words, texts)) >= _MIN_MEAN_WORD_COUNT * len(texts)


def _find_text_column(table: Table, target: str | None) -> pd.Series:
    """Return the only column of `table` that has sentences or a conventional name, or else the only one with letters.

    Dates, categories beside a column of distinct texts, and the column `target` are not candidates.
    """
    target_names = [find_column(name, table.cells.columns) for name in ([target] if target else DEFAULT_TARGET_NAMES)]
    samples = {}
    for name, column in table.cells.items():
        texts = [cell for cell in cells.sample_cells(column) if isinstance(cell, str)]
        has_letters = any(character.isalpha() for text in texts for character in text)
        if has_letters and name not in target_names and not is_date_column(pd.Series(texts)):
            samples[name] = texts
    prose_names = [name for name, texts in samples.items() if _is_prose(texts)]
    distinct_names = [
        name for name in prose_names if len(set(samples[name])) >= _MIN_DISTINCT_FRACTION * len(samples[name])
    ]
    candidates = [
        name for name in samples if name in (distinct_names or prose_names) or name.casefold() in TEXT_COLUMN_NAMES
    ] or list(samples)
    if not candidates:
        raise InputError(
            f"{table.source} has no column of texts. Its columns are {format_names(table.cells)}. "
            "Specify one with --text-column."
        )
    if len(candidates) > 1:
        raise InputError(
            f"{table.source} has several text columns: {format_names(candidates)}. Specify one with --text-column, "
            "or repeat --text-column for a model of text pairs."
        )
    return table.cells[candidates[0]]


def extract_texts(column: pd.Series, source: object) -> pd.Series:
    """Return the cells of `column` as strings, with "" for missing cells. Lists and records raise `InputError`."""
    if (is_nested := ~column.map(pd.api.types.is_scalar).astype(bool)).any():
        raise InputError(
            f"Column {column.name!r} of {source} has a list or a record in row {is_nested.idxmax()}, not a text. "
            "Convert each one to a string. For a conversation, apply the tokenizer's chat template."
        )
    return column.astype(object).where(column.notna(), "").map(str)


def is_text_table(path: str | PathLike[str]) -> bool:
    """Return whether `path` has a table's suffix, or starts with a tab-separated header as Excel's .txt files do."""
    if get_format_suffix(Path(path)) in TABLE_SUFFIXES:
        return True
    check_paths_exist(Path(path))
    with translate_read_errors(path), open_text(Path(path)) as file:
        names = [cells.fold_case(name).strip('"') for name in file.readline(_MAX_HEADER_LENGTH).split("\t")]
    return sum(map(bool, names)) > 1 and not set(names).isdisjoint((*TEXT_COLUMN_NAMES, *DEFAULT_TARGET_NAMES))


def read_corpus(path: str | PathLike[str]) -> str:
    """Return the content of the text file `path`, with its whitespace and with line feeds as its line endings."""
    check_paths_exist(Path(path))
    with translate_read_errors(path), open_text(Path(path)) as file:
        return file.read().replace("\ufeff", "")


def _select_texts(
    table: Table, column_names: Sequence[str], target: str | None, keep_whitespace: bool
) -> tuple[list[Text], Table]:
    columns = [get_column(table, name) for name in column_names] or [_find_text_column(table, target)]
    names = [column.name for column in columns]
    if len(set(names)) < len(names):
        raise InputError(f"--text-column names {names[0]!r} twice. A text pair requires two different columns.")
    if target is not None and get_column(table, target).name in names:
        raise InputError(f"--target and --text-column both name the column {target!r}.")
    texts = pd.concat([extract_texts(column, table.source) for column in columns], axis=1)
    stripped_texts = texts.map(str.strip)
    table = drop_rows(table, (stripped_texts == "").any(axis=1), "for an empty text")
    texts = (texts if keep_whitespace else stripped_texts).loc[table.cells.index]
    is_pair = len(names) == 2
    content = "text pairs are the columns" if is_pair else "texts are the column"
    note = f"The {content} {' and '.join(map(repr, names))} of {table.source}."
    rows = list(texts.itertuples(index=False, name=None)) if is_pair else texts[names[0]].tolist()
    return rows, replace(table, notes=[note, *table.notes])


def read_text_rows(
    path: str | PathLike[str],
    column: str | Sequence[str] | None = None,
    *,
    target: str | None = None,
    sheet: str | None = None,
    keep_whitespace: bool = False,
) -> tuple[list[Text], Table | None]:
    """Read the non-empty lines of a text file, or the non-empty texts of a table. The file may be compressed.

    Args:
        path: The text file or the table.
        column: The name of the text column, or two names for text pairs. None selects the only column of texts.
        target: The name of the label column, which is never the text column.
        sheet: The worksheet to read, if `path` is a workbook.
        keep_whitespace: Whether a table's texts keep their leading and trailing whitespace.

    Returns:
        The texts, and the table rows that contain them, or None for a text file. The table's notes name the column.
    """
    column_names = [column] if isinstance(column, str) else list(column or ())
    if len(column_names) > 2:
        raise InputError(f"--text-column accepts one column, or two for text pairs, got {format_names(column_names)}.")
    check_paths_exist(Path(path))
    validate_sheet_option(path, sheet)
    texts: list[Text]
    if column_names or is_text_table(path):
        expected_names = [*column_names, *([target] if target else DEFAULT_TARGET_NAMES)]
        with translate_read_errors(path):
            all_rows = read_table(Path(path), expected_names, sheet=sheet, is_text_table=True)
        texts, table = _select_texts(all_rows, column_names, target, keep_whitespace)
    elif target is not None:
        raise InputError(f"{path} is plain text, so it has no column {target!r}.")
    else:
        texts, table = [text for line in read_corpus(path).split("\n") if (text := line.strip())], None
    if not texts:
        raise InputError(f"There is no text in {path}.")
    return texts, table


def read_texts(path: str | PathLike[str], column: str | Sequence[str] | None = None) -> list[Text]:
    """Return the texts that `read_text_rows` reads from `column` of `path`."""
    return read_text_rows(path, column)[0]
