"""The result type of the generalization bounds, and validation of their arguments."""

from dataclasses import dataclass

from unalike.errors import InputError
from unalike.functional.validation import validate_positive


@dataclass(frozen=True)
class Bound:
    """An upper bound and its additive terms. `float(bound)` returns its value.

    Attributes:
        name: The name of the theorem or equation.
        of: The bounded quantity, such as "excess risk".
        terms: The additive terms by name. Their sum is `value`.
        trivial: The value at or above which the bound is vacuous.
        without_diversity: The value for units with zero diversity, or None if the bound does not depend on diversity.
        constants: The constants from which the terms were computed, by name.
        note: A caveat on interpreting the bound, which `str(bound)` includes.
    """

    name: str
    of: str
    terms: dict[str, float]
    trivial: float
    without_diversity: float | None = None
    constants: dict[str, float] | None = None
    note: str = ""

    @property
    def value(self) -> float:
        """The sum of `terms`."""
        return sum(self.terms.values())

    @property
    def vacuous(self) -> bool:
        """Whether `value` is not below `trivial`."""
        return not self.value < self.trivial

    @property
    def diversity_gain(self) -> float:
        """The amount by which diversity lowers the bound, `without_diversity` - `value`."""
        return 0.0 if self.without_diversity is None else self.without_diversity - self.value

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.of} <= {self.value:.6g}"]
        lines += [f"  {name}: {value:.6g}" for name, value in self.terms.items()]
        if self.without_diversity is not None:
            lines.append(
                f"  Without diversity, the bound is {self.without_diversity:.6g}. "
                f"Diversity changes it by {-self.diversity_gain:+.3g}."
            )
        lines.append(f"  {'Vacuous' if self.vacuous else 'Not vacuous'}: the trivial value is {self.trivial:.6g}.")
        return "\n".join([*lines, f"  {self.note}"] if self.note else lines)


def validate_counts(**counts: int) -> None:
    """Raise an InputError that names the first keyword argument that is not a positive integer."""
    for name, count in counts.items():
        if not (count >= 1 and count % 1 == 0):
            raise InputError(f"{name} must be a positive integer, got {count!r}.")


def validate_non_negative(**values: float) -> None:
    """Raise an InputError that names the first keyword argument that is negative or non-finite."""
    for name, value in values.items():
        validate_positive(name, value, allow_zero=True)


def validate_delta(delta: float) -> None:
    """Raise an InputError unless the failure probability `delta` is strictly between 0 and 1."""
    if not 0 < delta < 1:
        raise InputError(f"delta must be between 0 and 1, got {delta!r}.")
