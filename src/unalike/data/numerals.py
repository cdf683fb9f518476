"""Parse numbers with locale-specific separators, units, currencies, percentages and bounds.

Most cells determine their own decimal separator. An ambiguous cell such as `8.200` follows its column's `NumberFormat`.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Number

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.data import cells

OPPOSITE_SEPARATOR = {".": ",", ",": "."}
BOUND_PATTERN = re.compile(r"([<>≤≥])=? ?(?=[-+.$€£¥]*\d)")

_UNDECORATED_PATTERN = re.compile(r"-?[\d.,]+")
_CURRENCY_OR_SPACE_PATTERN = re.compile("[ '\u2019$€£¥]|^(?:usd|eur|gbp|chf)|(?:usd|eur|gbp|chf)$")
_ACCOUNTING_NEGATIVE_PATTERN = re.compile(r"^\((.*)\)$|^(.*\d)-$")
_DECIMAL_POINT_PATTERN = re.compile(
    r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?:\.\d*)?|inf(?:inity)?)"
)
_SEPARATOR_SWAP_TABLE = str.maketrans(OPPOSITE_SEPARATOR)
_AMBIGUOUS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_REPEATED_SEPARATOR_PATTERN = re.compile(r"[-+]?\d+([.,])\d+(\1\d+)+")
_TIME_OF_DAY_PATTERN = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d))?")
# Only a currency counts as a prefix unit, because cells such as `P012` and `Room 12` are identifiers.
_UNIT_PATTERN = re.compile(
    r"^[-+(]?([a-z]{1,3}\$|[₹₩₽₺₪฿₫₦₱]|rs|rp|kr|zł|aud|brl|cad|cny|dkk|inr|jpy|mxn|nok|pln|sek|zar)\.? ?[-+]?\d"
    r"|\d ?((?:[^\W\d_]|[°₹₩₽₺₪฿₫₦₱/])[^\d)]{0,14}?[23]?)\.?\)?$"
)
# In a column that also has unsuffixed numbers such as `950`, the `k` of `1.2k` is a multiplier and not a unit.
_MULTIPLIER_SUFFIXES = ("k", "m", "b", "mn", "bn", "mio", "thousand", "million", "billion", "lakh", "crore")
# The letters of codes such as `12A` and `3rd` are not units, so mixed units are recognized only among these.
_KNOWN_UNIT_PATTERN = re.compile(
    r"[$€£¥₹]|usd|eur|gbp|chf|[kmμ]?g|t|lbs?|oz|[kcmμn]?m[23]?|in|ft|mi|[cdm]?l|gal|°[cf]|[kmgt]i?b|[kmg]?(hz|wh?)|"
    r"k|bn|km/h|mph|m/s|(m?g|mmol)/d?l|m?s|h|(sec|min|hr|hour|day|week|month|year|(kilo)?gram|pound|mile)s?"
)
_CURRENCY_PATTERN = re.compile("[$€£¥]|^(?:usd|eur|gbp|chf)|(?:usd|eur|gbp|chf)$")
_CURRENCY_CODES = {"$": "usd", "€": "eur", "£": "gbp"}


@dataclass(frozen=True)
class FileSeparators:
    """The decimal separator and the delimiter type inferred from a file's leading rows."""

    #: The decimal separator, or "" if the rows contain no evidence of one.
    decimal: str = ""
    #: Whether unambiguous cells determine `decimal`, as opposed to a heuristic.
    is_unambiguous: bool = False
    is_semicolon_delimited: bool = False


@dataclass(frozen=True)
class NumberFormat:
    """The format of a column's numbers in the training data. A separator that did not occur there is "".

    The field names are keys of model.json, so renaming one changes the format.
    """

    decimal: str = ""
    thousands: str = ""
    #: Whether the values reach 100 and have at most two decimals, so that a new separator before three digits is a
    #: thousands separator.
    is_coarse: bool = False
    unit: str = ""

    def get_thousands_separators(self, separators: FileSeparators) -> str:
        """Return the characters that separate thousands in an ambiguous cell such as `8.200`.

        Only the delimiter of `separators` is used, so that the result does not depend on the file's other rows.
        """
        candidate = "." if separators.is_semicolon_delimited or self.decimal == "," else ","
        return self.thousands + (candidate if self.is_coarse and candidate != self.decimal else "")


