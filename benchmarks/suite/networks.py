"""Network builders, which accept a sample's shape, the class count and the dropout rate before the head."""

import numpy as np
import torch
from torch import nn

from unalike.models import networks as networks
from unalike.reproductions.networks import InputNormalization, prepend_normalization

MINILM_NAME = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKEN_COUNT = 20


def tokenize_texts(texts):
    """Return MiniLM's token IDs with 0 for padding, as floats like all other inputs."""
    from transformers import AutoTokenizer

    encoding = AutoTokenizer.from_pretrained(MINILM_NAME)(
        list(texts), padding="max_length", truncation=True, max_length=MAX_TOKEN_COUNT
    )
    return np.array(encoding["input_ids"], np.float32)


def _append_head(body, width, class_count, dropout):
    return nn.Sequential(body, nn.Dropout(dropout), nn.Linear(width, class_count))


def build_mlp(shape, class_count, dropout, width=128):
    return _append_head(
        networks.build_mlp(shape, class_count, hidden_widths=(256, width)).body, width, class_count, dropout
    )


def build_cnn(shape, class_count, dropout):
    """Build three stride-2 convolutions followed by global average pooling to 128 features."""
    layers = []
    for kernel_size, in_channels, out_channels in ((4, 3, 16), (3, 16, 32), (3, 32, 128)):
        layers += [
            nn.Conv2d(in_channels, out_channels, kernel_size, 2, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(),
        ]
    nn.Linear(128, class_count)  # The stored runs drew this layer's weights before the head's.
    return _append_head(prepend_normalization(*layers, networks.AveragePool()), 128, class_count, dropout)


def build_resnet18(shape, class_count, dropout):
    import timm

    body = nn.Sequential(InputNormalization(), timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0))
    return _append_head(body.to(memory_format=torch.channels_last), 512, class_count, dropout)


class SentenceEncoder(nn.Module):
    """A BERT encoder with mean pooling over the tokens."""

    def __init__(self, bert, vocabulary_size=None):
        super().__init__()
        self.bert, self.vocabulary_size = bert, vocabulary_size

    def forward(self, x):
        token_ids, mask = x.long(), x > 0
        h = self.bert(
            token_ids % self.vocabulary_size if self.vocabulary_size else token_ids, attention_mask=mask
        ).last_hidden_state
        return (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def build_minilm(shape, class_count, dropout):
    from transformers import AutoModel

    bert = AutoModel.from_pretrained(MINILM_NAME, add_pooling_layer=False)
    bert.embeddings.requires_grad_(False)
    return _append_head(SentenceEncoder(bert), 384, class_count, dropout)


def build_transformer(shape, class_count, dropout):
    """Build a randomly initialized one-block BERT of width 64, with token IDs hashed into 4,093 buckets."""
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    config = BertConfig(vocab_size=4093, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes)
    return _append_head(SentenceEncoder(BertModel(config, add_pooling_layer=False), 4093), 64, class_count, dropout)


PRETRAINED_BUILDERS = (build_resnet18, build_minilm)
