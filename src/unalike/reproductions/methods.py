"""Describe a job's networks, penalties and schedules with values whose repr identifies a run."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from unalike.penalties.registry import resolve_penalty
from unalike.systems import Schedule

#: The name of the method that trains without a penalty. Method names are keys in results.json.
BASELINE_METHOD = "plain"
#: The name of the method `ATTACHED_LOGDET`.
ATTACH_METHOD = "`attach`, logdet"


class Factory(partial[Any]):
    """A `functools.partial` whose repr contains no memory address, so that it identifies a run across processes."""

    def __get__(self, instance: Any, owner: Any = None) -> "Factory":
        """Return this factory unbound, because Python 3.14 binds a `partial` class attribute as a method."""
        return self

    def __repr__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.keywords.items())]
        return f"{self.func.__name__}({', '.join(arguments)})"


@dataclass(frozen=True)
class Method:
    """A regularization method.

    Args:
        penalty: Creates the penalty, or None for no penalty.
        weight: The weight of the penalty in the loss. If it is None, the penalty is applied through `attach`.
        label_smoothing: The label smoothing of a classifier, which serves as a control.
    """

    penalty: Factory | None = None
    weight: float | None = None
    label_smoothing: float = 0.0

    def __str__(self) -> str:
        if self.label_smoothing:
            return f"label smoothing of {self.label_smoothing:g}"
        if self.weight in (None, 1):
            return str(self.penalty or "no penalty")
        return f"{self.weight:g} x {self.penalty}"


NO_PENALTY = Method()
#: WLD-Reg's logdet through `attach`, which has no weight to tune. The experiments run it beside the papers' methods.
ATTACHED_LOGDET = Method(Factory(resolve_penalty, "wld-logdet"))


def create_adam_schedule(
    *, epochs: int, batch_size: int, learning_rate: float, use_cosine_decay: bool = False
) -> Schedule:
    """Return a schedule for Adam without weight decay. The learning rate is constant unless `use_cosine_decay`."""
    drops = None if use_cosine_decay else ()
    return Schedule(epochs, batch_size, learning_rate, weight_decay=0.0, optimizer="adam", drops=drops)
