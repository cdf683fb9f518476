"""Penalty modules for a layer's weights, whose value on `layer.weight` is added to the loss."""

from unalike import functional
from unalike.penalties.penalty import Penalty


class WeightPenalty(Penalty):
    """A penalty on a tensor whose first axis indexes units or codewords. `attach` does not accept weight penalties."""


class CodebookCorrelation(WeightPenalty):
    """The sum of the squared correlations between codewords. See `functional.codebook_correlation`.

    Args:
        eps: The value added to each centered codeword's squared norm, which keeps a constant codeword finite.
        as_printed: Whether to omit `eps`, as the paper does.
    """

    def __init__(self, eps: float = 1e-6, as_printed: bool = False) -> None:
        super().__init__(functional.codebook_correlation, eps=eps, as_printed=as_printed)


class WeightCosine(WeightPenalty):
    """The negative sum of the cosine distances between weight vectors (Yu et al.). See `functional.weight_cosine`."""

    def __init__(self) -> None:
        super().__init__(functional.weight_cosine)


class WeightAngles(WeightPenalty):
    """The mutual angular regularizer (Xie et al.). See `functional.weight_angles`."""

    def __init__(self) -> None:
        super().__init__(functional.weight_angles)


class OrthoReg(WeightPenalty):
    """The locally constrained decorrelation of weight vectors (Rodriguez et al.). See `functional.orthoreg`.

    Args:
        sharpness: The slope inside the softplus. Larger values penalize only nearly parallel weight vectors.
    """

    def __init__(self, sharpness: float = 10.0) -> None:
        super().__init__(functional.orthoreg, sharpness=sharpness)


class WeightRedundancy(WeightPenalty):
    """The thresholded squared cosines between weight vectors (Ayinde et al.). See `functional.weight_redundancy`.

    Args:
        threshold: The absolute cosine similarity above which a pair is penalized, from 0 to 1.
    """

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__(functional.weight_redundancy, threshold=threshold)
