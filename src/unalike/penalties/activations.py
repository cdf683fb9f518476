"""Penalty modules for a layer's activations, each of which wraps a formula in `unalike.functional`."""

from unalike import functional
from unalike.functional.wld import Reduction, Variant
from unalike.penalties.penalty import Penalty


class WLDDirect(Penalty):
    """The sum of the pairwise similarities between units. See `functional.wld_direct`.

    Args:
        gamma: The inverse squared bandwidth of the RBF kernel.
    """

    takes_mask = True

    def __init__(self, gamma: float = 10.0) -> None:
        super().__init__(functional.wld_direct, gamma=gamma)


class WLDLogDet(Penalty):
    """The negative log-determinant of the units' similarity matrix. See `functional.wld_logdet`.

    Args:
        gamma: The inverse squared bandwidth of the RBF kernel.
        eps: The value added to the diagonal, which keeps the penalty finite with dead or duplicate units.
    """

    takes_mask = True

    def __init__(self, gamma: float = 10.0, eps: float = 1e-3) -> None:
        super().__init__(functional.wld_logdet, gamma=gamma, eps=eps)


class WLDBlocks(Penalty):
    """The negative log-determinant within blocks of 16 similar units, in linear time. See `functional.wld_blocks`.

    Args:
        gamma: The inverse squared bandwidth of the Cauchy kernel.
    """

    takes_mask = True

    def __init__(self, gamma: float = 1.0) -> None:
        super().__init__(functional.wld_blocks, gamma=gamma)


class WLDDet(Penalty):
    """The negative M-th root of the determinant of the M x M similarity matrix. See `functional.wld_det`.

    Args:
        gamma: The inverse squared bandwidth of the RBF kernel.
        eps: The value added to the diagonal, which keeps the determinant positive.
        as_printed: Whether to use the paper's -det(S), which underflows beyond a few dozen units.
    """

    def __init__(self, gamma: float = 10.0, eps: float = 1e-3, as_printed: bool = False) -> None:
        super().__init__(functional.wld_det, gamma=gamma, eps=eps, as_printed=as_printed)


class WLDLoss(Penalty):
    """The weighted sum of WLD-Reg's similarity term and norm term, for use with `capture`. See `functional.wld_loss`.

    Args:
        variant: The similarity term: "direct", "det" or "logdet".
        diversity_weight: The weight of the similarity term.
        norm_weight: The weight of the squared activation norm.
        gamma: The inverse squared bandwidth of the RBF kernel.
        eps: The value added to the diagonal of the similarity matrix.
        reduction: The reduction of the norm term over samples: "mean", or "sum" as in the paper.
        as_printed: Whether the "det" variant uses the paper's -det(S).
    """

    def __init__(
        self,
        variant: Variant = "logdet",
        *,
        diversity_weight: float = 1e-3,
        norm_weight: float = 1e-3,
        gamma: float = 10.0,
        eps: float = 1e-3,
        reduction: Reduction = "mean",
        as_printed: bool = False,
    ) -> None:
        super().__init__(
            functional.wld_loss,
            variant=variant,
            diversity_weight=diversity_weight,
            norm_weight=norm_weight,
            gamma=gamma,
            eps=eps,
            reduction=reduction,
            as_printed=as_printed,
        )


class DeCov(Penalty):
    """Half the sum of the squared covariances between units. See `functional.decov`."""

    def __init__(self) -> None:
        super().__init__(functional.decov)


class AECovariance(Penalty):
    """The sum of the squared covariances between the units of an autoencoder's code. See `functional.ae_covariance`.

    Args:
        as_printed: Whether to sum the covariances without squaring them, as the paper does. That sum is unbounded.
    """

    def __init__(self, as_printed: bool = False) -> None:
        super().__init__(functional.ae_covariance, as_printed=as_printed)


class SquaredCorrelation(Penalty):
    """The sum of the squared correlations between units. See `functional.squared_correlation`.

    Args:
        eps: The value added to each variance.
    """

    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__(functional.squared_correlation, eps=eps)


class EBMSpread(Penalty):
    """The negative spread of each sample's features across units. See `functional.ebm_spread`.

    Args:
        as_printed: Whether to use the paper's unbounded sum of squared differences.
        reduction: The reduction of the paper's form: "sum" or "mean". It applies only if `as_printed` is True.
    """

    def __init__(self, as_printed: bool = False, reduction: Reduction = "sum") -> None:
        super().__init__(functional.ebm_spread, as_printed=as_printed, reduction=reduction)


class VCReg(Penalty):
    """A hinge loss on each unit's standard deviation, plus the squared covariances. See `functional.vcreg`.

    Args:
        variance_weight: The weight of the hinge term.
        covariance_weight: The weight of the covariance term.
    """

    def __init__(self, variance_weight: float = 1.0, covariance_weight: float = 0.04) -> None:
        super().__init__(functional.vcreg, variance_weight=variance_weight, covariance_weight=covariance_weight)


class CodingRate(Penalty):
    """The negative coding rate of the normalized rows. See `functional.coding_rate`.

    Args:
        distortion: The squared quantization error at which the rate is computed.
    """

    def __init__(self, distortion: float = 0.5) -> None:
        super().__init__(functional.coding_rate, distortion=distortion)


class TotalCorrelation(Penalty):
    """The Gaussian total correlation of the units. See `functional.total_correlation`.

    Args:
        shrinkage: The weight of the identity matrix in the shrunk correlation matrix, from 0 to 1.
    """

    def __init__(self, shrinkage: float = 0.1) -> None:
        super().__init__(functional.total_correlation, shrinkage=shrinkage)


class ConditionalTotalCorrelation(Penalty):
    """The Gaussian total correlation within classes. See `functional.conditional_total_correlation`.

    Args:
        shrinkage: The weight of the identity matrix in the shrunk correlation matrix, from 0 to 1.
    """

    needs_labels = True

    def __init__(self, shrinkage: float = 0.1) -> None:
        super().__init__(functional.conditional_total_correlation, shrinkage=shrinkage)


class LDM(Penalty):
    """The Gaussian estimator of the label-based disentanglement measure. See `functional.ldm`.

    Args:
        shrinkage: The weight of the identity matrix in each shrunk correlation matrix, from 0 to 1.
    """

    needs_labels = True

    def __init__(self, shrinkage: float = 0.1) -> None:
        super().__init__(functional.ldm, shrinkage=shrinkage)
