"""Define regression with an energy-based model, which predicts a full density for each input."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unalike.errors import InputError
from unalike.functional.validation import validate_positive
from unalike.systems.scorer import Scorer
from unalike.systems.system import System
from unalike.systems.validation import (
    is_outside_span,
    require_targets,
    validate_feature_count,
    validate_span,
    validate_within_span,
)

# The standard deviations of the two components of the noise distribution, as multiples of sigma.
_NOISE_SCALES = (1.0, 8.0)


class EnergyRegressor(System):
    """The density p(y | x) proportional to exp f(encoder(x), y) of a scalar target y.

    It is trained with noise-contrastive estimation (Gustafsson et al., 2020): the loss is the cross-entropy of
    identifying the true y among noisy copies of it.

    Args:
        encoder: Maps vectors or images to a tensor of shape (rows, `features`), which a penalty acts on.
        features: The width of the encoder's output.
        span: The minimum and maximum possible value of y. Densities are normalized over this interval.
        width: The width of the scoring network f.
        depth: The number of hidden layers of f.
        sigma: The noise is a mixture of two Gaussians with standard deviations `sigma` and 8 `sigma`. The default is
            1/30 of the length of `span`.
        candidates: The number of noisy copies of each target.
        rescale: Whether to map `span` to [-3, 3] before scoring, which makes training independent of the units of y.
    """

    def __init__(
        self,
        encoder: nn.Module,
        features: int,
        span: tuple[float, float],
        *,
        width: int = 32,
        depth: int = 3,
        sigma: float | None = None,
        candidates: int = 1024,
        rescale: bool = True,
    ) -> None:
        super().__init__()
        if min(width, depth, candidates) < 1:
            raise InputError(f"width, depth and candidates must be at least 1, got {width}, {depth} and {candidates}.")
        self.encoder, self.scorer = encoder, Scorer(features, width, depth)
        self.span = low, high = validate_span(span)
        self.sigma = (high - low) / 30 if sigma is None else validate_positive("sigma", sigma)
        self.candidates = candidates
        self._centre, self._unit = ((low + high) / 2, (high - low) / 6) if rescale else (0.0, 1.0)

    def _compute_context(self, x: Tensor) -> Tensor:
        return self.scorer.compute_context(self.encoder(x))

    def _scale_targets(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return ((y.reshape(len(y)) - self._centre) / self._unit).to(dtype)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the energy -f of each pair of an input in `x` and a target in `y`."""
        context = self._compute_context(x)
        return -self.scorer(context, self._scale_targets(y, context.dtype)[None])[0]

    def check(self, x: Tensor, y: Tensor | None) -> None:
        y = require_targets(self, y)
        if y.numel() != len(y):
            raise InputError(f"EnergyRegressor requires one target per row, but y has shape {tuple(y.shape)}.")
        validate_within_span(y, self.span, "y")
        validate_feature_count(self.encoder(x), self.scorer.features)

    def loss(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        context = self._compute_context(x)
        noise_stds = context.new_tensor(_NOISE_SCALES) * (self.sigma / self._unit)
        # All rows of the batch use the same noise sample.
        standard_noise = torch.randn(self.candidates, dtype=context.dtype, device=context.device)
        is_narrow_component = torch.rand(self.candidates, dtype=context.dtype, device=context.device) < 0.5
        narrow_std, wide_std = noise_stds
        offsets = nn.functional.pad(standard_noise * torch.where(is_narrow_component, narrow_std, wide_std), (1, 0))
        component_log_densities = -0.5 * (offsets / noise_stds[:, None]).square() - noise_stds.log()[:, None]
        log_noise_density = torch.logaddexp(*component_log_densities)
        scaled_targets = self._scale_targets(require_targets(self, y), context.dtype)
        return self.scorer.compute_nce_loss(context, scaled_targets, offsets, log_noise_density)

    def grid(self, points: int = 1024) -> Tensor:
        """Return the `points` evenly spaced target values over `span` at which `density` is evaluated."""
        if points < 2:
            raise InputError(f"points must be at least 2, got {points}.")
        return torch.linspace(*self.span, points, dtype=torch.float64)

    def _score_grid(self, context: Tensor, point_count: int) -> Tensor:
        scaled_grid = self._scale_targets(self.grid(point_count), context.dtype)
        return self.scorer.score_grid(context, scaled_grid.to(context.device))

    def _compute_log_spacing(self, point_count: int) -> float:
        return math.log((self.span[1] - self.span[0]) / (point_count - 1))

    def log_density(self, x: Any, points: int = 1024) -> Tensor:
        """Return log p(y | x) for each row of `x` at the targets `grid(points)`, with shape (rows, `points`)."""
        log_probabilities = self.each(
            lambda batch: self._score_grid(self._compute_context(batch), points).log_softmax(1), x
        )
        return log_probabilities - self._compute_log_spacing(points)

    def density(self, x: Any, points: int = 1024) -> Tensor:
        """Return p(y | x) for each row of `x` at the targets `grid(points)`, with shape (rows, `points`)."""
        return self.log_density(x, points).exp()

    def log_likelihood(self, x: Any, y: Any, points: int = 1024) -> Tensor:
        """Compute log p(y | x) for each pair of an input and a target.

        Args:
            x: The input rows.
            y: One target per row.
            points: The number of grid points over which the density is normalized.

        Returns:
            One value per row, which is -inf where the target lies outside `span`.
        """

        def compute_log_probabilities(batch: Tensor, targets: Tensor) -> Tensor:
            context = self._compute_context(batch)
            scores = self.scorer(context, self._scale_targets(targets, context.dtype)[None])[0]
            log_probabilities = scores - self._score_grid(context, points).logsumexp(1)
            return log_probabilities.masked_fill(is_outside_span(targets, self.span).view_as(scores), -math.inf)

        return self.each(compute_log_probabilities, x, y) - self._compute_log_spacing(points)

    def predict(self, x: Any, quantiles: Sequence[float] | None = None, points: int = 1024) -> Tensor:
        """Predict the mean or quantiles of the target.

        Args:
            x: The input rows.
            quantiles: Levels strictly between 0 and 1, such as (0.05, 0.95) for a 90% prediction interval.
            points: The number of grid points at which the density is evaluated.

        Returns:
            The mean of each row or, if `quantiles` is passed, a tensor of shape (rows, quantiles).
        """
        if quantiles is not None and not all(0 < level < 1 for level in quantiles):
            raise InputError(f"quantiles must lie strictly between 0 and 1, got {quantiles}.")
        grid = self.grid(points)

        def predict_batch(batch: Tensor) -> Tensor:
            probabilities = self._score_grid(self._compute_context(batch), points).cpu().double().softmax(1)
            if quantiles is None:
                return probabilities @ grid
            levels = grid.new_tensor(quantiles).repeat(len(batch), 1)
            return grid[torch.searchsorted(probabilities.cumsum(1), levels).clamp_max(points - 1)]

        return self.each(predict_batch, x)
