"""The base class of the penalty modules."""

from collections.abc import Callable
from difflib import get_close_matches
from numbers import Real
from typing import Any, ClassVar

from torch import Tensor, nn

from unalike.errors import InputError, create_unknown_name_error
from unalike.penalties.settings import validate_setting


class Penalty(nn.Module):
    """A module that applies a formula with fixed settings to (samples, units) features, and returns a scalar loss.

    Each setting is also an attribute. An assignment is validated immediately and takes effect at the next call.

    Args:
        formula: The function that computes the penalty from the features, any labels and the settings.
        **settings: The keyword arguments of `formula`.

    Attributes:
        needs_labels: Whether the penalty must be called as `penalty(h, labels)`.
        takes_mask: Whether the penalty accepts `mask=`, which selects the rows to use.
    """

    needs_labels: ClassVar[bool] = False
    takes_mask: ClassVar[bool] = False

    def __init__(self, formula: Callable[..., Tensor], **settings: Any) -> None:
        super().__init__()
        self.formula = formula
        self.settings = settings
        for name, value in settings.items():
            self._validate_setting(name, value)

    def _validate_setting(self, name: str, value: Any) -> None:
        # A user-defined formula may use the same setting name with another range of values.
        if getattr(self.formula, "__module__", "").startswith("unalike."):
            validate_setting(name, value)

    def __getattr__(self, name: str) -> Any:
        settings = self.__dict__.get("settings", {})
        return settings[name] if name in settings else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("settings", {}):
            self._validate_setting(name, value)
            self.settings[name] = value
            return
        # User-defined subclasses may add any attribute, and libraries set boolean and string attributes on modules.
        is_built_in = type(self).__module__.startswith("unalike.")
        if is_built_in and "settings" in self.__dict__ and not (name.startswith("_") or hasattr(self, name)):
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if is_number and not self.settings:
                raise InputError(f"{type(self).__name__} has no settings, so assigning {name!r} would have no effect.")
            if is_number or get_close_matches(name, self.settings, cutoff=0.8):
                raise create_unknown_name_error(f"{type(self).__name__} setting", name, self.settings)
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.settings]

    def forward(self, h: Tensor, labels: Tensor | None = None, *, mask: Tensor | None = None) -> Tensor:
        """Compute the penalty.

        Args:
            h: The (samples, units) features.
            labels: The class index of each sample. It is required if `needs_labels` is True.
            mask: A tensor that is non-zero for the rows to use. It is accepted only if `takes_mask` is True.

        Returns:
            The scalar to minimize.
        """
        if labels is None and self.needs_labels:
            raise InputError(f"{type(self).__name__} needs labels. Call it as penalty(h, labels).")
        inputs = [h] if labels is None else [h, labels]
        return self.formula(*inputs, **self.settings, **({} if mask is None else {"mask": mask}))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
