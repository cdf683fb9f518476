"""Detect row ID and subject ID columns, which a model could use to memorize the labels."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.data import cells
from unalike.data.numerals import has_fractions

_SUBJECT_TERMS = (
    "(patient|subject|subj|participant|respondent|volunteer|person|individual|user|customer|client|member|student"
    "|employee|donor|speaker|writer|author|animal|mouse|rat|household|account|device|session)"
)
_ID_TERMS = "(id|uuid|guid|identifier|mrn|ssn|pid|uid)"
_KEY_TERMS = "(no|nr|num|number|#|key|ref|reference|code|index|idx|serial)"
_SUBJECT_ID_PATTERN = re.compile(
    rf"(.* )?{_SUBJECT_TERMS} ?({_ID_TERMS}|{_KEY_TERMS}|name)|({_ID_TERMS}|{_KEY_TERMS}) {_SUBJECT_TERMS}"
)
_SUBJECT_PATTERN = re.compile(_SUBJECT_TERMS)
_ID_PATTERN = re.compile(rf"(.* )?{_ID_TERMS}|id .*")
_KEY_PATTERN = re.compile(rf"(.* )?{_KEY_TERMS}|row|unnamed: \d+")
# An ID with one of these terms in its name encodes a category, whose values recur in new rows.
_CATEGORY_PATTERN = re.compile(
    r"\b(type|category|class|kind|status|level|grade|source|channel|brand|department|region|country|state|city|zip"
    r"|zone|location|colou?r|genre|language|currency|hour|day|week|month)(id)?\b"
)
_MEASUREMENT_PATTERN = re.compile(r"\b(year|yr|age|dose|weight|height|temperature|price|amount|size)s?\b")

_MIN_ROW_COUNT = 10
_MIN_SUBJECT_COUNT = 5
# The minimum number of distinct values if the column name does not identify a subject ID unambiguously.
_MIN_INFERRED_SUBJECT_COUNT = 20
_FRACTION_SAMPLE_SIZE = 1000
_TARGET_SAMPLE_SIZE = 100_000


def _normalize_name(name: str) -> str:
    """Convert `name` to lowercase words, so that `PatientID`, `patient_id` and `Patient id.` become `patient id`."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])|[_.-]|(?=#)", " ", name)
    return cells.normalize_text(spaced_name).casefold()


def _are_years(values: Array) -> bool:
    return bool(values.min() >= 1700 and values.max() <= 2100)


def _is_row_counter(values: pd.Series, unique_count: int) -> bool:
    """Return whether the integer `values` cover their range, or are nearly monotonic and unique with small steps."""
    if unique_count >= 0.9 * len(values) and values.max() - values.min() < 1.05 * unique_count:
        return True
    steps = np.diff(values.to_numpy(float))
    monotonic_fraction = max((steps > 0).mean(), (steps < 0).mean())
    return (
        len(values) >= 50
        and monotonic_fraction >= 0.95
        and unique_count >= 0.98 * len(values)
        and np.median(np.abs(steps)) <= 20
    )


def _is_predictive_of_target(values: pd.Series, target: pd.Series) -> bool:
    """Return whether rows with equal `values` differ in `target` at most 5% as often as under independence."""
    indices = np.random.default_rng(0).permutation(len(values))[:_TARGET_SAMPLE_SIZE]
    groups, labels = (pd.Series(pd.factorize(column.iloc[indices])[0]) for column in (values, target))
    mismatch_count = (labels != labels.groupby(groups).transform("first")).sum()
    expected_mismatch_count = groups.duplicated().sum() * (1 - (labels.value_counts(normalize=True) ** 2).sum())
    return bool(expected_mismatch_count >= 10 and mismatch_count <= 0.05 * expected_mismatch_count)


def _is_subject_id(normalized_name: str, values: pd.Series, unique_count: int, target: pd.Series) -> bool:
    if _SUBJECT_ID_PATTERN.fullmatch(normalized_name):
        return unique_count >= _MIN_SUBJECT_COUNT
    is_text = not cells.is_numeric(values)
    are_codes = is_text and cells.sample_cells(values).astype(str).str.contains(r"\d").mean() >= 0.9
    # A column named `subject` with a small number of text values is more likely a school subject than an ID.
    if _SUBJECT_PATTERN.fullmatch(normalized_name):
        return unique_count >= (_MIN_SUBJECT_COUNT if are_codes else _MIN_INFERRED_SUBJECT_COUNT if is_text else 10)
    if unique_count < _MIN_INFERRED_SUBJECT_COUNT or _CATEGORY_PATTERN.search(normalized_name):
        return False
    if _ID_PATTERN.fullmatch(normalized_name):
        return True
    are_contiguous = np.count_nonzero(np.diff(pd.factorize(values)[0])) < 1.1 * unique_count
    is_dense_range = not is_text and values.max() - values.min() < 2 * unique_count
    # Frequent values in non-contiguous rows, such as products or diagnoses, can legitimately determine the target.
    are_rare = (is_text or bool(_KEY_PATTERN.fullmatch(normalized_name))) and len(values) <= 30 * unique_count
    is_candidate = are_rare or (are_contiguous and (is_text or is_dense_range))
    is_candidate = bool(is_candidate and values.value_counts().max() <= 0.1 * len(values))
    return is_candidate and _is_predictive_of_target(values, target)


def infer_identifier_kind(name: str, values: pd.Series, target: pd.Series) -> Literal["identifier", "subject"] | None:
    """Classify the column `name`, whose `values` are numbers or categorical text.

    Return "identifier" for a row ID, "subject" for an ID that multiple rows have in common, and None for a feature.
    """
    is_text, normalized_name = not cells.is_numeric(values), _normalize_name(name)
    if not is_text and has_fractions(values.iloc[:_FRACTION_SAMPLE_SIZE].to_numpy(float, na_value=np.nan)):
        return None
    if values.hasnans:
        values, target = values.dropna(), target[values.notna().to_numpy()]
    if len(values) < _MIN_ROW_COUNT:
        return None
    has_id_name = any(
        pattern.fullmatch(normalized_name) for pattern in (_ID_PATTERN, _KEY_PATTERN, _SUBJECT_ID_PATTERN)
    )
    if (
        not is_text
        and not has_id_name
        and (_MEASUREMENT_PATTERN.search(normalized_name) or _are_years(values.to_numpy()))
    ):
        return None
    unique_count = values.nunique()
    if unique_count < 0.98 * len(values) and _is_subject_id(normalized_name, values, unique_count, target):
        return "subject"
    is_nearly_unique = unique_count > 0.9 * len(values)
    if is_text:
        return "identifier" if is_nearly_unique and len(values) >= 20 else None
    has_id_or_subject_name = has_id_name or _SUBJECT_PATTERN.fullmatch(normalized_name)
    is_row_id = (has_id_or_subject_name and is_nearly_unique) or _is_row_counter(values, unique_count)
    return "identifier" if is_row_id else None
