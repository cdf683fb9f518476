"""Theorems 1 to 6 of "Learning distinct features helps, provably" (Laakom et al., 2023), computed from constants.

They bound the excess risk of the empirical risk minimizer, L(f_hat) - L(f*), with probability 1 - delta. In the paper,
sqrt(J) bounds the network's outputs and A / sqrt(N) is the Rademacher complexity term.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy.special import expit

from unalike.errors import InputError, create_unknown_name_error
from unalike.generalization.bound import Bound, validate_counts, validate_delta, validate_non_negative

Loss = Literal["squared", "hinge", "logistic", "cross-entropy"]
_THEOREM_BY_LOSS = {"squared": 1, "hinge": 2, "logistic": 3, "cross-entropy": 6}
_TOLERANCE_FACTOR = 1 + 1e-6
_MAX_CONSTANT = 1e100


def _compute_max_activation_sum(unit_count: int, max_activation: float, d_min_sq: float) -> float:
    """Return the maximum L1 norm of `unit_count` units, each at most `max_activation`, with diversity `d_min_sq`."""
    max_d_min_sq = max_activation**2 * unit_count / (4 * (unit_count - 1)) if unit_count > 1 else 0.0
    if d_min_sq > max_d_min_sq * _TOLERANCE_FACTOR:
        raise InputError(
            f"d_min_sq={d_min_sq:g} exceeds the maximum of {max_d_min_sq:g} "
            f"for {unit_count} units with values from 0 to {max_activation:g}."
        )
    return math.sqrt((unit_count * max_activation) ** 2 - unit_count * (unit_count - 1) * d_min_sq)


def _compute_terms(
    loss: Loss, max_output: float, a: float, sample_count: int, c2: float, output_count: int, delta: float
) -> tuple[float, float]:
    """Return the complexity and confidence terms for outputs up to `max_output` and the Rademacher constant A = `a`."""
    if loss == "squared":
        max_error = max_output + c2
        loss_lipschitz, max_loss = output_count * max_error, output_count * max_error * max_error / 2
    elif loss == "hinge":
        loss_lipschitz, max_loss = 1.0, 1 + max_output
    else:
        logit = max_output if loss == "logistic" else 2 * max_output + math.log(output_count - 1)
        loss_lipschitz, max_loss = output_count * float(expit(logit)), float(np.logaddexp(0, logit))
    return loss_lipschitz * a / math.sqrt(sample_count), max_loss * math.sqrt(2 * math.log(2 / delta) / sample_count)


def _compute_printed_max_output(
    widths: Sequence[int], weights: Sequence[float], d_min_sq: Sequence[float], c1: float, lipschitz: float, phi0: float
) -> float:
    """Return sqrt(J) of Theorem 4 as published. `widths` holds the output counts from the second layer on."""
    j = weights[0] * c1
    for width, weight, diversity in zip(widths, weights[1:], d_min_sq, strict=True):
        j = width * weight**2 * ((width * (lipschitz * j + phi0)) ** 2 - width * (width - 1) * diversity)
        if not 0 <= j <= _MAX_CONSTANT:
            raise InputError(
                f"The published recursion yields J={j:g}, which is outside [0, {_MAX_CONSTANT:g}]. "
                "Use as_printed=False."
            )
    return math.sqrt(j)


def _compute_printed_radius(
    widths: Sequence[int], weights: Sequence[float], c1: float, lipschitz: float, phi0: float
) -> float:
    """Return A / 4 of Theorem 4 as published, for the hidden `widths`. It is independent of the last layer."""
    radius = c1 * weights[0]
    for width, weight in zip(widths, weights[:-1], strict=True):
        radius = math.sqrt(width) * weight * (2 * lipschitz * radius + abs(phi0))
    return radius


def multilayer_bound(
    *,
    samples: int,
    widths: Sequence[int],
    c1: float,
    weight_bounds: Sequence[float],
    d_min_sq: Sequence[float],
    c2: float | None = None,
    loss: Loss = "squared",
    outputs: int = 1,
    biases: Sequence[float] | None = None,
    lipschitz: float = 1.0,
    phi0: float = 0.0,
    delta: float = 0.05,
    as_printed: bool = False,
) -> Bound:
    """Compute the bound of Theorem 4 of Laakom et al. (2023) for a network with P hidden layers.

    The recursion is corrected, because the published one is invalid for small weights.

    Args:
        samples: N, the number of training samples.
        widths: The widths of the P hidden layers.
        c1: The maximum L2 norm of an input. If the first layer has a bias, append a 1 to each input.
        weight_bounds: P + 1 values: the maximum row norm of the first layer, then the maximum absolute weight of
            each later layer.
        d_min_sq: For each hidden layer, the minimum over x of the variance of |h(x)| across units. This is the square
            of d_min, and is the quantity that eq. 3.6 of Laakom's thesis computes.
        c2: The maximum |y|, which the squared loss requires.
        loss: "squared", "hinge", "logistic" or "cross-entropy". The theorem is stated for the squared loss and one
            output. With more than one hidden layer, the other losses use the same recursion.
        outputs: D, the number of outputs or classes.
        biases: The maximum absolute bias of each of the P layers after the first.
        lipschitz: The Lipschitz constant of the activation function.
        phi0: The value of the activation function at 0.
        delta: The probability that the bound fails.
        as_printed: Whether to use the published J and A, which are not a valid bound and do not support biases.

    Returns:
        The bound on the excess risk of the empirical risk minimizer.
    """
    depth = len(widths)
    biases = [0.0] * depth if biases is None else biases
    if loss not in _THEOREM_BY_LOSS:
        raise create_unknown_name_error("loss", loss, _THEOREM_BY_LOSS)
    if not depth or (len(weight_bounds), len(d_min_sq), len(biases)) != (depth + 1, depth, depth):
        raise InputError(
            "widths must be non-empty, d_min_sq and biases must have its length, and weight_bounds must have one more "
            f"entry: len(widths)={depth}, len(d_min_sq)={len(d_min_sq)}, len(biases)={len(biases)}, "
            f"len(weight_bounds)={len(weight_bounds)}."
        )
    if loss == "squared" and c2 is None:
        raise InputError("The squared loss requires c2, the maximum |y|.")
    if loss != "squared" and (loss == "cross-entropy") != (outputs > 1):
        raise InputError(f"loss={loss!r} does not apply to outputs={outputs}.")
    if as_printed and any(biases):
        raise InputError("The published theorem has no biases. Omit biases, or use as_printed=False.")
    c2 = c2 or 0.0
    validate_counts(samples=samples, outputs=outputs)
    validate_non_negative(c1=c1, c2=c2, lipschitz=lipschitz, weight_bounds=weight_bounds[0])
    validate_delta(delta)

    max_output = baseline_max_output = radius = weight_bounds[0] * c1
    for width, weight, diversity, bias in zip(widths, weight_bounds[1:], d_min_sq, biases, strict=True):
        validate_counts(units=width)
        validate_non_negative(weight_bounds=weight, d_min_sq=diversity, biases=bias)
        max_activation = lipschitz * max_output + abs(phi0)
        max_output = weight * _compute_max_activation_sum(width, max_activation, diversity) + bias
        baseline_max_output = weight * width * (lipschitz * baseline_max_output + abs(phi0)) + bias
        radius = width * weight * (2 * lipschitz * radius + abs(phi0)) + bias
        if radius > _MAX_CONSTANT:
            raise InputError("The bound is vacuous and would overflow floating point: its constants exceed 1e100.")
    if as_printed:
        output_widths = [*widths[1:], outputs]
        max_output = _compute_printed_max_output(output_widths, weight_bounds, d_min_sq, c1, lipschitz, phi0)
        baseline_max_output = _compute_printed_max_output(
            output_widths, weight_bounds, [0.0] * depth, c1, lipschitz, phi0
        )
        radius = _compute_printed_radius(widths, weight_bounds, c1, lipschitz, phi0)
    complexity_term, confidence_term = _compute_terms(loss, max_output, 4 * radius, samples, c2, outputs, delta)
    two_layer_theorem = 5 if loss == "squared" and outputs > 1 else _THEOREM_BY_LOSS[loss]
    theorem = "4 as printed" if as_printed else 4 if depth > 1 else two_layer_theorem
    return Bound(
        f"Theorem {theorem} ({loss} loss)",
        "excess risk",
        {"complexity": complexity_term, "confidence": confidence_term},
        # The trivial value is the loss of a network that always outputs 0.
        trivial={"squared": outputs * c2**2 / 2, "hinge": 1.0}.get(loss, math.log(max(outputs, 2))),
        without_diversity=sum(_compute_terms(loss, baseline_max_output, 4 * radius, samples, c2, outputs, delta)),
        constants={
            "C1": c1,
            "C2": c2,
            "C5": max_activation,
            "J": max_output * max_output,
            "A": 4 * radius,
            "d_min_sq": d_min_sq[-1],
        },
    )


def two_layer_bound(
    loss: Loss = "squared",
    *,
    samples: int,
    units: int,
    c1: float,
    c3: float,
    c4: float,
    d_min_sq: float,
    c2: float | None = None,
    outputs: int = 1,
    output_bias: float = 0.0,
    lipschitz: float = 1.0,
    phi0: float = 0.0,
    delta: float = 0.05,
) -> Bound:
    """Compute the bound of Laakom et al. (2023) for a network with one hidden layer.

    Args:
        loss: "squared" (Theorem 1, or Theorem 5 with several outputs), "hinge" (Theorem 2), "logistic" (Theorem 3) or
            "cross-entropy" (Theorem 6).
        samples: N, the number of training samples.
        units: M, the width of the hidden layer.
        c1: The maximum L2 norm of an input. If the first layer has a bias, append a 1 to each input.
        c3: The maximum row norm of the first layer.
        c4: The maximum absolute weight of the second layer.
        d_min_sq: The minimum over x of the variance of |h(x)| across units.
        c2: The maximum |y|, which the squared loss requires.
        outputs: D, the number of outputs or classes.
        output_bias: The maximum absolute bias of the second layer.
        lipschitz: The Lipschitz constant of the activation function.
        phi0: The value of the activation function at 0.
        delta: The probability that the bound fails.

    Returns:
        The bound on the excess risk of the empirical risk minimizer.

    Example:
        >>> two_layer_bound(samples=100, units=2, c1=1, c2=1, c3=1, c4=1, d_min_sq=0.5).constants["A"]
        16.0
    """
    return multilayer_bound(
        samples=samples,
        widths=[units],
        c1=c1,
        weight_bounds=[c3, c4],
        d_min_sq=[d_min_sq],
        c2=c2,
        loss=loss,
        outputs=outputs,
        biases=[output_bias],
        lipschitz=lipschitz,
        phi0=phi0,
        delta=delta,
    )
