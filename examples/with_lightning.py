"""Use `attach` in Lightning, and log its statistics."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import unalike
from unalike.integrations.lightning import UnalikeCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
        unalike.attach(self.network)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


x, y = (torch.tensor(array) for array in load_digits(return_X_y=True))
trainer = lightning.Trainer(
    max_epochs=2, devices=1, callbacks=[UnalikeCallback()], logger=False, enable_checkpointing=False
)
trainer.fit(Classifier(), DataLoader(TensorDataset(x.float() / 16, y), batch_size=64, shuffle=True))
print(trainer.callback_metrics)
