"""Cross-fitting, which measures the change on most samples when the test split alone is too small."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from unalike.compression.calibration import CalibrationSplits
from unalike.compression.evaluation.divergence import Divergence, OutputEvaluator
from unalike.compression.progress import ProgressCallback

_FOLD_COUNT = 2
# A test split with at least this many groups is evaluated alone.
_SUFFICIENT_GROUP_COUNT = 50


@dataclass(frozen=True)
class Refitter:
    """The means to repeat the fit of a student on other splits, with the same widths.

    Attributes:
        fit_student: A function that ranks the units and reconstructs the layers on the splits that it receives.
        flops: The estimated FLOPs of one call.
    """

    fit_student: Callable[[CalibrationSplits], nn.Module]
    flops: float


def should_cross_fit(splits: CalibrationSplits, refitter: Refitter, max_flops: float) -> bool:
    """Return whether the test split is small, and the additional fits cost at most `max_flops`."""
    return (
        splits.count_groups(splits.test) < _SUFFICIENT_GROUP_COUNT
        and splits.count_groups(splits.train) >= _FOLD_COUNT
        and _FOLD_COUNT * refitter.flops <= max_flops
    )


def cross_fit(
    divergence: Divergence,
    splits: CalibrationSplits,
    refitter: Refitter,
    evaluator: OutputEvaluator,
    seed: int,
    report_progress: ProgressCallback,
) -> Divergence:
    """Return `divergence`, which was measured on the test split, pooled with the errors of two more folds.

    Each fold holds out half of the train split, and its student is fitted to the other half and the test split. The
    validation split selected the widths, so no fold is tested on it.
    """
    splits, folds = splits.divide_split(splits.train, 1 / _FOLD_COUNT, seed)
    divergences = [divergence]
    for fold_index, (test, train) in enumerate([folds, folds[::-1]]):
        report_progress("Cross-fitting", fold_index, _FOLD_COUNT)
        student = refitter.fit_student(replace(splits, train=train | splits.test, test=test))
        divergences.append(evaluator.copy_for_batches(test, splits.get_group_ids(test)).measure_divergence(student))
    return replace(
        divergence,
        errors=torch.cat([fold.errors for fold in divergences]),
        normalizers=torch.cat([fold.normalizers for fold in divergences]),
        group_ids=np.concatenate([fold.group_ids for fold in divergences]),
    )
