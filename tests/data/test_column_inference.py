"""Tests of column kind inference, cell parsing and summary row detection."""

from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import load_data
from unalike import InputError
from unalike.data.dates import infer_century_start
from unalike.data.splits import create_split_plan, find_independent_groups

ROW_COUNT = 200
RNG = np.random.default_rng(0)
X = RNG.normal(50, 10, ROW_COUNT).round(1)
SORTED_LABELS = np.repeat(["a", "b"], ROW_COUNT // 2)
IDS_WITH_GAPS = 7000 + np.cumsum(RNG.integers(1, 9, ROW_COUNT))
SUBJECT_IDS = np.arange(ROW_COUNT) // 5
SUBJECT_LABELS = RNG.choice(["a", "b"], ROW_COUNT // 5)[SUBJECT_IDS]


@pytest.fixture
def load_table(tmp_path):
    def save_and_load(columns, sep=",", **options):
        frame = pd.DataFrame({"x": X, "label": SORTED_LABELS} | columns)
        frame.to_csv(tmp_path / "table.csv", sep=sep, index=False)
        return load_data(str(tmp_path / "table.csv"), **options)

    return save_and_load


def get_column_kind(data, name):
    return next(column.kind for column in data.columns if column.name == name)


def join_notes(data):
    return " ".join(data.notes)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("id", np.r_[0, np.arange(ROW_COUNT - 1)], "identifier"),
        ("patient_no", IDS_WITH_GAPS, "identifier"),
        ("Order Number", RNG.permutation(IDS_WITH_GAPS * 977), "identifier"),
        ("Ticket#", RNG.permutation(IDS_WITH_GAPS * 977), "identifier"),
        ("Beleg", IDS_WITH_GAPS[::-1], "identifier"),
        ("id", [*IDS_WITH_GAPS[:-1], "7999b"], "identifier"),
        ("n", RNG.permutation(ROW_COUNT), "identifier"),
        ("year", 1824 + np.arange(ROW_COUNT), "number"),
        ("Jahr", 1824 + np.arange(ROW_COUNT), "number"),
        ("salary", np.sort(RNG.integers(20_000, 90_000, ROW_COUNT)), "number"),
        ("score", np.sort(RNG.integers(0, 600, ROW_COUNT)), "number"),
        ("week_number", RNG.integers(1, 53, ROW_COUNT), "number"),
        ("category_id", RNG.integers(30, size=ROW_COUNT), "number"),
        ("subject", RNG.choice(["maths", "art", "music", "law", "French", "history"], ROW_COUNT), "category"),
        ("diagnosis", [f"E{code}" for code in RNG.integers(10, 40, ROW_COUNT)], "category"),
        ("card", RNG.choice([*map(str, range(2, 11)), *"JQKA"], ROW_COUNT), "category"),
        ("band", RNG.choice(["<18", "18-65", ">65"], ROW_COUNT), "category"),
        ("followers", [f"{x}k" if i % 2 else str(i) for i, x in enumerate(RNG.permutation(ROW_COUNT))], "identifier"),
    ],
)
def test_identifiers_are_distinguished_from_similar_features(load_table, name, values, expected):
    assert get_column_kind(load_table({name: values}), name) == expected


@pytest.mark.parametrize(
    ("name", "format_id"),
    [("patient_id", "P{:03}".format), ("SpeakerID", int), ("mouse", int), ("Proband", "K-{}".format), ("Tier", int)],
)
def test_splits_are_grouped_by_inferred_subject_id(load_table, name, format_id):
    data = load_table({name: list(map(format_id, SUBJECT_IDS)), "label": SUBJECT_LABELS})
    plan = create_split_plan(data, None, 0)
    assert list(data.features) == ["x"]
    assert f"40 groups in {name!r}" in plan.notes[0]
    for split in plan.splits:
        assert sum(len(set(SUBJECT_IDS[indices])) for indices in vars(split).values()) == 40
    assert pd.Series(find_independent_groups(data)).groupby(SUBJECT_IDS).nunique().max() == 1


def test_shuffled_names_that_determine_the_label_are_subject_ids(load_table):
    order = RNG.permutation(ROW_COUNT)
    names = [f"{'ABCDEFGH'[i % 8]}. {'VWXYZ'[i // 8]}" for i in SUBJECT_IDS[order]]
    assert get_column_kind(load_table({"Kunde": names, "label": SUBJECT_LABELS[order]}), "Kunde") == "subject"
    assert get_column_kind(load_table({"Kunde": names}), "Kunde") == "category"


