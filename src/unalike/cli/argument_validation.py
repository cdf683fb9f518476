"""Reject invalid names and paths before torch is imported, which takes several seconds.

The registries that define these names import torch, so the names are duplicated here. A test keeps them in sync.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from unalike.errors import InputError, create_unknown_name_error

PENALTY_NAMES = (
    "wld-blocks",
    "wld-logdet",
    "wld-direct",
    "wld-det",
    "decov",
    "ldm",
    "ldm-critics",
    "total-correlation",
    "conditional-total-correlation",
    "ae-covariance",
    "squared-correlation",
    "ebm-spread",
    "vcreg",
    "coding-rate",
)
METHOD_NAMES = ("plain", "dropout", "label-smoothing", "activation-norm", *PENALTY_NAMES)
EXPERIMENT_NAMES = (
    "bound-mnist",
    "diversity-training",
    "diversity-depth",
    "wld-cifar",
    "wld-imagenet",
    "wld-label-noise",
    "wld-transfer",
    "wld-mlps",
    "wld-sensitivity",
    "bag-of-features",
    "autoencoder-tables",
    "autoencoder-p53",
    "autoencoder-compression",
    "autoencoder-denoising",
    "ebm-regression",
    "ebm-age",
    "ebm-generation",
    "ebm-continual",
    "class-bounds",
    "ldm-representation",
    "ldm-backbone",
    "overhead",
)


def validate_names(category: str, names: Iterable[str | None], valid_names: tuple[str, ...]) -> None:
    """Raise `InputError` if any of `names` is not in `valid_names`. None represents an omitted option."""
    for name in names:
        if name is not None and name not in valid_names:
            raise create_unknown_name_error(category, name, valid_names)


def validate_data_paths(data: str | None, *paths: Path | None) -> None:
    """Raise `InputError` if `data` is neither an existing path nor a public dataset, or any of `paths` is missing."""
    from unalike.data.locations import check_paths_exist, is_public_dataset

    with suppress(OSError):  # The reader later reports why a path is inaccessible.
        check_paths_exist(None if data is None or is_public_dataset(data) else Path(data), *paths)


def validate_model_directory(directory: Path) -> None:
    """Raise `InputError` if the saved model's `directory` does not exist."""
    with suppress(OSError):
        if not directory.exists():
            raise InputError(f"There is no saved model in {directory}: the directory does not exist.")
