"""For every supported batch format, `inspect` measures the same features that the model computes."""

from collections import namedtuple
from dataclasses import dataclass

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader, TensorDataset

import unalike
from tests.inspection.helpers import assert_inspections_match, assert_layer_matches_features, inspect_without_estimate

LABELS = torch.arange(24) % 2


def create_lengths_and_mask(sample_count=24, position_count=6):
    lengths = torch.arange(sample_count) % (position_count - 1) + 2
    return lengths, torch.arange(position_count) < lengths[:, None]


class TwoInputModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 5)

    def forward(self, left, right):
        return self.fc(left * right)


PairBatch = namedtuple("Pair", "right left y")


@pytest.mark.parametrize(
    "create_data",
    [
        lambda a, b: (a, b, LABELS),
        lambda a, b: ((a.numpy(), b.numpy()), LABELS.numpy()),
        lambda a, b: {"label": LABELS, "right": b, "left": a},
        lambda a, b: [PairBatch(b, a, LABELS)],
        lambda a, b: TensorDataset(a, b, LABELS),
        lambda a, b: iter(DataLoader(TensorDataset(a, b, LABELS), 5)),
    ],
)
def test_multiple_inputs_are_bound_from_any_container(create_data):
    model, a, b = TwoInputModel(), torch.randn(24, 4), torch.randn(24, 4)
    assert_layer_matches_features(inspect_without_estimate(model, create_data(a, b)), "fc", model(a, b), LABELS)


def test_ambiguous_field_raises_and_callbacks_resolve_it():
    model, a, b = TwoInputModel(), torch.randn(24, 4), torch.randn(24, 4)
    data = [(a, b, torch.rand(24), LABELS)]
    with pytest.raises(unalike.InputError, match=r"field 3 .* forward=lambda model, batch"):
        inspect_without_estimate(model, data)
    inspection = inspect_without_estimate(
        model, data, forward=lambda model, batch: model(*batch[:2]), labels=lambda batch: batch[3]
    )
    assert_layer_matches_features(inspection, "fc", model(a, b), LABELS)


def test_unused_field_is_reported_in_notes():
    data = {"left": torch.randn(24, 4), "right": torch.randn(24, 4), "weight": torch.rand(24)}
    assert inspect_without_estimate(TwoInputModel(), data).notes == [
        "These batch fields were not passed to the model: 'weight'."
    ]


def test_mapping_is_passed_as_single_argument():
    class MappingInputModel(TwoInputModel):
        def forward(self, batch):
            return super().forward(batch["pair"]["a"], batch["pair"]["b"])

    model, data = MappingInputModel(), {"pair": {"a": torch.randn(24, 4), "b": torch.randn(24, 4)}, "label": LABELS}
    assert_layer_matches_features(inspect_without_estimate(model, data, batch_size=7), "fc", model(data), LABELS)


@dataclass
class GraphBatch:
    x: torch.Tensor
    edge_index: torch.Tensor
    batch: torch.Tensor
    y: torch.Tensor


def test_graph_batch_yields_node_edge_and_graph_rows():
    class GraphNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.nodes, self.edges, self.graphs = nn.Linear(4, 5), nn.Linear(5, 6), nn.Linear(5, 3)

        def forward(self, x, edge_index, batch):
            h = self.nodes(x)
            self.edges(h[edge_index[0]] - h[edge_index[1]])
            return self.graphs(h.new_zeros(24, 5).index_add(0, batch, h))

    model = GraphNetwork()
    data = GraphBatch(torch.randn(96, 4), torch.randint(96, (2, 70)), torch.arange(96) // 4, LABELS)
    inspection = inspect_without_estimate(model, data, ["nodes", "edges", "graphs"], batch_size=8)
    assert inspection.table["rows"].tolist() == [96, 70, 24]
    assert inspection.table["rf"].isna().tolist() == [True, True, False]
    assert_layer_matches_features(inspection, "graphs", model(data.x, data.edge_index, data.batch), LABELS)


def test_detection_images_are_passed_as_list():
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 5, 1)

        def forward(self, images, targets=None):
            assert isinstance(images, list)
            return self.conv(torch.stack([image[:, :3, :4] for image in images]))

    model, images = Detector(), [torch.randn(3, 3 + n % 3, 4 + n % 2) for n in range(6)]
    targets = [{"boxes": torch.rand(n, 4), "labels": torch.ones(n)} for n in range(6)]
    data = [(images[:4], targets[:4]), (images[4:], targets[4:])]
    assert_layer_matches_features(inspect_without_estimate(model, data), "conv", model(images).movedim(1, -1))


def test_model_with_sparse_buffer_is_supported():
    class SparsePropagation(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 5)
            self.register_buffer("adjacency", torch.eye(24).roll(1, 0).to_sparse())

        def forward(self, x):
            return self.fc(torch.sparse.mm(self.adjacency, x))

    model, x = SparsePropagation(), torch.randn(24, 4)
    assert_layer_matches_features(inspect_without_estimate(model, [x]), "fc", model(x))


