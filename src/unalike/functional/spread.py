"""The feature spread penalty for energy-based models (Laakom et al., 2021)."""

from torch import Tensor

from unalike.functional.validation import is_mean_reduction, validate_features
from unalike.functional.wld import Reduction

_EPS = 1e-12


def ebm_spread(h: Tensor, as_printed: bool = False, reduction: Reduction = "sum") -> Tensor:
    """Compute the negative spread of each sample's features across units. Add it to the loss with a positive weight.

    By default, the spread is 1 - (sum h)^2 / (D sum h^2), averaged over the nonzero rows. It lies in [0, 1] and is
    invariant to the scale of the features.

    Args:
        h: Features of shape (N samples, D units).
        as_printed: Whether to use eq. 3.22 of Laakom's thesis, where the spread R is the sum of (h_i - h_j)^2 over all
            samples and i != j. That form is unbounded above.
        reduction: "sum" or "mean", which applies only if `as_printed` is True. "mean" uses R / (2 N D (D - 1)), the
            mean variance across units.

    Returns:
        The negative spread, as a scalar.

    Example:
        >>> import torch
        >>> ebm_spread(torch.tensor([[0.0, 1.0, 2.0]]), as_printed=True)
        tensor(-12.)
    """
    h, is_mean = validate_features(h), is_mean_reduction(reduction)
    unit_count = h.shape[1]
    # The equivalent form 2 D sum h^2 - 2 (sum h)^2 suffers cancellation when the mean is large.
    squared_deviations = (h - h.mean(1, keepdim=True)).square().sum(1)
    if as_printed:
        if is_mean:
            return -squared_deviations.mean() / max(1, unit_count - 1)
        return -2 * unit_count * squared_deviations.sum()
    squared_norms = h.square().sum(1)
    return -(squared_deviations / (squared_norms + _EPS)).sum() / (squared_norms > 0).sum().clamp_min(1)
