import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import entr
from sklearn.metrics import mutual_info_score

from unalike import InputError
from unalike.generalization import (
    balanced_masks,
    class_bounds,
    overall_bounds,
    specificity_bounds,
    subtask_bound,
    weight_cmi_bounds,
)

pytestmark = pytest.mark.filterwarnings("ignore:With only", "ignore:The loss was rounded")
MAX_PAIR_BOUND = math.sqrt(2 * math.log(2))


def sample_supersample(run_count=40, pair_count=300, class_count=10, seed=0):
    rng = np.random.default_rng(seed)
    masks = balanced_masks(run_count, pair_count, rng)
    return rng, rng.integers(class_count, size=(pair_count, 2)), masks, masks[..., None] == np.arange(2)


def simulate_random_learner(run_count, pair_count, class_count, seed):
    rng, labels, masks, is_train = sample_supersample(run_count, pair_count, class_count, seed)
    is_correct = rng.random(is_train.shape) < np.where(is_train, rng.random(), rng.random())
    return np.where(is_correct, labels, rng.integers(class_count, size=is_train.shape)), labels, masks


def compute_reference_bounds(predictions, losses, groups, masks, group):
    sums = np.zeros(5)
    for i in np.flatnonzero((groups == group).any(1)):
        in_group = groups[i] == group
        delta = in_group[0] * losses[:, i, 0] - in_group[1] * losses[:, i, 1]
        variables = delta.round(9), losses[:, i], predictions[:, i]
        pair_bounds = [
            math.sqrt(2 * mutual_info_score([str(value + 0) for value in variable], masks[:, i]))
            for variable in variables
        ]
        sums += [np.mean((2 * masks[:, i] - 1) * delta), in_group.sum() / 2 * pair_bounds[0], *pair_bounds]
    return sums / ((groups == group).sum() / 2)


@pytest.mark.parametrize("loss", [None, lambda prediction, label: abs(prediction - label) / 3])
@pytest.mark.parametrize("by_group", [False, True])
def test_class_bounds_match_reference(loss, by_group):
    predictions, labels, masks = simulate_random_learner(12, 25, 4, 1)
    groups = np.random.default_rng(2).choice(["f", "m"], labels.shape) if by_group else None
    losses = 1.0 * (predictions != labels) if loss is None else loss(predictions, labels)
    table = class_bounds(predictions, labels, masks, groups, loss)
    for name, row in table.iterrows():
        expected = compute_reference_bounds(predictions, losses, groups if by_group else labels, masks, name)
        assert row.iloc[:5].tolist() == pytest.approx(expected, abs=1e-6)


@given(
    st.integers(1, 12),
    st.integers(1, 30),
    st.integers(2, 6),
    st.integers(0, 999),
    st.sampled_from(["0/1", "levels", "continuous"]),
)
def test_bounds_are_ordered(half_run_count, pair_count, class_count, seed, loss_type):
    predictions, labels, masks = simulate_random_learner(2 * half_run_count, pair_count, class_count, seed)
    continuous_losses = np.random.default_rng(seed).random(predictions.shape)
    loss = {"0/1": None, "levels": lambda p, y: abs(p - y) / class_count, "continuous": continuous_losses}[loss_type]
    tables = [
        compute_bounds(predictions, labels, masks, loss=loss) for compute_bounds in (class_bounds, overall_bounds)
    ]
    for table in [*tables, specificity_bounds(predictions, labels, masks)]:
        ordered_bounds = table.dropna()[["gap", "tight", "delta_l_cmi", "e_cmi", "f_cmi"]].abs().to_numpy()
        assert (np.diff(ordered_bounds) >= -1e-9).all()


def test_memorizing_learner_attains_maximum_bounds():
    _, labels, masks, is_train = sample_supersample()
    predictions = np.where(is_train, labels, (labels + 1) % 10)
    table = class_bounds(predictions, labels, masks)
    pair_counts = np.array([(labels == y).any(1).sum() for y in range(10)])
    assert np.allclose(table[["gap", "tight"]], [1, 1.177410])
    assert np.allclose(table["delta_l_cmi"], MAX_PAIR_BOUND * pair_counts / (table["rows"] / 2))
    overall_table = overall_bounds(predictions, labels, masks)
    assert overall_table["delta_l_cmi"].tolist() == pytest.approx(
        [MAX_PAIR_BOUND, MAX_PAIR_BOUND * pair_counts.sum() / len(labels)]
    )
    assert overall_table["gap"].tolist() == pytest.approx([1, 1])
    weight_bounds = weight_cmi_bounds(np.full(len(labels), math.log(2)), labels)
    assert np.allclose(weight_bounds["bound"], table["delta_l_cmi"])


def test_memorizing_learner_has_zero_gap_for_its_default_class():
    _, labels, masks, is_train = sample_supersample()
    table = class_bounds(np.where(is_train, labels, 3), labels, masks)
    assert table.loc[3, "gap"] == table.loc[3, "delta_l_cmi"] == 0 < table.loc[3, "e_cmi"]
    assert np.allclose(table.drop(3)["gap"], 1)


