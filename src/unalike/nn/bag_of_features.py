"""Bag-of-Features pooling (Passalis and Tefas, 2017)."""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from unalike.errors import InputError
from unalike.functional import codebook_correlation
from unalike.kernels.distances import compute_distances
from unalike.kernels.operators import disable_compilation
from unalike.kernels.precision import promote_to_float32
from unalike.migrations import migrate_state

_MIN_SCALE = 1e-6
# The initial scale of each codeword is this fraction of the mean distance between codewords.
_INITIAL_SCALE_FRACTION = 0.1
_MAX_KMEANS_ROW_COUNT = 20_000


class BagOfFeatures(nn.Module):
    """A layer that pools a feature map or a sequence of any size into a soft histogram over learned codewords.

    Each position x is assigned to the K codewords c_k with the weights softmax_k(-|x - c_k| / m_k). The assignments
    are averaged over positions and multiplied by K. The codewords are initialized by k-means on the first training
    batch, unless they were loaded, assigned or set by `initialize` before.

    Args:
        channels: The number of channels at each position.
        codewords: The number of codewords K, which is the size of the histogram.
        quadrants: Whether to pool the four quadrants of a 2-D feature map separately, which produces 4 K outputs.
        unit_dim: The channel axis. The default is 1 for a feature map, and the last axis for (batch, time, channels).
        as_printed: Whether to omit the factor K, as the paper does. Each histogram then sums to 1, and the subsequent
            layers train more slowly.

    Attributes:
        total: The sum of each histogram. It is stored in the state dict, because the weights are trained for it.

    Example:
        >>> pool = BagOfFeatures(channels=8, codewords=16)
        >>> pool(torch.randn(2, 8, 5, 7)).shape
        torch.Size([2, 16])
    """

    total: Tensor
    _unset: Tensor

    def __init__(
        self,
        channels: int,
        codewords: int,
        *,
        quadrants: bool = False,
        unit_dim: int | None = None,
        as_printed: bool = False,
    ) -> None:
        super().__init__()
        if channels < 1 or codewords < 1:
            raise InputError(f"channels and codewords must be at least 1, got {channels} and {codewords}.")
        self.quadrants, self.unit_dim = quadrants, unit_dim
        self.out_features = codewords * (4 if quadrants else 1)
        self.codebook = nn.Parameter(torch.randn(codewords, channels))
        self.raw_scales = nn.Parameter(torch.zeros(codewords))
        # The buffer has an integer dtype, because a cast to half precision would round a float.
        self.register_buffer("total", torch.tensor(1 if as_printed else codewords))
        # A codebook that still equals this buffer has not been loaded or assigned. The buffer's name is a key in
        # the weight files of compressed models, so it must not change.
        self.register_buffer("_unset", self.codebook.detach().clone(), persistent=False)
        self._is_initialized = False

    # A state dict or pickle without `total` is of format 1, whose histograms sum to 1.
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (codebook := state_dict.get(f"{prefix}codebook")) is not None:
            state_dict.setdefault(f"{prefix}total", torch.tensor(1, device=codebook.device))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_state(BagOfFeatures, state))
        if "total" not in self._buffers:
            self.register_buffer("total", torch.tensor(1, device=self.codebook.device))

    @property
    def scales(self) -> Tensor:
        """The softmax temperature m_k of each codeword."""
        return nn.functional.softplus(promote_to_float32(self.raw_scales)) + _MIN_SCALE

    def penalty(self) -> Tensor:
        """Compute the codebook penalty, to be added to the loss with a small weight.

        Returns:
            The sum of the squared correlations between codewords.
        """
        return codebook_correlation(self.codebook)

    def extra_repr(self) -> str:
        return f"channels={self.codebook.shape[1]}, codewords={len(self.codebook)}, quadrants={self.quadrants}"

    def _prepare_input(self, x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return `x` with its channel axis last and its padding set to zero, and `mask` as a boolean tensor."""
        channel_count = self.codebook.shape[1]
        axis = self.unit_dim if self.unit_dim is not None else 1 if x.ndim > 3 else -1
        if x.ndim < 3 or x.shape[axis] != channel_count or (self.quadrants and x.ndim != 4):
            expected_input = "a 2-D feature map" if self.quadrants else "a feature map or a sequence"
            raise InputError(
                f"x must be {expected_input} with {channel_count} channels on axis {axis}, got shape {tuple(x.shape)}."
            )
        x = promote_to_float32(x).movedim(axis, -1)
        if mask is None:
            return x, None
        if mask.shape != x.shape[:-1]:
            raise InputError(f"Expected a mask of shape {tuple(x.shape[:-1])}, got {tuple(mask.shape)}.")
        return x.masked_fill(mask[..., None] == 0, 0), mask != 0

    @torch.no_grad()
    def initialize(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Initialize the codewords by k-means on the positions of a batch, and the scales from their distances.

        Under `torch.distributed`, call it on every rank. The result of rank 0 is broadcast to all ranks.

        Args:
            x: A batch of feature maps or sequences.
            mask: A tensor with the shape of `x` without its channel axis, which is zero at padding.
        """
        from sklearn.cluster import KMeans

        x, position_mask = self._prepare_input(x, mask)
        rows = (x.flatten(0, -2) if position_mask is None else x[position_mask]).detach().cpu().double()
        if not len(rows) or not rows.isfinite().all():
            raise InputError("The codebook cannot be initialized from a batch x that is empty or not finite.")
        generator = torch.Generator().manual_seed(0)
        codeword_count = len(self.codebook)
        row_indices = torch.randperm(max(codeword_count, len(rows)), generator=generator)[:_MAX_KMEANS_ROW_COUNT]
        rows = rows[row_indices % len(rows)]  # Rows are repeated if the batch has fewer rows than codewords.
        # The noise keeps the codewords distinct if the batch has fewer distinct rows than codewords.
        rows += (1e-3 * float(rows.std(correction=0)) or 1e-3) * torch.randn(rows.shape, generator=generator)
        kmeans = KMeans(codeword_count, n_init=1, random_state=0).fit(rows.numpy())
        centroids = torch.from_numpy(kmeans.cluster_centers_)
        scale = _INITIAL_SCALE_FRACTION * torch.pdist(centroids).mean().nan_to_num(1.0)
        self.codebook.copy_(centroids.to(self.codebook.dtype))
        self.raw_scales.fill_(float(scale + torch.log(-torch.expm1(-scale))))  # This is the inverse of softplus.
        if distributed.is_available() and distributed.is_initialized():
            for parameter in self.parameters():
                distributed.broadcast(parameter.data, 0)
        self._is_initialized = True

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Pool each sample into a histogram.

        Args:
            x: A batch of feature maps or sequences.
            mask: A tensor with the shape of `x` without its channel axis, which is zero at padding.

        Returns:
            The (batch, `out_features`) histograms. A sample that consists only of padding has a histogram of zeros.
        """
        if self.training and not self._is_initialized:
            self._ensure_initialized(x, mask)
        positions, position_mask = self._prepare_input(x, mask)
        distances = compute_distances(positions.flatten(0, -2), self.codebook.to(positions.dtype))
        assignments = (distances * (-1 / self.scales).to(distances.dtype)).softmax(1).view(*positions.shape[:-1], -1)
        regions: list[tuple[slice, ...]] = [(slice(None),)]
        if self.quadrants:  # The middle row or column of an odd-sized feature map belongs to both halves.
            halves = [[slice(None, (size + 1) // 2), slice(size // 2, None)] for size in assignments.shape[1:3]]
            regions = [(slice(None), row_slice, column_slice) for row_slice in halves[0] for column_slice in halves[1]]
        histograms = [
            _compute_masked_mean(assignments[region], None if position_mask is None else position_mask[region])
            for region in regions
        ]
        return (torch.cat(histograms, 1) * self.total).to(x.dtype)

    @disable_compilation
    def _ensure_initialized(self, x: Tensor, mask: Tensor | None) -> None:
        if torch.equal(self.codebook, self._unset):
            self.initialize(x, mask)
        self._is_initialized = True


def _compute_masked_mean(assignments: Tensor, position_mask: Tensor | None) -> Tensor:
    if position_mask is None:
        return assignments.flatten(1, -2).mean(1)
    weights = position_mask.flatten(1)[..., None]
    return (assignments.flatten(1, -2) * weights).sum(1) / weights.sum(1).clamp_min(1)
