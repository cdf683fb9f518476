"""Penalty modules that wrap the formulas in `unalike.functional`, and `PENALTIES`, the registry of their names."""

from unalike.penalties.activations import (
    LDM,
    AECovariance,
    CodingRate,
    ConditionalTotalCorrelation,
    DeCov,
    EBMSpread,
    SquaredCorrelation,
    TotalCorrelation,
    VCReg,
    WLDBlocks,
    WLDDet,
    WLDDirect,
    WLDLogDet,
    WLDLoss,
)
from unalike.penalties.critics import LDMCritics
from unalike.penalties.penalty import Penalty
from unalike.penalties.registry import PENALTIES
from unalike.penalties.weights import CodebookCorrelation, OrthoReg, WeightAngles, WeightCosine, WeightRedundancy

__all__ = [
    "LDM",
    "PENALTIES",
    "AECovariance",
    "CodebookCorrelation",
    "CodingRate",
    "ConditionalTotalCorrelation",
    "DeCov",
    "EBMSpread",
    "LDMCritics",
    "OrthoReg",
    "Penalty",
    "SquaredCorrelation",
    "TotalCorrelation",
    "VCReg",
    "WLDBlocks",
    "WLDDet",
    "WLDDirect",
    "WLDLogDet",
    "WLDLoss",
    "WeightAngles",
    "WeightCosine",
    "WeightRedundancy",
]
