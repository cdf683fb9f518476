"""A batched forward pass for a stack of built-in MLPs, for which `torch.vmap` is 30 to 50% slower."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.data.preprocessing import MatrixInputs
from unalike.devices import cast_like
from unalike.models.networks import DEFAULT_HIDDEN_WIDTHS, Perceptron
from unalike.penalties.registry import resolve_penalty
from unalike.regularization.gradient_regularizer import DEFAULT_MAX_ROWS, GradientRegularizer
from unalike.training.stack import ModelStack
from unalike.training.supervised_run import SupervisedRun

# Beyond this many multiplications per step, a larger stack is no faster and worsens the load balance between workers.
_TARGET_MULTIPLICATION_COUNT = 3e7
_MAX_STACK_SIZE = 8


def is_stackable_perceptron(run: SupervisedRun) -> bool:
    """Return whether `StackedPerceptronLoss` supports `run`."""
    # A user's factory may return a modified `Perceptron`. Its head is then a `Sequential` that includes a dropout.
    is_built_in = type(run.model) is Perceptron and type(run.model.head) is nn.Linear
    return is_built_in and isinstance(run.inputs, MatrixInputs) and run.layer in (None, "body")


def choose_stack_size(column_count: int, batch_size: int) -> int:
    """Return the number of default MLPs to train in one stack."""
    multiplication_count = batch_size * DEFAULT_HIDDEN_WIDTHS[0] * (column_count + DEFAULT_HIDDEN_WIDTHS[1])
    return int(np.clip(round(_TARGET_MULTIPLICATION_COUNT / multiplication_count), 1, _MAX_STACK_SIZE))


def _create_gradient_regularizer(run: SupervisedRun) -> GradientRegularizer:
    penalty = resolve_penalty(run.regularizers.penalty)
    return GradientRegularizer(penalty, run.regularizers.strength, DEFAULT_MAX_ROWS, sync=False)


class StackedPerceptronLoss:
    """A loss function that maps one batch of row indices per stack member to one loss per member."""

    def __init__(self, runs: Sequence[SupervisedRun], stack: ModelStack) -> None:
        self.runs = runs
        layer_names = [name for name, module in runs[0].model.named_modules() if isinstance(module, nn.Linear)]
        self.weights = [stack.tensors[f"{name}.weight"] for name in layer_names]
        self.biases = [stack.tensors[f"{name}.bias"] for name in layer_names]
        # Adjacent members with equal loss terms are computed in one call. Dropout and penalties are not loss terms.
        loss_settings = [replace(run.regularizers, dropout=0.0, penalty=None, strength=0.0) for run in runs]
        self.loss_groups = [(regularizers, len(list(members))) for regularizers, members in groupby(loss_settings)]
        # Each member has a separate generator, so that its result is independent of the other members.
        self.dropouts = [
            (member_index, probability, torch.Generator(self.weights[0].device).manual_seed(run.seed))
            for member_index, run in enumerate(runs)
            if (probability := getattr(run.model.dropout, "p", 0))
        ]
        self.gradient_regularizers = [
            (member_index, _create_gradient_regularizer(run))
            for member_index, run in enumerate(runs)
            if run.regularizers.strength
        ]

    def __call__(self, *row_indices_by_run: Array) -> Tensor:
        batches = list(zip(self.runs, row_indices_by_run, strict=True))
        y = cast_like(torch.from_numpy(np.stack([run.targets[indices] for run, indices in batches])), self.weights[0])
        h = cast_like(torch.stack([run.inputs[indices] for run, indices in batches]), self.weights[0])
        for layer_index in range(len(self.weights) - 1):
            h = self._apply_linear(layer_index, h).relu_()
        if self.gradient_regularizers:
            h.register_hook(partial(self._add_penalty_gradients, h.detach(), y))
        outputs = self._apply_linear(-1, self._apply_dropout(h))
        group_sizes = [size for _, size in self.loss_groups]
        # The weights are split in their memory layout, so that concatenating their gradients needs no transpose.
        splits = [
            tensor.split(group_sizes) if len(group_sizes) > 1 else [tensor]
            for tensor in (outputs, y, self.weights[0].mT, h)
        ]
        losses = []
        for (regularizers, _), group_outputs, group_y, weight, features in zip(self.loss_groups, *splits, strict=True):
            loss = regularizers.compute_loss(group_outputs, group_y, weight.mT)
            losses.append(loss + regularizers.compute_norm_term(features) if regularizers.norm_weight else loss)
        return torch.cat(losses)

    def _apply_linear(self, layer_index: int, x: Tensor) -> Tensor:
        return torch.baddbmm(self.biases[layer_index][:, None], x, self.weights[layer_index].mT)

    def _apply_dropout(self, h: Tensor) -> Tensor:
        if not self.dropouts:
            return h
        scaled_mask = torch.ones_like(h)
        for member_index, probability, generator in self.dropouts:
            scaled_mask[member_index].bernoulli_(1 - probability, generator=generator).div_(1 - probability)
        return h * scaled_mask

    def _add_penalty_gradients(self, h: Tensor, y: Tensor, task_gradient: Tensor) -> Tensor:
        gradients = list(task_gradient)
        for member_index, regularizer in self.gradient_regularizers:
            labels = None if y.is_floating_point() else y[member_index]
            gradients[member_index] = regularizer(gradients[member_index], h[member_index], labels, None)
        return torch.stack(gradients)
