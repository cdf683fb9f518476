"""The generalization bounds for energy-based models (Laakom et al., 2021; Theorems 2 to 4 of Laakom's thesis).

They bound the expected minus the empirical energy of a model G(x) = sum_i w_i h_i(x), with probability 1 - delta.
"""

import math
from dataclasses import replace
from typing import Any, Literal

import torch

from unalike.errors import InputError, create_unknown_name_error
from unalike.generalization.bound import Bound, validate_counts, validate_delta, validate_non_negative
from unalike.generalization.constants import PLUG_IN_NOTE
from unalike.kernels.precision import cast_to_float64

Energy = Literal["squared", "absolute", "classification"]
FloatPair = tuple[float, float]
_BOUNDED_QUANTITY = "expected minus empirical energy"


def _compute_output_bounds(unit_count: int, max_weight: float, max_norm: float, theta_sq: float) -> FloatPair:
    """Return the upper bounds on |G| with and without diversity."""
    validate_counts(units=unit_count)
    validate_non_negative(weight=max_weight, length=max_norm, theta_sq=theta_sq)
    max_theta_sq = (unit_count - 1) * max_norm**2
    if theta_sq > max_theta_sq * (1 + 1e-6):
        raise InputError(
            f"theta_sq={theta_sq:g} exceeds the maximum of {max_theta_sq:g} "
            f"for units={unit_count} and length={max_norm:g}."
        )
    return max_weight * math.sqrt(unit_count * max_norm**2 - theta_sq), max_weight * math.sqrt(unit_count) * max_norm


def _compute_confidence_factor(sample_count: int, delta: float, tau: float) -> float:
    validate_counts(samples=sample_count)
    validate_delta(delta)
    if not 0 < tau <= 1:
        raise InputError(f"tau must be above 0 and at most 1, got {tau!r}.")
    return math.sqrt(math.log(2 / delta) / (2 * sample_count))


def _build_bound(
    name: str,
    with_diversity: FloatPair,
    without_diversity: FloatPair,
    confidence_factor: float,
    tau: float,
    trivial_value: float,
    max_output: float,
) -> Bound:
    """Build a `Bound` from the (complexity term, energy range) pairs `with_diversity` and `without_diversity`."""
    terms = {"complexity": with_diversity[0], "confidence": with_diversity[1] * confidence_factor}
    if tau < 1:
        # The papers do not prove their confidence level of (1 - delta) tau. Clipping the energy yields this term.
        terms["inputs without diversity"] = (1 - tau) * (without_diversity[1] - with_diversity[1])
    baseline_value = without_diversity[0] + without_diversity[1] * confidence_factor
    return Bound(name, _BOUNDED_QUANTITY, terms, trivial_value, baseline_value, {"largest output": max_output})


def energy_bound(
    energy: Energy,
    *,
    samples: int,
    units: int,
    weight: float,
    length: float,
    theta_sq: float,
    complexity: float,
    target: float | None = None,
    tau: float = 1.0,
    delta: float = 0.05,
    as_printed: bool = False,
) -> Bound:
    """Compute the generalization bound of an energy-based model G(x) = sum_i w_i h_i(x) from its constants.

    Args:
        energy: "squared" for 0.5 (G - y)^2, "absolute" for |G - y|, or "classification" for -y G.
        samples: m, the number of training samples.
        units: D, the number of features.
        weight: The maximum |w_i|.
        length: A, the maximum L2 norm of the feature vector.
        theta_sq: A lower bound on 0.5 times the sum of (|h_i| - |h_j|)^2 over i != j.
        complexity: R, the Rademacher complexity of one feature. For one layer, it is (L C1 C3 + |phi0|) / sqrt(m).
        target: B, the maximum |y|. The classification energy does not require it.
        tau: The fraction of inputs for which `theta_sq` holds.
        delta: The probability that the bound fails.
        as_printed: Whether the classification energy uses the confidence term of eq. 3.20 of Laakom's thesis, which
            is half the valid term.

    Returns:
        The bound on the expected minus the empirical energy.
    """
    if energy not in ("squared", "absolute", "classification"):
        raise create_unknown_name_error("energy", energy, ["squared", "absolute", "classification"])
    if energy == "classification" and tau < 1:
        raise InputError(f"The classification energy can be negative, so it has no bound for tau < 1, got tau={tau!r}.")
    if energy != "classification" and target is None:
        raise InputError(f"The {energy} energy requires target, the maximum |y|.")
    max_target = target or 0.0
    validate_non_negative(complexity=complexity, target=max_target)
    linear_complexity = 4 * units * weight * complexity

    def compute_complexity_and_range(max_output: float) -> FloatPair:
        if energy == "squared":
            return linear_complexity * (max_output + max_target), (max_output + max_target) ** 2 / 2
        if energy == "absolute":
            return linear_complexity, max_output + max_target
        return linear_complexity, max_output if as_printed else 2 * max_output

    max_output, baseline_max_output = _compute_output_bounds(units, weight, length, theta_sq)
    trivial_value = {"squared": max_target**2 / 2, "absolute": max_target}.get(energy, 2 * max_output)
    confidence_factor = _compute_confidence_factor(samples, delta, tau)
    return _build_bound(
        f"{energy.capitalize()} energy",
        compute_complexity_and_range(max_output),
        compute_complexity_and_range(baseline_max_output),
        confidence_factor,
        tau,
        trivial_value,
        max_output,
    )


