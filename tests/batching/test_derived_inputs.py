"""Tests of text pairs, generated decoder inputs and scalar inputs."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from unalike import InputError
from unalike.batching.iteration import iter_batches
from unalike.compression.config import ResourceLimits
from unalike.compression.sampling import open_data_stream, sample_data

QUERIES, DOCUMENTS, LABELS = ["q" * n for n in range(1, 7)], ["d" * n for n in range(11, 17)], [0, 1] * 3
PAIRS = list(zip(QUERIES, DOCUMENTS, strict=True))
TRIPLES = list(zip(QUERIES, DOCUMENTS, LABELS, strict=True))


class CrossEncoder(nn.Module):
    """Has the interface of sentence-transformers' class, and returns the lengths of the two texts of each pair."""

    def preprocess(self, pairs):
        return {"lengths": torch.tensor([[len(first), len(second)] for first, second in pairs])}

    def forward(self, features):
        return features["lengths"]


class Denoiser(nn.Module):
    def forward(self, sample, timestep):
        return sample + timestep.reshape(-1, 1)


@pytest.mark.parametrize(
    ("data", "has_labels"),
    [
        (PAIRS, False),
        (list(map(list, PAIRS)), False),
        ([PAIRS[:2], PAIRS[2:]], False),
        ((QUERIES, DOCUMENTS), False),
        (DataLoader(PAIRS, batch_size=2), False),
        (DataLoader(TRIPLES, batch_size=4), True),
        (TRIPLES, True),
        ((PAIRS, LABELS), True),
        ((QUERIES, DOCUMENTS, LABELS), True),
        (pd.DataFrame(TRIPLES, columns=["query", "document", "score"]), True),
        ([{"query": query, "document": document, "label": label} for query, document, label in TRIPLES], True),
    ],
)
def test_cross_encoder_receives_each_pair_once(data, has_labels):
    model = CrossEncoder()
    batches = list(iter_batches(data, model, 4))
    assert torch.cat([batch.run_model(model) for batch in batches]).tolist() == [[n, n + 10] for n in range(1, 7)]
    if has_labels:
        assert torch.cat([batch.labels for batch in batches]).tolist() == LABELS


def test_cross_encoder_rejects_single_texts():
    with pytest.raises(InputError, match="requires pairs"):
        list(iter_batches(QUERIES, CrossEncoder(), 4))


def test_scalar_beside_a_batch_is_not_collated():
    batches = list(iter_batches([(torch.zeros(5, 3), torch.tensor(step)) for step in range(4)], Denoiser(), 8))
    assert [batch.run_model(Denoiser()).tolist() for batch in batches] == [[[step] * 3] * 5 for step in range(4)]
    (batch,) = iter_batches([(torch.zeros(3), torch.tensor(step)) for step in range(4)], Denoiser(), 8)
    assert batch.run_model(Denoiser())[:, 0].tolist() == [0, 1, 2, 3]


def test_decoder_without_labels_receives_the_greedy_generation():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.BartConfig(vocab_size=12, d_model=16, init_std=1.0, max_position_embeddings=16, **sizes)
    model = transformers.BartForConditionalGeneration(config).eval()
    model.generation_config.num_beams = 3
    data, limits = {"input_ids": torch.randint(3, 12, (200, 6))}, ResourceLimits(max_sample_count=8)
    encoded_counts = []
    model.get_encoder().register_forward_hook(lambda *arguments: encoded_counts.append(len(arguments[-1][0])))
    sample_data(model, open_data_stream(data, model, None, None, limits, 0), limits, np.random.default_rng(0))
    assert sum(encoded_counts) == 8  # Only the sampled rows are generated for.
    (batch,) = iter_batches({"input_ids": data["input_ids"][:8]}, model, 8)
    decoder_ids, predicted_ids = batch.kwargs["decoder_input_ids"], batch.run_model(model).logits.argmax(-1)
    is_generated = batch.mask[:, 1:].bool()
    assert is_generated.sum() > 8
    assert torch.equal(decoder_ids[:, 1:][is_generated], predicted_ids[:, :-1][is_generated])
    assert (decoder_ids[:, 1:][is_generated] != config.eos_token_id).all()
