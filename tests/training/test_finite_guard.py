import warnings
from copy import deepcopy

import pytest
import torch

from unalike.errors import DivergenceError
from unalike.penalties import WeightCosine
from unalike.systems import Schedule, dense_autoencoder, fit, fit_together
from unalike.training.finite_guard import suppress_non_finite


def compute_mean_distance(h):
    # The value is finite, but the gradient of the square root is infinite on the diagonal.
    return (h.T[:, None] - h.T[None]).square().sum(-1).sqrt().mean()


def compute_overflowing_penalty(h):
    return (1e3 + h.square()).exp().mean()


class NonFiniteGradientPenalty(WeightCosine):
    def forward(self, weight):
        return compute_mean_distance(weight)


@pytest.mark.parametrize("system_count", [1, 2])
@pytest.mark.parametrize(
    ("penalty", "name"),
    [
        (compute_mean_distance, "compute_mean_distance"),
        (compute_overflowing_penalty, "compute_overflowing_penalty"),
        (NonFiniteGradientPenalty(), "NonFiniteGradientPenalty"),
    ],
)
def test_non_finite_term_is_skipped_with_warning(penalty, name, system_count):
    x, baseline_systems = torch.rand(16, 4), [dense_autoencoder(4, 3, [5]) for _ in range(system_count)]
    penalized_systems = deepcopy(baseline_systems)
    fit_together(baseline_systems, x, schedule=Schedule(2, 8))
    with pytest.warns(UserWarning, match=f"penalty {name} or its gradient was not finite"):
        fit_together(penalized_systems, x, schedule=Schedule(2, 8), penalty=penalty, weight=1.0)
    torch.testing.assert_close(
        [system.state_dict() for system in penalized_systems], [system.state_dict() for system in baseline_systems]
    )


def test_finite_stack_members_keep_their_gradients():
    h = torch.tensor([[0.0, 1.0], [4.0, 16.0]], requires_grad=True)
    with (
        pytest.warns(UserWarning, match="not finite"),
        suppress_non_finite(lambda h: h.sqrt().sum()) as guarded_penalty,
    ):
        torch.vmap(guarded_penalty)(h).sum().backward()
    assert h.grad.tolist() == [[0, 0], [0.25, 0.125]]


def test_non_finite_model_raises_without_penalty_warning():
    system = dense_autoencoder(4, 3, [5])
    system.encoder[1].weight.data.fill_(torch.nan)
    with warnings.catch_warnings(action="error"), pytest.raises(DivergenceError):
        fit(system, torch.rand(16, 4), schedule=Schedule(1, 8), penalty=lambda h: h.square().mean(), weight=1.0)


def test_non_finite_weights_after_last_step_raise_divergence_error():
    system = dense_autoencoder(4, 3, [5])
    system.loss = lambda x, y: compute_mean_distance(system(x))
    with pytest.raises(DivergenceError):
        fit(system, torch.rand(8, 4), schedule=Schedule(1, 8))
