"""FLOP counts against closed forms."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from unalike.batching.batch import Batch
from unalike.tracing.flops import count_layer_flops


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def count_macs(model, *args, **kwargs):
    return sum(count_layer_flops(model.eval(), Batch(args, kwargs)).values()) / 2


@pytest.mark.parametrize(("layer_type", "gate_count"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
@pytest.mark.parametrize("direction_count", [1, 2])
@pytest.mark.parametrize("is_packed", [False, True])
def test_recurrent_layers(layer_type, gate_count, direction_count, is_packed):
    model = layer_type(5, 7, num_layers=2, bidirectional=direction_count == 2)
    padded = torch.randn(6, 3, 5)
    inputs, row_count = (pack_padded_sequence(padded, [6, 4, 1]), 11) if is_packed else (padded, 18)
    macs_per_row = direction_count * gate_count * 7 * ((5 + 7) + (7 * direction_count + 7))
    assert count_macs(model, inputs) == row_count * macs_per_row


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_unbatched_lstm_with_projection():
    assert count_macs(nn.LSTM(5, 7, proj_size=3), torch.randn(6, 5)) == 6 * (4 * 7 * (5 + 3) + 7 * 3)


@pytest.mark.parametrize(("cell_type", "gate_count"), [(nn.LSTMCell, 4), (nn.GRUCell, 3), (nn.RNNCell, 1)])
def test_recurrent_cells(cell_type, gate_count):
    assert count_macs(cell_type(5, 7), torch.randn(3, 5)) == 3 * gate_count * 7 * (5 + 7)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(need_weights):
    model, x = nn.MultiheadAttention(16, 4, batch_first=True), torch.randn(3, 5, 16)
    batch = Batch((x,), forward=lambda model, x: model(x, x, x, need_weights=need_weights))
    assert count_layer_flops(model.eval(), batch) == {"": 2 * 15 * (4 * 16 * 16 + 2 * 5 * 16)}


def test_transformer_encoder_with_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 24, batch_first=True), 2)
    mask = torch.arange(5) >= torch.tensor([5, 3, 2])[:, None]
    expected = 2 * 15 * (4 * 16 * 16 + 2 * 5 * 16 + 2 * 16 * 24)
    assert count_macs(model, torch.randn(3, 5, 16), src_key_padding_mask=mask) == expected


def test_transposed_convolution_and_bilinear():
    assert count_macs(nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), torch.randn(2, 4, 5, 5)) == 2 * 25 * 4 * 3 * 9
    assert count_macs(nn.Bilinear(4, 5, 6), torch.randn(3, 4), torch.randn(3, 5)) == 3 * 6 * (4 * 5 + 5)


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda x: torch.einsum("ij,ejk->eik", x, torch.ones(3, 8, 5)), 3 * 4 * 8 * 5),
        (lambda x: x @ torch.ones(8), 4 * 8),
        (lambda x: x[0] @ x[1], 8),
        (lambda x: torch.ones(4, 5).addmm_(x, torch.ones(8, 5)), 4 * 8 * 5),
        (lambda x: torch.addbmm(torch.ones(4, 5), x.expand(3, 4, 8), torch.ones(3, 8, 5)), 3 * 4 * 8 * 5),
        (lambda x: torch.cdist(x, torch.ones(5, 8)), 4 * 5 * 8),
        (lambda x: torch.sparse.mm(torch.eye(4).to_sparse(), x), 4 * 8),
        (lambda x: torch.eye(4).to_sparse() @ x, 4 * 8),
        (lambda x: functional.grouped_mm(x, torch.ones(2, 8, 16), offs=torch.tensor([1, 4]).int()), 4 * 8 * 16),
    ],
)
def test_functional_products(operation, expected):
    batch = Batch((torch.randn(4, 8),), forward=lambda _, x: operation(x))
    assert count_layer_flops(nn.Identity(), batch) == {"": 2 * expected}


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_only_active_experts_count(implementation):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=8, num_hidden_layers=1, num_local_experts=4, **sizes)
    model = transformers.MixtralModel(config).eval()
    model.set_experts_implementation(implementation)
    flops_by_layer = count_layer_flops(model, Batch((torch.randint(8, (3, 5)),)))
    assert flops_by_layer["layers.0.mlp.experts"] == 2 * 15 * config.num_experts_per_tok * 3 * 16 * 32
