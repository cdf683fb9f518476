"""The penalty formulas, as pure, differentiable functions of a (samples, units) tensor or of a layer's weights.

Half-precision inputs are computed and returned in float32, with autocast disabled. float64 inputs remain float64.
"""

from unalike.functional.covariance import (
    ae_covariance,
    codebook_correlation,
    coding_rate,
    decov,
    squared_correlation,
    vcreg,
)
from unalike.functional.disentanglement import (
    conditional_total_correlation,
    js_divergence,
    ldm,
    rf_statistic,
    shuffled,
    total_correlation,
)
from unalike.functional.probes import ldm_probe
from unalike.functional.spread import ebm_spread
from unalike.functional.weights import orthoreg, weight_angles, weight_cosine, weight_redundancy
from unalike.functional.wld import (
    activation_norm,
    rbf_similarity,
    wld_blocks,
    wld_det,
    wld_direct,
    wld_logdet,
    wld_loss,
)

__all__ = [
    "activation_norm",
    "ae_covariance",
    "codebook_correlation",
    "coding_rate",
    "conditional_total_correlation",
    "decov",
    "ebm_spread",
    "js_divergence",
    "ldm",
    "ldm_probe",
    "orthoreg",
    "rbf_similarity",
    "rf_statistic",
    "shuffled",
    "squared_correlation",
    "total_correlation",
    "vcreg",
    "weight_angles",
    "weight_cosine",
    "weight_redundancy",
    "wld_blocks",
    "wld_det",
    "wld_direct",
    "wld_logdet",
    "wld_loss",
]
