"""Bounds in terms of mutual information, in nats, that the caller supplies or that linear probes estimate."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from unalike.errors import InputError
from unalike.functional.probes import estimate_mutual_information
from unalike.generalization.bound import Bound, validate_counts, validate_non_negative
from unalike.labels import IGNORE_INDEX

_BOUNDED_QUANTITY = "|expected gap|"


def _compute_information_term(information: float, sample_count: int, loss_range: float) -> float:
    validate_counts(samples=sample_count)
    validate_non_negative(information=information, loss_range=loss_range)
    return math.sqrt(2 * (loss_range / 2) ** 2 * information / sample_count)


def information_bound(information: float, samples: int, loss_range: float = 1.0) -> Bound:
    """Compute the mutual information bound of Lemma 1 of the LDM paper.

    Args:
        information: I(f(S); W), in nats.
        samples: n, the number of training samples.
        loss_range: The maximum minus the minimum of the loss. sigma is half of it.

    Returns:
        The bound sqrt(2 sigma^2 I(f(S); W) / n) on the absolute expected gap.

    Example:
        >>> information_bound(2.0, 100).value
        0.1
    """
    terms = {"information": _compute_information_term(information, samples, loss_range)}
    return Bound("Lemma 1", _BOUNDED_QUANTITY, terms, loss_range)


def domain_shift_bound(divergence: float, information: float, samples: int, loss_range: float = 1.0) -> Bound:
    """Compute the domain shift bound of eq. 3.26 of Laakom's thesis.

    The information term includes the factor 1/n, which the published equation omits from its second square root.

    Args:
        divergence: The divergence KL(Q || P) between the two domains, in nats.
        information: I(W; S), in nats.
        samples: n, the number of training samples.
        loss_range: The maximum minus the minimum of the loss.

    Returns:
        The bound on the absolute expected gap on the target domain.
    """
    validate_non_negative(divergence=divergence)
    terms = {
        "shift": _compute_information_term(divergence, 1, loss_range),
        "information": _compute_information_term(information, samples, loss_range),
    }
    return Bound("Eq. 3.26", _BOUNDED_QUANTITY + " on the target", terms, loss_range)


def weight_cmi_bounds(information: ArrayLike, labels: ArrayLike) -> pd.DataFrame:
    """Compute the class-wise bounds of Theorem 5 of Laakom's thesis from the information in the weights.

    That information cannot be estimated from training runs: their weights all differ, so the estimate is always log 2.

    Args:
        information: I(W; U_i) of each pair in nats, of shape (n,).
        labels: The two labels of each pair, of shape (n, 2).

    Returns:
        A table with one row per class and the columns `rows`, `bound` and `vacuous`.
    """
    information, labels = np.asarray(information, float), np.asarray(labels)
    if labels.shape != (*information.shape, 2) or information.ndim != 1:
        raise InputError(
            f"information and labels must have shapes (n,) and (n, 2), got {information.shape} and {labels.shape}."
        )
    if not ((information >= 0) & (information <= math.log(2) + 1e-9)).all():
        raise InputError("information must be from 0 to log 2 nats, because each U_i is a uniform binary variable.")
    pair_bounds = np.sqrt(2 * information)[:, None] / np.where(labels[:, :1] == labels[:, 1:], 2, 1)
    by_class = pd.DataFrame({"class": labels.ravel(), "bound": np.repeat(pair_bounds, 2)}).groupby("class")["bound"]
    bounds = 2 * by_class.mean()
    return pd.DataFrame({"rows": by_class.size(), "bound": bounds, "vacuous": bounds >= 1})


def information_terms(h: Any, labels: Any) -> dict[str, float]:
    """Estimate the terms of I(f(S); W) / n that depend only on features and labels (Theorem 1 of the LDM paper).

    The remaining term depends on the learning algorithm and is not negligible. Duplicating a unit increases `ldm` and
    `relevance` equally, so a lower LDM does not imply a lower bound.

    Args:
        h: Features of shape (N samples, M units).
        labels: Class indices of shape (N,).

    Returns:
        The linear-probe estimates `ldm`, `relevance`, `label_entropy` and `sum`, in nats. `sum` is H(Y | h), which
        equals `ldm` - `relevance` + `label_entropy`.
    """
    relevance, joint_information, entropy = map(float, estimate_mutual_information(torch.as_tensor(h).detach(), labels))
    return {
        "ldm": relevance - joint_information,
        "relevance": relevance,
        "label_entropy": entropy,
        "sum": entropy - joint_information,
    }


def ensemble_error_bound(h: Any, labels: Any) -> Bound:
    """Estimate the bound on the Bayes error of eq. 25 of the LDM paper.

    Args:
        h: Features of shape (N samples, M units).
        labels: Class indices of shape (N,).

    Returns:
        The bound (H(Y) - sum_i I(h_i; Y) + D) / 2, where D is the LDM and all terms are in bits.
    """
    estimates = information_terms(h, labels)
    half_bits_per_nat = 0.5 / math.log(2)
    terms = {"label entropy": estimates["label_entropy"], "relevance": -estimates["relevance"], "LDM": estimates["ldm"]}
    label_tensor = torch.as_tensor(labels)
    class_counts = label_tensor[label_tensor != IGNORE_INDEX].unique(return_counts=True)[1]
    return Bound(
        "Eq. 25",
        "Bayes error",
        {name: half_bits_per_nat * value for name, value in terms.items()},
        trivial=1 - float(class_counts.max() / class_counts.sum()),
        note="The terms are cross-validated linear-probe estimates. A lower LDM term indicates more diverse units.",
    )
