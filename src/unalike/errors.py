"""Exception types and helpers for errors that a caller's arguments or files cause."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any

_MAX_LISTED_NAMES = 12


class InputError(ValueError):
    """An argument or a file is invalid. The one-line message names the cause."""


class DivergenceError(InputError):
    """The loss or its gradient became non-finite with the given settings."""


def format_names(names: Iterable[str]) -> str:
    """Return the first 12 `names`, quoted and comma-separated, followed by the count of the remaining ones."""
    quoted_names = [repr(name) for name in names]
    omitted_count = len(quoted_names) - _MAX_LISTED_NAMES
    return ", ".join(quoted_names[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def get_first_line(error: Exception) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def create_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `valid_names`, with the closest matches as suggestions."""
    valid_names = list(valid_names)
    matches = get_close_matches(name, valid_names)
    suggestion = f"Did you mean {format_names(matches)}?" if matches else f"Choose from {format_names(valid_names)}."
    return InputError(f"There is no {category} {name!r}. {suggestion}")


def import_optional_module(name: str, extra: str) -> Any:
    """Import the module `name`, or raise an InputError that names the package `extra` that installs it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(f'This needs {name.split(".")[0]}. Install unalike with the extra "{extra}".') from error
