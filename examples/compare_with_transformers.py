"""Compare methods in the Transformers Trainer. A tiny random BERT replaces a pretrained model."""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import unalike

config = BertConfig(vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
token_ids = torch.randint(20, (400, 8), generator=torch.Generator().manual_seed(0))
samples = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in token_ids]


def train_and_score(seed, regularize):
    model = BertForSequenceClassification(config)
    regularize(model)
    with tempfile.TemporaryDirectory() as output_directory:
        # The Trainer reseeds all generators, with 42 unless `seed` is set.
        arguments = TrainingArguments(
            output_directory,
            seed=seed,
            learning_rate=3e-3,
            per_device_train_batch_size=32,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=samples[:200])
        trainer.train()
        prediction_output = trainer.predict(samples[200:])
    return prediction_output.predictions.argmax(1) == prediction_output.label_ids


print(unalike.compare_runs(train_and_score, methods=["wld-logdet", "ldm"], seeds=3, metric="accuracy"))