def test_memorizing_learner_with_independent_test_errors_matches_closed_form():
    rng, labels, masks, is_train = sample_supersample(run_count=2000, pair_count=200)
    table = class_bounds(
        np.where(is_train | (rng.random(is_train.shape) > 0.3), labels, (labels + 1) % 10), labels, masks
    )
    mixed_pair_bound = math.sqrt(2 * (entr([0.15, 0.85]).sum() - entr([0.3, 0.7]).sum() / 2))
    for y, row in table.iterrows():
        member_counts = (labels == y).sum(1)
        expected = (
            (member_counts == 1).sum() * mixed_pair_bound + (member_counts == 2).sum() * math.sqrt(0.6 * math.log(2))
        ) / (member_counts.sum() / 2)
        assert (row["gap"], row["delta_l_cmi"]) == pytest.approx((0.3, expected), abs=0.015)


def test_data_independent_learners_have_only_null_bias():
    rng, labels, masks, is_train = sample_supersample(pair_count=2000)
    constant_predictions = np.broadcast_to(rng.integers(10, size=labels.shape), is_train.shape)
    assert not class_bounds(constant_predictions, labels, masks).drop(columns="rows").to_numpy().any()
    noisy_bounds = class_bounds(
        np.where(rng.random(is_train.shape) < 0.5, labels, (labels + 1) % 10), labels, masks
    ).mean()
    assert (noisy_bounds["delta_l_cmi"], noisy_bounds["null"]) == pytest.approx((0.25, 0.25), abs=0.015)


def test_draws_are_averaged_after_square_root():
    draws = [simulate_random_learner(10, 40, 3, seed) for seed in range(3)]
    combined_table = class_bounds(*map(np.stack, zip(*draws, strict=True)))
    assert np.allclose(combined_table, sum(class_bounds(*draw) for draw in draws) / 3)


def test_corollaries_are_consistent_with_class_bounds():
    predictions, labels, masks = simulate_random_learner(10, 60, 3, 4)
    table = class_bounds(predictions, labels, masks)
    negative_bounds = class_bounds(1 * (predictions == 1), labels, masks, labels != 1, 1.0 * (predictions == 1)).loc[
        True
    ]
    assert np.allclose(specificity_bounds(predictions, labels, masks).loc[1].drop("null"), negative_bounds.drop("null"))
    assert np.allclose(subtask_bound(table, {0: 3, 2: 1}), (0.75 * table.loc[0] + 0.25 * table.loc[2]).drop("rows"))
    assert np.allclose(subtask_bound(table, [0, 1, 2]), overall_bounds(predictions, labels, masks).loc["by class"])
    reweighted_table = class_bounds(predictions, labels, masks, shares={0: 0.5, 1: 0.25, 2: 0.25})
    assert reweighted_table.loc[0, "gap"] * 30 == pytest.approx(table.loc[0, "gap"] * table.loc[0, "rows"] / 2)


def test_absent_class_has_nan_bounds():
    predictions, labels, masks = simulate_random_learner(10, 20, 2, 0)
    predictions[0, 0, 0] = 7
    table = class_bounds(predictions, labels, masks)
    assert table.loc[7, "rows"] == 0
    assert table.loc[7].drop("rows").isna().all()
    with pytest.raises(InputError, match="no bound for '7'"):
        subtask_bound(table, [0, 7])


def test_low_run_count_and_loss_rounding_warn():
    predictions, labels, masks = simulate_random_learner(10, 20, 2, 0)
    with pytest.warns(UserWarning, match="only 10 runs"):
        class_bounds(predictions, labels, masks)
    with pytest.warns(UserWarning, match="rounded"):
        class_bounds(predictions, labels, masks, loss=np.random.default_rng(0).random(predictions.shape))


@pytest.mark.parametrize(
    ("get_overrides", "message"),
    [
        (lambda p, y, m: {"loss": lambda p, y: 2.0 * (p != y)}, r"within \[0, 1\]"),
        (lambda p, y, m: {"masks": np.ones_like(m)}, "unbalanced"),
        (lambda p, y, m: {"masks": 2 * m - 1}, "0 or 1"),
        (lambda p, y, m: {"predictions": p[:1], "masks": m[:1]}, "at least 2"),
        (lambda p, y, m: {"labels": y[:5]}, "labels must have shape"),
        (lambda p, y, m: {"predictions": p * 0.9 + 0.05}, "scores"),
        (lambda p, y, m: {"labels": y.astype(str)}, "both be strings"),
    ],
)
def test_invalid_arguments_raise(get_overrides, message):
    arrays = simulate_random_learner(10, 20, 2, 0)
    with pytest.raises(InputError, match=message):
        class_bounds(**dict(zip(["predictions", "labels", "masks"], arrays, strict=True)) | get_overrides(*arrays))
