"""A bounded cache of the teacher's outputs, keyed by batch index."""

import torch
from torch import nn

from unalike.compression.calibration import IndexedBatches
from unalike.compression.evaluation.outputs import OutputReader, OutputRows


class TeacherOutputCache:
    """The output rows of `teacher` on `batches`, computed on demand and retained until they exceed `max_bytes`.

    Attributes:
        computed_bytes: The total size of the outputs computed so far, whether or not they were retained.
    """

    def __init__(
        self, teacher: nn.Module, output_reader: OutputReader, batches: IndexedBatches, max_bytes: int
    ) -> None:
        self.computed_bytes = 0
        self._teacher = teacher
        self._output_reader = output_reader
        self._batches = batches
        self._max_bytes = max_bytes
        self._outputs_by_index: dict[int, list[OutputRows]] = {}

    def get_outputs(self, batch_index: int) -> list[OutputRows]:
        """Return the teacher's rows for each output on the batch at `batch_index`."""
        if batch_index in self._outputs_by_index:
            return self._outputs_by_index[batch_index]
        with torch.no_grad():
            outputs = self._output_reader.compute_rows(self._teacher, self._batches[batch_index])
        self.computed_bytes += sum(output.values.nbytes + output.sample_indices.nbytes for output in outputs)
        if self.computed_bytes <= self._max_bytes:
            self._outputs_by_index[batch_index] = outputs
        return outputs
