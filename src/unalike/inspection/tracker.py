"""Track a model's inspection metrics during training."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from torch import nn

from unalike.batching.batch import ForwardFunction
from unalike.batching.iteration import LabelFunction
from unalike.errors import InputError
from unalike.inspection.api import inspect
from unalike.inspection.figures import plot_history
from unalike.inspection.report import Inspection
from unalike.tracing.hook_points import LayerSelection

_DEFAULT_PLOT_COLUMNS = ("effective_rank", "dead_units", "correlation")


class Tracker:
    """A recorder that runs `inspect` on the same data at several training steps, without the pruning estimate.

    Args:
        model: The module to inspect.
        data: The model's inputs, as in `inspect`. It must be iterable more than once.
        layers: Modules, layer names or glob patterns. The default is the selection of `inspect`.
        forward: A function `forward(model, batch)` that runs the model, if its signature is ambiguous.
        labels: A function `labels(batch)` that returns a batch's labels.
        batch_size: The batch size for data that is not batched yet.
        positions: The number of rows sampled from each feature map or sequence.
        max_rows: The number of rows kept per layer for the metrics that cannot be computed in a streaming pass.
        tau: The fraction of rows whose spread reaches `theta_sq`.
        duplicate_above: The absolute correlation above which two units are duplicates.
        unit_dim: The unit axis, as in `attach`.
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        layers: LayerSelection | None = None,
        *,
        forward: ForwardFunction | None = None,
        labels: LabelFunction | None = None,
        batch_size: int = 64,
        positions: int = 16,
        max_rows: int = 2048,
        tau: float = 0.95,
        duplicate_above: float = 0.999,
        unit_dim: int | None = None,
    ) -> None:
        if isinstance(data, Iterator):
            raise InputError("data is an iterator, which can be read only once. Pass a list of its batches.")
        self._inspect_model = partial(
            inspect,
            model,
            data,
            layers,
            estimate=False,
            forward=forward,
            labels=labels,
            batch_size=batch_size,
            positions=positions,
            max_rows=max_rows,
            tau=tau,
            duplicate_above=duplicate_above,
            unit_dim=unit_dim,
        )
        self._tables_by_step: dict[float, pd.DataFrame] = {}

    def record(self, step: float | None = None) -> Inspection:
        """Inspect the model in its current state, and store the metrics table.

        Args:
            step: The training step or epoch. The default is the largest recorded step plus 1, starting at 0.

        Returns:
            The full inspection, of which the tracker keeps only `table`.
        """
        inspection = self._inspect_model()
        self._tables_by_step[max(self._tables_by_step, default=-1) + 1 if step is None else step] = inspection.table
        return inspection

    @property
    def table(self) -> pd.DataFrame:
        """The recorded metrics, indexed by step and layer."""
        if not self._tables_by_step:
            raise InputError("The tracker has no records. Call record() first.")
        return pd.concat(self._tables_by_step, names=["step"])

    def plot(self, *columns: str) -> Figure:
        """Return a figure of metrics over the recorded steps, with one panel per column and one line per layer.

        Args:
            *columns: Columns of `table`. The default is "effective_rank", "dead_units" and "correlation".
        """
        return plot_history(self.table, list(columns or _DEFAULT_PLOT_COLUMNS))
