"""The hyperparameter grids of the baseline and of the alternative methods, and unalike's default method."""

from dataclasses import dataclass

from unalike import functional, penalties
from unalike.penalties.registry import resolve_penalty
from unalike.reproductions.methods import Factory


@dataclass(frozen=True)
class Method:
    """A regularization method. `penalty` is a loss term if `weight` is set, and is passed to `attach` otherwise."""

    dropout: float = 0.0
    smoothing: float = 0.0
    penalty: Factory | None = None
    weight: float | None = None


def create_norm_penalty():
    return lambda h: functional.activation_norm(h, "mean")


def create_lightly_loss(name, **options):
    import lightly.loss

    loss = getattr(lightly.loss, name)(**options)
    return lambda h: loss(h.float())


def _create_weight_grid(penalty, *weights):
    return [Method(penalty=penalty, weight=weight) for weight in weights]


#: Each entry has a multiplier of the task's learning rate and AdamW's weight decay.
BASELINE_GRID = [(factor, decay) for factor in (1 / 3, 1.0, 3.0) for decay in (0.01, 0.3, 3.0)]
THIRD_PARTY_METHODS = {
    "dropout": [Method(dropout=rate) for rate in (0.1, 0.3, 0.5, 0.7)],
    "label smoothing": [Method(smoothing=rate) for rate in (0.03, 0.1, 0.3, 0.6)],
    "DeCov": _create_weight_grid(Factory(penalties.DeCov), 1e-5, 1e-4, 1e-3, 1e-2),
    "VCReg": _create_weight_grid(Factory(penalties.VCReg), 0.03, 0.15, 0.8, 4.0),
    "coding rate": _create_weight_grid(Factory(penalties.CodingRate), 3e-4, 2e-3, 1e-2, 5e-2),
    "KoLeo": _create_weight_grid(Factory(create_lightly_loss, "KoLeoLoss"), 0.02, 0.1, 0.5, 2.5),
    "SIGReg": _create_weight_grid(Factory(create_lightly_loss, "SIGReg", num_vectors=128), 1e-3, 5e-3, 0.025, 0.12),
}
PAPER_METHODS = {
    "norm term": _create_weight_grid(Factory(create_norm_penalty), 1e-4, 1e-3, 1e-2, 1e-1),
    "WLD-Reg": [
        Method(
            penalty=Factory(penalties.WLDLoss, diversity_weight=weight, norm_weight=weight, reduction="mean"),
            weight=1.0,
        )
        for weight in (1e-4, 1e-3, 1e-2, 1e-1)
    ],
    "LDM": _create_weight_grid(Factory(penalties.LDM), 3e-4, 3e-3, 0.03, 0.3),
}
DEFAULT_LABEL, LOGDET_LABEL = "`attach`", "`attach`, logdet"
ALTERNATIVES = {
    LOGDET_LABEL: [Method(penalty=Factory(resolve_penalty, "wld-logdet"))],
    **THIRD_PARTY_METHODS,
    **PAPER_METHODS,
}
DEFAULT_METHOD = Method(penalty=Factory(resolve_penalty, None))
