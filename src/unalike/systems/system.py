"""Define `System`, the base class of a model that carries its own training objective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from unalike.systems.inputs import add_batch_axis, create_tensor_sources, select_columns
from unalike.systems.validation import translate_shape_errors
from unalike.training.supervised import iter_batches


class System(nn.Module):
    """A module with a `loss` method, which `fit` or a custom training loop minimizes.

    Attributes:
        layer: The name of the layer whose features a penalty acts on, in the form that `attach` and `capture` accept.
        column_names: The columns of the DataFrame that was passed to `fit`. Later DataFrames are read by these names.
        row_shape: The shape of one training row, which distinguishes a single row from a batch.
    """

    layer: str | None = "encoder"
    column_names: list[str] | None = None
    row_shape: tuple[int, ...] | None = None

    def loss(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """Compute the training objective on one batch.

        Args:
            x: The inputs.
            y: The targets, or None if the system is unsupervised.

        Returns:
            The scalar loss.
        """
        raise NotImplementedError

    def check(self, x: Tensor, y: Tensor | None) -> None:
        """Raise `InputError` if the system cannot train on the data. `fit` calls this once before training.

        Args:
            x: The first two input rows.
            y: The targets of all rows, or None.
        """

    def each(self, function: Callable[..., Tensor], x: Any, y: Any = None, *, batch_size: int = 256) -> Tensor:
        """Apply `function` to the data in batches, in eval mode and without gradients.

        Args:
            function: Maps a batch of inputs, followed by its targets if `y` is passed, to one result per row.
            x: An array, tensor or DataFrame of input rows, or a single row.
            y: The targets, or None.
            batch_size: The number of rows per call of `function`.

        Returns:
            The concatenated results, on the CPU.
        """
        if self._is_single_row(x) and y is not None and np.ndim(y) == 0:
            y = add_batch_axis(y)
        sources = create_tensor_sources(self, self._prepare_inputs(x), y)
        batch_iterators = [iter_batches(source, np.arange(len(source)), self, batch_size) for source in sources]
        with use_eval_mode(self), translate_shape_errors(sources[0].row_shape):
            return torch.cat([function(*batch).cpu() for batch in zip(*batch_iterators, strict=True)])

    def _is_single_row(self, x: Any) -> bool:
        if isinstance(x, pd.Series) and self.column_names is not None:
            return len(self.column_names) > 1 or self.column_names[0] in map(str, x.index)
        return not isinstance(x, pd.DataFrame) and tuple(np.shape(x)) == self.row_shape

    def _prepare_inputs(self, x: Any) -> Any:
        """Return `x` as a batch, with a DataFrame's columns in the order of `column_names`."""
        return select_columns(add_batch_axis(x) if self._is_single_row(x) else x, self.column_names)

    # `column_names` and `row_shape` are stored in the state dict's metadata, so that its keys are only the tensors.
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        metadata["inputs"] = self.column_names, self.row_shape

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)
        self.column_names, self.row_shape = local_metadata.get("inputs", (self.column_names, self.row_shape))


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode and disable gradients inside the block, then restore each submodule's mode."""
    training_flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, was_training in training_flags:
            module.training = was_training
