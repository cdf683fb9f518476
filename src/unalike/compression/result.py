"""The compressed model and its measurements, as plain data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
from torch import nn

from unalike.compression.saving import SaveContext
from unalike.serialization.signatures import InputSignature

_MIN_SPEEDUP = 1.1


class BeforeAfter(NamedTuple):
    """A measurement of the original model (`before`) and of the compressed model (`after`)."""

    before: float
    after: float


@dataclass(repr=False)
class CompressionMeasurements:
    """A compressed model and its measurements. Each `BeforeAfter` has the fields `before` and `after`.

    Attributes:
        model: A new module of the original's class, in eval mode.
        change: The change in the output on the held-out samples. With several outputs, it is the largest change.
        interval: The 95% confidence interval of `change`.
        kind: The type of the output that changed most: a value of `shrink`'s `kind`, "discrete" or "unknown".
        output: The name of that output.
        limit: The value of `max_change`, or None if `flops` was passed.
        unhealed_change: The change before distillation, or None if distillation was not applied.
        flops: The FLOPs for one sample of typical size.
        parameters: The parameter count.
        latency: The median latency for one batch of the data, in seconds.
        timed_samples: The size of that batch.
        latency_quartiles: The lower and upper quartile of the original's latency, then those of the compressed model's.
        speedup_interval: The 95% confidence interval of `speedup`.
        timed_runs: The number of timed runs of each model.
        accuracy: The accuracy on the held-out rows whose label is not -100, or None if there are no class labels. If
            the labels could not be used, `notes` states why.
        score: The values of the `score` function, or None if none was passed.
        samples: The number of samples to which the model was fitted.
        held_out: The number of samples on which it was evaluated.
        measured_samples: The number of samples behind `change` and `interval`. It exceeds `held_out` if the change was
            cross-fitted.
        table: For each prunable layer, the unit type, the width before and after, and the fraction kept.
        curve: The change before distillation by fraction of the FLOPs, measured at each trial and estimated throughout.
        by_class: The top-1 agreement for each class that the original predicted, in ascending order.
        left_alone: The reason why each unprunable layer could not be pruned, keyed by layer name.
        left_alone_costs: For each of those layers, its fraction of the original's FLOPs, its parameter count, whether
            its inputs are prunable so that only its output width is fixed, and the reason.
        notes: Messages on how the data was read.
        stages: For each stage, its status ("applied", "reverted" or "skipped"), the change of the model that it
            produced, and the reason why it was reverted or skipped.
        signature: The names, dtypes and shapes of the inputs, or None if they are not plain tensors.
        is_uniform: Whether the model's Transformers config expresses its widths.
        save_context: The original's architecture and directory, and the samples on which `save` verifies the reload.
        change_definition: Sentences that define `change`, and state the evidence for `kind`.
        metrics: For each output name, its "task" and that task's metrics on the held-out samples, such as
            "top1_agreement", "neighbor_overlap", "rank_correlation" or "perplexity".
    """

    model: nn.Module
    change: float
    interval: tuple[float, float]
    kind: str
    output: str
    limit: float | None
    unhealed_change: float | None
    flops: BeforeAfter
    parameters: BeforeAfter
    latency: BeforeAfter
    timed_samples: int
    accuracy: BeforeAfter | None
    score: BeforeAfter | None
    samples: int
    held_out: int
    table: pd.DataFrame
    curve: pd.DataFrame
    by_class: pd.DataFrame | None
    left_alone: dict[str, str]
    notes: list[str]
    stages: pd.DataFrame
    signature: InputSignature | None = field(default=None, kw_only=True)
    latency_quartiles: tuple[tuple[float, float], tuple[float, float]] = field(kw_only=True)
    speedup_interval: tuple[float, float] = field(kw_only=True)
    timed_runs: int = field(kw_only=True)
    measured_samples: int = field(kw_only=True)
    left_alone_costs: pd.DataFrame = field(kw_only=True)
    is_uniform: bool = field(default=False, kw_only=True)
    save_context: SaveContext = field(init=False)
    change_definition: str = field(default="", kw_only=True)
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict, kw_only=True)

    @property
    def flops_kept(self) -> float:
        """The compressed model's FLOPs as a fraction of the original's."""
        return self.flops.after / self.flops.before

    @property
    def speedup(self) -> float:
        """The original's latency divided by the compressed model's."""
        return self.latency.before / self.latency.after

    @property
    def is_faster(self) -> bool:
        """Whether the speedup is at least 1.1 and its confidence interval is above 1."""
        return self.speedup >= _MIN_SPEEDUP and self.speedup_interval[0] > 1

    @property
    def loss(self) -> float:
        """The quantity that `max_change` limits: the change, or the decrease in the score if one was passed."""
        return self.change if self.score is None else self.score.before - self.score.after
