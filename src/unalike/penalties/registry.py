"""The registry of the penalty names that `attach` and the command line accept."""

from collections.abc import Callable

from torch import Tensor

from unalike.errors import InputError, create_unknown_name_error
from unalike.penalties import activations
from unalike.penalties.critics import LDMCritics
from unalike.penalties.penalty import Penalty
from unalike.penalties.weights import WeightPenalty

PenaltyLike = str | Callable[..., Tensor] | None

DEFAULT_PENALTY_NAME = "wld-blocks"
#: The penalty class for each name. Calling it without arguments creates the penalty with its default settings.
PENALTIES: dict[str, Callable[[], Penalty]] = {
    "wld-blocks": activations.WLDBlocks,
    "wld-logdet": activations.WLDLogDet,
    "wld-direct": activations.WLDDirect,
    "wld-det": activations.WLDDet,
    "decov": activations.DeCov,
    "ldm": activations.LDM,
    "ldm-critics": LDMCritics,
    "total-correlation": activations.TotalCorrelation,
    "conditional-total-correlation": activations.ConditionalTotalCorrelation,
    "ae-covariance": activations.AECovariance,
    "squared-correlation": activations.SquaredCorrelation,
    "ebm-spread": activations.EBMSpread,
    "vcreg": activations.VCReg,
    "coding-rate": activations.CodingRate,
}


def resolve_penalty(penalty: PenaltyLike) -> Callable[..., Tensor]:
    """Return `penalty` if it is callable, and otherwise a new module for that name. None selects the default."""
    if isinstance(penalty, type):
        raise InputError(f"penalty is the class {penalty.__name__}. Pass an instance: {penalty.__name__}().")
    if isinstance(penalty, WeightPenalty):
        raise InputError(f"{type(penalty).__name__} is a weight penalty. Add penalty(layer.weight) to the loss.")
    if callable(penalty):
        return penalty
    name = DEFAULT_PENALTY_NAME if penalty is None else penalty
    if name not in PENALTIES:
        raise create_unknown_name_error("penalty", str(name), PENALTIES)
    return PENALTIES[name]()
