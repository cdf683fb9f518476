"""The metric names, in a separate module so that the CLI can validate one before it imports any numerical library."""

from unalike.errors import create_unknown_name_error

METRIC_NAMES = ("accuracy", "balanced-accuracy", "auc", "r2")


def normalize_metric_name(name: str) -> str:
    """Return the entry of `METRIC_NAMES` for `name`, which may use scikit-learn's spelling, such as "roc_auc"."""
    name = name.lower().replace("_", "-").removeprefix("roc-")
    if name not in METRIC_NAMES:
        raise create_unknown_name_error("metric", name, METRIC_NAMES)
    return name
