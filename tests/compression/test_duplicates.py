"""The groups of duplicates and near-duplicates, on data whose true groups are known."""

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from torch.nn import functional

from unalike.batching.batch import Batch
from unalike.compression.duplicates import find_duplicate_groups


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def find_row_groups(rows):
    return find_duplicate_groups([Batch((chunk,)) for chunk in rows.split(37)], is_splittable=True)


def create_text_batch(texts, padding_side="right", extra_padding=0):
    length = max(map(len, texts)) + extra_padding

    def pad_tokens(tokens, value):
        padding = (0, length - len(tokens)) if padding_side == "right" else (length - len(tokens), 0)
        return functional.pad(tokens, padding, value=value)

    input_ids = torch.stack([pad_tokens(text, 1) for text in texts])
    attention_mask = torch.stack([pad_tokens(torch.ones_like(text), 0) for text in texts])
    return Batch((), {"input_ids": input_ids, "attention_mask": attention_mask})


def draw_texts(text_count):
    return [torch.randint(2, 5000, (int(length),)) for length in torch.randint(10, 30, (text_count,))]


@pytest.mark.parametrize("noise", [0, 1e-6, 1e-3, 0.03])
@pytest.mark.parametrize("shape", [(16,), (3, 40, 40)])
def test_noisy_copies_share_a_group(noise, shape):
    expected = torch.arange(60).repeat(5)
    rows = torch.randn(60, *shape)[expected]
    assert adjusted_rand_score(expected, find_row_groups(rows + noise * torch.randn_like(rows))) == 1


def test_few_rows_with_many_noisy_copies_form_few_groups():
    expected = torch.arange(5).repeat(200)
    rows = torch.randn(5, 16)[expected] + 1e-3 * torch.randn(1000, 16)
    assert adjusted_rand_score(expected, find_row_groups(rows)) == 1


@pytest.mark.parametrize(
    "draw_rows",
    [
        pytest.param(lambda: torch.rand(1000, 1), id="one column"),
        pytest.param(lambda: torch.randn(1000, 2), id="two columns"),
        pytest.param(lambda: torch.randn(8, 16).repeat(125, 1) + 0.05 * torch.randn(1000, 16), id="tight clusters"),
        pytest.param(lambda: torch.randn(1000, 8) * torch.tensor([1e6, *[1] * 7]), id="one large column"),
        pytest.param(lambda: torch.randn(1000, 8).index_fill(0, torch.tensor([3]), -9999), id="outlier"),
        pytest.param(lambda: torch.randn(1000, 8) + 1e4, id="offset"),
        pytest.param(lambda: torch.randn(1010).cumsum(0).unfold(0, 11, 1).diff(), id="sliding windows"),
        pytest.param(lambda: torch.randint(2, (1000, 12)).float(), id="binary columns"),
        pytest.param(lambda: torch.randint(1, 4, (1000, 8)), id="category codes"),
        pytest.param(lambda: torch.eye(5000)[::5], id="sparse rows"),
        pytest.param(lambda: torch.randint(1, 900, (1000, 60)).index_fill(1, torch.arange(50), 7), id="shared prompt"),
    ],
)
def test_ordinary_data_is_not_chained_into_groups(draw_rows):
    rows = draw_rows()
    group_ids = find_row_groups(rows)
    assert len(np.unique(group_ids)) >= 0.65 * len(rows.unique(dim=0))
    assert np.bincount(group_ids).max() <= 12


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_texts_that_differ_by_padding_or_by_one_token_share_a_group(padding_side):
    texts, new_token = draw_texts(100), torch.tensor([7000])
    batches = [
        create_text_batch(texts),
        create_text_batch(texts, padding_side, extra_padding=9),
        create_text_batch([torch.cat([text[:4], new_token, text[5:]]) for text in texts], padding_side),
        create_text_batch([torch.cat([text[:2], new_token, text[2:]]) for text in texts], padding_side),
        create_text_batch([text[1:] for text in texts], padding_side),
    ]
    assert adjusted_rand_score(np.tile(np.arange(100), 5), find_duplicate_groups(batches, is_splittable=True)) == 1


def test_samples_are_duplicates_only_if_all_inputs_match():
    shared_rows, distinct_rows = torch.randn(2, 8).repeat(50, 1), 1e-3 * torch.randn(100, 4)
    assert len(np.unique(find_duplicate_groups([Batch((shared_rows, distinct_rows))], is_splittable=True))) == 100


def test_repeated_unsplittable_batches_share_a_group():
    graphs = [Batch((torch.randn(5 + index, 3), torch.randint(5, (2, 9)))) for index in range(4)]
    assert find_duplicate_groups(graphs * 2, is_splittable=False).tolist() == [0, 1, 2, 3] * 2
