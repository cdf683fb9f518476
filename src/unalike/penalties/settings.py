"""Validation of the settings of the built-in penalty modules."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, get_args

from unalike.errors import InputError, create_unknown_name_error
from unalike.functional.validation import validate_fraction, validate_positive
from unalike.functional.wld import Reduction, Variant


def _validate_integer(name: str, value: Any, minimum: int = 0) -> None:
    if not (isinstance(value, Integral) and int(value) >= minimum):
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}.")


def _validate_widths(name: str, value: Any) -> None:
    if not (isinstance(value, Sequence) and value):
        raise InputError(
            f"{name} must contain at least one width, because a linear critic cannot detect shuffling, got {value!r}."
        )
    for width in value:
        _validate_integer(f"Each width in {name}", width, minimum=1)


def _validate_boolean(name: str, value: Any) -> None:
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, got {value!r}.")


def _validate_choice(choices: tuple[str, ...], name: str, value: Any) -> None:
    if value not in choices:
        raise create_unknown_name_error(name, str(value), choices)


_WEIGHT_NAMES = ["conditional_weight", "covariance_weight", "diversity_weight", "norm_weight", "variance_weight"]
_VALIDATORS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(["distortion", "gamma", "learning_rate", "sharpness"], validate_positive),
    **dict.fromkeys(["eps", *_WEIGHT_NAMES], partial(validate_positive, allow_zero=True)),
    **dict.fromkeys(["shrinkage", "threshold"], validate_fraction),
    **dict.fromkeys(["memory", "seed"], _validate_integer),
    "classes": partial(_validate_integer, minimum=1),
    "hidden": _validate_widths,
    "as_printed": _validate_boolean,
    "reduction": partial(_validate_choice, get_args(Reduction)),
    "variant": partial(_validate_choice, get_args(Variant)),
}


def validate_setting(name: str, value: Any) -> None:
    """Raise InputError unless `name` is a known setting and `value` is valid for it."""
    if name not in _VALIDATORS:
        raise create_unknown_name_error("setting", name, _VALIDATORS)
    try:
        _VALIDATORS[name](name, value)
    except TypeError:
        raise InputError(f"{name} must be a number, got {value!r}.") from None
