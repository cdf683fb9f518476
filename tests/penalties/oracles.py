"""Closed-form test cases, as (settings, inputs, expected value) tuples for each penalty class."""

from math import exp, log, pi, sqrt

import torch

UNIT = torch.tensor([[1.0], [-1.0], [3.0], [-3.0]], dtype=torch.float64)  # Its variance is 5.
IDENTICAL_UNITS = UNIT.expand(4, 6)
OFFSET_UNITS = torch.cat([UNIT, UNIT + 0.3], 1)
DISTANT_UNITS = UNIT + 50 * torch.arange(5)
NEGATED_UNITS, DUPLICATE_UNITS = torch.cat([UNIT, -UNIT], 1), torch.cat([UNIT, UNIT], 1)
OFFSET_SIMILARITY = exp(-0.9)


def create_gaussian_classes(mean, correlation):
    """Return two classes with the means `mean` and `-mean`, whose sample covariance equals the population's."""
    whitened_noise = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]], dtype=torch.float64)
    noise = whitened_noise @ torch.tensor([[1, correlation], [0, sqrt(1 - correlation**2)]], dtype=torch.float64)
    return torch.cat([noise + torch.tensor(mean), noise - torch.tensor(mean)]), torch.arange(8) // 4


ORACLES = {
    "WLDDirect": [({}, [IDENTICAL_UNITS], 30), ({}, [OFFSET_UNITS], 2 * OFFSET_SIMILARITY), ({}, [DISTANT_UNITS], 0)],
    "WLDLogDet": [({}, [IDENTICAL_UNITS], -log(6.001) - 5 * log(1e-3)), ({"eps": 0}, [DISTANT_UNITS], 0)],
    "WLDBlocks": [
        ({}, [UNIT.expand(4, 20)], -log(16.001) - log(4.001) - 18 * log(1e-3)),
        ({"gamma": 10}, [OFFSET_UNITS], -log(1.001**2 - 1 / 1.9**2)),
    ],
    "WLDDet": [
        ({"as_printed": True}, [OFFSET_UNITS], OFFSET_SIMILARITY**2 - 1),
        ({"as_printed": True}, [DISTANT_UNITS], -1),
        ({"eps": 0}, [OFFSET_UNITS], -sqrt(1 - OFFSET_SIMILARITY**2)),
    ],
    "WLDLoss": [
        (
            {"variant": "direct", "diversity_weight": 1, "norm_weight": 1},
            [IDENTICAL_UNITS],
            30 + 120 / len(IDENTICAL_UNITS),
        ),
        (
            {"variant": "direct", "diversity_weight": 1, "norm_weight": 1, "reduction": "sum"},
            [IDENTICAL_UNITS],
            30 + 120,
        ),
    ],
    "DeCov": [({}, [NEGATED_UNITS], 25), ({}, [DUPLICATE_UNITS[:1]], 0)],
    "AECovariance": [
        ({}, [NEGATED_UNITS], 50),
        ({"as_printed": True}, [NEGATED_UNITS], -10),
        ({"as_printed": True}, [DUPLICATE_UNITS], 10),
        ({"as_printed": True}, [DUPLICATE_UNITS[:1]], 0),
    ],
    "SquaredCorrelation": [({}, [NEGATED_UNITS], 2), ({}, [torch.cat([UNIT, 0 * UNIT], 1)], 0)],
    "EBMSpread": [
        ({"as_printed": True}, [torch.tensor([[0.0, 1, 2]])], -12),
        ({"as_printed": True}, [torch.tensor([[1000.0, 1001, 1002]])], -12),
        ({"as_printed": True, "reduction": "mean"}, [torch.tensor([[0.0, 1, 2]])], -1),
        ({"as_printed": True}, [UNIT], 0),
        ({}, [torch.tensor([[0.0, 1, 2], [0, 0, 0]])], 9 / 15 - 1),
    ],
    "VCReg": [({"covariance_weight": 1}, [DUPLICATE_UNITS], (20 / 3) ** 2), ({}, [0 * DUPLICATE_UNITS], 0.99)],
    "CodingRate": [({}, [torch.eye(4)], -2 * log(3))],
    "TotalCorrelation": [({"shrinkage": 0}, create_gaussian_classes([0.0, 0], 0.8)[:1], -0.5 * log(1 - 0.64))],
    "ConditionalTotalCorrelation": [({"shrinkage": 0}, create_gaussian_classes([5.0, 1], 0.5), -0.5 * log(0.75))],
    "LDM": [
        ({"shrinkage": 0}, create_gaussian_classes([1.0, 1], 0), 0.1438),
        ({"shrinkage": 0}, create_gaussian_classes([1.0, 0], 0.9), -0.5708),
        ({}, create_gaussian_classes([0.0, 0], 0.9), 0),
    ],
    "CodebookCorrelation": [
        ({}, [torch.cat([UNIT, 3 - 2 * UNIT], 1).T], 2),
        ({"as_printed": True}, [torch.tensor([[0.0, 1], [5, 2], [1, 7]])], 6),
    ],
    "WeightCosine": [({}, [torch.eye(3)], -6), ({}, [NEGATED_UNITS.T], -4)],
    "WeightAngles": [({}, [torch.eye(3)], -pi / 2), ({}, [torch.tensor([[1.0, 0], [-1, 1]])], -pi / 4)],
    "OrthoReg": [({}, [DUPLICATE_UNITS.T], 2 * log(2)), ({}, [NEGATED_UNITS.T], 0)],
    "WeightRedundancy": [({}, [NEGATED_UNITS.T], 1), ({"threshold": 0.8}, [torch.tensor([[1.0, 0], [1, 1]])], 0)],
}
