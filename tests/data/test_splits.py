"""Tests of dataset splits, label noise and preprocessing."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.helpers import create_classification_dataset
from unalike.data import preprocessing
from unalike.data.columns import Column
from unalike.data.splits import corrupt_labels, create_split_plan


@given(st.integers(40, 1500), st.integers(2, 6), st.integers(0, 99))
def test_splits_partition_the_rows_and_group_duplicates(row_count, class_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(row_count, size=(row_count, 1))
    data = create_classification_dataset((x, x[:, 0] % class_count))
    splits = create_split_plan(data, None, seed).splits
    assert len(splits) == (5 if row_count < 1000 else 1)
    for split in splits:
        subsets = [split.train, split.validation, split.test]
        assert sorted(np.concatenate(subsets)) == list(range(row_count))
        assert sum(len(np.unique(x[indices])) for indices in subsets) == len(np.unique(x))
    if row_count < 1000:
        assert sorted(np.concatenate([split.test for split in splits])) == list(range(row_count))


def test_splits_are_stratified():
    y = np.repeat([0, 1], [1900, 100])
    data = create_classification_dataset((np.arange(2000.0), y))
    (split,) = create_split_plan(data, None, 0).splits
    assert (y[split.test].sum(), y[split.validation].sum()) == (20, 16)


def test_groups_linked_by_duplicate_rows_are_in_the_same_set():
    x = np.arange(300.0)
    x[299] = x[0]
    data = create_classification_dataset((x, np.arange(300) % 2))
    data.annotations["patient"] = pd.Series(np.arange(300) // 5)
    for split in create_split_plan(data, "patient", 0).splits:
        assert sum(len(np.unique(indices // 5)) for indices in vars(split).values()) == 60
        assert any({0, 299} <= set(indices) for indices in vars(split).values())


@pytest.mark.parametrize("split_by", ["day", "time:year"])
def test_time_split_is_chronological(split_by):
    times = np.random.default_rng(0).integers(30, size=200)
    data = create_classification_dataset((np.arange(200.0), np.arange(200) % 2))
    data.annotations = {
        "day": pd.Series([f"2024-01-{day_offset + 1:02}" for day_offset in times]),
        "year": pd.Series(1990 + times),
    }
    (split,) = create_split_plan(data, split_by, 0).splits
    assert times[split.train].max() < times[split.validation].min()
    assert times[split.validation].max() < times[split.test].min()


def test_label_noise_corrupts_the_exact_fraction():
    y = np.arange(1000) % 10
    assert (corrupt_labels(y, 0.4, 0) != y).mean() == 0.4
    assert np.array_equal(corrupt_labels(y, 0, 0), y)


def test_category_matches_after_losing_its_leading_zero():
    config = preprocessing.fit_preprocessing(
        pd.DataFrame({"c": pd.Categorical(["01", "x"])}), [Column("c", "category")], np.arange(2)
    )
    assert preprocessing.apply_preprocessing(pd.DataFrame({"c": pd.Categorical(["1"])}), config).values.tolist() == [
        [1, 0]
    ]


def test_preprocessing_is_fitted_on_training_rows_only():
    schema = [Column("x", "number"), Column("c", "category")]
    frame = pd.DataFrame({"x": [1.0, 2, 4, np.nan, 1e9], "c": pd.Categorical([*"abaaz"])})
    config = preprocessing.fit_preprocessing(frame, schema, np.arange(4))
    assert config == json.loads(json.dumps(preprocessing.fit_preprocessing(frame[:4], schema, np.arange(4))))
    values = preprocessing.apply_preprocessing(frame, config).values
    assert (values[:3, 0].mean(), values[:3, 0].std()) == pytest.approx((0, 1), abs=1e-6)
    assert values[3].tolist() == [0, 1, 1, 0]
    assert values[4, 1:].tolist() == [0, 0, 0]