def test_crossed_subject_columns_are_grouped_by_the_first_column(load_table):
    data = load_table({"user_id": SUBJECT_IDS, "item_id": RNG.integers(25, size=ROW_COUNT)})
    assert [note.split("'")[1] for note in create_split_plan(data, None, 0).notes[:2]] == ["user_id", "item_id"]


def test_column_kinds_override_inference(load_table):
    days = [f"{1 + i % 12:02}/02/2024" for i in range(ROW_COUNT)]
    columns = {"user_id": SUBJECT_IDS, "zip": ["01", "1"] * 100, "ward": SUBJECT_IDS % 7, "day": days, "fee": "1.250"}
    column_kinds = {"USER_ID": "number", "zip": "category", "ward": "subject", "x": "ignore"}
    data = load_table(columns, column_kinds=column_kinds | {"day": "date:day-first", "fee": "number:decimal-comma"})
    assert data.features.iloc[1].to_dict() == {"user_id": 0, "zip": "1", "day": 19755, "fee": 1250}
    assert (data.features["zip"][0], list(data.subjects)) == ("01", ["ward"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column_kinds": {"x": "numbr"}}, "Did you mean 'number'"),
        ({"column_kinds": {"z": "number"}}, "no column .* 'z'"),
        ({"column_kinds": {"label": "category"}}, "--task"),
        ({"column_kinds": {"town": "date"}}, "'town' has no dates"),
        ({"sheet": "a"}, "not a workbook"),
    ],
)
def test_invalid_column_and_sheet_options_raise_input_error(load_table, options, message):
    with pytest.raises(InputError, match=message):
        load_table({"town": "Oslo"}, **options)