def implicit_energy_bound(
    *,
    samples: int,
    units: tuple[int, int],
    weight: FloatPair,
    length: FloatPair,
    theta_sq: FloatPair,
    complexity: FloatPair,
    tau: float = 1.0,
    delta: float = 0.05,
) -> Bound:
    """Compute the generalization bound for the implicit energy 0.5 (G1(x) - G2(y))^2 from its constants.

    Each pair of arguments holds one value for G1 and one for G2.

    Args:
        samples: m, the number of training samples.
        units: D, the numbers of features.
        weight: The maxima of |w_i|.
        length: A, the maximum L2 norms of the feature vectors.
        theta_sq: Lower bounds on 0.5 times the sum of (|h_i| - |h_j|)^2 over i != j.
        complexity: R, the Rademacher complexities of one feature.
        tau: The fraction of inputs for which both values of `theta_sq` hold.
        delta: The probability that the bound fails.

    Returns:
        The bound on the expected minus the empirical energy.
    """
    validate_non_negative(complexity=min(complexity))
    linear_complexity = 8 * sum(d * w * r for d, w, r in zip(units, weight, complexity, strict=True))
    output_bounds = [_compute_output_bounds(*values) for values in zip(units, weight, length, theta_sq, strict=True)]
    with_diversity, without_diversity = (
        (linear_complexity * (max_g1 + max_g2), max_g1 * max_g1 + max_g2 * max_g2)
        for max_g1, max_g2 in zip(*output_bounds, strict=True)
    )
    max_output = max(output_bounds)[0]
    confidence_factor = _compute_confidence_factor(samples, delta, tau)
    return _build_bound(
        "Implicit energy", with_diversity, without_diversity, confidence_factor, tau, with_diversity[1], max_output
    )


def _estimate_constants(features: Any, weights: Any, tau: float) -> dict[str, Any]:
    """Return the `units`, `weight`, `length` and `theta_sq` arguments of `energy_bound`."""
    h, w = cast_to_float64(torch.as_tensor(features).detach()).abs(), torch.as_tensor(weights).detach().flatten()
    if h.ndim != 2 or not len(h) or h.shape[1] != len(w):
        raise InputError(f"features must have shape (rows, {len(w)}) for {len(w)} weights, got {tuple(h.shape)}.")
    row_diversities = len(w) * (h - h.mean(1, keepdim=True)).square().sum(1)
    excluded_row_count = max(0, math.floor((1 - tau) * len(h) + 1e-9))
    theta_sq = row_diversities.kthvalue(min(len(h), excluded_row_count + 1)).values
    max_norm = float(h.norm(dim=1).max())
    return {"units": len(w), "weight": float(w.abs().max()), "length": max_norm, "theta_sq": float(theta_sq)}


def energy_bound_from_features(
    energy: Energy | Literal["implicit"],
    features: Any,
    weights: Any,
    y: Any = None,
    *,
    complexity: Any,
    tau: float = 1.0,
    delta: float = 0.05,
    as_printed: bool = False,
) -> Bound:
    """Compute an energy bound with constants from a model's last layer, evaluated on its training data.

    The constants are plug-in estimates, so the result is a diagnostic, not a certificate.

    Args:
        energy: "squared", "absolute", "classification" or "implicit". For "implicit", `features`, `weights` and
            `complexity` are pairs with one entry per model.
        features: The features h of shape (rows, D), as recorded by `unalike.capture`.
        weights: The D weights w of the last linear layer. Represent its bias as the weight of a constant feature.
        y: The targets, for the squared and absolute energies.
        complexity: The Rademacher complexity of one feature. It is a property of the hypothesis class, so it cannot
            be estimated from the features.
        tau: The fraction of rows for which the diversity must hold.
        delta: The probability that the bound fails.
        as_printed: Whether the classification energy uses the published confidence term, as in `energy_bound`.

    Returns:
        The bound on the expected minus the empirical energy.
    """
    if energy == "implicit":
        g1_constants, g2_constants = (
            _estimate_constants(h, w, (1 + tau) / 2) for h, w in zip(features, weights, strict=True)
        )
        pairs: dict[str, Any] = {name: (g1_constants[name], g2_constants[name]) for name in g1_constants}
        bound = implicit_energy_bound(samples=len(features[0]), complexity=complexity, tau=tau, delta=delta, **pairs)
    else:
        max_target = None if y is None else float(torch.as_tensor(y).abs().max())
        constants = _estimate_constants(features, weights, tau)
        constants |= {"samples": len(features), "complexity": complexity, "target": max_target}
        bound = energy_bound(energy, tau=tau, delta=delta, as_printed=as_printed, **constants)
    return replace(bound, note=PLUG_IN_NOTE)
