"""Use `attach` in the Transformers Trainer. A tiny random BERT replaces a pretrained model."""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import unalike
from unalike.integrations.transformers import UnalikeCallback

config = BertConfig(vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
model = BertForSequenceClassification(config)
print(unalike.attach(model, penalty="ldm"))  # The penalty reads the labels from the Trainer's forward call.

samples = [{"input_ids": tokens, "labels": tokens[0] % 2} for tokens in torch.randint(20, (256, 8))]
with tempfile.TemporaryDirectory() as output_directory:
    arguments = TrainingArguments(
        output_directory, per_device_train_batch_size=32, gradient_accumulation_steps=2, logging_steps=4, report_to=[]
    )
    trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[UnalikeCallback()])
    trainer.train()
print(trainer.state.log_history[0])
