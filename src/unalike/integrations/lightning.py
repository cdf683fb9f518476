"""The callback for Lightning, used as `Trainer(callbacks=[UnalikeCallback()])`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from unalike.integrations.attachment_state import (
    collect_attachment_stats,
    collect_feature_metrics,
    load_attachment_states,
)
from unalike.integrations.metrics import disable_feature_history, enable_feature_history
from unalike.regularization import attachments


class UnalikeCallback(Callback):
    """A Lightning callback that logs the `stats` of the module's attachments and saves their state in checkpoints.

    Every `log_every_n_steps` steps, it also logs each attached layer's effective rank and mean absolute correlation.
    """

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        enable_feature_history(pl_module)  # This runs for every batch, because a module may attach during training.

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        pl_module.log_dict(collect_attachment_stats(pl_module), on_step=True, on_epoch=False)
        # This is the condition under which Lightning writes to its loggers.
        if trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate():
            pl_module.log_dict(collect_feature_metrics(pl_module), on_step=True, on_epoch=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        disable_feature_history(pl_module)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["unalike"] = [attachment.state_dict() for attachment in attachments(pl_module)]

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # Lightning also calls this hook for `validate`, `test` and `predict`, which require no attachment.
        if trainer.state.fn == "fit":
            load_attachment_states(pl_module, checkpoint.get("unalike", []))
