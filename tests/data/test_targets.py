"""Tests of task inference from the target column."""

import numpy as np
import pandas as pd
import pytest

from unalike.data.dataset import DataRequest
from unalike.data.numerals import FileSeparators
from unalike.data.sources import load_dataset
from unalike.data.targets import infer_task

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("values", "expected_task"),
    [
        (RNG.normal(size=100), "regression"),
        (RNG.integers(300, 9000, 500), "regression"),
        (RNG.geometric(0.1, 5000), "regression"),
        ([f"{value:.2f}".replace(".", ",") for value in RNG.normal(size=100)], "regression"),
        (np.arange(1000) % 100, "classification"),
        ([0.5, 1.5] * 20, "classification"),
        ([f"{3 * code:03}" for code in range(40)] * 3, "classification"),
        (["1", "2", "many"] * 20, "classification"),
    ],
)
def test_task_is_inferred_from_target_values(values, expected_task):
    assert infer_task(pd.Series(values), FileSeparators()) == expected_task


def test_inferred_task_is_reported_and_can_be_overridden():
    inferred_dataset, overridden_dataset = (
        load_dataset(DataRequest("iris")),
        load_dataset(DataRequest("iris", task="regression")),
    )
    assert inferred_dataset.classes == ["setosa", "versicolor", "virginica"]
    assert "'virginica'). The task was inferred" in inferred_dataset.notes[-1]
    assert (overridden_dataset.classes, overridden_dataset.labels.dtype) == ([], float)
