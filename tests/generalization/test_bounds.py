import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013
from torch import nn

from unalike import InputError, functional, generalization

TWO_LAYER_CONSTANTS = {"samples": 100, "units": 2, "c1": 1, "c2": 1, "c3": 1, "c4": 1, "d_min_sq": 0.5}
SQRT_J, A, CONFIDENCE_FACTOR = math.sqrt(3), 16, math.sqrt(2 * math.log(40) / 100)
THEOREM_1_VALUE = (SQRT_J + 1) * A / 10 + 0.5 * (SQRT_J + 1) ** 2 * CONFIDENCE_FACTOR


@pytest.mark.parametrize(
    ("loss", "output_count", "expected"),
    [
        ("squared", 1, THEOREM_1_VALUE),
        ("hinge", 1, A / 10 + (1 + SQRT_J) * CONFIDENCE_FACTOR),
        ("logistic", 1, A / (1 + math.exp(-SQRT_J)) / 10 + math.log(1 + math.exp(SQRT_J)) * CONFIDENCE_FACTOR),
        ("squared", 3, 3 * THEOREM_1_VALUE),
        (
            "cross-entropy",
            3,
            6 * A / (2 + math.exp(-2 * SQRT_J)) / 10 + math.log(1 + 2 * math.exp(2 * SQRT_J)) * CONFIDENCE_FACTOR,
        ),
    ],
)
def test_two_layer_bounds_match_closed_form(loss, output_count, expected):
    bound = generalization.two_layer_bound(loss, outputs=output_count, **TWO_LAYER_CONSTANTS)
    assert (bound.value, bound.constants["J"], bound.constants["A"]) == approx((expected, 3, 16))
    assert generalization.two_layer_bound(
        loss, outputs=output_count, **TWO_LAYER_CONSTANTS | {"samples": 400}
    ).value == approx(expected / 2)
    assert bound.without_diversity == approx(
        generalization.two_layer_bound(loss, outputs=output_count, **TWO_LAYER_CONSTANTS | {"d_min_sq": 0}).value
    )
    assert 0 < bound.diversity_gain <= 0.25 * bound.without_diversity
    assert "Vacuous" in str(bound)
    assert not generalization.two_layer_bound(
        loss, outputs=output_count, **TWO_LAYER_CONSTANTS | {"samples": 10**7}
    ).vacuous


def test_large_outputs_do_not_overflow():
    assert math.isfinite(
        generalization.two_layer_bound("cross-entropy", outputs=10, **TWO_LAYER_CONSTANTS | {"c4": 1000}).value
    )


def test_multilayer_bound_with_one_hidden_layer_equals_theorem_1():
    assert generalization.multilayer_bound(
        samples=100, widths=[2], c1=1, c2=1, weight_bounds=[1, 1], d_min_sq=[0.5]
    ).value == approx(THEOREM_1_VALUE)


@pytest.mark.parametrize(("as_printed", "max_output"), [(False, 1e-3), (True, 1e-5)])
def test_published_recursion_underestimates_output_of_narrow_network(as_printed, max_output):
    narrow_constants = {
        "samples": 100,
        "widths": [1, 1],
        "c1": 1,
        "c2": 1,
        "weight_bounds": [0.1] * 3,
        "d_min_sq": [0, 0],
    }
    assert math.sqrt(
        generalization.multilayer_bound(**narrow_constants, as_printed=as_printed).constants["J"]
    ) == approx(max_output)


MULTILAYER_CONSTANTS = {
    "samples": 100,
    "widths": [4, 9],
    "c1": 2,
    "c2": 1,
    "weight_bounds": [3, 5, 7],
    "d_min_sq": [0.5, 0.25],
}


def test_theorem_4_as_printed_matches_closed_form():
    first_layer_j = 9 * 5**2 * (9**2 * (3 * 2 + 0.5) ** 2 - 9 * 8 * 0.5)
    j = 7**2 * (first_layer_j + 0.5) ** 2
    a = 4 * (2**2 * 2 * 3 * (2 * 3) * (3 * 5) + 0.5 * (2 * (2 * 3) * (3 * 5) + 3 * 5))
    bound = generalization.multilayer_bound(**MULTILAYER_CONSTANTS, phi0=0.5, as_printed=True)
    assert (bound.constants["J"], bound.constants["A"]) == approx((j, a))
    assert bound.value == approx((j**0.5 + 1) * a / 10 + (j**0.5 + 1) ** 2 * CONFIDENCE_FACTOR / 2)


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=3),
    st.sampled_from([nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.Sigmoid, nn.Softplus]),
    st.booleans(),
    st.integers(0, 99),
)
def test_outputs_of_random_networks_are_bounded_by_sqrt_j(widths, activation, bias, seed):
    torch.manual_seed(seed)
    layers = [
        layer
        for fan_in, fan_out in zip([3, *widths], [*widths, 1], strict=True)
        for layer in (nn.Linear(fan_in, fan_out, bias), activation())
    ]
    model, x = nn.Sequential(*layers[:-1]), torch.randn(20, 3)
    assert model(x).abs().max() <= math.sqrt(generalization.model_bound(model, x, torch.randn(20)).constants["J"]) * (
        1 + 1e-6
    )


def test_model_bound_estimates_constants_from_model():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Dropout(), nn.Linear(2, 1, bias=False))
    model[0].weight.data, model[3].weight.data = torch.eye(2), torch.tensor([[1.0, -0.5]])
    bound = generalization.model_bound(model, torch.eye(2).repeat(50, 1), torch.ones(100))
    assert bound.value == approx(THEOREM_1_VALUE)
    assert "not a certificate" in str(bound)


