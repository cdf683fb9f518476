"""Parse dates in common text formats into days since 1970."""

import re
import warnings
from datetime import date

import numpy as np
import pandas as pd

from unalike.data import cells
from unalike.errors import InputError

_MONTH_PATTERN = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\\.?"
_DAY_PATTERN = r"\d{1,2}(?:st|nd|rd|th)?"
_YEAR_PATTERN = r"\d{4}|\d{2}"
# The groups `field1` and `field2` match the day and the month of an all-numeric date, in either order.
_DATE_PATTERN = re.compile(
    rf"(?:[a-z]+,? )?(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_MONTH_PATTERN} (?:{_DAY_PATTERN},? )?\d{{4}}|(?:19|20)\d\d-[01]\d"
    r"|(?:(?P<field1>\d\d?)(?P<separator>[-/.]) ?(?P<field2>\d\d?)(?P=separator) ?"
    rf"|{_DAY_PATTERN}\.?[- ]{_MONTH_PATTERN},?[- ]|{_MONTH_PATTERN} {_DAY_PATTERN}, )"
    rf"(?P<year>{_YEAR_PATTERN}))(?:,?[ t]\d\d?:\d\d.*)?",
    re.IGNORECASE,
)
# A gap of at least this many years between a column's two-digit years locates the start of its 100-year window.
_MIN_GAP_YEARS = 20
_FUTURE_MARGIN_YEARS = 25


def to_epoch_days(timestamps: pd.Series) -> pd.Series:
    """Convert `timestamps` to fractional days since 1970-01-01 UTC."""
    utc_timestamps = pd.to_datetime(timestamps, utc=True).dt.tz_localize(None).to_numpy("datetime64[ms]")
    return pd.Series((utc_timestamps - np.datetime64(0, "ms")) / np.timedelta64(1, "D"), timestamps.index)


def infer_century_start(years: list[int]) -> int:
    """Return the first year of a 100-year window for two-digit years in which `years` stay contiguous.

    `years` may have two or four digits. The window has a larger margin after them than before them, because rows at
    inference time tend to be more recent.
    """
    current_year = date.today().year
    two_digit_years = np.unique(np.array(years, int) % 100)
    gaps = np.diff(two_digit_years, append=two_digit_years[:1] + 100)
    if gaps.max(initial=0) < _MIN_GAP_YEARS:
        return current_year - 99
    upper_bound = max([year + 50 for year in years if year >= 100], default=current_year + _FUTURE_MARGIN_YEARS)
    latest_year = upper_bound - (upper_bound - two_digit_years[gaps.argmax()]) % 100
    window_end = min(latest_year + gaps.max() * 3 // 4, max(latest_year + 10, current_year + _FUTURE_MARGIN_YEARS))
    return int(window_end) - 99


class DateParser:
    """A parser for the dates in one column, which matches each distinct cell once."""

    def __init__(self, raw_column: pd.Series) -> None:
        self.text = cells.to_categorical_text(raw_column)
        self.matches = [_DATE_PATTERN.fullmatch(text) for text in self.text.cat.categories]
        self.numeric_matches = [match for match in self.matches if match and match["field1"]]

    @property
    def has_two_digit_years(self) -> bool:
        return any(len(match["year"] or "") == 2 for match in self.matches if match)

    def extract_years(self) -> list[int]:
        """Return the year of each distinct date, without expanding two-digit years."""
        return [int(match["year"] or re.findall(r"\d{4}", match.string)[0]) for match in self.matches if match]

    def find_ambiguous_cell(self) -> str | None:
        """Return a cell that is a different valid date when its day and month are swapped, or None."""
        ambiguous_cells = (
            match.string
            for match in self.numeric_matches
            if int(match["field1"]) != int(match["field2"]) and _is_day_first(match) is None
        )
        return next(ambiguous_cells, None)

    def detect_day_first(self, column_name: str) -> bool | None:
        """Return whether the day precedes the month, or None if no cell has a field above 12 that determines it."""
        orders = set(map(_is_day_first, self.numeric_matches)) - {None}
        if len(orders) == 2:
            raise InputError(f"Column {column_name!r} mixes day-first and month-first dates. Write them as 2024-01-31.")
        return next(iter(orders), None)

    def infer_day_first(self, column_name: str, default: bool | None = None) -> bool | None:
        """Return the result of `detect_day_first`, else True for period-separated dates, else `default`.

        If `default` is None and a cell is ambiguous, raise `InputError`.
        """
        if (day_first := self.detect_day_first(column_name)) is not None:
            return day_first
        if self.numeric_matches and all(match["separator"] == "." for match in self.numeric_matches):
            return True
        if default is None and (cell := self.find_ambiguous_cell()):
            raise InputError(
                f"Column {column_name!r} has dates such as {cell!r}, which could be day-first or month-first. "
                f'Write them as 2024-01-31, or add --column "{column_name}=date:day-first" or date:month-first.'
            )
        return default

    def parse(self, day_first: bool | None, first_year: int | None) -> pd.Series:
        """Return days since 1970, with NaN for other cells. If `first_year` is None, pandas chooses the century."""
        texts = pd.Series([match and _expand_two_digit_year(match, first_year) for match in self.matches], dtype=object)
        is_numeric = np.array([bool(match and match["field1"]) for match in self.matches], bool)
        values = np.full(len(texts), np.nan)
        with warnings.catch_warnings(action="ignore"):
            for mask, is_day_first in ((is_numeric, bool(day_first)), (~is_numeric, False)):
                values[mask] = to_epoch_days(
                    pd.to_datetime(texts[mask], format="mixed", dayfirst=is_day_first, utc=True, errors="coerce")
                )
        return cells.broadcast_category_values(self.text, values)


def _is_day_first(match: re.Match[str]) -> bool | None:
    first_field, second_field = int(match["field1"]), int(match["field2"])
    return first_field > 12 if max(first_field, second_field) > 12 else None


def _expand_two_digit_year(match: re.Match[str], first_year: int | None) -> str:
    if first_year is None or len(match["year"] or "") != 2:
        return match.string
    year = first_year + (int(match["year"]) - first_year) % 100
    return f"{match.string[: match.start('year')]}{year}{match.string[match.end('year') :]}"
