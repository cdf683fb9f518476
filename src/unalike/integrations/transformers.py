"""The callback for the Transformers Trainer, used as `Trainer(..., callbacks=[UnalikeCallback()])`."""

import io
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from unalike.errors import InputError
from unalike.integrations.attachment_state import (
    collect_attachment_stats,
    collect_feature_metrics,
    load_attachment_states,
)
from unalike.integrations.metrics import disable_feature_history, enable_feature_history
from unalike.jobs.files import write_atomically
from unalike.regularization import attachments

_STATE_FILE_NAME = "unalike.pt"


def _find_calling_trainer() -> tuple[Any, str | None, Any]:
    """Return the calling Trainer, its `resume_from_checkpoint` path and its hyperparameter search `trial`.

    A callback receives none of them, so they are read from the training loop's frame on the call stack.
    """
    for frame, _ in traceback.walk_stack(None):
        if "resume_from_checkpoint" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), Trainer):
            return frame.f_locals["self"], frame.f_locals["resume_from_checkpoint"], frame.f_locals.get("trial")
    raise InputError("UnalikeCallback must be called by transformers.Trainer.train.")


def _compute_loss_with_labels(
    compute_loss: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Call `compute_loss` while the attachments of `model` have access to `inputs["labels"]`.

    Label smoothing, `compute_loss_func` and many Trainer subclasses remove the labels before they call the model.
    """
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    with ExitStack() as exit_stack:
        for attachment in attachments(model):
            exit_stack.enter_context(attachment._use_fallback_labels(labels if isinstance(labels, Tensor) else None))
        return compute_loss(model, inputs, *args, **kwargs)


class UnalikeCallback(TrainerCallback):
    """A Trainer callback that logs each attached layer's effective rank, mean absolute correlation and `stats`.

    It also saves the attachments' state in checkpoints, and passes the labels to a penalty that needs them if the
    Trainer removes them from the model's inputs.

    The Trainer runs its reporting callbacks, such as TensorBoard's, before user callbacks. To include these values in
    their logs, register this callback with `trainer.callback_handler.callbacks.insert(0, UnalikeCallback())`.
    """

    def on_step_begin(self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any) -> None:
        enable_feature_history(model)  # This runs at every step, because another callback may attach during training.

    def on_train_end(self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any) -> None:
        disable_feature_history(model)

    def on_log(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, logs: dict[str, float], **_: Any
    ) -> None:
        if "loss" in logs:
            stats = collect_feature_metrics(model) | collect_attachment_stats(model)
            logs.update(stats)
            state.log_history[-1].update(stats)

    def on_save(self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any) -> None:
        trainer, _resume_path, trial = _find_calling_trainer()
        checkpoint_directory = Path(trainer._get_output_dir(trial), f"checkpoint-{state.global_step}")
        if args.should_save and checkpoint_directory.is_dir():
            buffer = io.BytesIO()
            torch.save([attachment.state_dict() for attachment in attachments(model)], buffer)
            write_atomically(checkpoint_directory / _STATE_FILE_NAME, buffer.getvalue())

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any) -> None:
        trainer, resume_path, _trial = _find_calling_trainer()
        if resume_path:
            state_path = Path(resume_path, _STATE_FILE_NAME)
            states = torch.load(state_path, "cpu", weights_only=True) if state_path.is_file() else []
            load_attachment_states(model, states)
        needs_labels = any(getattr(attachment.penalty, "needs_labels", False) for attachment in attachments(model))
        is_wrapped = getattr(trainer.compute_loss, "func", None) is _compute_loss_with_labels
        if needs_labels and not is_wrapped:  # No callback event receives the batch.
            trainer.compute_loss = partial(_compute_loss_with_labels, trainer.compute_loss)
