"""Normalize the cells of a column into categorical text, and detect missing values."""

import unicodedata

import numpy as np
import pandas as pd

from unalike.arrays import Array

_LOWERCASE_MISSING_TOKENS = ["", "?", "-", "--", ".", "—", "na", "n/a", "n.a.", "nan", "null", "none", "<na>"]
_LOWERCASE_MISSING_TOKENS += ["#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]
MISSING_VALUE_TOKENS = {
    variant for token in _LOWERCASE_MISSING_TOKENS for variant in (token, token.upper(), token.title())
} | {"NaN"}
_SAMPLE_SIZE = 1000


def normalize_text(text: str) -> str:
    """Return `text` in Unicode form NFC, with whitespace collapsed and zero-width characters removed."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "").split())


def fold_case(text: str) -> str:
    """Return a comparison key for `text` that ignores whitespace, case, full-width forms and a trailing period."""
    folded_text = unicodedata.normalize("NFKC", normalize_text(text)).casefold()
    return folded_text.removesuffix(".") or folded_text


def _format_cell(value: object) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else normalize_text(str(value))


def to_categorical_text(column: pd.Series, *, keep_na: bool = False) -> pd.Series:
    """Convert `column` to categorical text, so that callers process each distinct value once.

    If `keep_na` is true, only empty cells are missing, and tokens such as `NA` remain categories.
    """
    codes, unique_values = pd.factorize(column)
    texts = [_format_cell(value) for value in unique_values]
    missing_tokens = {""} if keep_na else set(_LOWERCASE_MISSING_TOKENS)
    return build_categorical(
        column.index, codes, [None if text.casefold() in missing_tokens else text for text in texts]
    )


def build_categorical(index: pd.Index, codes: np.ndarray, texts: list[str | None]) -> pd.Series:
    """Return the categorical column of `texts[code]` for each of `codes`, with sorted categories.

    A code of -1 and a text of None both denote a missing value.
    """
    categorical = pd.Categorical(pd.Series([*texts, None], dtype=object))
    return pd.Series(pd.Categorical.from_codes(categorical.codes[codes], categorical.categories), index=index)


def broadcast_category_values(column: pd.Series, values: Array) -> pd.Series:
    """Map each cell of the categorical `column` to its category's entry in `values`, or to NaN if it is missing."""
    return pd.Series(np.append(values, np.nan)[column.cat.codes], index=column.index)


def sample_cells(column: pd.Series) -> pd.Series:
    """Return up to `_SAMPLE_SIZE` evenly spaced non-null cells of `column`, for type inference."""
    non_null_cells = column.dropna()
    indices = np.linspace(0, len(non_null_cells) - 1, min(len(non_null_cells), _SAMPLE_SIZE)).astype(int)
    return non_null_cells.iloc[indices]


def is_numeric(column: pd.Series) -> bool:
    """Return whether `column` has a numeric dtype other than bool."""
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


def is_case_sensitive(column: pd.Series) -> bool:
    """Return whether letter case distinguishes the categories of `column`, as in `a` and `A`.

    All values with case variants must have at most two characters, and one variant must be too frequent to be a typo.
    """
    counts = column.value_counts()
    variants = [group for _, group in counts.groupby([text.casefold() for text in counts.index]) if len(group) > 1]
    are_short_codes = all(len(group.index[0]) <= 2 for group in variants)
    return are_short_codes and any(group.iloc[1] > 0.5 * group.iloc[0] for group in variants)


def is_nested(column: pd.Series) -> bool:
    """Return whether any cell of `column` is a list or a record."""
    return column.dtype == object and not all(map(pd.api.types.is_scalar, column))