@pytest.mark.parametrize("sample_count", [6, 24])
@pytest.mark.parametrize("batch_size", [1, 6, 64])
def test_key_padding_mask_applies_to_time_first_data(sample_count, batch_size):
    model = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0)
    x, (_, mask) = torch.randn(6, sample_count, 8), create_lengths_and_mask(sample_count)
    inspection = inspect_without_estimate(model, {"src": x, "src_key_padding_mask": ~mask}, batch_size=batch_size)
    attention_output = model.self_attn(x, x, x, key_padding_mask=~mask)[0]
    assert_layer_matches_features(inspection, "self_attn", attention_output.transpose(0, 1)[mask])
    assert_layer_matches_features(inspection, "norm2", model(x, src_key_padding_mask=~mask).transpose(0, 1)[mask])


@pytest.mark.parametrize("batch_size", [1, 3, 6, 24])
def test_packed_sequence_lengths_exclude_padding(batch_size):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.fc = nn.GRU(3, 4, batch_first=True), nn.Linear(4, 5)

        def forward(self, x, lengths):
            packed_sequence = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return self.fc(pad_packed_sequence(self.rnn(packed_sequence)[0], batch_first=True)[0])

    model, x, (lengths, mask) = Tagger(), torch.randn(24, 6, 3), create_lengths_and_mask()
    assert_layer_matches_features(
        inspect_without_estimate(model, (x, lengths), batch_size=batch_size), "fc", model(x, lengths)[mask]
    )


def test_mask_is_not_applied_to_learned_queries_of_equal_length():
    class LearnedQueryAttention(nn.Module):
        def __init__(self):
            super().__init__()
            self.queries, self.keys, self.fc = nn.Parameter(torch.randn(6, 4)), nn.Linear(3, 4), nn.Linear(4, 5)

        def forward(self, x, attention_mask):
            keys = self.keys(x)
            return self.fc((self.queries @ keys.mT).softmax(-1) @ keys)

    _, mask = create_lengths_and_mask()
    inspection = inspect_without_estimate(LearnedQueryAttention(), (torch.randn(24, 6, 3), mask))
    assert inspection.table.loc[["keys", "fc"], "rows"].tolist() == [mask.sum(), 24 * 6]


def test_unmasked_padding_is_reported_in_notes():
    class StridedConvolutions(nn.Sequential):
        def forward(self, x, attention_mask):
            return super().forward(x)

    model, (_, mask) = StridedConvolutions(nn.Conv1d(3, 4, 1), nn.Conv1d(4, 5, 2, stride=2)), create_lengths_and_mask()
    inspection = inspect_without_estimate(model, (torch.randn(24, 3, 6), mask))
    assert inspection.table["rows"].tolist() == [mask.sum(), 24 * 3]
    assert inspection.notes == ["Padding is included in '1': the mask does not match the shape of the activations."]


def test_ragged_tokenized_dataset_is_padded_and_masked():
    transformers, datasets = pytest.importorskip("transformers"), pytest.importorskip("datasets")
    config = transformers.BertConfig(
        vocab_size=30, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=12
    )
    model = transformers.BertForSequenceClassification(config).eval()
    token_ids = [torch.randint(1, 30, (n,)).tolist() for n in create_lengths_and_mask()[0]]
    data = datasets.Dataset.from_dict({"input_ids": token_ids, "label": LABELS.tolist(), "text": ["words"] * 24})
    inspection = inspect_without_estimate(model, data, ["bert.encoder", "classifier"], batch_size=5)
    unpadded_inputs = [torch.tensor([row]) for row in token_ids]
    assert_layer_matches_features(
        inspection, "bert.encoder", torch.cat([model.bert(row)[0][0] for row in unpadded_inputs])
    )
    assert_layer_matches_features(
        inspection, "classifier", torch.cat([model(row).logits for row in unpadded_inputs]), LABELS
    )
    with pytest.raises(unalike.InputError, match="splits 'train'"):
        inspect_without_estimate(model, datasets.DatasetDict(train=data))


def test_encoder_and_decoder_use_separate_masks():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=30, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    _, mask = create_lengths_and_mask()
    input_ids = torch.randint(1, 30, (24, 6))
    data = {"input_ids": input_ids, "attention_mask": mask, "labels": input_ids.masked_fill(torch.arange(6) > 1, -100)}
    inspection = inspect_without_estimate(transformers.T5ForConditionalGeneration(config), data, ["encoder", "decoder"])
    assert inspection.table["rows"].tolist() == [mask.sum(), 24 * 2]


def test_raw_texts_are_tokenized_by_model():
    class SentenceEncoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(128, 5)

        def tokenize(self, texts):
            return {"input_ids": torch.tensor([[ord(text[0]), len(text)] for text in texts])}

        def forward(self, features):
            return features | {"sentence_embedding": self.embed(features["input_ids"]).mean(1)}

    model, texts = SentenceEncoder(), [chr(65 + n) * (n + 1) for n in range(24)]
    inspection = inspect_without_estimate(model, texts, "(output)", batch_size=5)
    assert_layer_matches_features(inspection, "(output)", model(model.tokenize(texts))["sentence_embedding"])
    assert_inspections_match(inspection, inspect_without_estimate(model, pd.Series(texts), "(output)"))
