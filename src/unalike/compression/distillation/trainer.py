"""Training of a student on the teacher's outputs for the unlabelled calibration data."""

from itertools import count
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.compression.calibration import count_samples
from unalike.compression.config import DistillationConfig
from unalike.compression.evaluation.teacher_cache import TeacherOutputCache
from unalike.compression.memory import release_freed_memory
from unalike.compression.model_copies import copy_with_shared_parameters
from unalike.compression.pipeline import CompressionState
from unalike.tracing.linear_layers import get_weight_matrix
from unalike.training.loop import train_model
from unalike.training.schedule import Schedule


class _EvalModeWrapper(nn.Module):
    """Keeps `model` in eval mode during training, which disables dropout and freezes batch norm statistics."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def train(self, mode: bool = True) -> Self:
        return self


def distill_model(state: CompressionState, config: DistillationConfig, epoch_count: int) -> nn.Module:
    """Return a copy of `state.student` whose `trainable_layers` have been distilled for `epoch_count` epochs."""
    student = copy_with_shared_parameters(state.student)
    layers = [student.get_submodule(name) for name in state.trainable_layers]
    for parameter in (parameter for layer in layers for parameter in layer.parameters()):
        parameter.data = parameter.data.clone()
        parameter.requires_grad_()
    batches, output_reader = state.splits.train, state.evaluator.output_reader
    teacher_cache = TeacherOutputCache(state.teacher, output_reader, batches, state.limits.teacher_cache_bytes)
    column_statistics = state.evaluator.column_statistics
    mean_batch_size = count_samples(batches.values()) / len(batches)
    step_indices = count()

    def compute_loss(batch_indices: Array) -> Tensor:
        state.report_progress("Distilling", next(step_indices), epoch_count * len(batches))
        release_freed_memory()
        batch_index = int(batch_indices[0])
        batch = batches[batch_index]
        teacher_outputs = teacher_cache.get_outputs(batch_index)
        student_outputs = output_reader.compute_rows(student, batch)
        losses = []
        for index, (spec, statistics) in enumerate(zip(output_reader.specs, column_statistics, strict=True)):
            teacher_rows, student_rows = teacher_outputs[index].values, student_outputs[index].values
            temperature = config.temperature if student_rows.shape[1] <= config.max_softened_class_count else 1.0
            losses.append(spec.compute_loss(teacher_rows, student_rows, statistics, temperature))
        return torch.stack(losses).sum() * batch.size / mean_batch_size

    weight_scale = float(
        np.median([float(get_weight_matrix(layer).float().square().mean().sqrt()) for layer in layers])
    )
    # The loop's "rows" are batch indices, so its batch size of 1 means one calibration batch per step.
    schedule = Schedule(epoch_count, 1, config.relative_learning_rate * weight_scale, weight_decay=0.0)
    with torch.enable_grad():
        train_model(_EvalModeWrapper(student), compute_loss, np.array(list(batches)), schedule, state.seed)
    student.zero_grad()
    return student.requires_grad_(False)