class ResidualBlock(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: generalization.two_layer_bound(**TWO_LAYER_CONSTANTS | {"d_min_sq": 0.6}),
            "exceeds the maximum of 0.5",
        ),
        (lambda: generalization.two_layer_bound(**TWO_LAYER_CONSTANTS | {"c2": None}), "requires c2"),
        (lambda: generalization.two_layer_bound(**TWO_LAYER_CONSTANTS, delta=0), "delta"),
        (lambda: generalization.two_layer_bound("cross-entropy", **TWO_LAYER_CONSTANTS), "outputs=1"),
        (
            lambda: generalization.model_bound(
                nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)), torch.eye(2)
            ),
            "BatchNorm1d",
        ),
        (
            lambda: generalization.model_bound(
                ResidualBlock(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)), torch.eye(2)
            ),
            "ResidualBlock",
        ),
        (lambda: generalization.model_bound(nn.Linear(2, 2), torch.eye(2)), "hidden layer"),
        (lambda: generalization.multilayer_bound(**MULTILAYER_CONSTANTS, biases=[1, 0], as_printed=True), "no biases"),
        (
            lambda: generalization.multilayer_bound(**MULTILAYER_CONSTANTS | {"c1": 1e30}, as_printed=True),
            "published recursion",
        ),
        (lambda: generalization.energy_bound("classification", **ENERGY_CONSTANTS, tau=0.9), "tau"),
        (lambda: generalization.energy_bound("squared", **ENERGY_CONSTANTS | {"theta_sq": 3}), "exceeds the maximum"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(InputError, match=message):
        call()


ENERGY_CONSTANTS = {"samples": 100, "units": 2, "weight": 1, "length": 1, "theta_sq": 1, "complexity": 0.1, "target": 2}
ENERGY_CONFIDENCE_FACTOR = math.sqrt(math.log(40) / 200)


@pytest.mark.parametrize(
    ("energy", "expected"),
    [
        ("squared", 0.8 * 3 + 4.5 * ENERGY_CONFIDENCE_FACTOR),
        ("absolute", 0.8 + 3 * ENERGY_CONFIDENCE_FACTOR),
        ("classification", 0.8 + 2 * ENERGY_CONFIDENCE_FACTOR),
    ],
)
def test_energy_bounds_match_closed_form(energy, expected):
    assert generalization.energy_bound(energy, **ENERGY_CONSTANTS).value == approx(expected)
    # For h = (1, 0) and w = 1 the largest output, 1, is attained.
    estimated_bound = generalization.energy_bound_from_features(
        energy, torch.eye(2).repeat(50, 1), [1, -1], [2, -1], complexity=0.1
    )
    assert (estimated_bound.value, estimated_bound.constants["largest output"]) == approx((expected, 1))


def test_classification_energy_as_printed_halves_confidence_term():
    h = torch.eye(2).repeat(50, 1)
    bound = generalization.energy_bound_from_features("classification", h, [1, -1], complexity=0.1, as_printed=True)
    assert bound.value == approx(0.8 + ENERGY_CONFIDENCE_FACTOR)


def test_workshop_paper_bound_is_twice_thesis_bound():
    # The workshop paper (publication 5 of the thesis) defines the energy as (G - y)^2, without the factor 1/2.
    assert 2 * generalization.energy_bound("squared", **ENERGY_CONSTANTS).value == approx(
        8 * 2 * 1 * (1 + 2) * 0.1 + (1 + 2) ** 2 * ENERGY_CONFIDENCE_FACTOR
    )


def test_implicit_energy_bound_matches_closed_form():
    h = torch.eye(2).repeat(50, 1)
    bound = generalization.energy_bound_from_features("implicit", (h, 2 * h), ([1, 1], [1, 1]), complexity=(0.1, 0.2))
    assert bound.value == approx(8 * (1 + 2) * (0.2 + 0.4) + (1 + 4) * ENERGY_CONFIDENCE_FACTOR)


def test_tau_below_one_adds_term_for_inputs_without_diversity():
    h = torch.cat([torch.eye(2).repeat(45, 1), torch.zeros(10, 2)])
    bound = generalization.energy_bound_from_features("absolute", h, [1, 1], [2], complexity=0.1, tau=0.9)
    assert bound.value == approx(0.8 + 3 * ENERGY_CONFIDENCE_FACTOR + 0.1 * (math.sqrt(2) - 1))
    assert generalization.energy_bound_from_features("absolute", h, [1, 1], [2], complexity=0.1).diversity_gain == 0


def test_information_bounds_match_closed_form():
    assert generalization.information_bound(8, 100, loss_range=2).value == approx(0.4)
    assert generalization.domain_shift_bound(0.02, 2, 100).terms == approx({"shift": 0.1, "information": 0.1})


def test_duplicating_unit_increases_ldm_and_preserves_error_bound():
    y = torch.arange(100_000) % 2
    h = torch.randn(len(y), 1) + 2 * y[:, None] - 1
    original_terms, duplicated_terms = (
        generalization.information_terms(features, y) for features in (h, h.repeat(1, 2))
    )
    assert (original_terms["relevance"], original_terms["ldm"], duplicated_terms["ldm"]) == approx(
        (0.3368, 0, 0.3368), abs=0.005
    )
    assert duplicated_terms["ldm"] == approx(functional.ldm_probe(h.repeat(1, 2), y).item())
    assert original_terms["sum"] == approx(duplicated_terms["sum"], abs=1e-4)
    bound = generalization.ensemble_error_bound(h, y)
    assert 0.1587 < bound.value == approx((1 - 0.3368 / math.log(2)) / 2, abs=0.005)
    assert not bound.vacuous
