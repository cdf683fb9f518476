"""The costs of unit elimination, checked against explicit least-squares fits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unalike.compression.pruning.elimination import OptimalBrainSurgeonSolver, eliminate_units, list_candidate_widths


@given(st.integers(2, 40), st.integers(1, 3), st.integers(0, 99))
def test_cost_of_a_width_is_the_validation_error_of_a_refit(unit_count, columns_per_unit, seed):
    torch.manual_seed(seed)
    column_count = unit_count * columns_per_unit
    mixing_matrix = torch.eye(column_count) + torch.randn(column_count, column_count) / column_count
    x_train, x_validation = (torch.randn(800, column_count) @ mixing_matrix).double().split([700, 100])
    weights, widths = torch.randn(5, column_count).double(), list_candidate_widths(unit_count, 4)
    solver = OptimalBrainSurgeonSolver(x_train.T @ x_train, weights, x_validation, 1e-10, unit_count)
    curve = eliminate_units([solver], widths)
    assert sorted(curve.unit_order.tolist()) == list(range(unit_count))
    max_error = 0.0
    for width, cost in zip(widths, curve.costs, strict=True):
        kept_columns = torch.arange(column_count).view(unit_count, -1)[curve.unit_order[:width]].flatten()
        solution = torch.linalg.lstsq(x_train[:, kept_columns], x_train @ weights.T, driver="gelsd").solution
        error = float((x_validation[:, kept_columns] @ solution - x_validation @ weights.T).square().sum())
        max_error = max(max_error, error)
        assert cost == pytest.approx(max_error, rel=1e-4, abs=1e-9)


@pytest.mark.parametrize("columns_per_unit", [1, 3])
def test_elimination_of_correlated_units_matches_least_squares(columns_per_unit):
    torch.manual_seed(0)
    column_count = 6 * columns_per_unit
    mixing_matrix = torch.randn(column_count, column_count).double()
    x_train, x_validation, weights = (
        torch.randn(row_count, column_count).double() @ mixing_matrix for row_count in (200, 50, 4)
    )
    solver = OptimalBrainSurgeonSolver(x_train.T @ x_train / 200, weights, x_validation, 1e-12, 6)
    curve = eliminate_units([solver], [6, 5, 3, 1])

    def compute_error(kept_units, x):
        columns = torch.arange(column_count).view(6, -1)[kept_units].flatten()
        solution = torch.linalg.lstsq(x_train[:, columns], x_train @ weights.T).solution
        return float((x[:, columns] @ solution - x @ weights.T).square().sum())

    expected_costs = [compute_error(curve.unit_order[:width], x_validation) for width in (5, 3, 1)]
    assert curve.costs[1:] == pytest.approx(expected_costs, rel=1e-3)
    removal_errors = [compute_error([i for i in range(6) if i != unit], x_train) for unit in range(6)]
    assert curve.unit_order[-1] == removal_errors.index(min(removal_errors))