@pytest.mark.parametrize("token_period", [2, 8, 150])
def test_tokens_in_number_column_are_missing_values_with_indicators(load_table, token_period):
    tokens_by_row = {i: ["unknown", "Not done"][i // token_period % 2] for i in range(0, ROW_COUNT, token_period)}
    data = load_table({"x": [tokens_by_row.get(i, x) for i, x in enumerate(X)]})
    assert np.array_equal(data.features["x"], np.where(np.arange(ROW_COUNT) % token_period, X, np.nan), equal_nan=True)
    assert data.features["x\twords"].dropna().to_dict() == {i: token.lower() for i, token in tokens_by_row.items()}
    assert "'not done'" in join_notes(data)


@pytest.mark.parametrize(
    "template", ["{} kg", "R$ {}", "{}°C", "{} mg/dL", "{} m²", "₹{}", "{} years", "Rs. {}", "{} zł"]
)
def test_units_and_currencies_are_stripped(load_table, template):
    data = load_table({"x": list(map(template.format, X)), "label": list(map(template.format, 2 * X))})
    assert np.array_equal(data.features["x"], X)
    assert np.array_equal(data.labels, 2 * X)


def test_bounds_are_parsed_as_values_with_indicators(load_table):
    data = load_table({"x": ["<40" if x < 40 else "≥ 65" if x >= 65 else x for x in X]})
    assert np.array_equal(data.features["x"], X.clip(40, 65))
    assert data.features["x\twords"].value_counts().to_dict() == {"<": (X < 40).sum(), ">": (X >= 65).sum()}


def test_many_distinct_malformed_numbers_raise_input_error(load_table):
    with pytest.raises(InputError, match=r"row \d+ has '\d+-99'"):
        load_table({"x": [f"{i}-99" if i % 15 == 0 else x for i, x in enumerate(X)]})


def test_rows_with_non_numeric_regression_target_are_dropped(load_table):
    data = load_table({"label": ["pending" if i % 5 == 0 else x for i, x in enumerate(X)]})
    assert np.array_equal(data.labels, X[np.arange(ROW_COUNT) % 5 > 0])


def create_total_row(frame, name):
    return pd.DataFrame([{"region": name, **frame.sum(numeric_only=True)}])


@pytest.mark.parametrize(
    "build_report",
    [
        lambda frame: [frame, create_total_row(frame, "Total")],
        lambda frame: [frame, create_total_row(frame, None)],
        lambda frame: [create_total_row(frame, "Insgesamt"), frame],
        lambda frame: [
            frame,
            create_total_row(frame, "TOTAL"),
            create_total_row(frame.iloc[:, 1:] / ROW_COUNT, "Average"),
        ],
        lambda frame: [
            frame[:90],
            create_total_row(frame[:90], "N total"),
            frame[90:],
            create_total_row(frame[90:], "S total"),
            create_total_row(frame, "All"),
        ],
        lambda frame: [frame.assign(region=np.where(X > 65, "Total", frame.region))],
        lambda frame: [
            frame.assign(region=np.where((X > 60) | (frame.index == ROW_COUNT - 1), "average", frame.region))
        ],
    ],
)
def test_only_summary_rows_are_dropped(build_report, tmp_path):
    frames = build_report(pd.DataFrame({"region": SORTED_LABELS, "x": X, "y": 3 * X}))
    pd.concat(frames).to_csv(tmp_path / "report.csv", index=False)
    data = load_data(str(tmp_path / "report.csv"))
    assert np.allclose(data.labels, 3 * X)
    assert ("as totals" in join_notes(data)) == (len(frames) > 1)


@pytest.mark.parametrize("date_format", ["%m/%d/%y", "%d-%b-%y", "%d.%m.%y"])
@pytest.mark.parametrize(("first_year", "last_year"), [(1941, 2004), (1930, 1969), (2015, 2040)])
def test_two_digit_years_are_expanded_to_the_correct_century(load_table, date_format, first_year, last_year):
    days = pd.date_range(f"{first_year}-01-20", f"{last_year}-12-01", ROW_COUNT).normalize()
    data = load_table({"born": [*days.strftime(date_format)[:-1], "never"]})
    assert data.features["born"][:-1].tolist() == (days - pd.Timestamp(0)).days[:-1].tolist()
    assert f"read as {data.columns[-1].first_year} to" in join_notes(data)


@given(st.integers(1850, 2040), st.integers(0, 79))
def test_century_window_keeps_years_contiguous(first_year, span):
    years = np.arange(first_year, first_year + span + 1)
    century_start = infer_century_start(years.tolist())
    assert century_start <= first_year <= first_year + span < century_start + 100
    century_start = infer_century_start((years % 100).tolist())
    assert (np.diff((years - century_start) % 100) == 1).all()


def test_century_window_ends_in_current_year_if_years_have_no_gap():
    assert infer_century_start(list(range(100))) == date.today().year - 99


def test_thousands_separator_is_inferred_from_row_beyond_the_sample(tmp_path):
    lines = ["income;label", *(f"{1 + i % 9}.{100 + i};{i % 2}" for i in range(300)), "950;1"]
    (tmp_path / "table.csv").write_text("\n".join(lines))
    assert load_data(str(tmp_path / "table.csv")).features["income"].iloc[[0, -1]].tolist() == [1100, 950]


def test_ambiguous_periods_are_parsed_as_decimal_points_and_reported(load_table):
    data = load_table({"x": [f"{1 + i % 9}.{100 + i}" for i in range(ROW_COUNT)]}, sep=";")
    assert (data.features["x"][0], "parsed as decimal points" in join_notes(data)) == (1.1, True)


def test_rare_categories_are_reported(load_table):
    data = load_table({"shop": [f"shop {i}" for i in np.r_[np.arange(150), np.zeros(50, int)]]})
    assert "100 most frequent of 150 categories are one-hot encoded, so 25% of the cells" in join_notes(data)


def test_largest_visible_sheet_is_read_unless_a_sheet_is_specified(tmp_path):
    workbook = openpyxl.Workbook()
    for title, row_count, state in (("old", 30, "hidden"), ("secret", 40, "veryHidden"), ("new", 20, "visible")):
        sheet = workbook.create_sheet(title)
        sheet.sheet_state = state
        for row in [("x", "label"), *((i / 7, i % 2) for i in range(row_count))]:
            sheet.append(row)
    workbook.save(path := str(tmp_path / "book.xlsx"))
    assert (len(load_data(path)), len(load_data(path, sheet="Old"))) == (20, 30)
    with pytest.raises(InputError, match="Did you mean 'new'"):
        load_data(path, sheet="news")
