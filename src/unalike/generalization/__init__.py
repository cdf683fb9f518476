"""Generalization gaps by class and group, and the generalization bounds of the implemented papers."""

from unalike.generalization.bound import Bound
from unalike.generalization.cmi import class_bounds, overall_bounds, specificity_bounds, subtask_bound
from unalike.generalization.constants import model_bound
from unalike.generalization.energy import energy_bound, energy_bound_from_features, implicit_energy_bound
from unalike.generalization.gaps import Gaps, class_gaps
from unalike.generalization.information import (
    domain_shift_bound,
    ensemble_error_bound,
    information_bound,
    information_terms,
    weight_cmi_bounds,
)
from unalike.generalization.rademacher import multilayer_bound, two_layer_bound
from unalike.generalization.supersamples import balanced_masks

__all__ = [
    "Bound",
    "Gaps",
    "balanced_masks",
    "class_bounds",
    "class_gaps",
    "domain_shift_bound",
    "energy_bound",
    "energy_bound_from_features",
    "ensemble_error_bound",
    "implicit_energy_bound",
    "information_bound",
    "information_terms",
    "model_bound",
    "multilayer_bound",
    "overall_bounds",
    "specificity_bounds",
    "subtask_bound",
    "two_layer_bound",
    "weight_cmi_bounds",
]
