"""Seeded models and training steps, shared by the script that wrote release_0_3_0/ and the tests that read it.

Only the documented API is used, so this module runs on every release.
"""

import copy

import lightning
import numpy as np
import pandas as pd
import torch
import transformers
from scipy import sparse
from torch import nn

import unalike


def create_batch(seed=0, sample_count=32):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(sample_count, 6, generator=generator)
    return inputs, (inputs[:, 0] > 0).long() + (inputs[:, 1] > 0).long()


def create_table(seed=0, row_count=120):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(
        {"length": generator.normal(size=row_count), "color": generator.choice(["red", "blue"], row_count)}
    )
    return table.assign(label=np.where((table.length > 0) ^ (table.color == "red"), "yes", "no"))


def create_token_ids(seed=0, sample_count=8):
    return torch.randint(1, 20, (sample_count, 6), generator=torch.Generator().manual_seed(seed))


def create_mlp(hidden_width=16):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, hidden_width), nn.ReLU(), nn.Linear(hidden_width, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3)
    )


def create_table_network(input_width, output_count):
    return nn.Sequential(nn.Linear(input_width, 64), nn.ReLU(), nn.Linear(64, output_count))


def create_sequence_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 8, 1), nn.ReLU(), nn.Flatten(), nn.Linear(24, 3))


def create_bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=20,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=64,
        max_position_embeddings=8,
        initializer_range=0.3,
    )
    return transformers.BertForSequenceClassification(config)


def compute_gradients(model, attachment, seed):
    """Run one seeded training step and return the flattened parameter gradients."""
    inputs, labels = create_batch(seed)
    torch.manual_seed(seed)
    model.train().zero_grad()
    attachment.feed(labels=labels)
    nn.functional.cross_entropy(model(inputs), labels).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def compute_penalty_value(penalty, seed=1):
    """Evaluate a copy of `penalty` on a seeded batch, because critics update their own weights when called."""
    inputs, labels = create_batch(seed)
    torch.manual_seed(seed)
    arguments = (inputs, labels) if getattr(penalty, "needs_labels", False) else (inputs,)
    return copy.deepcopy(penalty)(*arguments).detach()


class LightningClassifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = create_mlp()

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_with_lightning(module, callback, epoch_count, checkpoint_path=None):
    trainer = lightning.Trainer(
        max_epochs=epoch_count,
        accelerator="cpu",
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    torch.manual_seed(0)
    batches = torch.utils.data.DataLoader([create_batch(seed) for seed in range(2)], batch_size=None)
    trainer.fit(module, batches, ckpt_path=checkpoint_path)
    return trainer


def fit_with_transformers(model, callback, output_directory, step_count, checkpoint_path=None):
    arguments = transformers.TrainingArguments(
        output_directory,
        per_device_train_batch_size=16,
        max_steps=step_count,
        save_steps=2,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    samples = [{"input_ids": token_ids, "labels": token_ids[0] % 2} for token_ids in create_token_ids(0, 64)]
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[callback])
    trainer.train(resume_from_checkpoint=checkpoint_path)


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


class FunctionalDropoutClassifier(nn.Module):
    """A model whose default layer is not the input or output of any module."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, inputs):
        return self.head(nn.functional.dropout(self.body(inputs).tanh(), 0.5, self.training))


class TimeFirstClassifier(nn.Module):
    """A recurrent model whose features are (time, batch, units)."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head = nn.GRU(3, 5), nn.Linear(5, 3)

    def forward(self, inputs):
        return self.head(self.rnn(inputs.view(-1, 2, 3).transpose(0, 1))[0].mean(0))


def create_pooling_model():
    torch.manual_seed(0)
    pool = unalike.nn.BagOfFeatures(3, 4)
    return nn.Sequential(nn.Unflatten(1, (2, 3)), pool, nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3))


def create_sparse_inputs():
    return sparse.csr_matrix(create_batch(0, 64)[0].relu().numpy())


def compute_system_loss(system):
    """Return the seeded training loss of a copy of `system` on a batch of (1, 2, 3) images with values in [0, 1]."""
    inputs, labels = create_batch()
    torch.manual_seed(0)
    return copy.deepcopy(system).loss(inputs.sigmoid().view(-1, 1, 2, 3), labels).detach()


def get_public_globals():
    """Return the public classes and functions that a pickled model or configuration can refer to."""
    modules = (unalike.functional, unalike.nn, unalike.penalties, unalike.sklearn, unalike.systems)
    values = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    names = ("InputError", "attach", "attachments", "capture", "detach", "diversify")
    values |= {f"unalike.{name}": getattr(unalike, name) for name in names}
    return {name: value for name, value in values.items() if callable(value)}