def _normalize_cell(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-").strip()


def _extract_numeral(text: str, unit: str = "") -> str:
    """Return `text` without its comparison sign, `unit`, currency and spaces, and with any minus sign in front."""
    if _UNDECORATED_PATTERN.fullmatch(text):
        return text
    text = BOUND_PATTERN.sub("", _normalize_cell(text), count=1)
    if unit:
        plural_suffix = "s?" if len(unit) > 1 else ""
        text = re.sub(rf"{re.escape(unit)}{plural_suffix}(\.(?= |$))?", "", text, count=1)
    return _ACCOUNTING_NEGATIVE_PATTERN.sub(r"-\1\2", _CURRENCY_OR_SPACE_PATTERN.sub("", text))


def _detect_decimal_separator(numeral: str) -> str:
    """Return the only decimal separator under which `numeral` is valid, or "" if both or neither are."""
    numeral = numeral.removesuffix("%")
    point_match = _DECIMAL_POINT_PATTERN.fullmatch(numeral)
    comma_match = _DECIMAL_POINT_PATTERN.fullmatch(numeral.translate(_SEPARATOR_SWAP_TABLE))
    return "" if bool(point_match) == bool(comma_match) else "." if point_match else ","


def _count_decimal_separators(numerals: Iterable[str]) -> Counter[str]:
    return Counter(filter(None, map(_detect_decimal_separator, numerals)))


def _select_majority_separator(separator_counts: Counter[str]) -> str:
    return "" if not separator_counts else "," if separator_counts[","] > separator_counts["."] else "."


def _is_decimal_comma_likely(numerals: Sequence[str]) -> bool:
    """Return whether the ambiguous `numerals` of a semicolon-delimited column suggest a decimal comma.

    `1,200` does. So does `1.200` in a column with `950`, because a column with three decimals would have `950.000`.
    """
    ambiguous_separators = {match[1] for match in map(_AMBIGUOUS_PATTERN.fullmatch, numerals) if match}
    return "," in ambiguous_separators or (
        "." in ambiguous_separators and any(numeral.isdigit() for numeral in numerals)
    )


def infer_file_separators(records: Sequence[Sequence[str]], delimiter: str) -> FileSeparators:
    """Infer a file's decimal separator from `records`, its leading data rows, and from its `delimiter`."""
    columns = [list(map(_extract_numeral, set(column))) for column in zip_longest(*records, fillvalue="")]
    # IP addresses and phone numbers resemble grouped thousands, so cells with a repeated separator are no evidence.
    separator_counts = _count_decimal_separators(
        numeral for column in columns for numeral in column if not _REPEATED_SEPARATOR_PATTERN.fullmatch(numeral)
    )
    is_semicolon_delimited = delimiter == ";"
    if separator_counts:
        return FileSeparators(_select_majority_separator(separator_counts), True, is_semicolon_delimited)
    has_decimal_comma = is_semicolon_delimited and any(map(_is_decimal_comma_likely, columns))
    return FileSeparators("," if has_decimal_comma else "", False, is_semicolon_delimited)


def _parse_numeral(numeral: str, thousands_separators: str) -> float:
    """Return the value of `numeral`, or NaN. A time of day is converted to hours, and a percentage to a fraction."""
    if time_match := _TIME_OF_DAY_PATTERN.fullmatch(numeral):
        return int(time_match[1]) + int(time_match[2]) / 60 + int(time_match[3] or 0) / 3600
    digits, divisor = numeral.removesuffix("%"), 100 if numeral.endswith("%") else 1
    if ambiguous_match := _AMBIGUOUS_PATTERN.fullmatch(digits):
        separator = ambiguous_match[1]
        return float(digits.replace(separator, "" if separator in thousands_separators else ".")) / divisor
    for candidate in (digits, digits.translate(_SEPARATOR_SWAP_TABLE)):
        if _DECIMAL_POINT_PATTERN.fullmatch(candidate):
            return float(candidate.replace(",", "")) / divisor
    return np.nan


def _infer_unit(texts: Sequence[str]) -> str:
    """Return the unit of at least 90% of the `texts` that have a unit, or ""."""
    matches = [
        _UNIT_PATTERN.search(_normalize_cell(text))
        for text in texts
        if np.isnan(_parse_numeral(_extract_numeral(text), ""))
    ]
    units = [match[1] or match[2] for match in matches if match]
    counts = Counter(unit.removesuffix("s") if len(unit) > 2 else unit for unit in units)
    for unit, count in counts.most_common(1):
        has_unitless_numbers = len(matches) < len(texts)
        if count >= 0.9 * len(units) and not (unit in _MULTIPLIER_SUFFIXES and has_unitless_numbers):
            return unit
    return ""


def _extract_known_unit(text: str) -> str | None:
    """Return the unit of the quantity `text`, "" for a number without one, or None for any other cell."""
    cell = _normalize_cell(text)
    currency_match, unit_match = _CURRENCY_PATTERN.search(cell), _UNIT_PATTERN.search(cell)
    unit = currency_match[0] if currency_match else (unit_match[1] or unit_match[2]) if unit_match else ""
    is_number = not np.isnan(_parse_numeral(_extract_numeral(text, unit), ""))
    if not is_number or (unit and not _KNOWN_UNIT_PATTERN.fullmatch(unit)):
        return None
    return unit.removesuffix("s") if len(unit) > 2 else _CURRENCY_CODES.get(unit, unit)


def find_mixed_units(texts: Sequence[str]) -> list[str]:
    """Return one example of each unit among the distinct cells `texts`, or [] unless they are numbers in several."""
    units = list(map(_extract_known_unit, texts))
    examples_by_unit = {unit: texts[units.index(unit)] for unit in dict.fromkeys(filter(None, units))}
    quantity_count = len(units) - units.count(None)
    is_mixed = len(examples_by_unit) > 1 and quantity_count >= 0.8 * len(texts)
    return list(examples_by_unit.values()) if is_mixed else []


def has_fractions(values: Array) -> bool:
    """Return whether any finite element of `values` is not an integer."""
    return bool((np.floor(values) < values).any())


def _is_coarse(values: Array) -> bool:
    finite_values = values[np.isfinite(values)]
    return bool(
        np.abs(finite_values).max(initial=0) >= 100
        and np.allclose(finite_values, finite_values.round(2), rtol=1e-7, atol=0)
    )


def infer_typed_number_format(raw_column: pd.Series, separators: FileSeparators) -> NumberFormat:
    """Infer the number format of `raw_column`, which already has a numeric dtype."""
    values = raw_column.to_numpy(float, na_value=np.nan)
    has_decimal_separator = pd.api.types.is_float_dtype(raw_column) and (
        separators.is_semicolon_delimited or has_fractions(values)
    )
    return NumberFormat((separators.decimal or ".") if has_decimal_separator else "", "", _is_coarse(values))


class NumberParser:
    """A parser for the numbers in one column. Cells that already have a numeric type are never parsed as text."""

    def __init__(self, raw_column: pd.Series, separators: FileSeparators, unit: str | None = None) -> None:
        codes, unique_values = pd.factorize(raw_column)
        is_typed_by_code = [isinstance(value, Number) and not isinstance(value, bool) for value in unique_values]
        is_typed = np.array([*is_typed_by_code, False])[codes]
        self.separators, self.index, self.is_typed = separators, raw_column.index, is_typed
        self.typed_values: Array = raw_column[is_typed].to_numpy(float, na_value=np.nan)
        self.text = cells.to_categorical_text(raw_column[~is_typed])
        self.unit = _infer_unit(list(self.text.cat.categories)) if unit is None else unit
        self.numerals = [_extract_numeral(text, self.unit) for text in self.text.cat.categories]

    def parse(self, thousands_separators: str) -> pd.Series:
        """Return the numbers, with NaN for other cells. `thousands_separators` resolves the ambiguous cells."""
        values = np.empty(len(self.index))
        values[self.is_typed] = self.typed_values
        category_values = np.array([_parse_numeral(numeral, thousands_separators) for numeral in self.numerals])
        values[~self.is_typed] = cells.broadcast_category_values(self.text, category_values)
        return pd.Series(values, self.index)

    def infer_decimal_separator(self) -> str:
        """Return the decimal separator of the column's unambiguous cells, else that of the file, else a guess or ""."""
        fallback = "," if self.separators.is_semicolon_delimited and _is_decimal_comma_likely(self.numerals) else ""
        separator_counts = _count_decimal_separators(self.numerals)
        return _select_majority_separator(separator_counts) or self.separators.decimal or fallback

    def infer_format(self) -> NumberFormat:
        """Return the unit and the separators that occur in the column."""
        decimal = self.infer_decimal_separator() or "."
        thousands = OPPOSITE_SEPARATOR[decimal]
        values = self.parse(thousands).to_numpy()
        observed_separators = {
            separator
            for separator in OPPOSITE_SEPARATOR
            for numeral in self.numerals
            if separator in numeral and not np.isnan(_parse_numeral(numeral, ""))
        }
        if has_fractions(values):
            observed_separators.add(decimal)
        decimal, thousands = (
            separator if separator in observed_separators else "" for separator in (decimal, thousands)
        )
        return NumberFormat(decimal, thousands, _is_coarse(values), self.unit)

    def find_conflicting_cell(self, thousands_separators: str) -> str | None:
        """Return an ambiguous cell on which `thousands_separators` contradicts all unambiguous cells, or None."""
        decimal_separators = set(_count_decimal_separators(self.numerals)) or (
            {","} if self.separators.is_unambiguous and self.separators.decimal == "," else set()
        )
        if len(decimal_separators) != 1:
            return None
        for text, numeral in zip(self.text.cat.categories, self.numerals, strict=True):
            match = _AMBIGUOUS_PATTERN.fullmatch(numeral.removesuffix("%"))
            if match and (match[1] in thousands_separators) == (match[1] in decimal_separators):
                return text
        return None


def parse_numbers(raw_column: pd.Series, separators: FileSeparators) -> pd.Series:
    """Parse `raw_column` in the format inferred from its cells and from `separators`. Unparsable cells become NaN."""
    if pd.api.types.is_numeric_dtype(raw_column):
        return raw_column.astype(float)
    parser = NumberParser(raw_column, separators)
    return parser.parse(OPPOSITE_SEPARATOR[parser.infer_decimal_separator() or "."])
