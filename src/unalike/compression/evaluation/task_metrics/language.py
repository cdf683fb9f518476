"""Perplexity, token agreement and sample generations for language models."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unalike.batching.batch import Batch
from unalike.batching.nested import map_arrays
from unalike.compression.evaluation.outputs import OutputRows
from unalike.compression.evaluation.task_metrics.accumulator import (
    MetricContext,
    OutputMetrics,
    align_with_rows,
    create_before_after,
)
from unalike.compression.evaluation.task_metrics.classification import PositionAccumulator, build_agreement_table
from unalike.compression.evaluation.task_metrics.generation import (
    find_token_ids,
    generate_samples,
    get_token_mask,
    select_first_samples,
)
from unalike.compression.evaluation.task_metrics.names import make_names_unique
from unalike.errors import get_first_line
from unalike.labels import IGNORE_INDEX

# The exponential of a larger cross-entropy overflows a float.
_MAX_CROSS_ENTROPY = 700.0


def _is_causal(context: MetricContext, batch: Batch) -> bool:
    """Return whether the teacher's prediction at the first position is independent of the later tokens."""
    if hasattr(context.teacher, "can_generate"):
        teacher: Any = context.teacher
        return bool(teacher.can_generate())
    batch = select_first_samples(batch, 1)
    if (token_ids := find_token_ids(batch)) is None:
        return False
    changed_ids = token_ids.clone()
    later_ids = changed_ids[1:] if batch.time_first else changed_ids[:, 1:]
    later_ids.copy_(later_ids == 0)
    args, kwargs = map_arrays(lambda _, x: changed_ids if x is token_ids else x, (batch.args, batch.kwargs))
    expected, actual = (
        context.compute_rows(context.teacher, inputs)[0] for inputs in (batch, replace(batch, args=args, kwargs=kwargs))
    )
    return torch.allclose(actual, expected, rtol=1e-4, atol=1e-5)


def _get_targets(batch: Batch, is_causal: bool, row_count: int) -> Tensor | None:
    """Return the token that each row predicts, or `IGNORE_INDEX`. Return None if the targets are unknown."""
    token_ids, labels = find_token_ids(batch), batch.labels
    if token_ids is None:
        return None
    targets = token_ids.cpu().long()
    if labels is not None and labels.shape == targets.shape and not labels.is_floating_point():
        # Transformers passes a causal model's inputs as its labels. All other labels are already the targets.
        is_unshifted = is_causal and bool(((labels == targets) | (labels == IGNORE_INDEX)).all())
        if not is_unshifted:
            return align_with_rows(labels.long(), batch, row_count)
        targets = labels.long()
    if not is_causal:
        return None
    position_axis = int(not batch.time_first)
    mask = get_token_mask(batch, token_ids).cpu().movedim(1, position_axis)
    targets = targets.masked_fill(~mask, IGNORE_INDEX).roll(-1, position_axis).masked_fill(~mask, IGNORE_INDEX)
    targets.select(position_axis, -1).fill_(IGNORE_INDEX)
    return align_with_rows(targets, batch, row_count)


class LanguageModelAccumulator(PositionAccumulator):
    """The top-1 agreement on tokens, both models' perplexity, and the greedy generations of a causal model."""

    def __init__(self, context: MetricContext) -> None:
        super().__init__(context)
        self._is_causal = False
        self._prompt_batch: Batch | None = None
        self._cross_entropy_sums = [0.0, 0.0]
        self._target_count = 0

    def add_batch(self, batch: Batch, teacher_rows: OutputRows, student_values: Tensor) -> None:
        super().add_batch(batch, teacher_rows, student_values)
        if self._prompt_batch is None:
            self._is_causal = _is_causal(self.context, batch)
        if self._prompt_batch is None or batch.size > self._prompt_batch.size:
            self._prompt_batch = batch
        targets = _get_targets(batch, self._is_causal, len(student_values))
        if targets is None:
            return
        targets = targets.masked_fill((targets < 0) | (targets >= student_values.shape[1]), IGNORE_INDEX)
        for index, logits in enumerate((teacher_rows.values, student_values)):
            cross_entropy = functional.cross_entropy(logits, targets.to(logits.device), reduction="sum")
            self._cross_entropy_sums[index] += float(cross_entropy)
        self._target_count += int((targets != IGNORE_INDEX).sum())

    def compute_metrics(self) -> OutputMetrics:
        metrics, names = super().compute_metrics(), self.context.names
        table = build_agreement_table(*torch.cat(self.predictions, 1))
        if names.find_tokenizer() is not None:
            token_ids = table.index.tolist()
            tokens = make_names_unique([names.decode_tokens([token_id]) for token_id in token_ids], token_ids)
            table = table.rename(index=dict(zip(token_ids, tokens, strict=True)))
        metrics.by_class = table
        if self._target_count:
            metrics.values["perplexity"] = create_before_after(
                *(math.exp(min(_MAX_CROSS_ENTROPY, total / self._target_count)) for total in self._cross_entropy_sums)
            )
        else:
            metrics.notes.append("Perplexity was not computed, because the data has no target tokens. Pass labels.")
        if self._is_causal and self._prompt_batch is not None:
            try:
                metrics.values |= generate_samples(self.context, self._prompt_batch)
            except Exception as error:  # Generation runs the model's own code, and must not discard the result.
                metrics.notes.append(f"No sample was generated: {get_first_line(error)}")
        return metrics
