"""Compare methods in a Lightning training run by per-row correctness, with dropout as the control."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import unalike

x, y = (torch.tensor(array) for array in load_digits(return_X_y=True))
x = x.float() / 16


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.0), nn.Linear(64, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-2)


def train_and_score(seed, regularize):
    model = Classifier()  # torch has been seeded, so every method starts from the same weights.
    regularize(model.network)
    generator = torch.Generator().manual_seed(seed)
    loader = DataLoader(TensorDataset(x[:1200], y[:1200]), batch_size=64, shuffle=True, generator=generator)
    lightning.Trainer(max_epochs=3, devices=1, barebones=True).fit(model, loader)
    return model.network.eval()(x[1200:]).argmax(1) == y[1200:]


def enable_dropout(network):
    network[2].p = 0.2


methods = {"diversity": unalike.attach, "dropout": enable_dropout}
print(unalike.compare_runs(train_and_score, methods, controls="dropout", seeds=3, metric="accuracy"))
